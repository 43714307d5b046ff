//! Nodes: one that is down with disks on it, one that a failover has fenced, and one that has no room or no plugin.

use std::collections::BTreeSet;

use diskmoor_api::{Role, keys};
use diskmoor_core::{reason::Reason, view::options};
use jiff::{SignedDuration, Timestamp};

use super::{Diagnosis, conclude, record::reason_of};
use crate::{
    facts::{Disk, ManagedBy, Node},
    finding::{Finding, Kind, Verdict},
    page::count,
};

/// Twice a kubelet's heartbeat.
const SILENCE: SignedDuration = SignedDuration::from_secs(20);

impl<'a> Diagnosis<'a> {
    pub fn node(&self, node: &Node) -> Vec<Finding> {
        let name = node.meta.name.as_str();
        let disks: Vec<&Disk> = self.facts.disks.values().filter(|disk| disk.nodes().contains(name)).collect();
        let mut findings = self.node_itself(node, &disks);
        if findings.iter().all(|finding| !finding.verdict.holds_up()) {
            let pods = self.facts.pods.values().filter(|pod| pod.is_starting() && pod.node.as_deref() == Some(name));
            findings.extend(pods.flat_map(|pod| self.pod(pod)).filter(|finding| finding.verdict.holds_up()));
            for disk in disks.iter().filter(|disk| self.facts.is_ours(&disk.driver)) {
                let blocker = disk.view.record_on(name).and_then(|record| self.record(disk, record));
                findings.extend(self.under(&disk.driver, &disk.object(), blocker));
            }
        }
        let ours = disks.iter().filter(|disk| self.facts.is_ours(&disk.driver)).count();
        let message = match ours {
            0 => "It has none of diskmoor's disks.".into(),
            _ => format!("Nothing is wrong with its {}.", count(ours, "disk")),
        };
        let all_clear = match [Kind::PersistentVolume, Kind::VolumeAttachment, Kind::AzVolumeAttachment] {
            kinds if kinds.iter().all(|kind| self.facts.saw(*kind)) => {
                Finding::new(Verdict::Healthy, "Healthy", Kind::Node.named(name), message)
            }
            _ => Finding { message: "Its disks could not be read.".into(), ..self.unreadable(Kind::Node.named(name)) },
        };
        conclude(findings, Some(all_clear))
    }

    /// `disks` are those that it has or has asked for.
    pub fn node_itself(&self, node: &Node, disks: &[&Disk]) -> Vec<Finding> {
        let (name, object) = (&node.meta.name, Kind::Node.named(&node.meta.name));
        let ours: Vec<&Disk> = disks.iter().copied().filter(|disk| self.facts.is_ours(&disk.driver)).collect();
        let used = ours.iter().any(|disk| is_used_on(disk, name));
        let mut findings = Vec::from_iter(self.node_trouble(name, &ours).filter(|_| used));
        if node.fenced_by.is_some() && findings.is_empty() {
            let message = format!(
                "A failover took disks from node {name}, which may still have them mounted. It has the taint {} and \
                 takes no new pods until it is back and clean.",
                keys::FENCED_TAINT
            );
            let advice = match node.ready {
                true => "Its node plugin's log says what still holds a disk. A reboot ends that, and the taint goes.",
                false => {
                    "Start or reboot its VM, and the taint goes by itself. If it is gone for good, delete the Node."
                }
            };
            findings.push(Finding::new(Verdict::Degraded, "NodeFenced", object, message).advise(advice));
        }
        findings
    }

    /// What keeps the node from using or giving up these disks.
    pub(super) fn node_trouble(&self, name: &str, disks: &[&Disk]) -> Option<Finding> {
        let object = Kind::Node.named(name);
        let fences = disks.iter().filter_map(|disk| {
            let record = disk.view.record_on(name)?;
            Some((disk, record, record.status.fence.as_ref()?))
        });
        if let Some((disk, record, fence)) = fences.min_by_key(|(_, record, _)| record.is_fenced_off()) {
            let refused = record.status.error.is_some() || reason_of(record) == Some(Reason::Fenced);
            let blocker = self.record_blocker(disk, record).filter(|_| refused);
            return blocker
                .or_else(|| self.failover_blocker(name, &["FenceUnconfirmed"], Some(fence.since.0)))
                .or_else(|| {
                    let message =
                        format!("Node {name} fell silent. A failover is fencing it, and then lets its pods move.");
                    Some(self.waiting(Reason::Fencing.name(), object, message, Some(fence.since.0)))
                });
        }
        let Some(node) = self.facts.nodes.get(name) else {
            let message =
                format!("Node {name} no longer exists. Kubernetes is letting go of its pods and their disks.");
            let used = self.facts.saw(Kind::Node) && disks.iter().all(|disk| !is_leaving(disk, name));
            return used.then(|| self.waiting(Reason::NodeNotFound.name(), object, message, None));
        };
        if node.ready {
            let last = node.heartbeat.filter(|last| self.has_lasted(*last, SILENCE))?;
            let message = format!("Node {name} is still marked Ready, but has stopped sending heartbeats.");
            let finding = Finding::new(Verdict::Waiting, "NodeSilent", object, message).since(last);
            return Some(
                finding.advise("Ask again in a minute, when it is back or Kubernetes has marked it NotReady."),
            );
        }
        // The controller takes a disk from such a node once Kubernetes has given up its VolumeAttachment there.
        let leaving =
            disks.iter().any(|disk| is_leaving(disk, name)) && disks.iter().all(|disk| !is_used_on(disk, name));
        (!leaving).then(|| self.node_down(node, disks))
    }

    fn node_down(&self, node: &Node, disks: &[&Disk]) -> Finding {
        let (name, object, since) = (&node.meta.name, Kind::Node.named(&node.meta.name), node.readiness.at);
        let held: Vec<&Disk> =
            disks.iter().copied().filter(|disk| is_used_on(disk, name) && !disk.view.is_multi_node()).collect();
        let can_fence = |disk: &&Disk| {
            !matches!(self.facts.managed_by(&disk.driver), ManagedBy::Other) && !self.facts.is_relayed(&disk.driver)
        };
        let fenceable = !held.is_empty() && held.iter().all(can_fence);
        let not_opted_in = held.iter().filter(|disk| options::failover(&disk.view) != Ok(true));
        let not_opted_in: BTreeSet<_> = not_opted_in.map(|disk| disk.object()).collect();
        if fenceable && not_opted_in.is_empty() {
            let reasons = ["FailoverBlocked", "FailoverSuspended", "FailoverQueued"];
            return self.failover_blocker(name, &reasons, node.heartbeat.or(since)).unwrap_or_else(|| {
                let message = format!("Node {name} is not Ready. If it stays silent, a failover fences it.");
                self.waiting("NodeDown", object, message, since)
            });
        }
        let mut message = format!("Node {name} is not Ready.");
        if !held.is_empty() {
            let disks = match held[..] {
                [disk] => disk.object().to_string(),
                _ => count(held.len(), "disk"),
            };
            message += &format!(" It has {disks} and may still be writing, so no other node can take over yet.");
        }
        let mut finding = Finding::new(Verdict::Stuck, "NodeDown", object, message).since(since).advise(
            "Bring the node back. If it is lost, stop its VM in the cloud. Only once the cloud shows it stopped, give the \
             Node the taint node.kubernetes.io/out-of-service=nodeshutdown:NoExecute, which frees its pods and disks.",
        );
        // A node that sends heartbeats is never fenced.
        let silent = node.heartbeat.is_none_or(|last| self.has_lasted(last, SILENCE / 4));
        if fenceable && silent && not_opted_in.iter().all(|object| object.kind != Kind::Disk) {
            let option_value = format!("{}=true", keys::FAILOVER);
            finding = finding.suggest(
                "Or turn failover on. diskmoor then has the cloud cut the node off from the disk, and only after that \
                 removes the pod. The old process may run on without its disk, and unsynced writes are lost:",
                not_opted_in.iter().map(|object| self.kubectl(&["annotate"], object, &[&option_value, "--overwrite"])),
            );
        }
        finding
    }

    /// The controller's latest word since `since` on why a failover does not go on, to the Node or to its pods.
    fn failover_blocker(&self, node: &str, reasons: &[&str], since: Option<Timestamp>) -> Option<Finding> {
        let object = Kind::Node.named(node);
        let pods = self.facts.pods.values().filter(|pod| pod.node.as_deref() == Some(node)).map(|pod| &pod.object);
        let events = pods.chain([&object]).filter_map(|object| self.facts.event(object, reasons));
        let event = events.max_by_key(|event| event.at).filter(|event| since.is_none_or(|since| event.at >= since))?;
        let verdict = if event.reason == "FailoverQueued" { Verdict::Waiting } else { Verdict::Stuck };
        let finding = Finding::new(verdict, &event.reason, object, &event.message).since(event.at);
        Some(finding.advise("Remove that cause, or stop the node's VM in the cloud, which also fences it."))
    }

    pub(super) fn plugin_missing(&self, node: &str, driver: &str) -> Option<Finding> {
        self.facts.nodes.get(node)?.drivers.as_ref().filter(|drivers| !drivers.contains_key(driver))?;
        let message = format!("Driver {driver} is not registered on node {node}, so no disk of it can be used there.");
        let finding = Finding::new(Verdict::Stuck, "NoNodePlugin", Kind::Node.named(node), message);
        Some(finding.suggest("See why its node plugin does not run there:", [self.own_command(&["doctor"])]))
    }
}

fn is_used_on(disk: &Disk, node: &str) -> bool {
    let writing = disk.view.record_on(node).is_some_and(|record| record.status.usable_as() == Some(Role::Primary));
    let mut attachments = disk.view.volume_attachments_on(node).peekable();
    if attachments.peek().is_none() { writing } else { attachments.any(|attachment| !attachment.meta.deleting) }
}

fn is_leaving(disk: &Disk, node: &str) -> bool {
    disk.view.volume_attachments_on(node).any(|attachment| attachment.meta.deleting)
}
