//! The nodes' Leases, timed by our own monotonic clock, and the objects of one node's failover.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use diskmoor_api::FenceStep;
use diskmoor_core::{
    config::FailoverConfig,
    objects::Registration,
    view::{DiskObjects, Heartbeats, Key, Liveness, Member, NodeInfos, NodeObjects, NodeState},
};
use diskmoor_types::{DiskId, NodeName};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client};
use tokio::time::Instant;

use super::{
    Cache,
    kinds::{Affected, Cached},
    nodes::NodeEntry,
    store::{Change, Store},
};

pub(super) struct Leases {
    /// Each Lease's `renewTime`.
    store: Store<Timestamp>,
    heartbeats: Heartbeats,
    start: Instant,
}

impl Leases {
    pub(super) fn new(config: FailoverConfig) -> Self {
        Self { store: Store::default(), heartbeats: Heartbeats::new(config), start: Instant::now() }
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// Notes that the Node of this name has been made, or with `exists` false, deleted.
    pub(super) fn note_node(&mut self, node: &str, exists: bool) {
        if exists {
            self.heartbeats.note_new_node(node, self.now());
        } else if self.store.get(node).is_none() {
            self.heartbeats.forget(node);
        }
    }
}

/// The nodes that run the driver's plugin.
fn members<'a>(
    nodes: &'a Store<NodeEntry>,
    registrations: &'a Store<Registration>,
    node_infos: &'a NodeInfos,
) -> impl Iterator<Item = Member<'a>> + Clone {
    let ours = nodes.iter().filter(|(name, node)| node.csi_id.is_some() || registrations.get(name).is_some());
    ours.map(|(name, node)| Member {
        name,
        zone: node_infos.get(name).map_or("", |info| &info.zone),
        fenced: node.scheduling.is_fenced(),
    })
}

impl Cache {
    /// The node whose Lease to read next, if that matters, to see whether the watch of Leases is up to date.
    pub(crate) fn lease_to_read(&self) -> Option<String> {
        self.leases.heartbeats.lease_to_read(self.leases.now()).map(Into::into)
    }

    /// Notes the API server's answer to a read of a Lease. It stays out of the store, so that the watch has to bring
    /// it.
    pub(crate) fn note_lease_read(&mut self, name: &str, lease: Option<Lease>) {
        let renew_time = lease.and_then(|lease| lease.trim(self));
        self.leases.heartbeats.note_read(name, renew_time, self.leases.now());
    }

    /// The nodes whose AzDriverNodes are marked as protected, each with its address if it has one.
    pub(crate) fn protected_nodes(&self) -> Vec<(NodeName, Option<IpAddr>)> {
        let marked = self.driver_nodes.iter().filter(|(_, driver_node)| driver_node.protected);
        marked.map(|(name, _)| (name.into(), self.nodes.get(name).and_then(|node| node.address))).collect()
    }

    pub(crate) fn note_probe(&mut self, node: &str, answered: bool) {
        if self.nodes.get(node).is_some() {
            self.leases.heartbeats.note_probe(node, answered, self.leases.now());
        }
    }

    /// The nodes that are suspect now. It also notes a mass outage, and so has to be called often.
    pub(crate) fn suspect_nodes(&mut self) -> BTreeSet<String> {
        self.leases.heartbeats.suspects(members(&self.nodes, &self.registrations, &self.node_infos), self.leases.now())
    }

    /// The disk's objects, in which a suspect node is not Ready. Kubernetes takes half a minute longer to say so.
    pub(crate) fn disk_to_steer_to(&self, id: &DiskId) -> DiskObjects {
        let mut disk = self.disk(id);
        for (name, node) in &mut disk.nodes {
            node.ready &= !self.leases.heartbeats.is_suspect(name, self.leases.now());
        }
        disk
    }

    /// The nodes whose probes have gone unanswered.
    pub(crate) fn unanswered_nodes(&self) -> BTreeSet<String> {
        self.leases.heartbeats.unanswered(self.leases.now()).cloned().collect()
    }

    pub(super) fn fenced_or_unanswered_nodes(&self) -> Vec<Key> {
        let unanswered = self.unanswered_nodes().into_iter().map(NodeName::from);
        self.fenced_by_node.keys().cloned().chain(unanswered).map(Key::Node).collect()
    }

    /// The nodes that have an unconfirmed fence, and when the latest of those began.
    pub(crate) fn unconfirmed_fences(&self) -> BTreeMap<NodeName, Timestamp> {
        let began = |node: &NodeName| {
            let records = self.fenced_by_node.get(node).iter().filter_map(|name| self.records.store.open(name));
            records.filter(|record| !record.is_cut_off()).filter_map(|it| Some(it.status.fence.as_ref()?.since.0)).max()
        };
        self.fenced_by_node.keys().filter_map(|node| Some((node.clone(), began(node)?))).collect()
    }

    /// Whether the node's record with this uid has a fence that detaches its disk.
    pub(crate) fn is_fenced_by_detach(&self, node: &str, uid: &str) -> bool {
        let mut records = self.fenced_by_node.get(node).iter().filter_map(|name| self.records.store.open(name));
        records.any(|record| record.meta.uid == uid && record.fence_step().is_some_and(FenceStep::detaches))
    }

    /// The node's key, if a failover or a maintenance of it may be due, is under way or has left something to clear up.
    pub(super) fn failover_of(&self, node: &str) -> Option<Key> {
        let marked = self
            .nodes
            .get(node)
            .is_none_or(|node| node.scheduling.is_fenced() || node.scheduling.awaits_maintenance())
            || self.driver_nodes.get(node).is_some_and(|it| !it.scheduled_events.is_empty())
            || self.leases.heartbeats.is_suspect(node, self.leases.now())
            || self.driver_nodes.get(node).is_some_and(|it| !it.fenced.is_empty() || !it.meta.finalizers.is_empty())
            || !self.fenced_by_node.get(node).is_empty();
        marked.then(|| Key::Node(node.into()))
    }

    /// The objects of one node. Its `other_fences` are left for the reconciler, which knows of those that are just beginning.
    pub(super) fn node_objects(&self, name: &NodeName) -> NodeObjects {
        let pods = self.pods_named(self.pods_by_node.get(name));
        let mut keys = self.keys_on(name);
        keys.extend(pods.iter().flat_map(|pod| &pod.claims).filter_map(|claim| self.key_of_claim(claim)).cloned());
        let node = self.nodes.get(name).zip(self.nodes.version_of(name)).map(|(entry, seen)| NodeState {
            meta: seen.into(),
            scheduling: entry.scheduling.clone(),
            boot_id: entry.boot_id.clone(),
            in_use: entry.listed.clone(),
        });
        let (heartbeats, now) = (&self.leases.heartbeats, self.leases.now());
        let liveness = Liveness {
            silence: heartbeats.silence(name, now),
            heard_ago: heartbeats.heard_ago(name, now),
            outage_stats: heartbeats.outage_stats(
                name,
                members(&self.nodes, &self.registrations, &self.node_infos),
                now,
            ),
            since_mass_outage: heartbeats.since_mass_outage(now),
            since_wider_outage: heartbeats.since_wider_outage(now),
            reachability: heartbeats.reachability(name, now),
            is_unreachable_alone: heartbeats.is_unreachable_alone(name, now),
        };
        NodeObjects {
            name: name.clone(),
            node,
            driver_node: self.driver_nodes.get(name).cloned(),
            liveness,
            other_fences: Vec::new(),
            pods,
            disks: keys.iter().filter_map(Key::disk).map(|disk| self.disk(disk)).collect(),
        }
    }
}

impl Cached for Lease {
    type Trimmed = Timestamp;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::namespaced(client, "kube-node-lease")
    }

    fn trim(self, _: &Cache) -> Option<Timestamp> {
        Some(self.spec?.renew_time?.0)
    }

    fn store(cache: &mut Cache) -> &mut Store<Timestamp> {
        &mut cache.leases.store
    }

    fn reindex(cache: &mut Cache, node: &str, (_, new): Change<Timestamp>) -> Affected {
        if new.is_none() && cache.nodes.get(node).is_none() {
            cache.leases.heartbeats.forget(node);
        }
        let now = cache.leases.now();
        let heard = new.is_some_and(|renew_time| cache.leases.heartbeats.note_lease(node, *renew_time, now));
        Vec::from_iter(cache.failover_of(node).filter(|_| heard)).into()
    }
}
