//! Reads, fresh from the API server, all that a handback is judged by.

use std::collections::{BTreeMap, BTreeSet};

use diskmoor_api::{AzDriverNode, AzVolume, AzVolumeAttachment, keys};
use diskmoor_core::objects::{
    self, AzAttachment, DriverNode, Meta, NodeFields, Pv, SnapshotContent, snapshot_api::VolumeSnapshotContent,
};
use diskmoor_types::NodeName;
use k8s_openapi::api::{
    core::v1::{Node, PersistentVolume, Taint},
    storage::v1::{CSIDriver, StorageClass, VolumeAttachment},
};
use kube::ResourceExt;

use crate::cluster::{Cluster, Failure, Query};

#[derive(Default)]
pub(super) struct ClusterState {
    pub(super) driver: String,
    /// The CSIDriver, if it has `attachRequired: false`.
    pub(super) direct_driver: Option<CSIDriver>,
    pub(super) records: Vec<AzAttachment>,
    pub(super) volumes: Vec<objects::AzVolume>,
    pub(super) reports: Vec<DriverNode>,
    /// The VolumeAttachments, by node.
    pub(super) attachments: BTreeMap<NodeName, Vec<objects::VolumeAttachment>>,
    /// Each PersistentVolume's handle.
    pub(super) pvs: BTreeMap<String, String>,
    /// Each disk's claim as `namespace/name`, by the disk's handle in lower case.
    pub(super) claims: BTreeMap<String, String>,
    /// The Azure disks, in lower case, that upstream would attach with a host cache.
    pub(super) cached: BTreeSet<String>,
    pub(super) hosts: BTreeMap<String, NodeFacts>,
    pub(super) snapshots: Vec<SnapshotContent>,
    /// StorageClasses with a parameter that upstream's V1 refuses.
    pub(super) v2_classes: Vec<String>,
    /// Who leads upstream's V2, whose finalizers have the same names as ours.
    pub(super) v2_leader: Option<String>,
    /// The pods of upstream's controller whose driver has run since before our leader's term, as `namespace/name`.
    pub(super) stale_controllers: Vec<String>,
    /// Why each object that could not be read could not.
    pub(super) unreadable: Vec<String>,
}

/// What a handback needs of a Node.
#[derive(Default)]
pub(super) struct NodeFacts {
    pub(super) meta: Meta,
    pub(super) boot_id: String,
    pub(super) taints: Vec<Taint>,
    /// Handles, in lower case.
    pub(super) in_use: BTreeSet<String>,
}

impl ClusterState {
    /// Reads the cluster. Nothing is optional here: what may not be read cannot be shown to be safe.
    pub(super) async fn take(cluster: &Cluster, driver: &str, namespace: &str) -> Result<Self, Failure> {
        let (all, own) = (Query::default, || Query::within(namespace));
        let mut cached = BTreeSet::new();
        let pv = |it: PersistentVolume| {
            let pv = Pv::trim(it, driver)?;
            let is_uncached = |(key, value): (&String, &String)| {
                key.eq_ignore_ascii_case("cachingMode") && value.eq_ignore_ascii_case("None")
            };
            if driver == keys::AZURE_DRIVER && !pv.source.attributes.iter().any(is_uncached) {
                cached.insert(pv.source.handle.to_lowercase());
            }
            Some((pv.meta.name, pv.source.handle, pv.claim.filter(|_| !pv.released).map(|claim| claim.key())))
        };
        let snapshots = async {
            match cluster.gather(all(), |it: VolumeSnapshotContent| SnapshotContent::trim(it, driver)).await {
                Err(Failure::NotFound(_)) => Ok(Vec::new()),
                listed => listed,
            }
        };
        let (records, volumes, reports, attachments, pvs, hosts, snapshots, v2_classes) = tokio::try_join!(
            cluster.gather(own(), |it: AzVolumeAttachment| AzAttachment::trim(it, driver)),
            cluster.gather(own(), |it: AzVolume| objects::AzVolume::trim(it, driver)),
            cluster.gather(own(), |it: AzDriverNode| Some(DriverNode::trim(it))),
            cluster.gather(all(), |it: VolumeAttachment| objects::VolumeAttachment::trim(it, driver)),
            cluster.gather(all(), pv),
            cluster.gather(all(), |it: Node| Some((it.name_any(), host(it, driver)))),
            snapshots,
            cluster.gather(all(), |it: StorageClass| is_for_v2(&it, driver).then(|| it.name_any())),
        )?;
        let mut by_node: BTreeMap<NodeName, Vec<objects::VolumeAttachment>> = BTreeMap::new();
        for attachment in attachments {
            by_node.entry(attachment.node.clone()).or_default().push(attachment);
        }
        let csi_driver = cluster.get::<CSIDriver>(None, driver).await?;
        Ok(Self {
            driver: driver.into(),
            direct_driver: csi_driver.filter(|it| it.spec.attach_required == Some(false)),
            attachments: by_node,
            claims: pvs.iter().filter_map(|(_, handle, claim)| Some((handle.to_lowercase(), claim.clone()?))).collect(),
            pvs: pvs.into_iter().map(|(name, handle, _)| (name, handle)).collect(),
            hosts: hosts.into_iter().collect(),
            unreadable: cluster.take_notes(),
            cached,
            records,
            volumes,
            reports,
            snapshots,
            v2_classes,
            v2_leader: None,
            stale_controllers: Vec::new(),
        })
    }

    pub(super) fn claim_of(&self, handle: &str) -> Option<&String> {
        self.claims.get(&handle.to_lowercase())
    }

    fn handle_of<'a>(&'a self, attachment: &'a objects::VolumeAttachment) -> Option<&'a String> {
        let inline = attachment.inline.as_ref().map(|source| &source.handle);
        attachment.handle.as_ref().or(inline).or_else(|| self.pvs.get(attachment.pv.as_deref()?))
    }

    /// The VolumeAttachments of the record's disk on its node.
    pub(super) fn attachments_of<'a>(
        &'a self,
        record: &'a AzAttachment,
    ) -> impl Iterator<Item = &'a objects::VolumeAttachment> {
        self.attachments.get(&record.node).into_iter().flatten().filter(|attachment| {
            self.handle_of(attachment).is_some_and(|handle| handle.eq_ignore_ascii_case(&record.handle))
                || record.status.annotation.get(keys::VOLUME_ATTACHMENT) == Some(&attachment.meta.name)
        })
    }

    /// The disks that the upstream driver may be asked to attach, in lower case.
    pub(super) fn known_to_kubernetes(&self) -> BTreeSet<String> {
        let attached = self.attachments.values().flatten().filter_map(|attachment| self.handle_of(attachment));
        self.pvs.values().chain(attached).map(|handle| handle.to_lowercase()).collect()
    }

    pub(super) fn is_in_use(&self, record: &AzAttachment) -> bool {
        self.hosts.get(record.node.as_str()).is_some_and(|host| host.in_use.contains(&record.handle.to_lowercase()))
    }
}

fn host(node: Node, driver: &str) -> NodeFacts {
    let fields = NodeFields::of(&node, driver);
    NodeFacts {
        meta: Meta::of(&node.metadata),
        boot_id: fields.boot_id,
        taints: node.spec.and_then(|spec| spec.taints).unwrap_or_default(),
        in_use: fields.in_use.into_iter().filter_map(|(_, handle)| Some(handle?.to_lowercase())).collect(),
    }
}

fn is_for_v2(class: &StorageClass, driver: &str) -> bool {
    let mut parameters = class.parameters.iter().flatten();
    class.provisioner == driver && parameters.any(|(key, _)| key.eq_ignore_ascii_case("maxMountReplicaCount"))
}
