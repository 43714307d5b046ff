//! Numbers each distinct object and write, and works out once what a write makes of an object.

use std::{collections::HashMap, fmt::Debug, sync::Arc};

use diskmoor_api::{Role, keys};
use jiff::Timestamp;

use super::state::{ATTACHMENTS, Id, NONE};
use crate::{
    batch::Work,
    names,
    plan::tests::world::{HANDLE, NODES, World},
    sighting::Sighting,
    step::{Change, Edit},
    view::{Attachment, Meta, Origin, Record, Volume},
};

#[derive(Clone, Debug)]
pub enum Object {
    Volume(Arc<Volume>),
    Record(Arc<Record>),
    Attachment(Arc<Attachment>),
}

#[derive(Clone, Debug)]
pub enum Write {
    Create(Object),
    Change(Change),
}

#[derive(Default)]
pub struct Catalogue {
    /// With the birth of each.
    objects: Numbered<(Object, u8)>,
    writes: Numbered<Write>,
    pub sightings: Numbered<Sighting>,
    results: HashMap<(Id, Id), Id>,
    births: HashMap<(Id, u8), Id>,
}

/// From 1 up. The types have no `Hash`, so they are told apart by their `Debug` text.
pub struct Numbered<T>(Vec<T>, HashMap<String, Id>);

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self(Vec::new(), HashMap::new())
    }
}

impl<T: Debug> Numbered<T> {
    pub fn number(&mut self, item: T) -> Id {
        *self.1.entry(format!("{item:?}")).or_insert_with(|| {
            self.0.push(item);
            Id::try_from(self.0.len() + 1).expect("the bounds are too wide") - 1
        })
    }

    pub fn get(&self, id: Id) -> Option<&T> {
        if id == NONE { None } else { Some(&self.0[id as usize - 1]) }
    }
}

impl Catalogue {
    pub fn add(&mut self, mut object: Object, birth: u8) -> Id {
        object.meta().version.clear();
        self.objects.number((object, birth))
    }

    pub fn add_write(&mut self, write: Write) -> Id {
        self.writes.number(write)
    }

    /// What Kubernetes writes when a pod needs the disk on `node`.
    pub fn add_publication(&mut self, node: usize) -> Id {
        let mut world = World::new(1);
        world.publish(NODES[node]);
        self.add_write(Write::Create(Object::Attachment(world.view.attachments.remove(0))))
    }

    pub fn object(&self, id: Id) -> Option<&Object> {
        Some(&self.objects.get(id)?.0)
    }

    pub fn birth(&self, id: Id) -> Option<u8> {
        Some(self.objects.get(id)?.1)
    }

    pub fn record(&self, id: Id) -> Option<&Record> {
        if let Object::Record(record) = self.object(id)? { Some(record) } else { None }
    }

    pub fn attachment(&self, id: Id) -> Option<&Attachment> {
        if let Object::Attachment(attachment) = self.object(id)? { Some(attachment) } else { None }
    }

    pub fn writers(&self, id: Id) -> &[diskmoor_api::Writer] {
        match self.object(id) {
            Some(Object::Volume(volume)) => volume.status.as_ref().map_or(&[], |status| &status.writers),
            _ => &[],
        }
    }

    /// The latest epoch that an AzVolume has granted.
    pub fn epoch(&self, id: Id) -> u8 {
        let Some(Object::Volume(volume)) = self.object(id) else { return 0 };
        volume.status.as_ref().and_then(|status| status.epoch).unwrap_or(0) as u8
    }

    pub fn creates(&self, write: Id) -> bool {
        matches!(self.writes.get(write), Some(Write::Create(_)))
    }

    /// Whether the job that the write starts, if any, is an attach.
    pub fn job(&self, write: Id) -> Option<bool> {
        let Write::Change(Change::RecordStatus(_, Some(job))) = self.writes.get(write)? else { return None };
        Some(matches!(job.work, Work::Attach { .. }))
    }

    pub fn created(&mut self, write: Id, slot: usize, birth: u8) -> Id {
        if let Some(id) = self.births.get(&(write, birth)) {
            return *id;
        }
        let Some(Write::Create(mut object)) = self.writes.get(write).cloned() else { unreachable!() };
        let meta = object.meta();
        let kind = if ATTACHMENTS.contains(&slot) { "attachment" } else { "record" };
        (meta.uid, meta.generation, meta.created) = (format!("{kind}-{slot}-{birth}"), 1, Timestamp::MAX);
        let id = self.add(object, birth);
        self.births.insert((write, birth), id);
        id
    }

    pub fn changed(&mut self, id: Id, write: Id) -> Id {
        if let Some(result) = self.results.get(&(id, write)) {
            return *result;
        }
        let (Some((mut object, birth)), Some(Write::Change(change))) =
            (self.objects.get(id).cloned(), self.writes.get(write).cloned())
        else {
            unreachable!()
        };
        object.change(change);
        let meta = object.meta();
        let result = if meta.deleting && meta.finalizers.is_empty() { NONE } else { self.add(object, birth) };
        self.results.insert((id, write), result);
        result
    }

    /// One line of a counterexample.
    pub fn describe(&self, id: Id) -> String {
        match self.object(id) {
            None => "gone".into(),
            Some(Object::Volume(_)) => {
                let grants = self.writers(id).iter().map(|it| format!("{} generation {}", it.uid, it.generation));
                format!("grants {:?}", Vec::from_iter(grants))
            }
            Some(Object::Record(it)) => format!(
                "{} generation {} asks {}, is {:?} as {:?}, fence {:?}, blocked {:?}",
                it.meta.uid,
                it.meta.generation,
                it.role,
                it.state(),
                it.acting(),
                it.fence_step(),
                it.status.condition(keys::BLOCKED_CONDITION).map(|blocked| &blocked.reason)
            ),
            Some(Object::Attachment(it)) => format!("attached {}, deleting {}", it.attached, it.meta.deleting),
        }
    }
}

pub fn role_edit(role: Role) -> Write {
    Write::Change(Change::Edit(Edit { role: Some(role), ..Edit::default() }))
}

impl Object {
    fn meta(&mut self) -> &mut Meta {
        match self {
            Self::Volume(it) => &mut Arc::make_mut(it).meta,
            Self::Record(it) => &mut Arc::make_mut(it).meta,
            Self::Attachment(it) => &mut Arc::make_mut(it).meta,
        }
    }

    /// As the API server and the cache's trimming would have it.
    fn change(&mut self, change: Change) {
        if let Change::Edit(Edit { finalizers: Some(finalizers), .. }) = &change {
            self.meta().finalizers.clone_from(finalizers);
        }
        match (self, change) {
            (object, Change::Delete) => {
                let meta = object.meta();
                meta.generation += i64::from(!std::mem::replace(&mut meta.deleting, true));
            }
            (Self::Volume(volume), Change::VolumeStatus(status, None)) => Arc::make_mut(volume).status = Some(*status),
            (Self::Record(record), Change::RecordStatus(mut status, _)) => {
                // Time stands still, so a retry is always the first, and is due at once.
                if let Some(retry) = &mut status.retry {
                    (retry.failures, retry.not_before.0) = (1, Timestamp::UNIX_EPOCH);
                }
                Arc::make_mut(record).status = *status;
            }
            (Self::Record(record), Change::Edit(edit)) => {
                let record = Arc::make_mut(record);
                let role = edit.role.unwrap_or(record.role);
                record.meta.generation += i64::from(std::mem::replace(&mut record.role, role) != role);
                record.labelled = if edit.labels.is_empty() { record.labelled } else { Some(role) };
                let promoted_in = edit
                    .annotations
                    .get(names::PROMOTED_IN)
                    .and_then(|text| names::generation_in(text, &record.meta.uid));
                // An outdated one means nothing, and would only tell states apart.
                record.promoted_in = promoted_in.or(record.promoted_in).filter(|it| *it == record.meta.generation);
                record.attach_requested |= edit.annotations.contains_key(keys::ATTACH_REQUEST);
                if edit.annotations.contains_key(keys::DETACH_REQUEST) {
                    (record.origin, record.detach_requested) = (Origin::Cleanup, true);
                }
            }
            (Self::Attachment(attachment), Change::Edit(mut edit)) => {
                let attachment = Arc::make_mut(attachment);
                attachment.node_id = edit.annotations.remove(names::NODE_ID_ANNOTATION).or(attachment.node_id.take());
                attachment.handle = Some(HANDLE.into());
            }
            (Self::Attachment(attachment), Change::AttachmentStatus(status)) => {
                let attachment = Arc::make_mut(attachment);
                attachment.attached = status.attached;
                attachment.metadata = status.attachment_metadata.unwrap_or_default();
                attachment.attach_error = status.attach_error.and_then(|error| error.message);
                attachment.detach_error = status.detach_error.and_then(|error| error.message);
            }
            (object, change) => unreachable!("{change:?} of {object:?}"),
        }
    }
}
