//! A node plugin without devices: it does the part of the plugin's work that the controller can see.
//!
//! It stages a disk only for a Primary whose epoch it has not released, and keeps its node's AzDriverNode.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use diskmoor_api::{
    AzDriverNode, AzDriverNodeSpec, AzVolumeAttachment, Content, DiskReport, ReleaseOutcome, ReleaseReply, Role, keys,
};
use diskmoor_core::names;
use diskmoor_types::DiskId;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams, PostParams},
};
use serde_json::json;

use crate::objects::now;

pub(crate) struct SimulatedPlugin {
    pub(crate) reports: Api<AzDriverNode>,
    records: Api<AzVolumeAttachment>,
    node: String,
    driver: String,
    disks: BTreeMap<DiskId, DiskReport>,
    /// The uids of the records whose disks were not yet Used when they were staged.
    opened: BTreeMap<DiskId, String>,
}

impl SimulatedPlugin {
    /// Takes up what an earlier plugin on the node reported, as a real one reads its files.
    pub(crate) async fn start(client: Client, namespace: &str, node: &str, driver: &str) -> Result<Self> {
        let reports: Api<AzDriverNode> = Api::namespaced(client.clone(), namespace);
        let stored = reports.get_opt(node).await?.and_then(|object| object.status).unwrap_or_default();
        let mut plugin = Self {
            reports,
            records: Api::namespaced(client, namespace),
            node: node.into(),
            driver: driver.into(),
            disks: stored.disks.into_iter().map(|report| (DiskId::new(&report.volume_id), report)).collect(),
            opened: BTreeMap::new(),
        };
        plugin.report().await?;
        Ok(plugin)
    }

    /// The disk behind an entry of `volumesInUse`, if it is this driver's.
    fn disk_of(&self, unique_name: &str) -> Option<DiskId> {
        let (plugin, handle) = unique_name.split_once('^')?;
        (plugin.strip_prefix("kubernetes.io/csi/") == Some(&self.driver)).then(|| DiskId::new(handle))
    }

    fn entry(&mut self, disk: &DiskId) -> &mut DiskReport {
        let new = || DiskReport { volume_id: disk.to_string(), ..DiskReport::default() };
        self.disks.entry(disk.clone()).or_insert_with(new)
    }

    /// Fails while the node may not use the volume. The kubelet then calls again.
    pub(crate) async fn stage(&mut self, unique_name: &str) -> Result<()> {
        let Some(disk) = self.disk_of(unique_name) else { return Ok(()) };
        if self.entry(&disk).staged_epoch.is_some() {
            return Ok(());
        }
        let selector = format!("{}={}", keys::NODE_LABEL, names::label_value(&self.node));
        let mut records = self.records.list(&ListParams::default().labels(&selector)).await?.into_iter();
        let primary = records.find_map(|record| {
            let (uid, status) = (record.uid()?, record.status?);
            let is_granted = DiskId::new(&record.spec.volume_id) == disk && status.usable_as() == Some(Role::Primary);
            is_granted.then_some((uid, status))
        });
        let Some((uid, status)) = primary else { bail!("node {} is not the Primary of {disk}", self.node) };
        let (epoch, entry) = (status.epoch.unwrap_or(0), self.entry(&disk));
        entry.needs_epoch = entry.released_epoch >= Some(epoch);
        if entry.needs_epoch {
            bail!("epoch {epoch} of {disk} has been released");
        }
        entry.staged_epoch = Some(epoch);
        self.opened.extend((status.content != Some(Content::Used)).then_some((disk, uid)));
        Ok(())
    }

    /// Unstages every disk that is not among these volumes.
    pub(crate) fn unstage_all_but<'a>(&mut self, unique_names: impl Iterator<Item = &'a String>) {
        let wanted: BTreeSet<DiskId> = unique_names.filter_map(|name| self.disk_of(name)).collect();
        for (_, entry) in self.disks.iter_mut().filter(|(disk, _)| !wanted.contains(disk)) {
            entry.released_epoch = entry.released_epoch.max(entry.staged_epoch.take().filter(|epoch| *epoch > 0));
            entry.needs_epoch = false;
        }
    }

    /// Answers the controller's requests, and brings the AzDriverNode up to date.
    pub(crate) async fn report(&mut self) -> Result<()> {
        let object = match self.reports.get_opt(&self.node).await? {
            Some(object) => object,
            None => {
                let spec = AzDriverNodeSpec { node_name: self.node.clone(), ..AzDriverNodeSpec::default() };
                self.reports.create(&PostParams::default(), &AzDriverNode::new(&self.node, spec)).await?
            }
        };
        for request in object.spec.release_requests {
            let entry = self.entry(&DiskId::new(&request.volume_id));
            if entry.reply.as_ref().is_some_and(|reply| reply.request_time == request.time && reply.message.is_empty())
            {
                continue;
            }
            let (outcome, message) = match entry.staged_epoch {
                Some(_) => (ReleaseOutcome::Published, "a pod has it mounted"),
                None => {
                    entry.released_epoch = entry.released_epoch.max(Some(request.epoch));
                    (ReleaseOutcome::Released, "")
                }
            };
            entry.reply = Some(ReleaseReply { request_time: request.time, outcome, message: message.into() });
        }

        let stored = object.status.unwrap_or_default();
        let is_staged = |handle: &str| self.disks.get(&DiskId::new(handle)).is_some_and(|it| it.staged_epoch.is_some());
        let clean = object.spec.fenced.into_iter().filter(|entry| !is_staged(&entry.volume_id));
        let cleaned: Vec<String> = clean.map(|entry| entry.uid).collect();
        let opened: Vec<String> = self.opened.values().cloned().collect();
        let known =
            self.disks.values().filter(|it| it.staged_epoch.or(it.released_epoch).is_some() || it.reply.is_some());
        let disks: Vec<DiskReport> = known.cloned().collect();
        if stored.reports_disks_since.is_none()
            || (&cleaned, &opened, &disks) != (&stored.cleaned, &stored.opened, &stored.disks)
        {
            let since = stored.reports_disks_since.map_or_else(|| json!(now()), |time| json!(time));
            let status = json!({"status": {
                "readyForVolumeAllocation": true,
                "statusMessage": "simulated",
                "lastHeartbeatTime": since,
                "reportsDisksSince": since,
                "knowsScheduledEvents": true,
                "cleaned": cleaned,
                "opened": opened,
                "disks": disks,
            }});
            self.reports.patch_status(&self.node, &PatchParams::default(), &Patch::Merge(status)).await?;
        }
        Ok(())
    }
}
