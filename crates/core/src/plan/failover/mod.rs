//! Failover, which is decided for a whole node: detect, taint, revoke, fence, release, and take the node back.
//!
//! Each step is stored before the next is taken: the taint on the Node, the list of fenced disks in its AzDriverNode,
//! and `status.fence` in each record. Detaching and moving the right to write remain the disk's own plan's work.

mod begin;
mod blockers;
mod confirm;
mod power;
mod release;

use std::{cell::Cell, time::Duration};

use diskmoor_api::Fence;

use super::Planner;
use crate::{
    ids::DiskId,
    pod::Pod,
    step::Kind,
    view::{Meta, Record, Subject, View},
    vigil::Vigil,
    wishes,
};

/// How often to look at a failover that waits for other nodes.
const POLL: Duration = Duration::from_secs(1);
/// How often to look at one that waits for an operator or for Kubernetes. That can take reads from the API server.
const SLOW_POLL: Duration = Duration::from_secs(10);
/// A fence that takes longer than this is reported even if nothing has failed, and other nodes stop waiting for it.
const PATIENCE: Duration = Duration::from_secs(20);

/// One node, and the single-node disks that a failover of it concerns.
struct Scene<'a> {
    node: &'a str,
    vigil: &'a Vigil,
    stakes: Vec<Stake<'a>>,
    /// It is sending heartbeats.
    alive: bool,
    /// It is known not to be. While the controller is not current, a node is neither alive nor silent.
    silent: bool,
    /// This plan has already seen to the next reading of the VM's power.
    polls_power: Cell<bool>,
}

#[derive(Clone)]
struct Stake<'a> {
    view: &'a View,
    record: Option<&'a Record>,
    /// The claim's key, or the disk's name if it has none.
    name: String,
    claimed: bool,
    /// A pod names the disk itself. Such pods are not known, so the disk cannot be shown to be free of them.
    inline: bool,
    opted_in: bool,
}

impl<'a> Stake<'a> {
    fn fence(&self) -> Option<&'a Fence> {
        self.record?.status.fence.as_ref()
    }

    fn is_used_by(&self, pod: &Pod) -> bool {
        self.view.claims().any(|claim| pod.claims.contains(&claim.key()))
    }

    fn is_confirmed(&self) -> bool {
        self.record.is_some_and(Record::is_fenced_off)
    }

    fn is_disk(&self, disk: &DiskId) -> bool {
        matches!(&self.view.subject, Subject::Disk(own) if own == disk)
    }
}

impl<'a> Scene<'a> {
    fn fenced(&self) -> impl Iterator<Item = (&Stake<'a>, &'a Record, &'a Fence)> {
        self.stakes.iter().filter_map(|stake| Some((stake, stake.record?, stake.fence()?)))
    }

    /// Whether a fence has been begun for this pod.
    fn is_doomed(&self, pod: &Pod) -> bool {
        self.fenced().any(|(_, _, fence)| fence.pods.contains(&pod.meta.uid))
    }
}

impl<'a> Planner<'a> {
    pub(super) fn plan_failover(&mut self, node: &'a str, vigil: &'a Vigil) {
        let stakes = vigil.disks.iter().filter(|view| !view.is_multi_node()).map(|view| Stake {
            view,
            record: view.record_on(node),
            name: view.claim().map_or_else(|| view.subject.to_string(), |claim| claim.key()),
            claimed: view.is_claimed(node),
            inline: view.attachments_on(node).any(|attachment| attachment.inline.is_some()),
            opted_in: wishes::failover(view) == Ok(true),
        });
        let suspect_after = self.policy.failover.suspect_after();
        let alive = vigil.heard_ago.is_some_and(|ago| ago < suspect_after);
        let silent = !alive && vigil.silence.is_none_or(|silence| silence >= suspect_after);
        let scene = Scene { node, vigil, stakes: stakes.collect(), alive, silent, polls_power: Cell::new(false) };

        // A pod's disks are all revoked before any is fenced.
        let unfinished = self.finish_revoking(&scene);
        if !unfinished {
            self.confirm(&scene);
            self.release(&scene);
        }
        if scene.fenced().next().is_some() {
            self.wake_at(self.after(SLOW_POLL));
        }
        let beginning = unfinished || self.begin(&scene).is_err();
        if !beginning {
            self.readmit(&scene);
        }
    }

    /// The planner of one of the node's disks, to read what it would decide. Its steps are not taken.
    fn for_disk(&self, view: &'a View) -> Self {
        Self::new(view, self.policy, self.now)
    }

    /// An event on the Node and on each of `pods`.
    fn announce(&mut self, scene: &Scene<'a>, pods: &[&Pod], reason: &'static str, message: &str) {
        let node = Meta { name: scene.node.into(), ..Meta::default() };
        self.remark(Kind::Node, &node, true, reason, message.into());
        pods.iter().for_each(|pod| self.remark(Kind::Pod, &pod.meta, true, reason, message.into()));
    }

    fn pods_using(&self, stakes: &[&Stake<'a>]) -> Vec<&'a Pod> {
        let pods = self.view.pods.iter().map(AsRef::as_ref);
        pods.filter(|pod| stakes.iter().any(|stake| stake.is_used_by(pod))).collect()
    }
}
