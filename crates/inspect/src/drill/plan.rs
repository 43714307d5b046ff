//! Whether a pod may be drilled, and what will then happen to it.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::{Context, bail};
use diskmoor_api::Role;
use diskmoor_core::objects::{Meta, Pod};

use crate::{
    page::{Page, clean, count},
    protection::{
        assess::{self, PodReport},
        snapshot::Snapshot,
    },
};

pub(super) struct Plan {
    pub(super) pod: Arc<Pod>,
    /// Where the records are.
    pub(super) namespace: String,
    /// The pod's single-node disks, of which there is at least one.
    pub(super) disks: Vec<Disk>,
    report: PodReport,
}

pub(super) struct Disk {
    /// The name of the disk's AzVolume.
    pub(super) volume: String,
    /// The record of the disk's Primary.
    pub(super) record: Meta,
}

impl Plan {
    pub(super) fn prepare(snapshot: &Snapshot, namespace: &str, name: &str) -> anyhow::Result<Self> {
        let (full_name, driver) = (clean(&format!("{namespace}/{name}")), &snapshot.driver);
        let mut reports = assess::assess(snapshot, &BTreeSet::new()).into_iter();
        let report = reports.find(|report| (report.namespace.as_str(), report.name.as_str()) == (namespace, name));
        let found = snapshot.pods.iter().find(|pod| pod.meta.name == full_name).zip(report);
        let (pod, report) = found.with_context(|| {
            format!(
                "no running pod {full_name} has a disk of driver {driver}; give its namespace with -n, or see `diskmoor protection`"
            )
        })?;
        if let Some(finding) = &report.node_loss.finding {
            bail!(clean(&format!(
                "pod {full_name} is not protected, so nothing was done: {}; {}",
                finding.cause, finding.next
            )));
        }
        let ids = BTreeSet::from_iter(pod.claims.iter().filter_map(|claim| snapshot.disk_of_claim.get(claim)));
        let mut disks = Vec::new();
        for disk in ids.into_iter().map(|id| &snapshot.disks[id]).filter(|disk| !disk.is_multi_node()) {
            if let Some(other) = disk.pods.iter().find(|other| other.meta.uid != pod.meta.uid) {
                bail!(
                    "pod {} uses claim {} too, and a drill would end it; stop that pod first",
                    other.meta.name,
                    disk.name()
                );
            }
            let primary = disk.record_on(&pod.node).filter(|record| record.status.usable_as() == Some(Role::Primary));
            let (record, volume) = primary.zip(disk.volumes.first()).with_context(|| {
                format!(
                    "pod {full_name} does not have the disk of claim {} yet; `diskmoor explain` says why",
                    disk.name()
                )
            })?;
            disks.push(Disk { volume: volume.meta.name.clone(), record: record.meta.clone() });
        }
        Ok(Self { pod: pod.clone(), namespace: snapshot.namespace.clone(), disks, report })
    }

    pub(super) fn describe(&self, page: &mut Page) {
        let (Pod { meta, node, .. }, loss) = (&*self.pod, &self.report.node_loss);
        let fence = match self.report.fence.is_some_and(|fence| fence.is_by_reservation()) {
            true => "A replica takes each disk's reservation",
            false => "The cloud detaches them by force",
        };
        let destination = match loss.to_node.as_ref().filter(|_| loss.warm) {
            Some(node) => format!("Its successor is steered to node {node}, which has its replicas."),
            None => "Its successor starts on another node, once its disks are attached there.".into(),
        };
        page.heading(&format!("This fails pod {} over from node {node}, as if that node had died", meta.name));
        let steps = [
            format!("The node loses the pod's {} while the pod runs. {fence}.", count(self.disks.len(), "disk")),
            "The pod's processes are killed, and the pod is force-deleted. Writes that it has not synced are lost.".into(),
            destination,
            "The node's other pods go on running. It takes no new pods until it has cleaned up, and is never powered off.".into(),
        ];
        steps.iter().zip(1..).for_each(|(step, number)| page.paragraph(2, &format!("{number}. {step}")));
    }
}
