//! Follows a pod through each of its volumes to the first thing that is not ready.

use diskmoor_api::Role;
use diskmoor_core::{names, objects::VolumeAttachment, reason::Reason};
use jiff::SignedDuration;

use super::{Diagnosis, claim::no_disk, conclude, record::reason_of, sentence, without_override};
use crate::{
    facts::{Claim, Disk, ManagedBy, Pod},
    finding::{Finding, Kind, Object, Verdict},
    page::count,
};

/// An attacher that runs takes a VolumeAttachment on at once.
const PICKUP_TIME: SignedDuration = SignedDuration::from_secs(10);

impl Diagnosis<'_> {
    pub fn pod(&self, pod: &Pod) -> Vec<Finding> {
        let healthy = |reason, message: String| Finding::new(Verdict::Healthy, reason, pod.object.clone(), message);
        if !pod.has_volumes() {
            return vec![healthy("NoDisks", "It has no claim and no disk.".into())];
        } else if pod.has_ended() {
            return vec![healthy("PodEnded", format!("It has ended ({}), and needs no disk any more.", pod.phase))];
        }
        let mut findings: Vec<_> = pod.claims.iter().flat_map(|claim| self.claim_for(pod, claim)).collect();
        for disk in self.facts.inline_disks(pod) {
            findings.extend(self.under(&disk.driver, &disk.object(), self.disk_for(pod, disk)));
        }
        if pod.is_starting() && findings.iter().all(|finding| !finding.verdict.holds_up()) {
            findings.extend(self.last_stretch(pod));
        }
        if findings.iter().all(|finding| !finding.verdict.holds_up()) {
            findings.extend(self.facts.disks_of(pod).into_iter().flat_map(|disk| self.asides(disk)));
        }
        let foreign = findings.iter().filter(|finding| finding.verdict == Verdict::NotManaged).count();
        let ours = (pod.claims.len() + pod.inline.len()).saturating_sub(foreign);
        conclude(findings, (ours > 0).then(|| self.all_clear(pod, ours)))
    }

    /// The finding for a pod that has not started, though none of its volumes holds it up by itself.
    pub(super) fn last_stretch(&self, pod: &Pod) -> Option<Finding> {
        if pod.node.is_some() { self.unmounted(pod) } else { self.unscheduled(pod) }
    }

    fn all_clear(&self, pod: &Pod, disks: usize) -> Finding {
        let lead =
            format!("Nothing is wrong with its {}", if disks == 1 { "disk".into() } else { count(disks, "disk") });
        let unseen = self.facts.disks_of(pod).into_iter().find(|disk| self.facts.is_ours(&disk.driver));
        if let Some(disk) = unseen.filter(|_| !self.facts.saw(Kind::AzVolumeAttachment)) {
            return self.unreadable(Kind::Disk.named(disk.handle()));
        }
        let other_cause = pod.unschedulable.as_ref().map(|refusal| &refusal.message).or(pod.blocker.as_ref());
        let healthy = |message| Finding::new(Verdict::Healthy, "Healthy", pod.object.clone(), message);
        match (other_cause, &pod.node) {
            (Some(cause), _) => healthy(format!("{lead}. The pod waits for another reason: {}", sentence(cause)))
                .suggest("See the pod's own events:", [self.kubectl(&["describe"], &pod.object, &[])]),
            (None, Some(node)) if !pod.meta.deleting => healthy(format!("{lead}, which node {node} has mounted.")),
            _ => healthy(format!("{lead}.")),
        }
    }

    fn claim_for(&self, pod: &Pod, key: &str) -> Vec<Finding> {
        let object = Kind::PersistentVolumeClaim.keyed(key);
        let Some(claim) = self.facts.claims.get(key) else {
            if !self.facts.saw(Kind::PersistentVolumeClaim) {
                return vec![self.unreadable(object)];
            }
            let message = format!("The pod names claim {}, which does not exist in its namespace.", object.name);
            let finding = Finding::new(Verdict::Stuck, "ClaimMissing", object, message).since(pod.meta.created);
            return vec![finding.advise("Create the claim, or correct the pod's claimName.")];
        };
        let mut findings = self.claim_itself(claim);
        if !pod.is_starting() {
            findings.iter_mut().for_each(|finding| finding.verdict = finding.verdict.min(Verdict::Degraded));
        }
        if claim.is_pending() || findings.iter().any(|finding| finding.verdict.holds_up()) {
            return findings;
        }
        match (self.facts.pv_of(claim), self.facts.disk_of(claim)) {
            (_, Some(disk)) => findings.extend(self.under(&disk.driver, &object, self.disk_for(pod, disk))),
            (Some(_), None) => findings.push(no_disk(&object)),
            (None, None) => findings.extend(self.blindly(pod, claim)),
        }
        findings
    }

    /// The finding for a claim, from as much as the pod's own namespace shows.
    pub(super) fn blindly(&self, pod: &Pod, claim: &Claim) -> Option<Finding> {
        let unreadable = || Some(self.unreadable(Kind::PersistentVolume.named(claim.volume.as_ref()?)));
        let node = pod.node.as_ref()?;
        if !pod.is_starting() {
            return unreadable().filter(|_| !self.facts.saw(Kind::PersistentVolume));
        }
        let mut other_drivers = self.facts.users(&claim.object.key()).filter(|other| other.node.as_ref() != Some(node));
        if let Some(other_driver) = other_drivers.find(|other_driver| other_driver.mounted && claim.single_node) {
            return Some(self.conflict(pod, other_driver, &claim.object));
        }
        let event = self.facts.event(&pod.object, &["FailedAttachVolume", "SuccessfulAttachVolume"]);
        match event {
            Some(event) if event.warning => {
                Some(self.attacher_error(pod.object.clone(), "The disk is not attached", &event.message))
            }
            _ => unreadable(),
        }
    }

    /// What keeps the disk from the pod's node.
    pub(super) fn disk_for(&self, pod: &Pod, disk: &Disk) -> Option<Finding> {
        let node = pod.node.as_deref()?;
        let record = disk.view.record_on(node).filter(|_| self.facts.is_ours(&disk.driver));
        let attachment = disk.view.volume_attachments_on(node).min_by_key(|attachment| attachment.meta.deleting);
        let fault = || self.io_fault(disk, record?);
        if let Some(trouble) = self.node_trouble(node, &self.facts.disks_of(pod)).or_else(fault) {
            return Some(trouble);
        }
        let writable = record.is_some_and(|record| record.status.usable_as() == Some(Role::Primary));
        let own = || {
            let record = record.filter(|_| !writable)?;
            self.record_blocker(disk, record).or_else(|| self.record_at_work(disk, record))
        };
        if !pod.is_starting() {
            // The cloud can lose a disk that a pod has mounted.
            return own().filter(|_| !pod.meta.deleting);
        }
        let is_direct = self.facts.direct.contains(&disk.driver) || record.is_some_and(|it| it.is_used_directly());
        let attached = attachment
            .map_or(writable && (is_direct || !self.facts.saw(Kind::VolumeAttachment)), |attachment| {
                attachment.attached && !attachment.meta.deleting
            });
        if attached {
            return own();
        }
        use Reason::*;
        let for_another = record.and_then(reason_of).map(|reason| {
            matches!(reason, OtherPrimary | HeldByNode | StillMounted | DiskBusy | Fencing | NoFreeShare)
        });
        let held = || self.held_elsewhere(pod, disk).filter(|_| !writable && for_another != Some(false));
        let finding = held().or_else(own).or_else(|| self.plugin_missing(node, &disk.driver));
        let finding = finding.or_else(|| self.unattached(pod, disk, attachment))?;
        Some(if finding.reason == "NodeFull" { self.move_on(pod, node, finding) } else { finding })
    }

    /// The finding for a disk that is not attached, when no record says why.
    fn unattached(&self, pod: &Pod, disk: &Disk, attachment: Option<&VolumeAttachment>) -> Option<Finding> {
        let (node, volume, managed_by) = (pod.node.as_deref()?, disk.object(), self.facts.managed_by(&disk.driver));
        let Some(attachment) = attachment else {
            let message = format!("Kubernetes has yet to ask for {volume} on node {node}.");
            return match managed_by {
                _ if !self.facts.saw(Kind::VolumeAttachment) => {
                    self.blindly(pod, self.facts.claims.get(&volume.key())?).map(|finding| match finding.verdict {
                        Verdict::Unknown => self.unreadable(Kind::Disk.named(disk.handle())),
                        _ => finding,
                    })
                }
                // Many other drivers have no attach step.
                ManagedBy::Other => None,
                _ if self.facts.is_relayed(&disk.driver) && self.unmounted(pod)?.verdict == Verdict::Stuck => None,
                _ if self.facts.direct.contains(&disk.driver) && !self.facts.is_relayed(&disk.driver) => {
                    Some(self.without_record(pod, disk))
                }
                _ => Some(self.waiting("Attaching", volume, message, None)),
            };
        };
        let (object, since) = (Kind::VolumeAttachment.named(&attachment.meta.name), attachment.meta.created);
        if let Some(error) = attachment.attach_error.as_ref().or(attachment.detach_error.as_ref()) {
            return Some(self.attacher_error(object, &format!("{volume} is not attached to node {node}"), error));
        }
        if attachment.meta.deleting {
            let message = format!("An earlier attachment of {volume} to node {node} has to end first.");
            return Some(self.waiting(
                "Detaching",
                object,
                message,
                self.facts.deleted.get(&attachment.meta.uid).copied(),
            ));
        }
        let untouched = !attachment.meta.has_finalizer(&names::attacher_finalizer(&disk.driver));
        if untouched && self.has_lasted(since, PICKUP_TIME) && !matches!(managed_by, ManagedBy::Running(_)) {
            let message = format!(
                "Kubernetes has asked for {volume} and nothing has answered: no controller is running for driver {}.",
                disk.driver
            );
            return Some(
                self.start_controller(Finding::new(Verdict::Stuck, "NoController", object, message).since(since)),
            );
        }
        let message = format!("Kubernetes has asked for {volume} on node {node}, and waits for the attacher.");
        Some(self.waiting("Attaching", object, message, Some(since)))
    }

    /// The finding for a pod that asks for the disk itself, in direct mode, and whose node has no record.
    fn without_record(&self, pod: &Pod, disk: &Disk) -> Finding {
        let (node, volume) = (pod.node.as_deref().unwrap_or_default(), disk.object());
        if !matches!(self.facts.managed_by(&disk.driver), ManagedBy::Running(_))
            && pod.scheduled.is_some_and(|since| self.has_lasted(since, PICKUP_TIME))
        {
            let message = format!(
                "The pod asks for {volume} and nothing has answered: no controller is running for driver {}.",
                disk.driver
            );
            let finding = Finding::new(Verdict::Stuck, "NoController", volume, message).since(pod.scheduled);
            return self.start_controller(finding);
        }
        match self.facts.event(&pod.object, &["FailedAttachVolume"]) {
            Some(event) => {
                self.attacher_error(volume, &format!("The disk is not attached to node {node}"), &event.message)
            }
            None => {
                let message = format!("The pod asks for {volume} on node {node}, and waits for the controller.");
                self.waiting("Attaching", volume, message, pod.scheduled)
            }
        }
    }

    pub(super) fn attacher_error(&self, object: Object, lead: &str, error: &str) -> Finding {
        Finding::new(Verdict::Stuck, "AttacherError", object, format!("{lead}: {}", sentence(without_override(error))))
            .advise("Remove that cause. It is tried again by itself.")
    }

    /// Deleting a pod that has not started is safe, if something creates it again.
    fn move_on(&self, pod: &Pod, node: &str, finding: Finding) -> Finding {
        let node = Kind::Node.named(node);
        match pod.owner {
            None => finding.advise("Or create this pod again, on another node."),
            Some(_) => finding.suggest(
                format!("Or have this pod created again on another node, and uncordon {node} once it runs:"),
                [self.kubectl(&["cordon"], &node, &[]), self.kubectl(&["delete"], &pod.object, &[])],
            ),
        }
    }

    /// The finding for a pod whose disks are attached and not yet mounted.
    fn unmounted(&self, pod: &Pod) -> Option<Finding> {
        let node = pod.node.as_deref()?;
        let disks = self.facts.disks_of(pod);
        if let Some(missing) = disks.iter().find_map(|disk| self.plugin_missing(node, &disk.driver)) {
            return Some(missing);
        }
        // The kubelet uses these for Secrets and ConfigMaps too, and names each volume of a claim by its own name.
        let claims = pod.claims.iter().filter_map(|claim| self.facts.claims.get(claim));
        let volumes: Vec<String> = claims.filter_map(|claim| Some(format!("{:?}", claim.volume.as_ref()?))).collect();
        let events = self.facts.events.get(&pod.object).into_iter().flatten();
        let mut failures = events.filter(|event| matches!(event.reason.as_str(), "FailedMount" | "FailedMapVolume"));
        if let Some(event) = failures.rfind(|event| volumes.iter().any(|volume| event.message.contains(volume))) {
            let message = format!("Node {node} has the disk, and cannot mount it: {}", sentence(&event.message));
            let finding = Finding::new(Verdict::Stuck, "MountFailed", pod.object.clone(), message).since(pod.scheduled);
            return Some(
                finding
                    .advise("Remove that cause. The node plugin's log there says more, and the kubelet keeps trying."),
            );
        }
        let any_of_ours = disks.iter().any(|disk| self.facts.is_ours(&disk.driver));
        any_of_ours.then(|| {
            let message = format!("Its disks are attached to node {node}, and the kubelet has yet to start the pod.");
            let describe = self.kubectl(&["describe"], &pod.object, &[]);
            Finding::new(Verdict::Waiting, "Starting", pod.object.clone(), message)
                .suggest("If this lasts, the cause is not the attach. See the pod's own events:", [describe])
        })
    }

    /// The finding for an unscheduled pod whose claims are bound, or wait for it.
    fn unscheduled(&self, pod: &Pod) -> Option<Finding> {
        let waiting =
            || self.waiting("Scheduling", pod.object.clone(), "The scheduler has yet to place it.".into(), None);
        let Some(refusal) = &pod.unschedulable else { return Some(waiting()) };
        let says = |words: &[&str]| words.iter().any(|words| refusal.message.contains(words));
        let stuck = |reason, cause: &str| {
            let message = format!("{cause} The scheduler says: {}", sentence(&refusal.message));
            Finding::new(Verdict::Stuck, reason, pod.object.clone(), message).since(refusal.at)
        };
        if says(&["exceed max volume count"]) {
            let finding = stuck("NodeFull", "No node that could run the pod has a free slot for its disks.");
            Some(finding.suggest(
                "Add a node, use a VM size that takes more disks, or stop a pod that has one. To see each node's slots:",
                [self.own_command(&["status", "--all"])],
            ))
        } else if says(&["ReadWriteOncePod"]) {
            pod.claims.iter().find_map(|claim| {
                let other_driver = self.facts.users(claim).find(|other_driver| other_driver.node.is_some())?;
                Some(self.conflict(pod, other_driver, &Kind::PersistentVolumeClaim.keyed(claim)))
            })
        } else if says(&["volume node affinity", "PersistentVolume's node affinity", "volume zone", "volumes to bind"])
        {
            let finding = stuck("DiskOutOfReach", "No node that could run the pod is where its disks are or may be.");
            Some(finding.advise("Add a node in the disk's zone, or loosen the pod's node selector or affinity."))
        } else if says(&["PersistentVolumeClaims", "persistentvolumeclaim"]) {
            // That was before the claims were as they are now.
            Some(waiting())
        } else {
            let node = self.failed_over_from(pod)?;
            let cause = format!("A failover took the pod's disks from node {node}, and no other node can run it.");
            Some(
                stuck("UnschedulableAfterFailover", &cause)
                    .advise(
                        "Add or uncordon a node that the pod's selectors, affinities, tolerations and requests allow.",
                    )
                    .advise(format!("Or reboot node {node}, which takes pods again once it is back.")),
            )
        }
    }
}
