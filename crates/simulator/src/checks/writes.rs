//! Checks of each write to the API server.

use std::time::Duration;

use diskmoor_api::{State, keys};
use diskmoor_core::names;

use super::{Promise, READ_AND_WRITE};
use crate::{
    actions::vm_of,
    api::{Kind, Namespace, Object},
    world::{Actor, DRIVER, World},
};

/// An attachment that is adopted was read a moment before its record entered Attaching.
const ADOPTION: Duration = Duration::from_secs(25);

impl World {
    pub(crate) fn check_write(&mut self, actor: Actor, kind: Kind, old: Option<&Object>, new: Option<&Object>) {
        let by_us = matches!(actor, Actor::Controller(_));
        if by_us {
            self.history.last_write = self.now();
        }
        match (kind, old, new) {
            (Kind::Record, Some(old), None) if !by_us => self.history.lost_notes.push(old.disk().into()),
            (Kind::Volume, Some(old), None) if !by_us => {
                self.history.lost_notes.push(old.text("status.detail.volume_id").into())
            }
            _ => {}
        }
        match (kind, old, new) {
            (Kind::Record, Some(old), Some(new)) => self.check_record(actor, old, new),
            (Kind::Record, Some(old), None) if by_us => self.check_removal(old),
            (Kind::Volume, _, Some(new))
                if new.list("status.writers").len() > 1 && !self.is_multi_node(new.text("status.detail.volume_id")) =>
            {
                self.violate(Promise::OneWriter, format!("AzVolume {} has two writers", new.name()));
            }
            (Kind::Volume, Some(old), None) if !by_us || self.history.dropped_volumes.contains(old.uid()) => {
                self.history.unwatched.insert(old.text("spec.persistentVolume").into());
            }
            (Kind::Volume, _, Some(new)) if !by_us && new.is_deleting() => {
                self.history.dropped_volumes.insert(new.uid().into());
            }
            (Kind::Attachment, Some(old), Some(new)) if old.at("status.attached") != new.at("status.attached") => {
                self.check_attachment(new);
            }
            (Kind::Report, _, Some(report)) => {
                let uids = report.list("spec.fenced").iter().filter_map(|entry| entry["uid"].as_str());
                self.history.listed.extend(uids.map(String::from));
            }
            (Kind::Pod, Some(pod), None) if by_us => self.check_force_deletion(pod),
            (Kind::Pv, _, Some(pv)) => {
                let asked =
                    pv.text("status.phase") == "Released" && pv.text("spec.persistentVolumeReclaimPolicy") == "Delete";
                self.note_owner(pv.disk(), asked);
                self.history.made_very_late.remove(pv.disk());
            }
            (Kind::Content, _, Some(content)) => {
                let asked = content.is_deleting() && content.text("spec.deletionPolicy") == "Delete";
                self.note_owner(content.text("status.snapshotHandle"), asked);
            }
            (Kind::Content, Some(old), None) if old.text("spec.deletionPolicy") == "Retain" => {
                self.history.retained.insert(format!("/snapshots/snapshot-{}", old.text("spec.volumeSnapshotRef.uid")));
            }
            _ => {}
        }
        if matches!(kind, Kind::Record | Kind::Attachment | Kind::Pod | Kind::Node | Kind::Report) {
            self.note_forfeits();
        }
        if matches!(kind, Kind::Attachment | Kind::Pod | Kind::Node | Kind::CsiDriver) {
            self.note_given_up_records();
        }
        match (kind, new) {
            (Kind::Record, Some(record)) => self.note_served(record.node(), record.disk()),
            (Kind::Attachment, Some(it)) => self.note_served(it.node(), it.note(keys::VOLUME_ID).unwrap_or_default()),
            _ => {}
        }
    }

    fn note_served(&mut self, node: &str, disk: &str) {
        if self.record_on(node, disk).is_some_and(|record| record.allows_staging()) {
            let attachment = self.api.get(Kind::Attachment, &names::volume_attachment(DRIVER, disk, node));
            self.history.served.extend(attachment.map(|it| it.uid().to_owned()));
        }
    }

    /// Forgets the records' history. After a restore of etcd, what each says was true at some time since the start.
    pub(crate) fn forget_records(&mut self) {
        let history = &mut self.history;
        history
            .attach_began
            .retain(|uid, _| self.api.iter(Kind::Record).any(|it| it.uid() == uid && it.has("status.vm")));
        history
            .attach_began
            .values_mut()
            .chain(history.detach_began.values_mut())
            .for_each(|time| *time = Duration::ZERO);
    }

    fn note_owner(&mut self, handle: &str, pending_deletion: bool) {
        self.history.owned.insert(handle.into());
        self.history.pending_deletion.extend(pending_deletion.then(|| handle.into()));
    }

    fn check_record(&mut self, actor: Actor, old: &Object, new: &Object) {
        let (now, uid, key) = (self.now(), new.uid().to_owned(), (vm_of(new.node()).to_owned(), new.disk().to_owned()));
        if actor == Actor::Operator && old["spec"] != new["spec"] {
            self.history.edited.insert(uid.clone());
        }
        self.check_rewording(actor, old, new);
        if new.has("status.fence") && !old.has("status.fence") {
            self.check_new_fence(new);
        }
        if new.text("status.fence.step") == "PowerOff" {
            self.history.may_power_off.insert(key.0.clone());
        }
        self.history.primaries.extend(new.allows_staging().then(|| uid.clone()));
        if is_primary(new) && !is_primary(old) && !self.is_multi_node(new.disk()) {
            let rivals = self.api.iter(Kind::Record).filter(|it| it.disk() == new.disk() && is_primary(it));
            if let [one, other, ..] = Vec::from_iter(rivals.map(|it| it.node().to_owned())).as_slice() {
                self.violate(Promise::OneWriter, format!("{} is Primary on both {one} and {other}", new.disk()));
            }
        }
        let Some(state) = new.state().filter(|state| old.state() != Some(*state)) else { return };
        *self.coverage.edges.entry((old.state(), state)).or_default() += 1;
        let (node, disk) = &key;
        match state {
            State::Attaching if new.has_finalizer(keys::ATTACHMENT_FINALIZER) && new.has("status.vm") => {
                self.history.attach_began.insert(uid, now.saturating_sub(ADOPTION));
                self.history.may_attach.insert(key);
            }
            State::Detaching => {
                self.check_listed(old);
                self.note_overtaken_mount(old);
                self.history.detach_began.entry(uid).or_insert(now);
                self.history.may_detach.insert(key);
            }
            State::Attached if old.state() == Some(State::Attaching) && !self.has_been(new, true) => {
                self.violate(
                    Promise::AttachedMeansAttached,
                    format!("{disk} is called Attached, and is not on {node}"),
                );
            }
            State::Detached if !self.has_been(new, false) => {
                self.violate(
                    Promise::RecordOutlivesAttach,
                    format!("{disk} is called Detached, and is still on {node}"),
                );
            }
            _ => {}
        }
    }

    /// A detach that begins under a mount which the Node lists has to reserve the LUN first.
    fn check_listed(&mut self, record: &Object) {
        let mount = self.kubelets.get(record.node()).and_then(|kubelet| kubelet.mounts.get(record.disk()));
        let node = self.api.get(Kind::Node, record.node());
        let is_listed_in_use = mount.zip(node).is_some_and(|(mount, node)| {
            mount.is_live && mount.record == record.uid() && mount.listed_by.as_deref() == Some(node.uid())
        });
        let can_list = self.api.namespace == Namespace::Active;
        if is_listed_in_use && can_list && !self.history.listed.contains(record.uid()) {
            let detail =
                format!("{} is taken from under a mount on {} with its LUN free", record.disk(), record.node());
            self.violate(Promise::NothingDestructiveOnACache, detail);
        }
    }

    /// Whether the disk has been attached to the record's VM, or detached from it, at some time since that began.
    fn has_been(&self, record: &Object, attached: bool) -> bool {
        let (unique_id, disk) = (record.text("status.vm.uniqueId"), record.disk());
        let vm = self.cloud.vms.values().find(|vm| vm.unique_id == unique_id);
        let began = if attached { &self.history.attach_began } else { &self.history.detach_began }.get(record.uid());
        vm.is_some_and(|vm| vm.attached.contains_key(disk)) == attached
            || self.history.changed.get(&(unique_id.into(), disk.into())).is_some_and(|time| Some(time) >= began)
    }

    fn check_removal(&mut self, record: &Object) {
        if self.history.primaries.contains(record.uid()) {
            let now = self.now();
            self.history.primary_removed_at.insert((record.node().into(), record.disk().into()), now);
        }
        // A restore of etcd can bring back a record for the same attachment, which then stands for it. One that names the
        // same VM and has yet to begin its detach has to prove that detach before it goes.
        let has_twin = self.api.iter(Kind::Record).any(|other| {
            let is_same_attachment = (other.disk(), other.node()) == (record.disk(), record.node());
            let will_detach = other.at("status.vm") == record.at("status.vm")
                && self.history.attach_began.contains_key(other.uid())
                && !other.has("status.detach");
            other.uid() != record.uid() && is_same_attachment && (other.state() == Some(State::Attached) || will_detach)
        });
        if self.history.attach_began.contains_key(record.uid()) && record.state() != Some(State::Detached) && !has_twin
        {
            self.violate(Promise::RecordOutlivesAttach, format!("record {} goes before it is Detached", record.name()));
        }
    }

    /// A write that is slow or late may be overtaken, so it is enough that the record has been Primary, or one that
    /// it has just replaced and that served the same VolumeAttachment.
    fn check_attachment(&mut self, attachment: &Object) {
        let disk = attachment.note(keys::VOLUME_ID).unwrap_or_default();
        let place = (attachment.node().to_owned(), disk.to_owned());
        let removed_at = self.history.primary_removed_at.get(&place);
        let is_just_replaced = removed_at.is_some_and(|time| self.now() < *time + READ_AND_WRITE);
        let confirmed =
            self.record_on(attachment.node(), disk).is_none_or(|it| self.history.primaries.contains(it.uid()))
                || self.history.erased_primaries.contains(&place)
                || (is_just_replaced && self.history.served.contains(attachment.uid()));
        if *attachment.at("status.attached") == true && !confirmed {
            let detail =
                format!("the VolumeAttachment of {disk} on {} says attached, with no Primary", attachment.node());
            self.violate(Promise::AttachedMeansAttached, detail);
        }
    }

    fn check_force_deletion(&mut self, pod: &Object) {
        if self.kubelets[pod.node()]
            .mounts
            .iter()
            .any(|(disk, mount)| mount.pod == pod.uid() && self.can_write(pod.node(), disk, mount))
        {
            self.violate(Promise::OneWriter, format!("pod {} is force-deleted while it can write", pod.name()));
        }
    }
}

/// One that is being detached still counts.
fn is_primary(record: &Object) -> bool {
    record.text("status.detail.role") == "Primary" && record.state() != Some(State::Detached)
}
