//! Nodes: one that is down with disks on it, one that a failover has fenced, and one that has no room or no plugin.

use diskmoor_api::{Role, keys};
use diskmoor_core::{
    reason::{Reason, SILENT_NODE_REMEDY},
    view::options,
};
use jiff::SignedDuration;

use super::{Diagnosis, capitalised, conclude};
use crate::{
    facts::{Disk, ManagedBy, Node},
    finding::{Finding, Kind, Verdict},
    page::count,
};

/// A NotReady node whose heartbeat is younger than this is taken to be sending them still.
const RECENT_HEARTBEAT: SignedDuration = SignedDuration::from_secs(5);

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
        // Each of the node's pods has a verdict of its own, also while others are being failed over.
        let is_unfenced = |disk: &&Disk| disk.view.record_on(name).is_none_or(|record| record.status.fence.is_none());
        let unfenced: Vec<&Disk> = ours.iter().copied().filter(is_unfenced).filter(|it| is_used_on(it, name)).collect();
        if !unfenced.is_empty() {
            findings.extend(self.failover_verdicts(node, &unfenced));
        }
        if node.fenced_by.is_some() && findings.is_empty() {
            let message = format!(
                "A failover took disks from node {name}, which may still have them mounted. It has the taint {} and \
                 takes no new pods until it is back and has unmounted them.",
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

    /// What is the matter with the nodes that use the disk.
    pub fn trouble_of_users(&self, disk: &Disk) -> Vec<Finding> {
        let users = disk.nodes().into_iter().filter(|node| is_used_on(disk, node));
        users.filter_map(|node| self.node_trouble(node, &[disk])).collect()
    }

    /// What keeps the node from using or giving up these disks.
    pub(super) fn node_trouble(&self, name: &str, disks: &[&Disk]) -> Option<Finding> {
        let object = Kind::Node.named(name);
        let fences = disks.iter().filter_map(|disk| {
            let record = disk.view.record_on(name)?;
            Some((disk, record, record.status.fence.as_ref()?))
        });
        if let Some((disk, record, fence)) = fences.min_by_key(|(_, record, _)| record.is_fenced_off()) {
            return Some(self.fence(disk, record, fence));
        }
        let Some(node) = self.facts.nodes.get(name) else {
            let message =
                format!("Node {name} no longer exists. Kubernetes is letting go of its pods and their disks.");
            let used = self.facts.saw(Kind::Node) && disks.iter().all(|disk| !is_leaving(disk, name));
            return used.then(|| self.waiting(Reason::NodeNotFound.name(), object, message, None));
        };
        if let Some(verdict) = self.failover_verdicts(node, disks).into_iter().next() {
            return Some(verdict);
        }
        if node.ready {
            return self.facts.is_silent(node).then(|| self.node_silent(node, disks));
        }
        // The controller takes a disk from such a node once Kubernetes has given up its VolumeAttachment there.
        let leaving =
            disks.iter().any(|disk| is_leaving(disk, name)) && disks.iter().all(|disk| !is_used_on(disk, name));
        (!leaving).then(|| self.node_down(node, disks))
    }

    /// The single-node disks among `disks` that the node may be writing to, and whether a failover could fence them all.
    fn held_by<'d>(&self, node: &str, disks: &[&'d Disk]) -> (Vec<&'d Disk>, bool) {
        let held: Vec<&Disk> =
            disks.iter().copied().filter(|disk| is_used_on(disk, node) && !disk.view.is_multi_node()).collect();
        let can_fence = |disk: &&Disk| {
            !matches!(self.facts.managed_by(&disk.driver), ManagedBy::Other) && !self.facts.is_relayed(&disk.driver)
        };
        let fenceable = !held.is_empty() && held.iter().all(can_fence);
        (held, fenceable)
    }

    /// The finding for a node that is still marked Ready, and that the controller has not judged yet.
    fn node_silent(&self, node: &Node, disks: &[&Disk]) -> Finding {
        let (name, object) = (&node.meta.name, Kind::Node.named(&node.meta.name));
        let message = format!("Node {name} is still marked Ready, but has stopped sending heartbeats.");
        let (held, fenceable) = self.held_by(name, disks);
        if fenceable && held.iter().all(|disk| options::failover(&disk.view) == Ok(true)) {
            let message = format!("{message} If it stays silent, a failover fences it.");
            return self.waiting("NodeSilent", object, message, node.heartbeat);
        }
        let finding = Finding::new(Verdict::Waiting, "NodeSilent", object, message).since(node.heartbeat);
        finding.advise("See whether its VM and its kubelet run. Kubernetes marks it NotReady within a minute.")
    }

    fn node_down(&self, node: &Node, disks: &[&Disk]) -> Finding {
        let (name, object, since) = (&node.meta.name, Kind::Node.named(&node.meta.name), node.readiness.at);
        let (held, fenceable) = self.held_by(name, disks);
        let not_opted_in: Vec<_> = held.iter().filter(|disk| options::failover(&disk.view) != Ok(true)).collect();
        if fenceable && not_opted_in.is_empty() {
            let message = format!("Node {name} is not Ready. If it stays silent, a failover fences it.");
            return self.waiting("NodeDown", object, message, since);
        }
        let mut message = format!("Node {name} is not Ready.");
        if !held.is_empty() {
            let disks = match held[..] {
                [disk] => disk.object().to_string(),
                _ => count(held.len(), "disk"),
            };
            message += &format!(" It has {disks} and may still be writing, so no other node can take over yet.");
        }
        let mut finding = Finding::new(Verdict::Stuck, "NodeDown", object, message)
            .since(since)
            .advise(capitalised(SILENT_NODE_REMEDY));
        // A node that sends heartbeats is never fenced.
        let silent = node.heartbeat.is_none_or(|last| self.has_lasted(last, RECENT_HEARTBEAT));
        if fenceable && silent && not_opted_in.iter().all(|disk| disk.object().kind != Kind::Disk) {
            finding = finding.suggest(
                "Or turn failover on. diskmoor then has the cloud cut the node off from the disk, and only after that \
                 removes the pod. The old process may run on without its disk, and unsynced writes are lost:",
                self.opt_in_commands(&held),
            );
        }
        finding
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
