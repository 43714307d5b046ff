//! The objects that the planner creates.

use diskmoor_api::{
    AzDriverNode, AzDriverNodeSpec, AzVolume, AzVolumeAttachment, AzVolumeAttachmentSpec, AzVolumeSpec, CapacityRange,
    FencedDisk, Role, TopologyRequirement, VolumeCapability, keys,
};
use diskmoor_types::{
    AccessMode, Attributes, ContentSource, DiskId, SecretRef, Topology, VolumeRequest, VolumeSpec, quantity,
};
use k8s_openapi::{
    api::core::v1::{
        CSIPersistentVolumeSource, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, ObjectReference,
        PersistentVolume, PersistentVolumeSpec, SecretReference, VolumeNodeAffinity,
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta},
};

use crate::{
    names,
    objects::{PendingPvc, Publication, PublishMode, StorageClass, reserved::SecretRefError},
    plan::NewObject,
    view::VolumeObjects,
};

pub(super) fn volume(driver: &str, disk: &DiskId, handle: &str, objects: &VolumeObjects) -> NewObject {
    let pv = objects.pvs.first();
    let mut labels = names::disk_labels(driver, disk);
    if let Some(pv) = pv {
        labels.extend(pv_labels(&pv.meta.name, pv.claim.as_ref().map(|claim| (&claim.namespace, &claim.name))));
    }
    let mut modes = Vec::from_iter(objects.sources().map(|source| PublishMode::of(&source.capability)));
    if modes.is_empty() {
        modes.extend(objects.published_modes());
    }
    modes.dedup();
    if modes.is_empty() {
        modes.push(PublishMode::UNDESCRIBED);
    }
    let spec = AzVolumeSpec {
        volume_name: disk.name().into(),
        volume_capability: modes.into_iter().map(capability).collect(),
        persistent_volume: pv.map(|pv| pv.meta.name.clone()),
        ..Default::default()
    };
    let names = names::volume(driver, disk);
    let mut metadata = metadata(names.plain, keys::VOLUME_FINALIZER, labels, (keys::VOLUME_ID, handle));
    if !objects.is_ours() {
        metadata.annotations.get_or_insert_default().insert(names::BORROWED.into(), "true".into());
    }
    NewObject::AzVolume { object: AzVolume { metadata, spec, status: None }.into(), spare_name: names.spare }
}

/// The AzVolume that holds the request for a new disk.
pub(super) fn volume_for_request(driver: &str, request: &VolumeRequest, handle: &str) -> NewObject {
    let disk = DiskId::new(if handle.is_empty() { &request.pv } else { handle });
    let mut labels = names::disk_labels(driver, &disk);
    labels.retain(|key, _| key != keys::DISK_LABEL || !handle.is_empty());
    labels.extend(pv_labels(&request.pv, Some((&request.claim_namespace, &request.claim_name))));
    let capability_of = |access: &AccessMode| VolumeCapability {
        fs_type: request.fs_type.clone(),
        mount_flags: Some(request.mount_flags.clone()).filter(|flags| !flags.is_empty()),
        ..capability(PublishMode { access: *access, block: request.block })
    };
    let topologies =
        request.topology_requirement.iter().map(|topology| diskmoor_api::Topology { segments: Some(topology.clone()) });
    let spec = AzVolumeSpec {
        volume_name: disk.name().into(),
        volume_capability: request.access_modes.iter().map(capability_of).collect(),
        mutable_parameters: Some(request.mutable_parameters.clone()).filter(|parameters| !parameters.is_empty()),
        content_volume_source: request.source.clone().map(|source| match source {
            ContentSource::Disk(content_source_id) => {
                diskmoor_api::ContentSource { content_source: 0, content_source_id }
            }
            ContentSource::Snapshot(content_source_id) => {
                diskmoor_api::ContentSource { content_source: 1, content_source_id }
            }
        }),
        capacity_range: Some(CapacityRange {
            required_bytes: Some(request.required_bytes),
            limit_bytes: request.limit_bytes,
        }),
        parameters: Some(request.parameters.clone()),
        accessibility_requirements: Some(TopologyRequirement {
            requisite: None,
            preferred: Some(topologies.collect()),
        }),
        persistent_volume: Some(request.pv.clone()),
        ..Default::default()
    };
    let names = names::provisioning(driver, &request.pv);
    let mut metadata = metadata(names.plain, keys::VOLUME_FINALIZER, labels, (keys::VOLUME_ID, handle));
    metadata.finalizers.get_or_insert_default().push(names::PROVISIONING_FINALIZER.into());
    let annotations = metadata.annotations.get_or_insert_default();
    annotations.insert(names::CLAIM_ANNOTATION.into(), request.claim_key());
    annotations.extend(request.secret.clone().into_iter().flat_map(|secret| noted(secret, DELETION_SECRET)));
    NewObject::AzVolume { object: AzVolume { metadata, spec, status: None }.into(), spare_name: names.spare }
}

const DELETION_SECRET: [&str; 2] = [names::DELETION_SECRET_NAMESPACE, names::DELETION_SECRET_NAME];
const MODIFY_SECRET: [&str; 2] = [names::MODIFY_SECRET_NAMESPACE, names::MODIFY_SECRET_NAME];

fn noted(secret: SecretRef, [namespace, name]: [&str; 2]) -> [(String, String); 2] {
    [(namespace.into(), secret.namespace), (name.into(), secret.name)]
}

fn capability(PublishMode { access, block }: PublishMode) -> VolumeCapability {
    VolumeCapability { access_type: i32::from(!block), access_mode: access.number(), ..Default::default() }
}

fn pv_labels(pv: &str, claim: Option<(&String, &String)>) -> Attributes {
    let claim = claim.map(|(namespace, name)| [(keys::PVC_NAMESPACE_LABEL, &**namespace), (keys::PVC_LABEL, name)]);
    let labels = claim.into_iter().flatten().chain([(keys::PV_LABEL, pv)]);
    labels.map(|(key, value)| (key.into(), names::label_value(value))).collect()
}

/// The record through which a VolumeAttachment is attached, adopted or detached.
pub(super) fn record_for_volume_attachment(
    driver: &str,
    disk: &DiskId,
    handle: &str,
    node: &str,
    context: Attributes,
) -> NewObject {
    record(
        driver,
        disk,
        spec(disk, handle, node, Role::Primary, context),
        (keys::ATTACH_REQUEST, names::VOLUME_ATTACHMENT_REQUESTER),
    )
}

/// The record through which a caller of the CSI Controller service has a disk attached or detached.
pub(super) fn published_record(
    driver: &str,
    disk: &DiskId,
    handle: &str,
    node: &str,
    context: Attributes,
    publication: &Publication,
) -> NewObject {
    let spec = spec(disk, handle, node, Role::Primary, context);
    let mut new = record(driver, disk, spec, (keys::ATTACH_REQUEST, names::CSI_REQUESTER));
    if let NewObject::AzAttachment { object, .. } = &mut new {
        object.metadata.annotations.get_or_insert_default().extend(publication.annotations());
    }
    new
}

pub(super) fn replica_record(driver: &str, disk: &DiskId, handle: &str, node: &str, context: Attributes) -> NewObject {
    let spec = spec(disk, handle, node, Role::Replica, context);
    record(driver, disk, spec, (keys::ATTACH_REQUEST, names::REPLICA_REQUESTER))
}

/// The AzDriverNode of a node whose plugin has made none.
pub(super) fn driver_node(node: &str, fenced: Vec<FencedDisk>) -> NewObject {
    let mut object = AzDriverNode::new(node, AzDriverNodeSpec { node_name: node.into(), fenced, ..Default::default() });
    object.metadata.finalizers = Some(vec![keys::FENCED_FINALIZER.into()]);
    NewObject::DriverNode(object.into())
}

pub(super) fn cleanup_record(driver: &str, disk: &DiskId, handle: &str, node: &str) -> NewObject {
    let spec = spec(disk, handle, node, Role::Replica, Attributes::new());
    record(driver, disk, spec, (keys::DETACH_REQUEST, names::CLEANUP_REQUESTER))
}

fn spec(disk: &DiskId, handle: &str, node: &str, role: Role, context: Attributes) -> AzVolumeAttachmentSpec {
    AzVolumeAttachmentSpec {
        volume_name: disk.name().into(),
        volume_id: handle.into(),
        node_name: node.into(),
        volume_context: Some(context),
        role,
    }
}

fn record(driver: &str, disk: &DiskId, spec: AzVolumeAttachmentSpec, request: (&str, &str)) -> NewObject {
    let names = names::record(driver, disk, &spec.node_name);
    let labels = names::record_labels(driver, disk, &spec.volume_name, &spec.node_name, spec.role);
    let metadata = metadata(names.plain, keys::ATTACHMENT_FINALIZER, labels, request);
    NewObject::AzAttachment {
        object: AzVolumeAttachment { metadata, spec, status: None }.into(),
        spare_name: names.spare,
    }
}

fn metadata(name: String, finalizer: &str, labels: Attributes, annotation: (&str, &str)) -> ObjectMeta {
    let annotations = [annotation, (keys::API_VERSION, names::LAYOUT)].map(|(key, value)| (key.into(), value.into()));
    ObjectMeta {
        name: Some(name),
        finalizers: Some(vec![finalizer.into()]),
        labels: Some(labels),
        annotations: Some(annotations.into()),
        ..Default::default()
    }
}

/// The PersistentVolume that the external-provisioner would have written, so that it can take over.
pub(super) fn pv(
    driver: &str,
    claim: &PendingPvc,
    class: &StorageClass,
    volume: VolumeSpec,
) -> Result<NewObject, SecretRefError> {
    let VolumeSpec { handle, bytes, mut attributes, fs_type, accessible_topology, .. } = volume;
    attributes.insert(names::PROVISIONER_IDENTITY.into(), names::provisioner_identity(driver));
    let mut annotations = Attributes::from([(names::PROVISIONED_BY.into(), driver.into())]);
    // Empty values say that there is none, so that nobody looks for one in the class.
    annotations.extend(noted(class.secret("provisioner-", claim)?.unwrap_or_default(), DELETION_SECRET));
    annotations.extend(class.secret("controller-modify-", claim)?.into_iter().flat_map(|it| noted(it, MODIFY_SECRET)));
    let secret = |purpose| {
        let reference = |it: SecretRef| SecretReference { name: Some(it.name), namespace: Some(it.namespace) };
        class.secret(purpose, claim).map(|secret| secret.map(reference))
    };
    let metadata = ObjectMeta {
        name: Some(claim.pv().to_string()),
        annotations: Some(annotations),
        finalizers: (!class.retain).then(|| vec![names::PROVISIONER_FINALIZER.into()]),
        ..Default::default()
    };
    let (namespace, name) = claim.namespace_and_name();
    let spec = PersistentVolumeSpec {
        access_modes: Some(claim.access_modes.clone()),
        capacity: Some([("storage".into(), Quantity(quantity::text(bytes)))].into()),
        claim_ref: Some(ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("PersistentVolumeClaim".into()),
            namespace: Some(namespace.into()),
            name: Some(name.into()),
            uid: Some(claim.meta.uid.to_string()),
            ..Default::default()
        }),
        csi: Some(CSIPersistentVolumeSource {
            driver: driver.into(),
            volume_handle: handle,
            volume_attributes: Some(attributes),
            fs_type,
            controller_publish_secret_ref: secret("controller-publish-")?,
            controller_expand_secret_ref: secret("controller-expand-")?,
            node_stage_secret_ref: secret("node-stage-")?,
            node_publish_secret_ref: secret("node-publish-")?,
            node_expand_secret_ref: secret("node-expand-")?,
            read_only: None,
        }),
        volume_attributes_class_name: claim.attributes_class.clone(),
        mount_options: Some(class.mount_options.clone()),
        node_affinity: (!accessible_topology.is_empty()).then(|| VolumeNodeAffinity {
            required: Some(NodeSelector { node_selector_terms: accessible_topology.into_iter().map(term).collect() }),
        }),
        persistent_volume_reclaim_policy: Some(if class.retain { "Retain" } else { "Delete" }.into()),
        storage_class_name: Some(claim.class.clone()),
        volume_mode: Some(if claim.block { "Block" } else { "Filesystem" }.into()),
        ..Default::default()
    };
    let object = PersistentVolume { metadata, spec: Some(spec), status: None };
    Ok(NewObject::Pv(object.into()))
}

fn term(topology: Topology) -> NodeSelectorTerm {
    let requirement = |(key, value)| NodeSelectorRequirement { key, operator: "In".into(), values: Some(vec![value]) };
    NodeSelectorTerm { match_expressions: Some(topology.into_iter().map(requirement).collect()), match_fields: None }
}
