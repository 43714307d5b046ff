//! VolumeAttachments: the external-attacher's contract, kept by asking for a Primary and reporting on it.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{AttachmentDetail, Role, State, keys};
use k8s_openapi::api::storage::v1::{VolumeAttachmentStatus, VolumeError};

use super::{Flow, Planner, Stop, intent::Intent, objects};
use crate::{
    cloud::Code,
    ids::DiskId,
    names,
    step::{Change, Edit, Kind, Notice, Reread, Step},
    view::{Attachment, Attributes, Record},
    wait::{Reason, Wait},
};

/// The API server refuses a longer error message on a VolumeAttachment.
const MESSAGE_LIMIT: usize = 1024;
/// How often to look for a pod that waits behind a deleted VolumeAttachment.
const POD_CHECK: Duration = Duration::from_secs(20);

/// For this long after a record became Primary, our copy of it is taken to be current.
const NEWS: Duration = Duration::from_secs(3);

/// An error to show on a VolumeAttachment.
#[derive(Clone)]
pub(super) struct Complaint(pub(super) Code, pub(super) String);

impl<'a> Planner<'a> {
    pub(super) fn plan_attachments(&mut self, disk: &DiskId) {
        for attachment in self.attachments_to_serve() {
            if attachment.meta.deleting {
                self.see_off(disk, attachment);
            } else if let Err(Stop::Wait(wait)) = self.serve(disk, attachment) {
                let code = wait.reason.code().unwrap_or(Code::FailedPrecondition);
                self.refuse(attachment, Complaint(code, wait.message));
            }
        }
    }

    /// None if there is no attach step, which leaves only saying that each is attached.
    pub(super) fn attachments_to_serve(&mut self) -> &'a [Arc<Attachment>] {
        let attachments = &self.view.attachments;
        if self.policy.can.attach {
            return attachments;
        }
        for attachment in attachments {
            match attachment.meta.deleting {
                true => self.drop_finalizer(Kind::Attachment, &attachment.meta),
                false => self.report(attachment, true, None, None),
            }
        }
        &[]
    }

    fn serve(&mut self, disk: &DiskId, attachment: &'a Attachment) -> Flow {
        let node = &attachment.node;
        let record = self.view.record_on(node);
        self.take_on(disk, attachment, record.is_some())?;
        let Some(record) = record else {
            let _ = self.make_volume(disk);
            return self.make_record(disk, attachment);
        };
        let noted = knows_of(record, attachment);
        match self.writable(record).filter(|_| noted) {
            Some(detail) => {
                let current = attachment.attached && attachment.attach_error.is_none();
                // The cloud's own driver may have left other keys beside the LUN, and its volumes need no write.
                let same = match self.goes_by_replies() {
                    true => attachment.metadata == detail.publish_context,
                    false => attachment.metadata.get(keys::LUN) == detail.publish_context.get(keys::LUN),
                };
                if !attachment.attached && self.policy.jobs.attacher && !self.has_just_become_ready(record) {
                    // Another leader may have taken the disk away and said so, while our watch of records stalled.
                    self.fresh(node, Reread::Known)?;
                }
                if !current || !same {
                    let attachment_metadata = Some(detail.publish_context.clone());
                    let status = VolumeAttachmentStatus { attached: true, attachment_metadata, ..Default::default() };
                    self.change(Kind::Attachment, &attachment.meta, Change::AttachmentStatus(status.into()), None);
                }
            }
            // What the driver before us reported stands until the cloud says otherwise.
            None if attachment.attached && !self.is_refuted(record) => {}
            None => self.report(attachment, false, complaint(record), None),
        }
        Ok(())
    }

    fn has_just_become_ready(&self, record: &Record) -> bool {
        let ready = record.status.condition(keys::READY_CONDITION);
        ready.is_some_and(|ready| self.since(ready.last_transition_time.0) < NEWS)
    }

    /// The record's attachment, if its node may be told to use it.
    pub(super) fn writable<'r>(&self, record: &'r Record) -> Option<&'r AttachmentDetail> {
        let is_revoked_now = self.plan.steps.iter().any(|step| {
            matches!(step, Step::Change { meta, change: Change::RecordStatus(next, _), .. }
                if meta.uid == record.meta.uid && next.usable_as() != Some(Role::Primary))
        });
        let usable = record.status.usable_as() == Some(Role::Primary)
            && !is_revoked_now
            && record.status.vm.is_some()
            && self.former_vm(record).is_none()
            && !self.view.doubts.contains(&record.node)
            && self.intent(record) != Intent::Leave
            && self.view.writers().any(|writer| writer.uid == record.meta.uid);
        record.status.detail.as_ref().filter(|_| usable)
    }

    /// Checks a VolumeAttachment, and passes once it and its PersistentVolume bear the finalizer.
    fn take_on(&mut self, disk: &DiskId, attachment: &'a Attachment, has_record: bool) -> Flow {
        // Another attacher's finalizer shows that it has made these checks. It may be calling another driver, so
        // without a call we only adopt what it has attached.
        if !self.policy.jobs.attacher {
            let taken_on = attachment.meta.has_finalizer(&self.attacher_finalizer);
            return if taken_on && (has_record || attachment.attached) { Ok(()) } else { Err(Stop::Later) };
        }
        let view = self.view;
        let pv = view.pv_of(attachment);
        let registered = view.nodes.get(&attachment.node).and_then(|node| node.csi_id.as_ref());
        let node_id = attachment.node_id.as_ref().or(registered);
        let under_way = attachment.attached || (has_record && attachment.meta.has_finalizer(&self.attacher_finalizer));
        let pv_name = attachment.pv.as_deref().unwrap_or("(inline)");
        let unfit = |message: String| Some(Wait::new(Reason::VolumeUnavailable, message));
        let obstacle = match view.source_of(attachment).map(|source| &source.flaw) {
            _ if under_way => None,
            None => unfit(unknown_pv(pv_name, &self.policy.driver)),
            Some(Some(flaw)) => unfit(format!("PersistentVolume {pv_name} cannot be attached: {flaw}.")),
            _ if pv.is_some_and(|pv| pv.meta.deleting) => {
                unfit(format!("PersistentVolume {pv_name} is marked for deletion. Use another volume."))
            }
            _ if !view.nodes.contains_key(&attachment.node) => Some(Wait::no_node(&attachment.node)),
            _ if node_id.is_none() => Some(Wait::unregistered(&attachment.node, &self.policy.driver)),
            _ => None,
        };
        if let Some(wait) = obstacle {
            self.fresh(&attachment.node, Reread::Known)?;
            return Err(wait.into());
        }

        // The PersistentVolume goes first, so that no VolumeAttachment of ours can outlive it.
        if let Some(pv) = pv.filter(|pv| !pv.meta.deleting) {
            self.edit(Kind::Pv, &pv.meta, Edit::adding_finalizer(&pv.meta, &self.attacher_finalizer))?;
        }
        let mut edit = Edit::adding_finalizer(&attachment.meta, &self.attacher_finalizer);
        // A cloud can look a VM up by its node's name. A call that goes by replies needs the real id.
        let node_id = node_id.or((!self.goes_by_replies()).then_some(&attachment.node));
        if let Some(node_id) = node_id.filter(|_| attachment.node_id.is_none()) {
            edit.annotations.insert(names::NODE_ID_ANNOTATION.into(), node_id.clone());
        }
        if attachment.handle.is_none() {
            edit.annotations.insert(keys::VOLUME_ID.into(), self.handle_of(disk, attachment));
        }
        self.edit(Kind::Attachment, &attachment.meta, edit)
    }

    fn handle_of(&self, disk: &DiskId, attachment: &Attachment) -> String {
        self.view.source_of(attachment).map_or(self.handle(disk), |source| &source.handle).into()
    }

    fn make_record(&mut self, disk: &DiskId, attachment: &Attachment) -> Flow {
        let context = self.view.source_of(attachment).map_or_else(Attributes::new, |source| source.attributes.clone());
        let handle = self.handle_of(disk, attachment);
        self.push(objects::bridge_record(&self.policy.driver, disk, &handle, &attachment.node, context));
        self.refusal()
    }

    fn is_refuted(&self, record: &Record) -> bool {
        let absent = self.view.sighting.as_ref().is_some_and(|sighting| {
            let (Ok(disk), Some(Ok(machine))) = (&sighting.disk, sighting.machines.get(&record.node)) else {
                return false;
            };
            let holders = disk.as_ref().map_or(&[][..], |disk| &disk.holders);
            holders.iter().all(|holder| machine.id.as_ref().is_some_and(|id| id != holder))
        });
        record.detach_has_begun()
            || record.is_cut_off()
            || self.former_vm(record).is_some()
            || (record.state() != Some(State::Attached) && absent)
    }

    fn see_off(&mut self, disk: &DiskId, attachment: &'a Attachment) {
        let node = &attachment.node;
        let record = self.view.record_on(node);
        if !attachment.meta.has_finalizer(&self.attacher_finalizer) {
            // Someone else's finalizer keeps it.
            return self.report(attachment, false, None, None);
        }
        if self.user_of(node).is_some() {
            // Another VolumeAttachment shares the record, and the last one releases it.
            return self.drop_finalizer(Kind::Attachment, &attachment.meta);
        }
        let Some(record) = record else {
            if self.policy.jobs.attacher
                && let Err(Stop::Wait(wait)) = self.make_record(disk, attachment)
            {
                self.refuse(attachment, Complaint(Code::FailedPrecondition, wait.message));
            }
            return;
        };
        let a_replica = record.role == Role::Replica && record.status.usable_as() == Some(Role::Replica);
        let let_go = record.is_cut_off() || (self.policy.can.roles && a_replica && !self.may_still_write(record));
        if let_go && self.view.writers().all(|writer| writer.node_name != *node) {
            if knows_of(record, attachment) || self.fresh(node, Reread::Known).is_ok() {
                self.drop_finalizer(Kind::Attachment, &attachment.meta);
            }
            return;
        }
        if self.has_nothing_to_detach(record) {
            if self.fresh(node, Reread::Known).is_ok() {
                self.drop_finalizer(Kind::Attachment, &attachment.meta);
            }
            return;
        }
        if self.is_awaited_again(record).is_ok() {
            let message = "A new pod on the same node needs the disk, so it stays attached for that pod.".into();
            let edit = Edit::removing_finalizer(&attachment.meta, &self.attacher_finalizer);
            let notice = Notice { warning: false, reason: "KeptAttached", message };
            return self.change(Kind::Attachment, &attachment.meta, Change::Edit(edit), Some(notice));
        }
        if let Some(complaint) = complaint(record) {
            self.refuse(attachment, complaint);
        }
    }

    /// A kubelet lists a volume as in use before it is attached. If a new pod does that behind a deleted
    /// VolumeAttachment, the detach waits for the pod and the pod for a new VolumeAttachment, which Kubernetes makes
    /// only once the old one is gone. Letting the old one go is safe: the record stays, with its right to write.
    pub(super) fn is_awaited_again(&mut self, record: &Record) -> Flow {
        let noted = record.status.annotation.contains_key(keys::VOLUME_ATTACHMENT);
        if !noted || !matches!(self.intent(record), Intent::Held(..)) {
            return Err(Stop::Later);
        }
        self.wake_at(self.after(POD_CHECK));
        self.fresh(&record.node, Reread::Known)?;
        if self.view.fresh.awaited_on.contains(&record.node) { Ok(()) } else { Err(Stop::Later) }
    }

    /// Shows why the request cannot be met, and changes nothing else.
    pub(super) fn refuse(&mut self, attachment: &Attachment, complaint: Complaint) {
        if attachment.meta.deleting {
            self.report(attachment, attachment.attached, None, Some(complaint));
        } else if !attachment.attached {
            self.report(attachment, false, Some(complaint), None);
        }
    }

    fn report(
        &mut self,
        attachment: &Attachment,
        attached: bool,
        attach: Option<Complaint>,
        detach: Option<Complaint>,
    ) {
        let error = |Complaint(code, mut message)| {
            message.truncate(message.floor_char_boundary(MESSAGE_LIMIT));
            VolumeError { message: Some(message), time: Some(self.stamp()), error_code: Some(code as i32) }
        };
        let (attach_error, detach_error) = (attach.map(error), detach.map(error));
        let text = |error: &Option<VolumeError>| error.as_ref().and_then(|error| error.message.clone());
        if (attached, &text(&attach_error), &text(&detach_error))
            == (attachment.attached, &attachment.attach_error, &attachment.detach_error)
        {
            return;
        }
        let attachment_metadata = Some(attachment.metadata.clone()).filter(|metadata| attached && !metadata.is_empty());
        let status = VolumeAttachmentStatus { attached, attachment_metadata, attach_error, detach_error };
        self.change(Kind::Attachment, &attachment.meta, Change::AttachmentStatus(status.into()), None);
    }

    /// Lets a deleted PersistentVolume go once no VolumeAttachment names it.
    pub(super) fn release_pvs(&mut self) {
        let view = self.view;
        for pv in view.pvs.iter().filter(|pv| pv.meta.deleting) {
            if view.attachments.iter().all(|attachment| attachment.pv.as_ref() != Some(&pv.meta.name)) {
                self.drop_finalizer(Kind::Pv, &pv.meta);
            }
        }
    }
}

/// Whether the record has been written since the VolumeAttachment appeared. That compare-and-swap is what shows
/// that our copy of the record is not from before it.
fn knows_of(record: &Record, attachment: &Attachment) -> bool {
    let uids = record.status.annotation.get(names::USERS_NOTE);
    uids.is_some_and(|uids| uids.split(',').any(|uid| uid == attachment.meta.uid))
}

pub(super) fn unknown_pv(name: &str, driver: &str) -> String {
    format!(
        "PersistentVolume {name} does not exist or is not a volume of driver {driver}. Create it, or correct the reference."
    )
}

/// What the record has to say to its VolumeAttachments.
fn complaint(record: &Record) -> Option<Complaint> {
    blockage(record).or_else(|| last_error(record))
}

/// A wait that will not end by itself.
pub(super) fn blockage(record: &Record) -> Option<Complaint> {
    let blocked = record.status.condition(keys::BLOCKED_CONDITION)?;
    Some(Complaint(Reason::named(&blocked.reason)?.code()?, blocked.message.clone()))
}

pub(super) fn last_error(record: &Record) -> Option<Complaint> {
    let error = record.status.error.as_ref()?;
    Some(Complaint(Code::named(&error.code).unwrap_or(Code::Internal), error.message.clone()))
}
