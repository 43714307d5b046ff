//! Collects what the rules ask for into a [`Plan`], and holds the one gate through which a fresh read is required.

use std::{fmt::Debug, time::Duration};

use diskmoor_api::Writer;
use diskmoor_types::{NodeName, Uid};
use jiff::Timestamp;

use super::now::Now;
use crate::{
    objects::{Kind, Meta},
    ops::PowerQuery,
    plan::{Edit, Event, MetadataPatch, NewObject, Plan, RecurringEvent, Request, Write},
    reason::{Blocked, Reason},
    safeguard::Safeguard,
    view::{ReadExtent, ReadSet, Round},
};

/// The result of a rule: it has passed, or it says why it has stopped.
pub(super) type Flow<T = ()> = Result<T, Stop>;

/// Why a rule has not reached its decision. Only `Blocked` is shown to users: the others end within moments.
#[derive(Clone, Debug)]
pub(super) enum Stop {
    Blocked(Blocked),
    /// A write in this plan has to be stored first.
    AfterWrite,
    /// This plan asks for a fresh read from the API server.
    AfterApiRead,
    /// This plan asks for a read of the cloud.
    AfterCloudRead,
    /// This plan asks to be made again at a later time.
    AfterTimer,
    /// Another rule, or something outside this controller, has to act first.
    AfterOtherRule,
    /// The rule has asked for something that it never should, so nothing is written.
    Bug,
}

impl From<Blocked> for Stop {
    fn from(blocked: Blocked) -> Self {
        Self::Blocked(blocked)
    }
}

/// Turns a rule's result into what its object's Blocked condition should say. The result is still an error if the rule has
/// stopped for another reason, in which case the object is not to be written.
pub(super) fn blocked_or_done(flow: Flow) -> Flow<Option<Blocked>> {
    match flow {
        Ok(()) => Ok(None),
        Err(Stop::Blocked(blocked)) => Ok(Some(blocked)),
        Err(other) => Err(other),
    }
}

/// Evidence that the objects behind a decision were read from the API server just before the view was made. Only
/// [`PlanBuilder::require_fresh`] gives one, and every step that detaches, demotes, deletes, fences or powers off takes one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fresh(());

/// What a decision needs to have been read afresh.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scope<'a> {
    /// The Node, and the key's objects that concern it.
    Node(&'a NodeName),
    /// What `Node` covers, and a list of the disk's records.
    NodeAndAllRecords(&'a NodeName),
    /// The disk's known objects, and a list of its records.
    AllRecords,
    /// What `AllRecords` covers, and this PersistentVolume.
    Pv(&'a str),
    /// The record of this grant.
    Writer(&'a Writer),
    /// The VolumeSnapshot with this `namespace/name`.
    Snapshot(&'a str),
}

pub(super) struct PlanBuilder<'a> {
    now: Now,
    round: &'a Round,
    plan: Plan,
    api_read: Option<ReadExtent>,
    /// Pods ask for the key's disk, so a read that leaves them out is not enough.
    pub(super) needs_fresh_pods: bool,
}

impl<'a> PlanBuilder<'a> {
    pub(super) fn new(round: &'a Round, now: Now) -> Self {
        Self { now, round, plan: Plan::default(), api_read: None, needs_fresh_pods: false }
    }

    /// The plan. `read_set` says what a fresh read has to cover, if a rule has asked for one.
    pub(super) fn finish(mut self, read_set: impl FnOnce(ReadExtent) -> ReadSet) -> Plan {
        self.plan.requests.extend(self.api_read.map(|extent| Request::ReadApi(read_set(extent))));
        self.plan
    }

    /// The plan of a key whose rules never ask for a fresh read.
    pub(super) fn finish_without_read(self) -> Plan {
        debug_assert_eq!(self.api_read, None);
        self.plan
    }

    /// Queues a write. If an earlier rule has written the same object, this one is postponed to a later round.
    pub(super) fn write(&mut self, write: Write) {
        let is_taken = self.plan.writes.iter().any(|earlier| earlier.target() == write.target());
        if is_taken { self.plan.postponed.push(write) } else { self.plan.writes.push(write) }
    }

    /// Queues a write that outranks whatever an earlier rule has written to the same object.
    pub(super) fn write_first(&mut self, write: Write) {
        self.plan.postponed.extend(self.plan.writes.extract_if(.., |earlier| earlier.target() == write.target()));
        self.plan.writes.push(write);
    }

    pub(super) fn edit(&mut self, meta: &Meta, edit: Edit) {
        self.write(Write::edit(meta, edit));
    }

    pub(super) fn create(&mut self, object: NewObject) {
        self.write(Write::create(object));
    }

    /// Queues the patch, unless it is empty.
    pub(super) fn patch(&mut self, kind: Kind, meta: &Meta, patch: MetadataPatch) {
        if patch != MetadataPatch::default() {
            self.edit(meta, Edit::Metadata(kind, patch));
        }
    }

    /// Passes if the patch is empty. Otherwise it queues the patch, and stops the rule until that is stored.
    pub(super) fn ensure(&mut self, kind: Kind, meta: &Meta, patch: MetadataPatch) -> Flow {
        if patch == MetadataPatch::default() {
            return Ok(());
        }
        self.edit(meta, Edit::Metadata(kind, patch));
        Err(Stop::AfterWrite)
    }

    pub(super) fn remove_finalizer(&mut self, kind: Kind, meta: &Meta, finalizer: &str) {
        self.patch(kind, meta, MetadataPatch::removing_finalizer(meta, finalizer));
    }

    /// Deletes a pod without its kubelet's word.
    pub(super) fn force_delete_pod(&mut self, pod: &Meta, event: Event, _: Fresh) {
        self.write(Write::edit(pod, Edit::ForceDeletePod).with_event(event));
    }

    /// Stops a VM with all of its pods.
    pub(super) fn power_off(&mut self, query: PowerQuery, _: Fresh) {
        self.request(Request::PowerOff(query));
    }

    /// The writes that the rules have queued so far.
    pub(super) fn writes(&self) -> &[Write] {
        &self.plan.writes
    }

    pub(super) fn request(&mut self, request: Request) {
        self.plan.requests.push(request);
    }

    /// Adds an event that is published for as long as plans have it.
    pub(super) fn emit(&mut self, kind: Kind, meta: &Meta, event: Event) {
        self.plan.events.push(RecurringEvent { kind, name: meta.name.clone(), uid: meta.uid.clone(), event });
    }

    pub(super) fn emit_on_node(&mut self, node: &NodeName, event: Event) {
        self.emit(Kind::Node, &Meta::named(node, Uid::default()), event);
    }

    /// Passes only if `scope` has just been read from the API server. Otherwise it asks for that read.
    pub(super) fn require_fresh(&mut self, scope: Scope<'_>) -> Flow<Fresh> {
        let fresh = &self.round.fresh;
        let (is_read, extent) = match scope {
            Scope::Node(node) => (fresh.nodes.contains(node), ReadExtent::Known),
            Scope::NodeAndAllRecords(node) => (fresh.listed && fresh.nodes.contains(node), ReadExtent::Listed),
            Scope::AllRecords => (fresh.listed, ReadExtent::Listed),
            Scope::Pv(pv) => (fresh.listed && fresh.pvs.contains(pv), ReadExtent::Listed),
            Scope::Writer(writer) => (fresh.writers.contains(writer), ReadExtent::Known),
            Scope::Snapshot(key) => (fresh.snapshots.contains(key), ReadExtent::Known),
        };
        let is_read = is_read && (fresh.pods || !self.needs_fresh_pods);
        if is_read || !Safeguard::FreshRead.stands() { Ok(Fresh(())) } else { Err(self.read_again(extent)) }
    }

    /// Asks for a fresh read, whatever has just been read.
    pub(super) fn read_again(&mut self, extent: ReadExtent) -> Stop {
        self.api_read = self.api_read.max(Some(extent));
        Stop::AfterApiRead
    }

    /// Passes unless the API server has just refused to create one of the key's objects.
    pub(super) fn check_no_create_refused(&self) -> Flow {
        let refusal = self.round.create_refusal.as_ref();
        refusal.map_or(Ok(()), |refusal| Err(Blocked::new(Reason::VolumeUnavailable, refusal).into()))
    }

    pub(super) fn requeue_at(&mut self, time: Timestamp) {
        self.plan.requeue_at = Some(self.plan.requeue_at.map_or(time, |earlier| earlier.min(time)));
    }

    pub(super) fn requeue_after(&mut self, delay: Duration) {
        self.requeue_at(self.now.after(delay));
    }

    /// Keeps the suspicion of drift on `node`, which the cloud has not resolved.
    pub(super) fn keep_suspecting(&mut self, node: &NodeName) {
        self.plan.still_suspect.insert(node.clone());
    }

    pub(super) fn begin_failover(&mut self, _: Fresh) {
        self.plan.begins_failover = true;
    }
}
