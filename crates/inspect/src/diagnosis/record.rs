//! What the controller has written about a disk: its waits, its failures, and what is short of what was asked.

use diskmoor_api::{AzError, Role, State, keys};
use diskmoor_core::{
    objects::{AzAttachment, AzVolume, VolumeState},
    reason::Reason,
    view::options,
};
use diskmoor_types::Code;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::{Diagnosis, sentence};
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
        let since = record.status.condition(keys::READY_CONDITION).map(|ready| ready.last_transition_time.0);
        let failure = error.map(|error| {
            let attempts = count(record.status.retry.as_ref().map_or(1, |retry| retry.failures as usize), "time");
            let lead = format!("The {work} on node {} has failed {attempts}", record.node);
            self.failure(reason, object.clone(), &lead, error).since(since)
        });
        match record.status.condition(keys::BLOCKED_CONDITION) {
            Some(blocked) if failure.is_none() || blocked.reason != reason.name() => Some(self.relay(object, blocked)),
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
        match (blocked, &status.error) {
            (Some(blocked), error) if error.is_none() || blocked.reason != reason.name() => {
                Some(self.relay(object, blocked))
            }
            (_, error) => {
                let attempts = count(status.retry.as_ref().map_or(1, |retry| retry.failures as usize), "time");
                let since = (reason == Reason::CreateFailed).then_some(volume.meta.created);
                let lead = format!("{work} the disk has failed {attempts}");
                Some(self.failure(reason, object, &lead, error.as_ref()?).since(since))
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
            findings.extend(self.shortfall(disk));
        }
        findings
    }

    /// What is amiss with the disk, as findings for an object that none of it holds up.
    pub(super) fn asides(&self, disk: &Disk) -> impl Iterator<Item = Finding> + use<> {
        self.disk(disk).into_iter().filter(|finding| finding.verdict != Verdict::Waiting).map(degraded)
    }

    fn shortfall(&self, disk: &Disk) -> Option<Finding> {
        let object = disk.object();
        if let Some(defect) = options::replicas(&disk.view).err().or(options::failover(&disk.view).err()) {
            let finding = Finding::new(Verdict::Degraded, "InvalidAnnotation", object, sentence(&defect.to_string()));
            return Some(finding.advise("Correct the annotation. Until then it has no effect."));
        }
        let has_primary = disk.view.records.iter().any(|record| record.status.usable_as() == Some(Role::Primary));
        let replicas = disk.view.replicas().filter(|replicas| has_primary && replicas.ready < replicas.wanted)?;
        let cause = self.facts.event(&object, &["ReplicaShortfall", "InvalidReplicaRequest", "ReplicaEvicted"]);
        let (ready, wanted) = (replicas.ready, count(replicas.wanted as usize, "replica"));
        let message = format!("The disk has {ready} of {wanted}. {}", cause.map_or("", |event| &event.message));
        let finding = Finding::new(Verdict::Degraded, "ReplicaShortfall", object, message.trim_end());
        Some(finding.advise("Add a node that can take one, or ask for fewer. The Primary is not held up."))
    }
}

fn degraded(finding: Finding) -> Finding {
    Finding { verdict: Verdict::Degraded, ..finding }
}
