//! Every pod on a node, in the few bytes that say where else a pod with replicas could run.
//!
//! These come from the watch alone, which has them in order, so they need none of a [`Store`](super::store::Store)'s versions.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use diskmoor_api::Role;
use diskmoor_core::{
    objects::{NodePods, PodId, PodProfile, ScheduledPod},
    view::Key,
};
use diskmoor_types::NodeName;
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::watcher::Event;

use super::Cache;

#[derive(Default)]
pub(super) struct ScheduledPods {
    by_node: BTreeMap<NodeName, NodePods>,
    /// One copy of each profile, which the pods of one template share.
    profiles: BTreeSet<Arc<PodProfile>>,
    /// How many pods have left since the profiles that no pod has were dropped.
    departures: usize,
    /// The pods that the list which is running has had so far.
    listed: Option<BTreeSet<PodId>>,
    /// The nodes with replicas on which a pod has arrived or changed, and whose replicas have not been looked at since.
    changed: BTreeSet<NodeName>,
}

impl ScheduledPods {
    pub(super) fn on(&self, node: &str) -> NodePods {
        self.by_node.get(node).cloned().unwrap_or_default()
    }

    /// Replaces the pod with this id, or with `None` removes it. Says whether that is a change.
    fn set(&mut self, node: &str, id: PodId, pod: Option<ScheduledPod>) -> bool {
        let mut pods = Vec::from_iter(self.on(node).iter().cloned());
        let old = pods.iter().position(|known| known.id == id).map(|index| pods.remove(index));
        if old == pod {
            return false;
        }
        if let Some(mut pod) = pod {
            match self.profiles.get(&pod.profile) {
                Some(known) => pod.profile = known.clone(),
                None => self.profiles.extend([pod.profile.clone()]),
            }
            pods.push(pod);
        }
        self.departures += usize::from(old.is_some());
        self.store(node, pods);
        true
    }

    fn store(&mut self, node: &str, pods: Vec<ScheduledPod>) {
        match pods.is_empty() {
            true => self.by_node.remove(node),
            false => self.by_node.insert(node.into(), NodePods::from_iter(pods)),
        };
        if self.departures > self.profiles.len() / 4 {
            self.profiles.retain(|profile| Arc::strong_count(profile) > 1);
            self.departures = 0;
        }
    }
}

impl Cache {
    pub(super) fn follow_pods(&mut self, event: &Event<Pod>) {
        match event {
            Event::Init => self.scheduled_pods.listed = Some(BTreeSet::new()),
            Event::InitApply(object) | Event::Apply(object) => self.set_pod(object, ScheduledPod::trim(object)),
            Event::Delete(object) => self.set_pod(object, None),
            Event::InitDone => {
                let listed = self.scheduled_pods.listed.take().unwrap_or_default();
                for (node, pods) in self.scheduled_pods.by_node.clone() {
                    let left = Vec::from_iter(pods.iter().filter(|pod| listed.contains(&pod.id)).cloned());
                    if left.len() < pods.len() {
                        self.scheduled_pods.departures += pods.len() - left.len();
                        self.scheduled_pods.store(&node, left);
                        self.show_pods_of(&node);
                    }
                }
            }
        }
    }

    fn set_pod(&mut self, object: &Pod, pod: Option<ScheduledPod>) {
        let node = object.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
        let Some((node, id)) = node.zip(object.metadata.uid.as_deref().map(PodId::of)) else { return };
        self.scheduled_pods.listed.iter_mut().for_each(|listed| listed.extend([id]));
        let may_displace = pod.as_ref().is_some_and(|pod| !pod.deleting);
        if self.scheduled_pods.set(node, id, pod) {
            self.show_pods_of(node);
            let has_replicas = self.node_infos.get(node).is_some_and(|info| info.spare_slots > 0);
            self.scheduled_pods.changed.extend((may_displace && has_replicas).then(|| node.into()));
        }
    }

    fn show_pods_of(&mut self, node: &str) {
        if let Some(info) = Arc::make_mut(&mut self.node_infos).get_mut(node) {
            Arc::make_mut(info).pods = self.scheduled_pods.on(node);
        }
        self.reviews.note_change();
    }

    /// The nodes on which a new pod may have left no room for the pods whose replicas are there.
    pub(crate) fn take_changed_nodes(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.scheduled_pods.changed)
    }

    /// The disks that have a replica on the node.
    pub(crate) fn replicas_on(&self, node: &str) -> Vec<Key> {
        let replicas = self.records.open_on(node).filter(|record| record.role == Role::Replica);
        replicas.filter_map(|record| self.records.key_of(&record.meta.name)).cloned().collect()
    }
}
