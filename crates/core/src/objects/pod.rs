//! A scheduled pod that has claims, reduced to its volumes and to where else it could run.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc};

use diskmoor_types::{Attributes, NodeName, Uid, is_object_name};
use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{self as core, PodAffinityTerm, Taint, Toleration},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use serde::{Deserialize, Serialize};

use super::{Meta, Pv, in_tree};
use crate::selector::{NodeTerms, Selector};

/// How many required terms about other pods are followed, and how many namespaces of each. Each takes a list of pods.
pub const MAX_PEER_TERMS: usize = 8;
/// How many pods the lists for one pod's terms may have in all.
pub const MAX_PEERS: usize = 5000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    /// The pod's metadata without its version, so that a change of status alone is no change.
    pub meta: Meta,
    pub node: NodeName,
    /// A controller owns the pod, and would replace it.
    pub has_controller: bool,
    /// The pod's claims, as `namespace/name`, sorted.
    pub claims: Vec<String>,
    /// The claims that no container can write to.
    pub read_only_claims: Vec<String>,
    /// A volume that is a block device written into the pod itself, which no claim stands for.
    pub inline_disk: Option<String>,
    /// A volume written into the pod itself that other nodes may share, and that a container can write to.
    pub inline_share: Option<String>,
    pub node_selector: Selector,
    pub node_terms: Option<NodeTerms>,
    #[serde(with = "super::as_json")]
    pub tolerations: Vec<Toleration>,
    /// The required affinities and anti-affinities to other pods. Empty if there are too many.
    pub peer_terms: Vec<PeerTerm>,
    pub too_many_peer_terms: bool,
}

/// A required affinity or anti-affinity to other pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerTerm {
    pub anti: bool,
    #[serde(with = "super::as_json")]
    pub selector: LabelSelector,
    /// The namespaces that the term covers. `None` is every namespace, which also stands in for a namespace selector.
    pub namespaces: Option<Vec<String>>,
    pub topology_key: String,
    pub matches_own_pod: bool,
}

/// Where the pods that a pod's terms select were found.
#[derive(Clone, Debug, PartialEq)]
pub struct Peers {
    /// The pod whose terms these are. It is not among its own peers.
    pub pod: Uid,
    pub read_at: Timestamp,
    /// For each term, the nodes of the pods that it selects.
    pub nodes: Vec<BTreeSet<String>>,
    /// The terms select more than [`MAX_PEERS`] pods, so `nodes` is incomplete.
    pub too_many: bool,
}

impl Pod {
    pub fn trim(object: core::Pod) -> Option<Self> {
        let live = is_live(&object);
        let (metadata, spec) = (object.metadata, object.spec.filter(|_| live)?);
        let (namespace, name) = (metadata.namespace.as_deref()?, metadata.name.as_deref()?);
        let claim_of = |volume: &core::Volume| match &volume.persistent_volume_claim {
            Some(source) => Some(format!("{namespace}/{}", source.claim_name)),
            None => volume.ephemeral.as_ref().map(|_| format!("{namespace}/{name}-{}", volume.name)),
        };
        let volumes = spec.volumes.as_deref().unwrap_or_default();
        let claims: BTreeSet<String> = volumes.iter().filter_map(claim_of).collect();
        let node = spec.node_name.clone().filter(|_| !claims.is_empty())?;
        let mounted_read_only = mounted_read_only(&spec);
        let writable =
            || volumes.iter().filter(|it| !is_read_only(it) && !mounted_read_only.contains(it.name.as_str()));
        let read_only_claims = claims.difference(&writable().filter_map(claim_of).collect()).cloned().collect();
        let inline_share = writable().find(|volume| is_inline_share(volume)).map(|volume| volume.name.clone());
        let inline_disk = volumes.iter().find(|volume| is_inline_disk(volume)).map(|volume| volume.name.clone());

        let affinity = spec.affinity.unwrap_or_default();
        let near = affinity.pod_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
        let apart = affinity.pod_anti_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
        let terms = near.into_iter().flatten().map(|term| (term, false));
        let terms = terms.chain(apart.into_iter().flatten().map(|term| (term, true)));
        let labels = metadata.labels.clone().unwrap_or_default();
        let node_terms = affinity.node_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution);
        let terms = terms.filter_map(|(term, anti)| peer_term(term, anti, namespace, &labels));
        let terms: Vec<PeerTerm> = terms.take(MAX_PEER_TERMS + 1).collect();
        let mut lengths = terms.iter().filter_map(|term| term.namespaces.as_ref()).map(Vec::len).chain([terms.len()]);
        let too_many_peer_terms = lengths.any(|length| length > MAX_PEER_TERMS);
        Some(Self {
            meta: Meta { version: String::new(), ..Meta::of_namespaced(&metadata) },
            node: node.into(),
            has_controller: metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true)),
            claims: Vec::from_iter(claims),
            read_only_claims,
            inline_disk,
            inline_share,
            node_selector: Selector::of_labels(spec.node_selector.unwrap_or_default()),
            node_terms: node_terms.map(NodeTerms::of),
            tolerations: spec.tolerations.unwrap_or_default(),
            peer_terms: if too_many_peer_terms { Vec::new() } else { terms },
            too_many_peer_terms,
        })
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        let is = |field: &Option<String>, value: &str| field.as_deref().is_none_or(|it| it.is_empty() || it == value);
        self.tolerations.iter().any(|it| {
            let any_value = it.operator.as_deref() == Some("Exists");
            is(&it.effect, &taint.effect)
                && is(&it.key, &taint.key)
                && (any_value || it.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default())
        })
    }
}

/// Whether the pod keeps its volumes on its node. One that has ended, or has been force-deleted, does not.
pub fn is_live(pod: &core::Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    !matches!(phase, Some("Succeeded" | "Failed")) && pod.metadata.deletion_grace_period_seconds != Some(0)
}

fn peer_term(term: PodAffinityTerm, anti: bool, namespace: &str, labels: &Attributes) -> Option<PeerTerm> {
    let selector = term.label_selector?;
    let mut listed = term.namespaces.filter(|listed| !listed.is_empty()).unwrap_or_else(|| vec![namespace.into()]);
    listed.retain(|name| is_object_name(name));
    Some(PeerTerm {
        anti,
        matches_own_pod: Selector::of(selector.clone()).matches(labels),
        selector,
        namespaces: term.namespace_selector.is_none().then_some(listed),
        topology_key: term.topology_key,
    })
}

/// The names of the volumes that containers mount, and only ever read-only.
fn mounted_read_only(spec: &core::PodSpec) -> BTreeSet<&str> {
    let lasting = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let ephemeral = spec.ephemeral_containers.iter().flatten().map(|it| (&it.volume_mounts, &it.volume_devices));
    let (mut read, mut written) = (BTreeSet::new(), BTreeSet::new());
    for (mounts, devices) in lasting.map(|it| (&it.volume_mounts, &it.volume_devices)).chain(ephemeral) {
        for mount in mounts.iter().flatten() {
            let names = if mount.read_only == Some(true) { &mut read } else { &mut written };
            names.insert(mount.name.as_str());
        }
        written.extend(devices.iter().flatten().map(|device| device.name.as_str()));
    }
    &read - &written
}

fn is_read_only(volume: &core::Volume) -> bool {
    let flags = [
        volume.persistent_volume_claim.as_ref().and_then(|it| it.read_only),
        volume.azure_file.as_ref().and_then(|it| it.read_only),
        volume.cephfs.as_ref().and_then(|it| it.read_only),
        volume.csi.as_ref().and_then(|it| it.read_only),
        volume.glusterfs.as_ref().and_then(|it| it.read_only),
        volume.nfs.as_ref().and_then(|it| it.read_only),
    ];
    flags.contains(&Some(true))
}

/// Whether other nodes may share the volume. Nothing tells whether an inline CSI volume is local, so it counts.
fn is_inline_share(volume: &core::Volume) -> bool {
    let core::Volume { azure_file, cephfs, csi, glusterfs, nfs, .. } = volume;
    azure_file.is_some() || cephfs.is_some() || csi.is_some() || glusterfs.is_some() || nfs.is_some()
}

fn is_inline_disk(volume: &core::Volume) -> bool {
    let kinds = [
        volume.azure_disk.is_some(),
        volume.aws_elastic_block_store.is_some(),
        volume.cinder.is_some(),
        volume.fc.is_some(),
        volume.flex_volume.is_some(),
        volume.gce_persistent_disk.is_some(),
        volume.iscsi.is_some(),
        volume.portworx_volume.is_some(),
        volume.rbd.is_some(),
        volume.vsphere_volume.is_some(),
    ];
    kinds.contains(&true)
}

/// Whether a pod that has not started wants a disk: through one of its PersistentVolumes, or inline.
pub fn awaits_disk(pod: &core::Pod, pvs: &[Arc<Pv>], is_its_handle: impl Fn(&str) -> bool) -> bool {
    let pod_name = pod.metadata.name.as_deref().unwrap_or_default();
    let is_its_claim = |claim: &str| {
        let mut claims = pvs.iter().filter_map(|pv| pv.claim.as_ref());
        claims.any(|it| pod.metadata.namespace.as_ref() == Some(&it.namespace) && it.name == claim)
    };
    let mut volumes = pod.spec.iter().filter_map(|spec| spec.volumes.as_ref()).flatten();
    pod.metadata.deletion_timestamp.is_none()
        && volumes.any(|volume| match (&volume.persistent_volume_claim, in_tree::inline_handle(volume)) {
            (Some(source), _) => is_its_claim(&source.claim_name),
            (_, Some(handle)) => is_its_handle(handle),
            _ => volume.ephemeral.is_some() && is_its_claim(&format!("{pod_name}-{}", volume.name)),
        })
}
