//! Any pod on a node, reduced to how it limits where other pods can run.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};

use super::{MAX_PEER_TERMS, PeerTerm, Resources, is_live, pod_terms};

/// A digest of a pod's uid. There is one for every pod of the cluster, so it is small.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodId(u64);

impl PodId {
    pub fn of(uid: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        uid.hash(&mut hasher);
        Self(hasher.finish())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScheduledPod {
    pub id: PodId,
    pub deleting: bool,
    /// One of the pod's anti-affinities reaches beyond its own node.
    repels_widely: bool,
    pub profile: Arc<PodProfile>,
}

/// The pods on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePods {
    /// Those that repel widely come first.
    pods: Arc<[ScheduledPod]>,
    wide_repellers: usize,
}

impl NodePods {
    /// The pods that every placement has to consider, whichever node it asks about. Most nodes have none.
    pub fn wide_repellers(&self) -> &[ScheduledPod] {
        &self.pods[..self.wide_repellers]
    }
}

impl Deref for NodePods {
    type Target = [ScheduledPod];

    fn deref(&self) -> &[ScheduledPod] {
        &self.pods
    }
}

impl FromIterator<ScheduledPod> for NodePods {
    fn from_iter<I: IntoIterator<Item = ScheduledPod>>(pods: I) -> Self {
        let mut pods = Vec::from_iter(pods);
        pods.sort_by_key(|pod| !pod.repels_widely);
        Self { wide_repellers: pods.partition_point(|pod| pod.repels_widely), pods: pods.into() }
    }
}

/// What the pods of one template have in common, as far as the scheduler weighs it for other pods.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodProfile {
    pub namespace: Box<str>,
    /// The labels, each as `key=value,`. No label has either of those signs.
    labels: Box<str>,
    pub requests: Resources,
    pub priority: i32,
    pub of_daemon_set: bool,
    /// The required anti-affinities to other pods, as far as they are within the limits.
    pub anti_affinity: Box<[PeerTerm]>,
}

impl ScheduledPod {
    pub fn new(id: PodId, deleting: bool, profile: Arc<PodProfile>) -> Self {
        let repels_widely = profile.anti_affinity.iter().any(|term| !term.is_by_host());
        Self { id, deleting, repels_widely, profile }
    }

    /// `None` for a pod that has ended.
    pub fn trim(object: &core::Pod) -> Option<Self> {
        let id = PodId::of(object.metadata.uid.as_deref().filter(|_| is_live(object))?);
        Some(Self::new(id, object.metadata.deletion_timestamp.is_some(), PodProfile::of(object)?.into()))
    }
}

impl PodProfile {
    pub(super) fn of(object: &core::Pod) -> Option<Self> {
        let (metadata, spec) = (&object.metadata, object.spec.as_ref()?);
        let labels = metadata.labels.iter().flatten().flat_map(|(key, value)| [key, "=", value, ","]);
        let anti_affinity = pod_terms::anti_affinity(object).take(MAX_PEER_TERMS).filter(PeerTerm::is_within_limits);
        Some(Self {
            namespace: metadata.namespace.as_deref().unwrap_or_default().into(),
            labels: labels.collect::<String>().into(),
            requests: Resources::requested_by(spec),
            priority: spec.priority.unwrap_or_default(),
            of_daemon_set: metadata.owner_references.iter().flatten().any(|owner| owner.kind == "DaemonSet"),
            anti_affinity: anti_affinity.collect(),
        })
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.split(',').find_map(|label| label.strip_prefix(key)?.strip_prefix('='))
    }
}
