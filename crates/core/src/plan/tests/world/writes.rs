//! Applies the planner's writes as the API server would, and checks each against the promises.

use std::sync::Arc;

use diskmoor_api::{Role, State, keys};

use super::{HANDLE, World};
use crate::{
    batch::Work,
    call::Publication,
    names,
    step::{Change, Kind, New, Step},
    trim,
    view::{Meta, Origin, Record, Task},
};

impl World {
    /// `current` is whether the step was planned from the latest view.
    pub fn apply(&mut self, step: Step, current: bool) {
        self.writes += 1;
        self.requests += usize::from(matches!(step, Step::Change { change: Change::ReleaseRequests(_), .. }));
        match step {
            Step::Create { object: New::Volume(volume), .. } if self.view.volumes.is_empty() => {
                let mut volume = trim::volume(*volume, keys::AZURE_DRIVER).unwrap();
                volume.meta = self.born(volume.meta);
                self.view.volumes.push(volume.into());
            }
            Step::Create { object: New::Record(record), .. } if self.record(&record.spec.node_name).is_none() => {
                let mut record = trim::record(*record, keys::AZURE_DRIVER).unwrap();
                record.meta = self.born(record.meta);
                self.view.records.push(record.into());
            }
            Step::Create { object: New::Report(report), spare_name } if self.view.report_of(&spare_name).is_none() => {
                let mut report = trim::report(*report);
                report.meta = self.born(report.meta);
                self.node(&spare_name).report = Some(report.into());
            }
            Step::Change { kind, meta, change, .. }
                if self.meta(kind, &meta.name).is_some_and(|now| now.version == meta.version) =>
            {
                self.change(kind, &meta, change, current);
            }
            _ => {}
        }
        let in_flight = |uid: &String| {
            let mut records = self.view.records.iter().filter(|record| record.meta.uid == *uid);
            records.any(|record| matches!(record.state(), Some(State::Attaching | State::Detaching)))
        };
        let tasks = self
            .view
            .tasks
            .clone()
            .into_iter()
            .filter(|(uid, task)| matches!(task, Task::Running(_)) || in_flight(uid));
        self.view.tasks = tasks.collect();
        let primaries = self.view.records.iter().filter(|record| record.acting() == Some(Role::Primary));
        assert!(primaries.count() <= 1 && self.view.writers().count() <= 1, "two writers: {:#?}", self.view);
    }

    fn change(&mut self, kind: Kind, meta: &Meta, change: Change, current: bool) {
        let node =
            self.view.records.iter().find(|record| record.meta.name == meta.name).map(|record| record.node.clone());
        let attachment = self.view.attachments.iter_mut().find(|attachment| attachment.meta.name == meta.name);
        match change {
            Change::Delete => return self.touch(kind, &meta.name, delete),
            Change::Edit(edit) => {
                if let Some(attachment) = attachment.map(Arc::make_mut) {
                    attachment.node_id =
                        edit.annotations.get(names::NODE_ID_ANNOTATION).cloned().or(attachment.node_id.take());
                    attachment.handle = Some(HANDLE.into());
                }
                if let Some(node) = &node {
                    self.edit(node, |record| {
                        record.role = edit.role.unwrap_or(record.role);
                        record.labelled = if edit.labels.is_empty() { record.labelled } else { Some(record.role) };
                        let promoted_in = edit
                            .annotations
                            .get(names::PROMOTED_IN)
                            .and_then(|text| names::generation_in(text, &record.meta.uid));
                        record.promoted_in = promoted_in.or(record.promoted_in);
                        record.attach_requested |= edit.annotations.contains_key(keys::ATTACH_REQUEST);
                        record.older_layout = None;
                        let notes = record.publication.take().filter(|_| edit.dropped_annotations.is_empty());
                        let notes = notes.into_iter().flat_map(|it| it.annotations()).chain(edit.annotations.clone());
                        record.publication = Publication::read(&Some(notes.collect())).map(Box::new);
                        if edit.annotations.contains_key(keys::DETACH_REQUEST) {
                            (record.origin, record.detach_requested) = (Origin::Cleanup, true);
                        }
                    });
                }
                return self.touch(kind, &meta.name, |meta| {
                    meta.finalizers = edit.finalizers.unwrap_or(meta.finalizers.clone())
                });
            }
            Change::Fenced(list) => self.report(&meta.name).fenced = list,
            Change::ReleaseRequests(list) => self.report(&meta.name).requests = list,
            Change::VolumeStatus(status, _) => Arc::make_mut(&mut self.view.volumes[0]).status = Some(*status),
            Change::AttachmentStatus(status) => {
                let attachment = Arc::make_mut(attachment.unwrap());
                let (node, news) = (attachment.node.clone(), status.attached && !attachment.attached);
                attachment.attached = status.attached;
                attachment.metadata = status.attachment_metadata.unwrap_or_default();
                attachment.attach_error = status.attach_error.and_then(|error| error.message);
                attachment.detach_error = status.detach_error.and_then(|error| error.message);
                let backed = self.role(&node) == Some(Role::Primary) || !self.policy.can.attach;
                assert!(!news || !current || backed, "attached with no Primary");
            }
            Change::RecordStatus(status, job) => {
                let node = node.unwrap();
                let before = self.record(&node).unwrap().clone();
                self.edit(&node, |record| record.status = *status);
                self.check(&before, current);
                if let Some(job) = job {
                    let elsewhere = self.view.records.iter().any(|it| {
                        it.node != node && self.holders.contains(&it.node) && it.status.vm.is_some() && !it.is_cut_off()
                    });
                    let attaches = matches!(job.work, Work::Attach { .. });
                    assert!(self.policy.can.roles || !attaches || !elsewhere, "attached twice: {:#?}", self.view);
                    assert!(self.queued.is_empty(), "two operations on one disk");
                    self.view.tasks.insert(meta.uid.clone(), Task::Running(None));
                    self.view.sighting = None;
                    self.started.push((self.now, (*job).clone()));
                    self.queued.push((meta.uid.clone(), *job));
                }
            }
            other => unreachable!("{other:?}"),
        }
        self.touch(kind, &meta.name, |_| {});
    }

    fn check(&self, before: &Record, current: bool) {
        let after = self.record(&before.node).unwrap();
        assert!(after.state().is_none_or(|state| state.may_follow(before.state())));
        assert!(!before.detach_has_begun() || after.status.usable_as().is_none(), "a detach was taken back");

        let (node, attachment) =
            (self.view.nodes.get(&after.node).cloned().unwrap_or_default(), self.attachment(&after.node));
        let live = attachment.is_some_and(|attachment| !attachment.meta.deleting) || after.is_published();
        let was_used = attachment.is_some()
            || before.publication.is_some()
            || before.origin == Origin::Bridge
            || before.status.annotation.contains_key(keys::VOLUME_ATTACHMENT);
        let excused = after.force_detach
            || after.status.fence.is_some()
            || (!node.ready && !live && (was_used || before.origin == Origin::Replica));
        let detaches = after.detach_has_begun() && !before.detach_has_begun();
        let forces = after.state() == Some(State::ForceDetachPending) && before.state() != after.state();
        let demotes = (before.acting(), after.acting()) == (Some(Role::Primary), Some(Role::Replica));
        assert!(!(detaches || forces) || !(live || node.in_use) || excused, "detached while claimed: {before:#?}");
        assert!(!demotes || !(live || node.in_use), "demoted while claimed");
        let word = node.report.as_ref().and_then(|report| report.disks.values().next()?.released_epoch);
        assert!(
            !demotes || !was_used || before.origin == Origin::Bridge || word >= Some(before.epoch()),
            "demoted without proof"
        );
        if current && after.state() == Some(State::Detached) && before.state() != after.state() {
            assert!(!self.holders.contains(&after.node), "Detached while the cloud has it");
        }
    }

    fn meta(&mut self, kind: Kind, name: &str) -> Option<&mut Meta> {
        let view = &mut self.view;
        let named = |meta: &&mut Meta| meta.name == name;
        match kind {
            Kind::Record => view.records.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named),
            Kind::Volume => view.volumes.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named),
            Kind::Attachment => view.attachments.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named),
            Kind::Report => Some(&mut Arc::make_mut(view.nodes.get_mut(name)?.report.as_mut()?).meta),
            Kind::Claim | Kind::Pod | Kind::Node | Kind::Snapshot | Kind::Content => None,
            Kind::Pv => view.pvs.iter_mut().map(|object| &mut Arc::make_mut(object).meta).find(named),
        }
    }

    pub(super) fn touch(&mut self, kind: Kind, name: &str, change: impl FnOnce(&mut Meta)) {
        self.serial += 1;
        let version = self.serial.to_string();
        if let Some(meta) = self.meta(kind, name) {
            change(meta);
            meta.version = version;
        }
        let stays = |meta: &Meta| !meta.deleting || !meta.finalizers.is_empty();
        self.view.records.retain(|object| stays(&object.meta));
        self.view.volumes.retain(|object| stays(&object.meta));
        self.view.attachments.retain(|object| stays(&object.meta));
    }
}

pub(super) fn delete(meta: &mut Meta) {
    meta.generation += i64::from(!meta.deleting);
    meta.deleting = true;
}
