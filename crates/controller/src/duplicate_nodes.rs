//! Tells the operator of Nodes that name the same VM.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use diskmoor_core::{
    ids::VmId,
    step::{Kind, Notice, Remark},
    wait::Reason,
};
use tokio::time::Instant;

use crate::{context::Context, write};

/// Events expire after an hour, so one that still holds is published again this often.
const REMINDER: Duration = Duration::from_secs(1200);

/// When each Node last got its event, by the Node, its VM and the other Node.
#[derive(Default)]
pub(crate) struct DuplicateNodes(BTreeMap<(String, VmId, String), Instant>);

impl DuplicateNodes {
    pub(crate) fn report(&mut self, context: &Arc<Context>) {
        let found = context.cache.read().duplicate_nodes();
        self.0.retain(|pair, told| found.contains(pair) && told.elapsed() < REMINDER);
        for pair in found {
            self.0.entry(pair).or_insert_with_key(|(node, vm, other)| {
                let message = format!(
                    "Nodes {node} and {other} both name VM {vm} in spec.providerID, so no dangling disk is detached from \
                     that VM. Delete the Node that is stale."
                );
                let notice = Notice { warning: true, reason: Reason::DuplicateNode.name(), message };
                write::publish(context, Remark { kind: Kind::Node, name: node.clone(), uid: String::new(), notice });
                Instant::now()
            });
        }
    }
}
