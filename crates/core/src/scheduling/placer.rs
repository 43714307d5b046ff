//! Which nodes can have a disk's replicas, and which of those are best.

use std::{cmp::Reverse, collections::BTreeSet};

use jiff::Timestamp;
use sha2::{Digest, Sha256};

use super::{FilterReason, Neighbours, NodeFilter};
use crate::{
    objects::{AzAttachment, Pod},
    view::{DiskObjects, NodeInfo, SetMember, Sibling, options::ReplicaRequest},
};

/// Filters and ranks nodes for one disk's replicas.
pub struct Placer<'a> {
    disk: &'a DiskObjects,
    request: &'a ReplicaRequest,
    primary: &'a str,
    /// The pod on the Primary's node.
    pod: Option<&'a Pod>,
    node_filter: NodeFilter<'a>,
    /// The pod's other disk whose nodes this one follows.
    leader: Option<&'a Sibling>,
    now: Timestamp,
    /// Whether a replica may stay on a node whose plugin is not registered.
    pub awaits_plugins: bool,
}

impl<'a> Placer<'a> {
    pub fn new(
        disk: &'a DiskObjects,
        request: &'a ReplicaRequest,
        primary: &'a str,
        pod: Option<&'a Pod>,
        now: Timestamp,
    ) -> Self {
        let pvs = disk.pvs.iter().chain(disk.siblings.iter().flat_map(|sibling| &sibling.pvs));
        let node_filter = NodeFilter::new(pod, pvs.map(AsRef::as_ref), &disk.node_infos, Neighbours::Stay);
        // The disk that wants most replicas leads, so that its nodes are enough for all the others.
        let room = disk.max_shares().map_or(u32::MAX, |shares| shares.saturating_sub(1));
        let own = (request.count(Some(primary)).min(room), Reverse(disk.name()));
        let rank = |sibling: &Sibling| (sibling.wanted, Reverse(sibling.claim.clone()));
        let leader = disk.siblings.iter().max_by_key(|sibling| rank(sibling));
        let leader = leader.filter(|leader| rank(leader) > own && leader.nodes.contains(primary));
        Self { disk, request, primary, pod, node_filter, leader, now, awaits_plugins: false }
    }

    fn filter(&self, name: &str, info: &NodeInfo) -> Option<FilterReason> {
        let chosen = self.request.nodes.as_ref().is_none_or(|nodes| nodes.contains(name))
            && self.request.selector.as_ref().is_none_or(|it| it.matches_in_any_case(&info.scheduling.labels));
        if chosen { self.node_filter.check(name, info) } else { Some(FilterReason::NotChosen) }
    }

    /// What speaks against keeping a replica on the node. For the disk that the others follow, so does a node to which one of
    /// them cannot follow.
    pub fn filter_kept(&self, name: &str) -> Option<FilterReason> {
        let info = self.disk.node_infos.get(name)?;
        let own = self.filter(name, info).filter(|reason| match reason {
            FilterReason::Tainted => !info.scheduling.is_drilled(),
            FilterReason::NoPlugin => !self.awaits_plugins,
            _ => true,
        });
        let is_apart = |sibling: &&Sibling| {
            let shared = sibling.nodes.iter().filter(|it| **it != *self.primary && self.disk.record_on(it).is_some());
            shared.count() < sibling.wanted as usize
        };
        let to_come = Vec::from_iter(self.absent_siblings(name).filter(is_apart));
        own.or_else(|| {
            self.lack_of_room(name, info, &to_come, 0).filter(|_| self.leader.is_none() && !to_come.is_empty())
        })
    }

    /// What speaks against a new replica on the node, which needs room for the pod's other replicas too.
    pub fn filter_new(&self, name: &str, info: &NodeInfo) -> Option<FilterReason> {
        let avoided = self.disk.replicas().and_then(|replicas| replicas.avoided.get(name));
        self.filter(name, info)
            .or_else(|| self.lack_of_room(name, info, &Vec::from_iter(self.absent_siblings(name)), 1))
            .or(avoided.is_some_and(|until| self.now < until.0).then_some(FilterReason::Avoided))
    }

    fn absent_siblings(&self, name: &str) -> impl Iterator<Item = &'a Sibling> {
        self.disk.siblings.iter().filter(move |sibling| sibling.wanted > 0 && !sibling.nodes.contains(name))
    }

    /// Why the node cannot take the replicas of `siblings`, and `own` of this disk.
    fn lack_of_room(&self, name: &str, info: &NodeInfo, siblings: &[&Sibling], own: usize) -> Option<FilterReason> {
        let avoids = |sibling: &&Sibling| sibling.avoided.get(name).is_some_and(|until| self.now < until.0);
        let checks = [
            (info.faulty, FilterReason::Faulty),
            (info.free_slots.is_some_and(|free| free < siblings.len() + own), FilterReason::NoSlot),
            (siblings.iter().any(avoids), FilterReason::Avoided),
        ];
        checks.into_iter().find_map(|(fails, reason)| fails.then_some(reason))
    }

    /// Whether no other node could be a better place for the replica that is on this one.
    pub fn is_well_placed(&self, name: &str) -> bool {
        self.merit(name, true) >= (true, self.leader.map(|_| true), true, Reverse(0))
    }

    /// Whether another pod of the same set has a replica on the node.
    pub fn is_crowded(&self, name: &str) -> bool {
        self.members_with_replica_on(name).next().is_some()
    }

    fn members_with_replica_on(&self, name: &str) -> impl Iterator<Item = &'a SetMember> {
        self.disk.set_members.iter().filter(move |member| member.replica_nodes.contains(name))
    }

    /// What is worth moving a replica for, most important first: the pod could run there, the disk that this one follows is
    /// there, no autoscaler is about to remove the node, and few of the set's other replicas are there.
    fn merit(&self, name: &str, is_kept: bool) -> (bool, Option<bool>, bool, Reverse<usize>) {
        // A disk that follows another moves only with it.
        let follows = is_kept && self.leader.is_some();
        let is_going = self.disk.node_infos.get(name).is_some_and(|info| info.scheduling.is_deletion_candidate());
        // Of the pods whose replicas share a node, only the last by name moves, so that they do not all move together.
        let own_name = self.pod.map_or("", |pod| &pod.meta.name);
        let waits = is_kept && self.members_with_replica_on(name).any(|member| member.name.as_str() > own_name);
        (
            !is_kept || self.filter_kept(name).is_none(),
            self.leader.map(|leader| leader.nodes.contains(name)),
            follows || !is_going,
            Reverse(if follows || waits { 0 } else { self.members_with_replica_on(name).count() }),
        )
    }

    /// The `count` best nodes for replicas, among those of the `kept` ones and the `candidates`. `taken` are the other nodes
    /// that have the disk.
    ///
    /// Among nodes of equal merit, a replica stays where it is, and of two the one beside the pod's other disks stays. A
    /// new one goes beside the pod's other disks, else to the
    /// emptiest zone, else away from the set's other pods. Ties go by a digest that all of the pod's disks share, so that they
    /// choose alike and different pods do not.
    pub fn choose<'n>(
        &self,
        count: usize,
        kept: &[&'n AzAttachment],
        candidates: &BTreeSet<&'n str>,
        mut taken: Vec<&'n str>,
    ) -> Vec<&'n str> {
        let zone = |name: &str| self.disk.node_infos.get(name).map(|info| &info.zone);
        let seed = self.pod.and_then(|pod| pod.claims.first().cloned()).unwrap_or_else(|| self.disk.id.to_string());
        let staying = kept.iter().filter(|record| !self.filter_kept(&record.node).is_some_and(FilterReason::lasts));
        let mut pool = Vec::from_iter(staying.map(|record| record.node.as_str()).chain(candidates.iter().copied()));
        let already = taken.len();
        while taken.len() < already + count {
            let best = pool.iter().copied().max_by_key(|name| {
                let record = kept.iter().find(|record| record.node == *name);
                let members = self.disk.set_members.iter().filter(|member| member.node == *name).count();
                (
                    self.merit(name, record.is_some()),
                    record.is_some(),
                    self.disk.siblings.iter().filter(|sibling| sibling.nodes.contains(*name)).count(),
                    record.is_some_and(|record| record.status.usable_as().is_some()),
                    Reverse(taken.iter().filter(|other| zone(other) == zone(name)).count()),
                    Reverse(members),
                    // Members that have only each other's nodes each take the next by name, and so all get different ones.
                    (members > 0).then_some(Reverse((*name < self.primary, *name))),
                    Sha256::new().chain_update(&seed).chain_update(name).finalize(),
                )
            });
            let Some(best) = best else { break };
            pool.retain(|name| *name != best);
            taken.push(best);
        }
        taken.split_off(already)
    }
}
