//! A disk that allows one node, and is on another. Unless attach is direct, Kubernetes then asks for no attach, so no record
//! says why.

use diskmoor_api::{Role, keys};
use diskmoor_core::reason::Reason;
use jiff::{SignedDuration, Timestamp};

use super::{Diagnosis, record::reason_of};
use crate::{
    facts::{Disk, Pod},
    finding::{Finding, Kind, Object, Verdict},
};

/// A kubelet reports its mounts every 10 s.
const UNMOUNT_TIME: SignedDuration = SignedDuration::from_secs(30);
const RECREATE: &str = r#"{"spec":{"strategy":{"type":"Recreate","rollingUpdate":null}}}"#;

impl<'a> Diagnosis<'a> {
    /// Why the disk has not left another node for that of `pod`.
    pub(super) fn held_elsewhere(&self, pod: &Pod, disk: &Disk) -> Option<Finding> {
        let writers = disk.view.records.iter().filter(|record| record.effective_role() == Some(Role::Primary));
        let attachments = disk.view.volume_attachments.iter().map(|attachment| &attachment.node);
        let mut holders = writers.map(|record| &record.node).chain(attachments);
        let node =
            holders.find(|node| Some(node.as_str()) != pod.node.as_deref()).filter(|_| !disk.view.is_multi_node())?;
        if let Some(trouble) = self.node_trouble(node, &self.facts.disks_of(pod)) {
            return Some(trouble);
        }
        if let Some(other_driver) =
            self.pods_on(disk, node).into_iter().min_by_key(|other_driver| other_driver.meta.deleting)
        {
            return Some(self.conflict(pod, other_driver, &disk.object()));
        }
        let record = disk.view.record_on(node).filter(|_| self.facts.is_ours(&disk.driver));
        let unclaimed = record.filter(|record| reason_of(record) != Some(Reason::Claimed));
        let leaving = unclaimed.and_then(|it| self.record_blocker(disk, it).or_else(|| self.record_at_work(disk, it)));
        if leaving.is_some() {
            return leaving;
        }
        // Without one, a record holds the disk at someone's own request, and the waiting record says so.
        let attachment = disk.view.volume_attachments_on(node).next()?;
        let object = Kind::VolumeAttachment.named(&attachment.meta.name);
        if !self.facts.knows_users(disk) && !attachment.meta.deleting {
            let message = format!("The disk allows one node at a time, and node {node} has it.");
            let finding = Finding::new(Verdict::Stuck, "InUseElsewhere", object, message);
            return Some(finding.advise("Stop the pod that uses it there."));
        }
        self.still_mounted(disk, node, pod.scheduled).or_else(|| match &attachment.detach_error {
            Some(error) => Some(self.attacher_error(object, &format!("The disk cannot leave node {node}"), error)),
            None => {
                let message = format!("No pod on node {node} needs the disk any more, and it is about to leave there.");
                Some(self.waiting("Detaching", object, message, self.facts.deleted.get(&attachment.meta.uid).copied()))
            }
        })
    }

    pub(super) fn pods_on(&self, disk: &Disk, node: &str) -> Vec<&'a Pod> {
        let users = disk.view.claims().flat_map(|claim| self.facts.users(&claim.key()));
        users.filter(|pod| pod.node.as_deref() == Some(node)).collect()
    }

    /// `pod` waits for a volume that `rival` has.
    pub(super) fn conflict(&self, pod: &Pod, other_driver: &Pod, volume: &Object) -> Finding {
        let (name, node, object) =
            (&other_driver.object, other_driver.node.as_deref().unwrap_or_default(), other_driver.object.clone());
        let held = format!("{volume} allows one writer at a time, and {name} has it on node {node}.");
        if let Some(deadline) = other_driver.stop_by {
            let since = self.facts.deleted.get(&other_driver.meta.uid).copied();
            let finding =
                Finding::new(Verdict::Waiting, "PodStopping", object, format!("{held} That pod is stopping."));
            return match self.has_lasted(deadline, UNMOUNT_TIME) {
                false => finding.since(since).advise("Wait. The disk moves once it has stopped."),
                true => Finding { verdict: Verdict::Stuck, ..finding }.since(since).suggest(
                    "It is past its grace period. See what keeps it, here and in that node's kubelet log. Do not \
                     force-delete it: its processes may still be writing.",
                    [self.kubectl(&["describe"], name, &[])],
                ),
            };
        }
        let stuck =
            |reason, message| Finding::new(Verdict::Stuck, reason, object.clone(), message).since(pod.scheduled);
        let same_namespace = pod.object.namespace == other_driver.object.namespace;
        let Some(deployment) =
            pod.deployment().filter(|ours| same_namespace && other_driver.deployment() == Some(ours))
        else {
            let delete = other_driver.owner.is_none().then(|| self.kubectl(&["delete"], name, &[]));
            let finding = stuck("InUseElsewhere", held)
                .suggest(format!("If {name} can stop, stop it. The disk then moves by itself."), delete);
            // One that the scheduler keeps back has a claim that allows a single pod.
            return match pod.node {
                Some(_) => {
                    finding.advise(format!("If the two pods are meant to share its files, run both on node {node}."))
                }
                None => finding,
            };
        };
        let (target, namespace) = (format!("deployment/{deployment}"), pod.object.namespace.as_deref());
        let on_deployment = |verb, option: &[&str]| {
            self.line([&["kubectl", verb, &target, "-n", namespace.unwrap_or_default()], option].concat())
        };
        if pod.owner == other_driver.owner {
            let message =
                format!("{held} Both are replicas of Deployment {deployment}, which gives all the same claim.");
            return stuck("SharedByReplicas", message)
                .suggest("Run one replica:", [on_deployment("scale", &["--replicas=1"])])
                .advise("For several, use a StatefulSet with volumeClaimTemplates, which gives each its own disk.");
        }
        let message = format!(
            "{held} Deployment {deployment} is in a rolling update, which stops the old pod only when the new one is \
             ready. Each waits for the other."
        );
        stuck("RollingUpdate", message).suggest(
            "Have the Deployment stop its old pod first. It is down while the disk moves:",
            [on_deployment("patch", &["-p", RECREATE])],
        )
    }

    /// The finding for a disk that is still mounted on a node on which no pod needs it. `awaited` is since when a pod
    /// elsewhere does.
    pub(super) fn still_mounted(&self, disk: &Disk, node: &str, awaited: Option<Timestamp>) -> Option<Finding> {
        self.facts.nodes.get(node).filter(|node| node.uses(disk.handle()))?;
        let blocked = disk.view.record_on(node).and_then(|record| record.status.condition(keys::BLOCKED_CONDITION));
        let since = blocked.map(|blocked| blocked.last_transition_time.0).or(awaited);
        let overdue = blocked.is_some() || since.is_some_and(|since| self.has_lasted(since, UNMOUNT_TIME));
        let message = format!(
            "No pod on node {node} needs {} any more, but that node still has it mounted, so it cannot leave. An \
             unmount takes seconds, unless something keeps the mount busy.",
            disk.object()
        );
        let verdict = if overdue { Verdict::Stuck } else { Verdict::Waiting };
        let finding = Finding::new(verdict, Reason::StillMounted.name(), Kind::Node.named(node), message).since(since);
        Some(finding.advise(
            "If this lasts, look on that node: the logs of the kubelet and the node plugin name the mount, and \
             `fuser -vm MOUNT` what has it open. End that process, or drain and reboot the node. The disk then \
             moves by itself.",
        ))
    }
}
