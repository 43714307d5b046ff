//! Stores writes as the API server would, and gives each key's objects as the cache would.

use std::sync::Arc;

use diskmoor_api::{Role, keys};
use diskmoor_types::DiskId;
use k8s_openapi::api::storage::v1::VolumeAttachmentStatus;

use super::{HANDLE, World};
use crate::{
    names,
    objects::{
        AzAttachment, AzVolume, BoundPvc, DriverNode, Kind, Meta, Publication, Pv, PvcStatus, RecordOrigin,
        VolumeAttachment,
    },
    plan::{Change, Edit, MetadataPatch, NewObject, Write},
    view::{CachedObjects, Key, ProvisioningObjects, SnapshotView, VolumeObjects},
};

impl World {
    pub(super) fn cached(&self, key: &Key) -> CachedObjects {
        if let Key::Provisioning(pv) = key {
            let pvs = if self.cache_lacks_pv { Vec::new() } else { self.disk.pvs.clone() };
            let volume = VolumeObjects { pvs, ..self.disk.volume.clone() };
            return CachedObjects::Provisioning(
                ProvisioningObjects { pv: pv.clone(), volume, input: self.pending_claim.clone() }.into(),
            );
        }
        let mut disk = self.disk.clone();
        disk.volumes.retain(|volume| volume.handle.is_some() || volume.made_for.is_none());
        let with_work_left = self.content.iter().filter(|content| !content.is_settled());
        disk.snapshots.extend(with_work_left.map(|it| SnapshotView {
            content: it.clone().into(),
            class: None,
            in_use: false,
        }));
        CachedObjects::Disk(disk.into())
    }

    /// Applies the writes of a plan for the disk that may have been made from an old view.
    pub(crate) fn apply_stale(&mut self, writes: impl IntoIterator<Item = Write>) {
        writes.into_iter().for_each(|write| self.apply(&Key::Disk(DiskId::new(HANDLE)), write, false));
    }

    /// Applies one write, and starts its operation if it is stored. `current` says that it was planned from the latest view.
    pub(super) fn apply(&mut self, key: &Key, Write { change, then, .. }: Write, current: bool) {
        self.writes += 1;
        match change {
            Change::Create(object) => self.create(object),
            Change::Edit(meta, edit) => {
                self.requests += usize::from(matches!(edit, Edit::ReleaseRequests(_)));
                if self.meta(edit.kind(), &meta.name).is_some_and(|stored| stored.version == meta.version) {
                    self.store(&meta, edit, current);
                    if let Some(operation) = then {
                        self.start(key, &meta.uid, operation);
                    }
                }
            }
        }
        self.check_one_writer();
    }

    fn create(&mut self, object: NewObject) {
        match object {
            NewObject::AzVolume { object, .. } if self.disk.volumes.is_empty() => {
                let mut volume = AzVolume::trim((*object).clone(), keys::AZURE_DRIVER).unwrap();
                (volume.meta, self.created_volume) = (self.new_meta(volume.meta), Some(*object));
                self.disk.volumes.push(volume.into());
            }
            NewObject::AzAttachment { object, .. } if self.record(&object.spec.node_name).is_none() => {
                let mut record = AzAttachment::trim(*object, keys::AZURE_DRIVER).unwrap();
                record.meta = self.new_meta(record.meta);
                self.disk.records.push(record.into());
            }
            NewObject::DriverNode(object) if self.disk.driver_node_of(&object.spec.node_name).is_none() => {
                let (node, mut driver_node) = (object.spec.node_name.clone(), DriverNode::trim(*object));
                driver_node.meta = self.new_meta(driver_node.meta);
                self.node(&node).driver_node = Some(driver_node.into());
            }
            NewObject::Pv(object) if self.disk.pvs.is_empty() => {
                let mut pv = Pv::trim(*object, keys::AZURE_DRIVER).unwrap();
                pv.meta = self.new_meta(pv.meta);
                self.disk.pvs.push(pv.into());
            }
            _ => {}
        }
    }

    fn store(&mut self, meta: &Meta, edit: Edit, current: bool) {
        let kind = edit.kind();
        let node =
            self.disk.records.iter().find(|record| record.meta.name == meta.name).map(|record| record.node.clone());
        match edit {
            Edit::Delete(_) => return self.touch(kind, &meta.name, mark_deleted),
            Edit::Metadata(_, patch) => {
                self.patch_metadata(kind, &meta.name, &patch);
                return self.touch(kind, &meta.name, |meta| {
                    meta.finalizers = patch.finalizers.unwrap_or(meta.finalizers.clone())
                });
            }
            Edit::RecordStatus(status) => {
                let before = self.record(&node.unwrap()).unwrap().clone();
                self.edit(&before.node, |record| record.status = *status);
                self.check_record(&before, current);
            }
            Edit::VolumeAttachmentStatus(status) => {
                let attachment = self.volume_attachment_named(&meta.name);
                let (node, is_news) = (attachment.node.clone(), status.attached && !attachment.attached);
                store_volume_attachment_status(attachment, *status);
                let has_primary = self.role(&node) == Some(Role::Primary) || !self.config.capabilities.attach;
                assert!(!is_news || !current || has_primary, "attached with no Primary");
            }
            Edit::VolumeStatus(status) => Arc::make_mut(&mut self.disk.volumes[0]).status = Some(*status),
            Edit::FencedDisks(list) => self.driver_node(&meta.name).fenced = list,
            Edit::ReleaseRequests(list) => self.driver_node(&meta.name).requests = list,
            Edit::Protected(protected) => self.driver_node(&meta.name).protected = protected,
            Edit::PvcStatus(status) if self.drops_resize_status => {
                self.pvc().status = PvcStatus { resize_status: None, allocated_bytes: None, ..*status };
            }
            Edit::PvcStatus(status) => self.pvc().status = *status,
            Edit::PvCapacity { bytes, before } => {
                self.pv().bytes = bytes;
                self.pv().awaits_node_expansion |= before.is_some();
            }
            Edit::ContentStatus(status, _) => self.content.as_mut().unwrap().status = *status,
            other => unreachable!("{other:?}"),
        }
        self.touch(kind, &meta.name, |_| {});
    }

    /// Applies what a patch does beside its finalizers.
    fn patch_metadata(&mut self, kind: Kind, name: &str, patch: &MetadataPatch) {
        let is_dropped = |key| patch.dropped_annotations.contains(&key);
        match kind {
            Kind::AzAttachment => patch_record(
                self.disk.records.iter_mut().find(|it| it.meta.name == name).map(Arc::make_mut).unwrap(),
                patch,
            ),
            Kind::VolumeAttachment => patch_volume_attachment(self.volume_attachment_named(name), patch),
            Kind::Pv => self.pv().awaits_node_expansion &= !is_dropped(names::PRE_RESIZE_CAPACITY),
            Kind::SnapshotContent => {
                let (content, new) = (self.content.as_mut().unwrap(), |key| patch.annotations.get(key).cloned());
                content.being_created =
                    (content.being_created || new(names::BEING_CREATED).is_some()) && !is_dropped(names::BEING_CREATED);
                content.last_request = new(names::LAST_REQUEST)
                    .or(content.last_request.take())
                    .filter(|_| !is_dropped(names::LAST_REQUEST));
            }
            _ => {}
        }
    }

    /// Changes an object's metadata, gives it a new version, and removes whatever is deleted and has no finalizer.
    pub(crate) fn touch(&mut self, kind: Kind, name: &str, change: impl FnOnce(&mut Meta)) {
        self.serial += 1;
        let version = self.serial.to_string();
        if let Some(meta) = self.meta(kind, name) {
            change(meta);
            meta.version = version;
        }
        if kind == Kind::AzVolume {
            self.trim_volume_again();
        }
        let stays = |meta: &Meta| !meta.deleting || !meta.finalizers.is_empty();
        self.disk.records.retain(|object| stays(&object.meta));
        self.disk.volumes.retain(|object| stays(&object.meta));
        self.disk.volume_attachments.retain(|object| stays(&object.meta));
        self.disk.pvs.retain(|object| stays(&object.meta));
        self.content.take_if(|object| !stays(&object.meta));
    }

    /// Much of a trimmed AzVolume follows from its status and its finalizers.
    fn trim_volume_again(&mut self) {
        let Some((volume, mut object)) = self.disk.volumes.first_mut().zip(self.created_volume.clone()) else { return };
        (object.status, object.metadata.finalizers) = (volume.status.clone(), Some(volume.meta.finalizers.clone()));
        *volume = AzVolume { meta: volume.meta.clone(), ..AzVolume::trim(object, keys::AZURE_DRIVER).unwrap() }.into();
    }

    /// The metadata that the API server gives a new object.
    pub(super) fn new_meta(&mut self, meta: Meta) -> Meta {
        self.serial += 1;
        Meta {
            uid: format!("uid-{}", self.serial).into(),
            version: self.serial.to_string(),
            generation: 1,
            created: self.now,
            ..meta
        }
    }

    pub(crate) fn pv(&mut self) -> &mut Pv {
        Arc::make_mut(&mut self.disk.pvs[0])
    }

    pub(crate) fn pvc(&mut self) -> &mut BoundPvc {
        Arc::make_mut(self.disk.pvc.as_mut().unwrap())
    }

    fn volume_attachment_named(&mut self, name: &str) -> &mut VolumeAttachment {
        self.disk.volume_attachments.iter_mut().find(|it| it.meta.name == name).map(Arc::make_mut).unwrap()
    }

    fn meta(&mut self, kind: Kind, name: &str) -> Option<&mut Meta> {
        let (disk, named) = (&mut self.disk, |meta: &&mut Meta| meta.name == name);
        match kind {
            Kind::AzAttachment => disk.records.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named),
            Kind::AzVolume => disk.volumes.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named),
            Kind::VolumeAttachment => {
                disk.volume_attachments.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named)
            }
            Kind::Pv => disk.pvs.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named),
            Kind::DriverNode => Some(&mut Arc::make_mut(disk.nodes.get_mut(name)?.driver_node.as_mut()?).meta),
            Kind::Pvc => Some(&mut Arc::make_mut(disk.pvc.as_mut()?).meta),
            Kind::SnapshotContent => Some(&mut self.content.as_mut()?.meta),
            Kind::Pod | Kind::Node | Kind::VolumeSnapshot => None,
        }
    }
}

pub(crate) fn mark_deleted(meta: &mut Meta) {
    meta.generation += i64::from(!meta.deleting);
    meta.deleting = true;
}

/// Makes of a trimmed record what its trim would give after `patch`, but for its finalizers.
pub(crate) fn patch_record(record: &mut AzAttachment, patch: &MetadataPatch) {
    let role = patch.role.unwrap_or(record.role);
    record.meta.generation += i64::from(std::mem::replace(&mut record.role, role) != role);
    record.labelled = if patch.labels.is_empty() { record.labelled } else { Some(role) };
    let promoted_in =
        patch.annotations.get(names::PROMOTED_IN).and_then(|text| names::generation_in(text, &record.meta.uid));
    record.promoted_in = promoted_in.or(record.promoted_in);
    record.attach_requested |= patch.annotations.contains_key(keys::ATTACH_REQUEST);
    record.older_layout = None;
    let kept = record.publication.take().filter(|_| patch.dropped_annotations.is_empty());
    let annotations = kept.into_iter().flat_map(|it| it.annotations()).chain(patch.annotations.clone());
    record.publication = Publication::read(&Some(annotations.collect())).map(Box::new);
    if patch.annotations.contains_key(keys::DETACH_REQUEST) {
        (record.origin, record.detach_requested) = (RecordOrigin::Cleanup, true);
    }
}

pub(crate) fn patch_volume_attachment(attachment: &mut VolumeAttachment, patch: &MetadataPatch) {
    attachment.node_id = patch.annotations.get(names::NODE_ID_ANNOTATION).cloned().or(attachment.node_id.take());
    attachment.handle = Some(HANDLE.into());
    attachment.was_reported_detached |= patch.annotations.contains_key(names::REPORTED_DETACHED);
    let kept = attachment.pods_gone_at.filter(|_| !patch.dropped_annotations.contains(&names::PODS_GONE_NOTE));
    attachment.pods_gone_at = patch.annotations.get(names::PODS_GONE_NOTE).map(|time| time.parse().unwrap()).or(kept);
}

pub(crate) fn store_volume_attachment_status(attachment: &mut VolumeAttachment, status: VolumeAttachmentStatus) {
    attachment.attached = status.attached;
    attachment.metadata = status.attachment_metadata.unwrap_or_default();
    attachment.attach_error = status.attach_error.and_then(|error| error.message);
    attachment.detach_error = status.detach_error.and_then(|error| error.message);
}
