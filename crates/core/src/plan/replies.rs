//! A record's steps where no VM can be read. The back end's calls can be repeated, and their replies are the proof.
//!
//! A record's VM is then the id under which its node's plugin registered. Nothing is read before a call: it is for
//! the back end to refuse a volume that is held elsewhere.

use diskmoor_api::{DetachProgress, State, VmRef, keys};

use super::{Flow, Planner, Stop, detach::confirm_detach, record::Draft};
use crate::{
    batch::{Job, Terms, Work},
    capabilities::Sight,
    cloud::{CloudError, Code, Disk, ErrorKind, Priority},
    ids::VmId,
    names,
    sighting::Depth,
    trim,
    usage::{SecretRef, Usage},
    view::{Record, Source, Subject},
    wait::Wait,
};

impl<'a> Planner<'a> {
    pub(super) fn goes_by_replies(&self) -> bool {
        self.policy.can.sight != Sight::Full
    }

    /// Starts the attach of a Primary whose turn it is. An attachment that is already there is adopted by the same call.
    pub(super) fn attach_by_call(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        if let Some(old) = self.former_vm(record) {
            return Err(Wait::vm_replaced(&record.node, &old).into());
        }
        let vm = self.node_id(record).ok_or_else(|| Wait::unregistered(&record.node, &self.policy.driver))?;
        self.turn = Some(record.node.clone());
        self.take_right_to_write(record)?;

        draft.enter(State::Attaching)?;
        let terms = self.terms(record);
        if let Some(SecretRef { namespace, name }) = &terms.secret {
            draft.status.annotation.insert(names::PUBLISH_SECRET_NOTE.into(), format!("{namespace}/{name}"));
        }
        draft.status.detail = None;
        draft.job = Some(Job {
            disk: draft.disk.clone(),
            node: record.node.clone(),
            vm: VmId::exact(&vm.id),
            unique_id: None,
            // No pod waits for an adoption, and there may be thousands.
            priority: if self.is_writing(record) { Priority::Upkeep } else { draft.priority() },
            work: Work::Attach {
                disk: Disk::held_by(draft.disk.clone(), Vec::new()),
                context: record.context.clone(),
                unused: false,
            },
            terms,
            node_may_write: false,
        });
        draft.status.vm = Some(vm);
        Ok(())
    }

    /// The id that an earlier call was made with comes first, be it ours or that of the attacher before us.
    pub(super) fn node_id(&self, record: &Record) -> Option<VmRef> {
        let noted = |used: bool| {
            let mut attachments = self.view.attachments_on(&record.node);
            attachments.find_map(|va| va.node_id.clone().filter(|_| used == (va.attached || va.meta.deleting)))
        };
        let registered = || self.view.nodes.get(&record.node)?.csi_id.clone();
        let found = || noted(true).or_else(registered).or_else(|| noted(false));
        record.status.vm.clone().or_else(|| Some(VmRef { id: found()?, unique_id: None }))
    }

    /// From the volume that the node's VolumeAttachment names, else any other, else the AzVolume and the record.
    pub(super) fn terms(&self, record: &Record) -> Terms {
        let view = self.view;
        let own = view.attachments_on(&record.node).find_map(|attachment| view.source_of(attachment));
        if let Some(Source { usage, secrets, .. }) = own.or_else(|| view.sources().next()) {
            return Terms { usage: usage.clone(), secret: secrets.publish.as_deref().cloned() };
        }
        let mode = view.volumes.iter().find_map(|volume| volume.modes.first().copied());
        let (access_mode, block) = mode.unwrap_or((trim::SINGLE_NODE_MULTI_WRITER, true));
        let noted = record.status.annotation.get(names::PUBLISH_SECRET_NOTE).and_then(|note| note.split_once('/'));
        Terms {
            usage: Usage { access_mode, block, ..Usage::default() },
            secret: noted.and_then(|(namespace, name)| SecretRef::new(Some(namespace), Some(name))),
        }
    }

    /// Sends an Attached record back to Pending if its reply is missing or no longer holds. Says whether it did.
    pub(super) fn verify_reply(&mut self, draft: &mut Draft<'a>) -> Flow<bool> {
        let record = draft.record;
        // A list can leave a volume out, so only an unpublish ends an attachment under an earlier id.
        if let Some(old) = self.former_vm(record) {
            return Err(Wait::vm_replaced(&record.node, &old).into());
        }
        let doubted = self.view.doubts.contains(&record.node);
        if record.status.vm.is_none() || record.status.detail.is_none() || (doubted && self.is_listed_absent(record)?) {
            return draft.drift().map(|()| true);
        }
        Ok(false)
    }

    /// False for a back end that lists no holders.
    fn is_listed_absent(&mut self, record: &Record) -> Flow<bool> {
        Ok(self.policy.can.sight == Sight::Holders
            && !self.look(&record.node, Depth::Proof, Priority::Upkeep)?.is_held())
    }

    pub(super) fn recover_unpublish(&mut self, draft: &mut Draft<'a>) -> Flow {
        let record = draft.record;
        let from = draft.status.detach.get_or_insert(DetachProgress { from: None }).from;
        if record.status.vm.is_some() {
            return self.restart_detach(draft, from);
        }
        // No call can have been made for a node whose id was never known.
        if !self.is_writing(record) || record.force_detach {
            return confirm_detach(draft);
        }
        let message = format!(
            "the driver's id for node {} is unknown; put it in the VolumeAttachment's annotation {}",
            record.node,
            names::NODE_ID_ANNOTATION
        );
        self.detach_failed(draft, &CloudError::new(ErrorKind::VmGone, Code::FailedPrecondition, message))
    }

    /// "Not found" is how a back end says that it cannot tell whether the volume is detached. An operator may know.
    pub(super) fn not_found(&mut self, draft: &mut Draft<'a>, error: &CloudError) -> Flow {
        if draft.record.force_detach {
            return confirm_detach(draft);
        }
        let message = format!(
            "{error}; if you know that it is detached, set the annotation {}=true on AzVolumeAttachment {}",
            keys::FORCE_DETACH,
            draft.record.meta.name
        );
        self.detach_failed(draft, &CloudError { message, ..error.clone() })
    }

    /// Has the disk detached from a node whose record has vanished. Passes if the Node has too, and its id with it.
    pub(super) fn clear_after_orphan(&mut self, node: &str) -> Flow {
        match &self.view.subject {
            _ if !self.view.nodes.contains_key(node) && self.departing_on(node).is_none() => Ok(()),
            Subject::Disk(disk) if self.is_unwanted_on(node) => self.start_cleanup(disk, node).and(Err(Stop::Later)),
            _ => Err(Stop::Later),
        }
    }
}
