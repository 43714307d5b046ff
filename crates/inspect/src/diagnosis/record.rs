//! What the controller has written about a disk: its waits, its failures, and what is short of what was asked.

use diskmoor_api::{AzError, AzVolumeStatus, Role, State, keys};
use diskmoor_core::{
    objects::{AzAttachment, AzVolume, RecordOrigin, VolumeState, Wait},
    reason::Reason,
    view::options,
};
use diskmoor_types::Code;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::{Diagnosis, cause_and_remedy, sentence};
use crate::{
    facts::Disk,
    finding::{Finding, Kind, Object, Verdict},
    page::count,
};

pub(super) fn reason_of(record: &AzAttachment) -> Option<Reason> {
    Reason::named(&record.status.condition(keys::BLOCKED_CONDITION)?.reason)
}

impl Diagnosis<'_> {
    /// Why the record waits, or why its last attempt failed while the next is under way.
    pub(super) fn record_blocker(&self, disk: &Disk, record: &AzAttachment) -> Option<Finding> {
        let (object, error) = (disk.record_object(record), record.status.error.as_ref());
        let (reason, work) =
            if record.detach_has_begun() { (Reason::DetachFailed, "detach") } else { (Reason::AttachFailed, "attach") };
        let failing = Wait::of_record(&record.status).filter(|wait| wait.reason == reason);
        let ready = record.status.condition(keys::READY_CONDITION);
        let since = failing.map(|wait| wait.since).or(ready.map(|ready| ready.last_transition_time.0));
        let failure = error.map(|error| {
            let attempts = count(record.status.retry.as_ref().map_or(1, |retry| retry.failures as usize), "time");
            let lead = format!("The {work} on node {} has failed {attempts}", record.node);
            self.failure(reason, object.clone(), &lead, error).since(since)
        });
        match record.status.condition(keys::BLOCKED_CONDITION) {
            Some(blocked) if blocked.reason == Reason::OtherPrimary.name() => {
                Some(other_primary(disk, record, self.relay(object, blocked), self.facts.saw(Kind::VolumeAttachment)))
            }
            Some(blocked) if failure.is_none() || failing.is_none() => Some(self.relay(object, blocked)),
            _ => failure,
        }
    }

    /// What holds up the making, changing or deleting of the disk.
    pub(super) fn volume_blocker(&self, namespace: &str, volume: &AzVolume) -> Option<Finding> {
        let (object, status) = (Kind::AzVolume.within(namespace, &volume.meta.name), volume.status.as_ref()?);
        let (reason, work) = match matches!(
            volume.state(),
            VolumeState::Creating | VolumeState::CreationFailed | VolumeState::Created
        ) {
            true => (Reason::CreateFailed, "Creating"),
            false => (Reason::DeleteFailed, "Deleting"),
        };
        let blocked = status.conditions.iter().find(|condition| condition.type_ == keys::BLOCKED_CONDITION);
        let wait = Wait::of_volume(status);
        let is_the_wait = |blocked: &&Condition| wait.is_none_or(|wait| wait.reason.name() == blocked.reason);
        match (blocked.filter(is_the_wait), wait) {
            (Some(blocked), _) if status.error.is_none() || blocked.reason != reason.name() => {
                Some(self.relay(object, blocked))
            }
            (None, Some(wait)) if wait.reason != reason => change_retried(object, status, wait),
            _ => {
                let attempts = count(status.retry.as_ref().map_or(1, |retry| retry.failures as usize), "time");
                let lead = format!("{work} the disk has failed {attempts}");
                Some(self.failure(reason, object, &lead, status.error.as_ref()?).since(wait.map(|wait| wait.since)))
            }
        }
    }

    /// The cloud's error, which ends with its own remedy.
    fn failure(&self, reason: Reason, object: Object, lead: &str, error: &AzError) -> Finding {
        let message = format!("{lead}: {}", sentence(&error.message));
        let stuck = |reason: &str| Finding::new(Verdict::Stuck, reason, object.clone(), &message);
        // One code stands for several kinds of shortage.
        let no_slot = ["slots", "data disks", "disk devices"].iter().any(|words| error.message.contains(words));
        match Code::named(&error.code) {
            Some(Code::PermissionDenied | Code::Unauthenticated) => stuck("PermissionDenied").advise(
                "Give the controller's identity that permission in the cloud, or correct its credentials. It keeps \
                 trying, and goes on once it may.",
            ),
            Some(Code::ResourceExhausted) if no_slot && reason == Reason::AttachFailed => stuck("NodeFull")
                .advise("Move a pod that has a disk off that node. The attach is tried again, and takes its slot."),
            Some(Code::NotFound) if reason == Reason::AttachFailed => stuck(reason.name()).advise(
                "If that disk or VM has been deleted, restore it, and the attach goes on. If the disk's handle is wrong, \
                 create its PersistentVolume or AzVolumeAttachment again with the right one.",
            ),
            _ => stuck(reason.name()).advise("Remove the cause that the cloud names. It is tried again by itself."),
        }
    }

    /// The controller's messages give the cause in their first sentence, and the step in the rest.
    fn relay(&self, object: Object, blocked: &Condition) -> Finding {
        use Reason::*;
        let (name, since) = (blocked.reason.as_str(), blocked.last_transition_time.0);
        let (cause, step) = match blocked.message.split_once(". ") {
            Some((cause, step)) => (sentence(cause), Some(step)),
            None => (blocked.message.clone(), None),
        };
        let stuck = |message: &str| Finding::new(Verdict::Stuck, name, object.clone(), message).since(since);
        match (Reason::named(name), step) {
            (Some(Throttled), _) => Finding { verdict: Verdict::Waiting, ..stuck(&cause) }.suggest(
                "Wait: the request goes out when the limit allows. If that happens often, have other clients of the \
                 cloud account call less. To see what is left of the budget:",
                [self.own_command(&["status"])],
            ),
            (Some(CreateMayLand | DetachMayLand), _) => self.waiting(name, object, cause, None),
            (Some(DiskBusy | VmBusy | Fencing | ClearingDangling), _) => self.waiting(name, object, cause, Some(since)),
            (Some(CloudUnreadable), _) => stuck(&sentence(&blocked.message))
                .suggest("Check the controller's credentials and permissions:", [self.own_command(&["doctor"])]),
            // Their own steps end with the way to force a detach.
            (Some(Claimed | StillMounted), _) => {
                stuck(&cause).advise("Stop the pod that uses the disk on that node, and let the kubelet unmount it.")
            }
            (Some(VmReplaced), _) => stuck(&cause).advise(format!(
                "Stop the old VM in the cloud. Only once the cloud shows it stopped, set the annotation {}=true on {object}.",
                keys::FORCE_DETACH
            )),
            (Some(AttachFailed | DetachFailed | CreateFailed | DeleteFailed | ChangeFailed), _) | (_, None) => {
                stuck(&sentence(&blocked.message)).advise("Remove that cause. The controller then goes on by itself.")
            }
            (_, Some(step)) => stuck(&cause).advise(step),
        }
    }

    /// Work on the record that nothing is known to hold up.
    pub(super) fn record_at_work(&self, disk: &Disk, record: &AzAttachment) -> Option<Finding> {
        let (node, since) = (&record.node, self.last_write(&record.meta.uid));
        let (reason, message) = match record.state() {
            _ if record.detach_has_begun() => {
                ("Detaching", format!("The cloud is detaching the disk from node {node}."))
            }
            Some(State::Attached) => return None,
            Some(State::Attaching) => ("Attaching", format!("The cloud is attaching the disk to node {node}.")),
            _ => ("Attaching", format!("The controller is about to attach the disk to node {node}.")),
        };
        Some(self.waiting(reason, disk.record_object(record), message, since))
    }

    pub(super) fn last_write(&self, uid: &str) -> Option<Timestamp> {
        self.facts.touched.get(uid).copied()
    }

    pub(super) fn io_fault(&self, disk: &Disk, record: &AzAttachment) -> Option<Finding> {
        let fault = record.status.condition(keys::IO_FAULT_CONDITION)?;
        let finding = Finding::new(Verdict::Stuck, &fault.type_, disk.record_object(record), &fault.message);
        let drain = self.kubectl(&["drain"], &Kind::Node.named(&record.node), &["--ignore-daemonsets"]);
        Some(finding.since(fault.last_transition_time.0).suggest("This moves all of the node's pods:", [drain]))
    }

    /// What is the matter with one record, whether or not a pod waits for it.
    pub(super) fn record(&self, disk: &Disk, record: &AzAttachment) -> Option<Finding> {
        let unmount = || {
            let claimed = reason_of(record) == Some(Reason::Claimed) && self.facts.knows_users(disk);
            let left = claimed && self.pods_on(disk, &record.node).is_empty();
            self.still_mounted(disk, &record.node, None).filter(|_| left)
        };
        let finding = (self.io_fault(disk, record).or_else(unmount))
            .or_else(|| self.record_blocker(disk, record))
            .or_else(|| self.record_at_work(disk, record))?;
        let spare = record.role == Role::Replica && record.effective_role() != Some(Role::Primary);
        Some(if spare && finding.verdict == Verdict::Stuck { degraded(finding) } else { finding })
    }

    /// What is the matter with a disk on any node, or with the disk itself.
    pub fn disk(&self, disk: &Disk) -> Vec<Finding> {
        if !self.facts.is_ours(&disk.driver) {
            return Vec::new();
        }
        let records = disk.view.records.iter().filter_map(|record| self.record(disk, record));
        let volumes = disk.view.volumes.iter().filter_map(|volume| self.volume_blocker(&disk.namespace, volume));
        let mut findings: Vec<_> = records.chain(volumes).collect();
        if findings.is_empty() {
            findings.extend(self.shortfall(disk).or_else(|| self.protection_gap(disk)));
        }
        findings
    }

    /// What is amiss with the disk, as findings for an object that none of it holds up.
    pub(super) fn asides(&self, disk: &Disk) -> impl Iterator<Item = Finding> + use<> {
        self.disk(disk).into_iter().filter(|finding| finding.verdict != Verdict::Waiting).map(degraded)
    }

    fn shortfall(&self, disk: &Disk) -> Option<Finding> {
        let object = disk.object();
        if let Some(defect) = options::errors(&disk.view).next() {
            let finding = Finding::new(Verdict::Degraded, "InvalidAnnotation", object, sentence(&defect.to_string()));
            return Some(finding.advise("Correct the annotation. Until then it has no effect."));
        }
        let has_primary = disk.view.records.iter().any(|record| record.status.usable_as() == Some(Role::Primary));
        let replicas = disk.view.replicas().filter(|replicas| has_primary && replicas.ready < replicas.wanted)?;
        let told = disk.view.volumes.iter().map(|volume| Kind::AzVolume.within(&disk.namespace, &volume.meta.name));
        let event = ([object.clone()].into_iter().chain(told))
            .find_map(|it| self.facts.event(&it, &["ReplicaShortfall", "InvalidReplicaRequest", "ReplicaEvicted"]));
        let (cause, remedy) = event.map(|event| cause_and_remedy(&event.message)).unwrap_or_default();
        let (ready, wanted) = (replicas.ready, count(replicas.wanted as usize, "replica"));
        let message = format!("The disk of {object} has {ready} of {wanted}, which holds up no pod. {cause}");
        let is_refused = event.is_some_and(|event| event.reason == "InvalidReplicaRequest");
        let reason = if is_refused { "InvalidReplicaRequest" } else { "ReplicaShortfall" };
        let finding = Finding::new(Verdict::Degraded, reason, object, message.trim_end());
        Some(finding.advise(remedy.unwrap_or(match is_refused {
            true => "Remove that cause, or ask for no more replicas than the volume can have.",
            false => "Wait. The controller places the replica, or says in an event why it cannot.",
        })))
    }
}

/// Fits the controller's finding for a second Primary to the records that were made by hand, which no pod stands behind.
fn other_primary(disk: &Disk, record: &AzAttachment, finding: Finding, saw_attachments: bool) -> Finding {
    let is_by_hand = |it: &AzAttachment| {
        let has_no_user = it.publication.is_none()
            && !it.is_used_directly()
            && disk.view.volume_attachments_on(&it.node).next().is_none();
        saw_attachments && it.origin == RecordOrigin::External && has_no_user
    };
    let mut others = disk.view.records.iter().filter(|other| other.node != record.node);
    let finding = match others.find(|other| other.effective_role() == Some(Role::Primary) && is_by_hand(other)) {
        Some(primary) => {
            let (node, object) = (&primary.node, disk.record_object(primary));
            let message = format!(
                "The disk allows one writer. That is node {node}, through {object} in namespace {}, which was made by hand \
                 and serves no pod.",
                disk.namespace
            );
            let advice =
                format!("Unmount the disk on node {node}. Only then delete {object}, or set its spec.role to Replica.");
            Finding { object, message, next: Vec::new(), ..finding }.advise(advice)
        }
        None => finding,
    };
    match is_by_hand(record) {
        true => finding.advise(format!("Or delete {}, which asks for a second Primary.", disk.record_object(record))),
        false => finding,
    }
}

/// The finding for a change of the disk that has failed before, while its next attempt is under way.
fn change_retried(object: Object, status: &AzVolumeStatus, wait: Wait) -> Option<Finding> {
    let attempt = status.resize.iter().chain(&status.modify).find(|it| Wait::of_change(it) == Some(wait))?;
    let attempts = count(attempt.retry.as_ref()?.failures as usize, "time");
    let message = format!("Changing the disk has failed {attempts}: {}", sentence(&attempt.error.as_ref()?.message));
    let finding = Finding::new(Verdict::Stuck, wait.reason.name(), object, message).since(wait.since);
    Some(finding.advise("It is being tried again. If that fails too, this command says what to do."))
}

fn degraded(finding: Finding) -> Finding {
    Finding { verdict: Verdict::Degraded, ..finding }
}
