//! Where the failover of a silent node stands: the controller's verdict, its fence, and a pod that it left with no node.

use std::collections::BTreeSet;

use diskmoor_api::{Fence, keys};
use diskmoor_core::{
    objects::AzAttachment,
    reason::{Reason, SILENT_NODE_REMEDY},
    view::options,
};
use diskmoor_types::CloudError;

use super::{Diagnosis, cause_and_remedy, record::reason_of, sentence};
use crate::{
    facts::{Disk, Event, Node, Pod},
    finding::{Finding, Kind, Object, Verdict},
};

pub(super) const FENCE_UNCONFIRMED: &str = "FenceUnconfirmed";

impl<'a> Diagnosis<'a> {
    /// The controller's word on each pod that has one of `disks` on the silent node, the most pressing first. If those pods
    /// are not known, its word on the Node.
    pub(super) fn failover_verdicts(&self, node: &Node, disks: &[&Disk]) -> Vec<Finding> {
        let (own, pods) = (Kind::Node.named(&node.meta.name), self.pods_with(disks, &node.meta.name));
        let on_node = self.facts.failover_verdict(node, &own).filter(|_| pods.is_empty()).map(|event| (None, event));
        let on_pods = pods.iter().filter_map(|pod| Some((Some(*pod), self.facts.failover_verdict(node, &pod.object)?)));
        let mut verdicts: Vec<_> = on_pods.chain(on_node).map(|(pod, event)| self.verdict(node, pod, event)).collect();
        verdicts.sort_by_key(|finding| std::cmp::Reverse(finding.verdict));
        verdicts
    }

    /// Passes the event on, with the remedy that it gives.
    fn verdict(&self, node: &Node, pod: Option<&Pod>, event: &Event) -> Finding {
        let is_about_pod = matches!(event.reason.as_str(), "FailoverBlocked" | "FailoverObserved");
        let object = pod.filter(|_| is_about_pod).map_or(Kind::Node.named(&node.meta.name), |pod| pod.object.clone());
        let text = pod.map_or(event.message.clone(), |pod| event.message.replace("this pod", &pod.object.to_string()));
        let by_hand = format!("Otherwise {SILENT_NODE_REMEDY}");
        let finding = |verdict, message: &str| {
            Finding::new(verdict, &event.reason, object.clone(), sentence(message))
                .since(node.heartbeat.or(node.readiness.at))
        };
        let (cause, remedy) = cause_and_remedy(&text);
        let remedy = remedy.unwrap_or("Remove that cause.");
        let opt_in = || self.opt_in_commands(&pod.map(|pod| self.facts.disks_of(pod)).unwrap_or_default());
        match event.reason.as_str() {
            "FailoverBlocked" => finding(Verdict::Stuck, text.strip_suffix(&by_hand).unwrap_or(&text))
                .suggest("Remove that cause, and the failover goes on.", opt_in())
                .advise(by_hand),
            "FailoverObserved" => finding(Verdict::Stuck, &cause).suggest(remedy, opt_in()).advise(by_hand),
            "FailoverQueued" => finding(Verdict::Waiting, &cause).advise(remedy),
            _ => finding(Verdict::Stuck, &cause).advise(remedy).advise(
                "Or stop this node's VM in the cloud. The pods of a VM that is off are failed over regardless.",
            ),
        }
    }

    /// The commands that turn failover on for those of our single-node `disks` that lack it.
    pub(super) fn opt_in_commands(&self, disks: &[&Disk]) -> Vec<String> {
        let lacks_it = |disk: &&&Disk| {
            self.facts.is_ours(&disk.driver) && !disk.view.is_multi_node() && options::failover(&disk.view) != Ok(true)
        };
        let objects: BTreeSet<Object> = disks.iter().filter(lacks_it).map(|disk| disk.object()).collect();
        let option = format!("{}=true", keys::FAILOVER);
        let annotated = objects.iter().filter(|object| object.kind != Kind::Disk);
        annotated.map(|object| self.kubectl(&["annotate"], object, &[&option, "--overwrite"])).collect()
    }

    /// The controller's reason why the disk's pod would not get what its volumes ask for if its node were lost.
    pub(super) fn protection_gap(&self, disk: &Disk) -> Option<Finding> {
        let protection = disk.protection().filter(|protection| !protection.reason.is_empty())?;
        let (cause, remedy) = cause_and_remedy(&protection.message);
        let finding = Finding::new(Verdict::Degraded, &protection.reason, disk.object(), cause);
        let namespace = disk.view.claim().map_or("default", |claim| &claim.namespace);
        let command = self.own_command(&["protection", "-n", namespace]);
        Some(finding.advise(remedy.unwrap_or("Remove that cause.")).suggest("See which pods are protected:", [command]))
    }

    /// How the fence of one of the node's disks stands.
    pub(super) fn fence(&self, disk: &Disk, record: &AzAttachment, fence: &Fence) -> Finding {
        let (node, since) = (record.node.as_str(), fence.since.0);
        let object = Kind::Node.named(node);
        let has_failed = record.status.error.as_ref().is_some_and(|it| it.message != CloudError::overtaken().message);
        let is_refused = has_failed || matches!(reason_of(record), Some(Reason::Fenced | Reason::CloudUnreadable));
        let blocker = self.record_blocker(disk, record).filter(|_| is_refused);
        let pods = self.pods_with(&[disk], node);
        let told = pods.iter().map(|pod| &pod.object).chain([&object]);
        let event = told.filter_map(|it| self.facts.event(it, &[FENCE_UNCONFIRMED])).max_by_key(|event| event.at);
        let unconfirmed = |cause: &str| {
            let message = format!("Node {node} fell silent, and its failover waits. {cause}");
            Finding::new(Verdict::Stuck, FENCE_UNCONFIRMED, object.clone(), message).since(since)
        };
        let finding = match (blocker, event.filter(|event| event.at >= since && !record.is_fenced_off())) {
            (Some(blocker), _) if record.is_fenced_off() => return blocker,
            (Some(Finding { message, next, .. }), _) => {
                let cause = format!("Its pods stay where they are until the fence is confirmed. {message}");
                Finding { next, ..unconfirmed(&cause) }
            }
            (None, Some(event)) => unconfirmed(&cause_and_remedy(&event.message).0)
                .advise("Remove that cause. It is tried again by itself."),
            (None, None) => {
                let message =
                    format!("Node {node} fell silent. A failover is fencing it, and then lets its pods move.");
                return self.waiting(Reason::Fencing.name(), object, message, Some(since));
            }
        };
        finding
            .advise("Or stop the node's VM in the cloud, which confirms the fence if the controller can read that VM.")
    }

    /// The node that a failover has taken one of the pod's disks from, unless that node is back and clean.
    pub(super) fn failed_over_from<'p>(&'p self, pod: &'p Pod) -> Option<&'p str> {
        self.facts.disks_of(pod).into_iter().find_map(|disk| {
            let fenced = disk.view.records.iter().find(|record| record.status.fence.is_some());
            let listed = || self.facts.fenced_from.get(&disk.handle().to_lowercase()).map(String::as_str);
            fenced.map(|record| record.node.as_str()).or_else(listed)
        })
    }

    /// The pods on `node` that use any of `disks`, each once.
    fn pods_with(&self, disks: &[&Disk], node: &str) -> Vec<&'a Pod> {
        let mut pods: Vec<_> = disks.iter().flat_map(|disk| self.pods_on(disk, node)).collect();
        pods.sort_by_key(|pod| &pod.object);
        pods.dedup_by_key(|pod| pod.object.clone());
        pods
    }
}
