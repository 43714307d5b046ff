//! Reduces Kubernetes objects to the fields that decisions use. Another driver's object gives `None`.

use std::sync::Arc;

use diskmoor_api::{
    AzDriverNode, AzVolume, AzVolumeAttachment, AzVolumeSpec, AzVolumeStatus, ContentSource, Role, keys,
};
use k8s_openapi::{
    api::{
        core::v1::{self as core, PersistentVolume, PersistentVolumeSpec},
        storage::v1::{CSINode, VolumeAttachment},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

use crate::{
    call::Publication,
    ids::DiskId,
    in_tree, names,
    order::{Order, Original, state},
    quantity,
    selector::NodeTerms,
    usage::{SecretRef, SecretRefs, Usage},
    view::{Attachment, Attributes, ClaimRef, Fate, Meta, Origin, Placed, Pv, Record, Report, Source, Volume},
    wishes,
};

const SINGLE_NODE_SINGLE_WRITER: i32 = 6;
pub(crate) const SINGLE_NODE_MULTI_WRITER: i32 = 7;
const MULTI_NODE_READER: i32 = 3;
const MULTI_NODE_MULTI_WRITER: i32 = 5;

/// Annotations that stay in the metadata. In the older layout, the driver's others were there too.
const METADATA_KEYS: [&str; 5] =
    ["volume-attach-request", "apiversion", "request-id", "request-starttime", "requester-name"];

/// Two kernels that mount one ordinary filesystem corrupt it, so only raw block volumes are ever multi-node.
pub fn is_multi_node(access_mode: i32, block: bool) -> bool {
    block && matches!(access_mode, MULTI_NODE_READER | MULTI_NODE_MULTI_WRITER)
}

/// The CSI number of a Kubernetes access mode.
pub(crate) fn access_mode(mode: &str) -> i32 {
    match mode {
        "ReadWriteMany" => MULTI_NODE_MULTI_WRITER,
        "ReadOnlyMany" => MULTI_NODE_READER,
        "ReadWriteOncePod" => SINGLE_NODE_SINGLE_WRITER,
        _ => SINGLE_NODE_MULTI_WRITER,
    }
}

pub fn meta(object: &ObjectMeta) -> Meta {
    Meta {
        name: object.name.clone().unwrap_or_default(),
        uid: object.uid.clone().unwrap_or_default(),
        version: object.resource_version.clone().unwrap_or_default(),
        generation: object.generation.unwrap_or_default(),
        created: object.creation_timestamp.as_ref().map(|time| time.0).unwrap_or_default(),
        deleting: object.deletion_timestamp.is_some(),
        finalizers: object.finalizers.clone().unwrap_or_default(),
    }
}

/// Whether an AzVolume or AzVolumeAttachment with this metadata is this driver's.
pub fn belongs_to(object: &ObjectMeta, driver: &str) -> bool {
    get(&object.labels, keys::DRIVER_LABEL).unwrap_or(keys::AZURE_DRIVER) == driver
}

pub fn record(object: AzVolumeAttachment, driver: &str) -> Option<Record> {
    let AzVolumeAttachment { metadata, spec, status } = object;
    if !belongs_to(&metadata, driver) {
        return None;
    }
    let status = status.unwrap_or_default();
    let note = |key: &str| get(&metadata.annotations, key);
    let origin = match (note(keys::ATTACH_REQUEST), note(keys::DETACH_REQUEST)) {
        (Some(names::BRIDGE_REQUESTER), _) => Origin::Bridge,
        (Some(names::REPLICA_REQUESTER), _) => Origin::Replica,
        (None, Some(names::CLEANUP_REQUESTER)) => Origin::Cleanup,
        _ => Origin::Elsewhere,
    };
    let all_labels =
        [keys::NODE_LABEL, keys::VOLUME_LABEL, keys::DISK_LABEL].iter().all(|key| get(&metadata.labels, key).is_some());
    let labelled = match get(&metadata.labels, keys::ROLE_LABEL) {
        Some("Primary") if all_labels => Some(Role::Primary),
        Some("Replica") if all_labels => Some(Role::Replica),
        _ => None,
    };
    let older_layout = (note(keys::API_VERSION) != Some(names::LAYOUT)).then(|| {
        let moved =
            |key: &str| key.strip_prefix("disk.csi.azure.com/").is_some_and(|key| !METADATA_KEYS.contains(&key));
        metadata
            .annotations
            .iter()
            .flatten()
            .filter(|(key, _)| moved(key))
            .map(|(k, v)| (k.clone(), v.clone()))
            .collect()
    });
    Some(Record {
        meta: meta(&metadata),
        node: spec.node_name,
        handle: spec.volume_id,
        volume_name: spec.volume_name,
        context: spec.volume_context.unwrap_or_default(),
        role: spec.role,
        origin,
        promoted_in: note(names::PROMOTED_IN).and_then(|text| names::generation_in(text, metadata.uid.as_ref()?)),
        attach_requested: note(keys::ATTACH_REQUEST).is_some(),
        detach_requested: note(keys::DETACH_REQUEST).is_some() || status.annotation.contains_key(keys::DETACH_REQUEST),
        force_detach: note(keys::FORCE_DETACH).is_some_and(|value| value.trim().eq_ignore_ascii_case("true")),
        publication: Publication::read(&metadata.annotations).map(Box::new),
        labelled,
        older_layout,
        status,
    })
}

pub fn volume(object: AzVolume, driver: &str) -> Option<Volume> {
    let AzVolume { metadata, spec, status } = object;
    let noted = get(&metadata.annotations, keys::VOLUME_ID);
    let stored = status.as_ref().and_then(|status| status.detail.as_ref()).map(|detail| detail.volume_id.as_str());
    let claim = get(&metadata.annotations, names::CLAIM_ANNOTATION);
    let modes = &spec.volume_capability;
    let meta = meta(&metadata);
    let stored = stored.filter(|handle| !handle.is_empty());
    let open = claim.zip(stored.or(noted)).filter(|_| meta.has_finalizer(names::ORDER_FINALIZER));
    let secret = secret_in(&metadata, names::DELETION_SECRET_NAMESPACE, names::DELETION_SECRET_NAME);
    let is_being_made =
        |status: &AzVolumeStatus| ["", state::CREATING, state::CREATION_FAILED].contains(&&*status.state);
    let reads_source =
        (open.is_some() && status.as_ref().is_none_or(is_being_made)) || status.as_ref().is_some_and(|it| it.copying);
    belongs_to(&metadata, driver).then_some(Volume {
        meta,
        copied_from: spec.content_volume_source.clone().filter(|_| reads_source).map(original),
        // An order may name a disk that turns out to be someone else's.
        handle: stored.or(noted.filter(|_| claim.is_none())).map(Into::into),
        modes: modes.iter().map(|mode| (mode.access_mode, mode.access_type == 0)).collect(),
        made_by_us: noted.is_some(),
        borrowed: get(&metadata.annotations, names::BORROWED).is_some(),
        wishes: wishes::among(&metadata),
        replica_count: spec.max_mount_replica_count.try_into().unwrap_or_default(),
        made_for: claim.and(spec.persistent_volume.clone()),
        order: open.and_then(|(claim, handle)| {
            Some(Placed { order: order(spec, claim, secret)?, handle: handle.into() }.into())
        }),
        status,
    })
}

fn original(source: ContentSource) -> Original {
    match source.content_source {
        0 => Original::Disk(source.content_source_id),
        _ => Original::Snapshot(source.content_source_id),
    }
}

fn secret_in(object: &ObjectMeta, namespace: &str, name: &str) -> Option<SecretRef> {
    SecretRef::new(get(&object.annotations, namespace), get(&object.annotations, name))
}

fn order(spec: AzVolumeSpec, claim: &str, secret: Option<SecretRef>) -> Option<Order> {
    let (namespace, name) = claim.split_once('/')?;
    let places = spec.accessibility_requirements.and_then(|wanted| wanted.preferred).unwrap_or_default();
    let (size, usage) = (spec.capacity_range?, spec.volume_capability.first().cloned().unwrap_or_default());
    Some(Order {
        pv: spec.persistent_volume?,
        claim_namespace: namespace.into(),
        claim_name: name.into(),
        parameters: spec.parameters.unwrap_or_default(),
        required_bytes: size.required_bytes?,
        limit_bytes: size.limit_bytes,
        access_modes: spec.volume_capability.iter().map(|mode| mode.access_mode).collect(),
        block: spec.volume_capability.iter().any(|mode| mode.access_type == 0),
        places: places.into_iter().map(|place| place.segments.unwrap_or_default()).collect(),
        mutable_parameters: spec.mutable_parameters.unwrap_or_default(),
        source: spec.content_volume_source.map(original),
        fs_type: usage.fs_type,
        mount_flags: usage.mount_flags.unwrap_or_default(),
        secret,
        unsettled: false,
    })
}

pub fn report(object: AzDriverNode) -> Report {
    let by_plugin = object.status.is_some();
    let mut status = object.status.unwrap_or_default();
    let reports_disks =
        status.reports_disks_since.is_some() && status.reports_disks_since == status.last_heartbeat_time;
    status.disks.retain(|_| reports_disks);
    Report {
        meta: meta(&object.metadata),
        by_plugin,
        fenced: object.spec.fenced,
        cleaned: status.cleaned.into_iter().collect(),
        faults: status.faults.into_iter().map(|fault| (fault.uid, fault.message)).collect(),
        opened: status.opened.into_iter().collect(),
        reports_disks,
        disks: status.disks.into_iter().map(|mut it| (DiskId::new(&std::mem::take(&mut it.volume_id)), it)).collect(),
        requests: object.spec.release_requests,
    }
}

pub fn attachment(object: VolumeAttachment, driver: &str) -> Option<Attachment> {
    let VolumeAttachment { metadata, spec, status } = object;
    if spec.attacher != driver {
        return None;
    }
    let status = status.unwrap_or_default();
    Some(Attachment {
        meta: meta(&metadata),
        node: spec.node_name,
        pv: spec.source.persistent_volume_name,
        inline: spec.source.inline_volume_spec.and_then(|spec| source(spec, driver)),
        node_id: get(&metadata.annotations, names::NODE_ID_ANNOTATION).map(Into::into),
        handle: get(&metadata.annotations, keys::VOLUME_ID).map(Into::into),
        attached: status.attached,
        metadata: status.attachment_metadata.unwrap_or_default(),
        attach_error: status.attach_error.map(|error| error.message.unwrap_or_default()),
        detach_error: status.detach_error.map(|error| error.message.unwrap_or_default()),
    })
}

pub fn pv(object: PersistentVolume, driver: &str) -> Option<Pv> {
    let mut spec = object.spec?;
    let claim = spec.claim_ref.take().and_then(|claim| {
        Some(ClaimRef { namespace: claim.namespace?, name: claim.name?, uid: claim.uid.unwrap_or_default() })
    });
    let note = |key: &str| get(&object.metadata.annotations, key);
    // As for the external-provisioner, a CSI volume that was written by hand follows its policy too.
    let ours = note(names::MIGRATED_TO) == Some(driver)
        || note(names::PROVISIONED_BY).map_or(spec.csi.is_some(), |provisioner| provisioner == driver);
    let phase = object.status.and_then(|status| status.phase);
    let fate = match (spec.persistent_volume_reclaim_policy.as_deref(), &claim, phase.as_deref()) {
        _ if !ours => Fate::Foreign,
        (Some("Delete"), claim, _) if claim.as_ref().is_none_or(|claim| claim.uid.is_empty()) => Fate::Unclaimed,
        (Some("Delete"), _, Some("Released")) => Fate::Delete,
        (Some("Delete"), ..) => Fate::DeleteOnRelease,
        _ => Fate::Keep,
    };
    let reach = spec.node_affinity.take().and_then(|affinity| affinity.required).map(NodeTerms::of);
    let (bytes, class) =
        (quantity::storage(&spec.capacity).unwrap_or_default(), spec.volume_attributes_class_name.take());
    let secret_class = spec.storage_class_name.take().filter(|_| note(names::DELETION_SECRET_NAME).is_none());
    let mut source = source(spec, driver)?;
    let secret = |namespace, name| secret_in(&object.metadata, namespace, name).map(Box::new);
    source.secrets.modify = secret(names::MODIFY_SECRET_NAMESPACE, names::MODIFY_SECRET_NAME);
    source.secrets.delete = secret(names::DELETION_SECRET_NAMESPACE, names::DELETION_SECRET_NAME);
    Some(Pv {
        reach,
        wishes: wishes::among(&object.metadata),
        source,
        bytes,
        class,
        secret_class,
        awaits_node: note(names::PRE_RESIZE_CAPACITY).is_some(),
        meta: meta(&object.metadata),
        claim,
        released: phase.as_deref() == Some("Released"),
        fate,
    })
}

fn source(spec: PersistentVolumeSpec, driver: &str) -> Option<Source> {
    let has = |mode: &str| spec.access_modes.iter().flatten().any(|listed| listed == mode);
    let widest =
        ["ReadWriteMany", "ReadWriteOnce", "ReadOnlyMany", "ReadWriteOncePod"].into_iter().find(|mode| has(mode));
    let access_mode = access_mode(widest.unwrap_or_default());
    let mut flaw = (widest == Some("ReadWriteOnce") && has("ReadOnlyMany"))
        .then(|| "CSI cannot express ReadOnlyMany together with ReadWriteOnce; keep one of the two".into());
    let (block, mount_flags) = (spec.volume_mode.as_deref() == Some("Block"), spec.mount_options.unwrap_or_default());
    let (mut usage, mut secrets) =
        (Usage { access_mode, block, mount_flags, ..Usage::default() }, SecretRefs::default());
    let (handle, attributes) = match (spec.csi, spec.azure_disk, spec.cinder) {
        (Some(csi), ..) if csi.driver == driver => {
            let secret = |it: core::SecretReference| SecretRef::new(it.namespace.as_deref(), it.name.as_deref());
            secrets.publish = csi.controller_publish_secret_ref.and_then(secret).map(Box::new);
            secrets.expand = csi.controller_expand_secret_ref.and_then(secret).map(Box::new);
            (usage.fs_type, usage.read_only) = (csi.fs_type, csi.read_only == Some(true));
            (csi.volume_handle, csi.volume_attributes.unwrap_or_default())
        }
        (None, Some(disk), _) if driver == keys::AZURE_DRIVER => {
            if let Some(kind) = disk.kind.filter(|kind| !kind.eq_ignore_ascii_case("Managed")) {
                flaw =
                    Some(format!("azureDisk.kind is {kind}; convert the disk to a managed one and use kind Managed"));
            }
            usage.read_only = disk.read_only == Some(true);
            let given =
                [("kind", Some("Managed".into())), ("cachingmode", disk.caching_mode), ("fstype", disk.fs_type)];
            let given =
                given.into_iter().filter_map(|(key, value)| Some((key.into(), value.filter(|v| !v.is_empty())?)));
            (disk.disk_uri, given.collect())
        }
        (None, _, Some(volume)) if driver == keys::CINDER_DRIVER => {
            (usage.fs_type, usage.read_only) = (volume.fs_type, volume.read_only == Some(true));
            (volume.volume_id, Attributes::new())
        }
        _ => return None,
    };
    Some(Source { handle, attributes, usage, secrets, flaw })
}

/// A Node, with handles and ids still as text: only the back end can read them.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeFields {
    pub ready: bool,
    pub provider_id: Option<String>,
    /// From the annotation that the kubelet writes beside the CSINode.
    pub csi_id: Option<String>,
    pub boot_id: String,
    /// `status.volumesInUse`, each with its handle if it is a volume of our driver.
    pub in_use: Vec<(String, Option<String>)>,
}

pub fn node(object: &core::Node, driver: &str) -> NodeFields {
    let status = object.status.as_ref();
    let mut conditions = status.and_then(|status| status.conditions.as_ref()).into_iter().flatten();
    let csi_prefix = format!("kubernetes.io/csi/{driver}^");
    let in_use = status.and_then(|status| status.volumes_in_use.as_ref()).into_iter().flatten();
    let in_use = in_use.map(|name| {
        let in_tree = in_tree::plugin(driver).and_then(|plugin| name.strip_prefix(plugin.name)?.strip_prefix('/'));
        (name.clone(), name.strip_prefix(&csi_prefix).or(in_tree).map(Into::into))
    });
    let ids = get(&object.metadata.annotations, "csi.volume.kubernetes.io/nodeid");
    NodeFields {
        ready: conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        provider_id: object.spec.as_ref().and_then(|spec| spec.provider_id.clone()),
        csi_id: ids.and_then(|ids| k8s_openapi::serde_json::from_str::<Attributes>(ids).ok()?.remove(driver)),
        boot_id: status.and_then(|status| status.node_info.as_ref()).map(|it| it.boot_id.clone()).unwrap_or_default(),
        in_use: in_use.collect(),
    }
}

/// How the driver's node plugin registered with its kubelet.
#[derive(Clone, Debug, PartialEq)]
pub struct Registration {
    pub node_id: String,
    pub topology_keys: Vec<String>,
    pub slots: Option<usize>,
}

pub fn registration(object: CSINode, driver: &str) -> Option<Registration> {
    let entry = object.spec.drivers.into_iter().find(|entry| entry.name == driver)?;
    let slots = entry.allocatable.and_then(|room| room.count?.try_into().ok());
    Some(Registration { slots, node_id: entry.node_id, topology_keys: entry.topology_keys.unwrap_or_default() })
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

pub(crate) fn get<'a>(map: &'a Option<Attributes>, key: &str) -> Option<&'a str> {
    map.as_ref()?.get(key).map(String::as_str)
}
