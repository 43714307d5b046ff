//! Puts spans in the trace of the attach or detach that they serve.
//!
//! The ids of that trace and of its root are a digest of the object's uid, so a controller that takes over goes on with
//! the same trace. Whichever sees the operation end sends the root.

use std::time::{Duration, SystemTime};

use diskmoor_core::{
    ops::AttachmentOp,
    view::{DiskObjects, Key},
};
use diskmoor_types::DiskId;
use opentelemetry::{
    KeyValue, global,
    trace::{Span as _, SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState, Tracer},
};
use sha2::{Digest, Sha256};
use tracing::{Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::operations::{self, OpenOperations, OperationTrace};
use crate::clock::Clock;

/// The attribute of a span that has to be sent in the place of its parent, under that one's id. The SDK lets nobody
/// choose the id of a span.
pub const ROOT_MARK: &str = "diskmoor.root";
/// An object that is older than this is being attached again, rather than still.
const LONGEST_OPERATION: Duration = Duration::from_secs(3600);

fn root(operation: &OperationTrace) -> SpanContext {
    let digest = Sha256::digest(format!("{}/{}", operation.uid, operation.verb));
    let trace = TraceId::from_bytes(std::array::from_fn(|index| digest[index]));
    let span = SpanId::from_bytes(std::array::from_fn(|index| digest[16 + index]));
    SpanContext::new(trace, span, TraceFlags::SAMPLED, false, TraceState::NONE)
}

fn below(parent: SpanContext) -> opentelemetry::Context {
    opentelemetry::Context::new().with_remote_span_context(parent)
}

/// Puts `span` in the first of the traces that it serves, with links to the others. A span has only one parent.
fn serve(span: &Span, mut served: impl Iterator<Item = SpanContext>) {
    if let Some(first) = served.next() {
        // It fails only for a span that is not traced.
        let _ = span.set_parent(below(first));
    }
    served.for_each(|other| span.add_link(other));
}

/// The maker of spans, which knows the attaches and detaches that are under way.
pub(crate) struct Traces {
    /// Spans go to a collector, so it is worth finding their traces.
    enabled: bool,
    clock: Clock,
    pub(super) open: OpenOperations,
}

impl Traces {
    pub(super) fn new(enabled: bool, clock: Clock) -> Self {
        Self { enabled, clock, open: OpenOperations::default() }
    }

    /// The span of one reconcile. `objects` gives a disk's objects.
    pub(crate) fn reconcile(&self, key: &Key, objects: impl FnOnce(&DiskId) -> DiskObjects) -> Span {
        let span = info_span!("reconcile", subject = %key);
        if let Some(disk) = key.disk().filter(|_| self.enabled) {
            serve(&span, operations::under_way(&objects(disk)).iter().map(root));
        }
        span
    }

    /// Moves a span that has not been entered to the trace that `op` is part of.
    pub(crate) fn for_op(&self, op: &AttachmentOp, span: Span) -> Span {
        if self.enabled {
            serve(&span, self.open.on(&op.disk, &op.node).iter().map(root));
        }
        span
    }

    /// Gives a span that has not been entered to the operations that share its work. All but the first link back to it.
    pub(crate) fn shared<'a>(&self, span: Span, ops: impl Iterator<Item = &'a Span> + Clone) -> Span {
        if self.enabled {
            let ids = |span: &Span| span.context().span().span_context().clone();
            serve(&span, ops.clone().map(ids));
            ops.skip(1).for_each(|op| op.add_link(ids(&span)));
        }
        span
    }

    /// Sends the root span of an operation that is over.
    pub(super) fn conclude(&self, disk: &DiskId, operation: &OperationTrace, is_done: bool) {
        if !self.enabled {
            return;
        }
        let now = SystemTime::from(self.clock.now());
        let seen = now - operation.first_seen.elapsed();
        // Kubernetes keeps whole seconds, so its time is the better one only for a request that had been waiting.
        let waited = |asked: &SystemTime| {
            seen.duration_since(*asked).is_ok_and(|wait| (Duration::from_secs(1)..LONGEST_OPERATION).contains(&wait))
        };
        let start = operation.asked.map(SystemTime::from).filter(waited).unwrap_or(seen);
        let attributes = [
            KeyValue::new(ROOT_MARK, true),
            KeyValue::new("kind", operation.kind),
            KeyValue::new("name", operation.name.clone()),
            KeyValue::new("uid", operation.uid.to_string()),
            KeyValue::new("node", operation.node.clone()),
            KeyValue::new("disk", disk.to_string()),
            KeyValue::new("outcome", if is_done { "done" } else { "withdrawn" }),
        ];
        let tracer = global::tracer("diskmoor");
        let span = tracer.span_builder(operation.verb).with_start_time(start).with_attributes(attributes);
        span.start_with_context(&tracer, &below(root(operation))).end();
    }
}
