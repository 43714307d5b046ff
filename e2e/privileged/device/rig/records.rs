//! The part of the controller and the cloud: attaching disks, and answering the node's report.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use diskmoor_api::{AzDriverNodeStatus, AzVolumeAttachment, Content, DiskReport, ReleaseOutcome, ReleaseReply, Role};
use diskmoor_core::names;
use diskmoor_types::DiskId;
use kube::{ResourceExt, api::Patch};
use serde_json::{Value, json};

use super::{DRIVER, Disk, MIB, NODE, PluginRig, Volume, eventually, until};

impl PluginRig {
    /// A disk of zeros, attached with this node as its Primary.
    pub async fn volume(&self, lun: u8, content: Option<Content>) -> Volume<'_> {
        self.volume_of(lun, content, 32 * MIB).await
    }

    pub async fn volume_of(&self, lun: u8, content: Option<Content>, size: u64) -> Volume<'_> {
        self.attach(lun, content, Disk::new(self.path(&format!("disk-{lun}")), size)).await
    }

    pub async fn attach(&self, lun: u8, content: Option<Content>, disk: Disk) -> Volume<'_> {
        let handle = format!("/subscriptions/s/resourceGroups/RG/providers/Microsoft.Compute/disks/disk-{lun}");
        self.plug(lun, &disk, &handle);
        let uid = self.record(&format!("record-{lun}"), &handle, NODE, lun, content).await;
        Volume::new(self, lun, handle, uid, disk)
    }

    /// Puts a device at the LUN, and has the metadata list `handle` there.
    pub fn plug(&self, lun: u8, disk: &Disk, handle: &str) {
        let link = self.path(&format!("dev/disk/azure/data/by-lun/{lun}"));
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&link);
        symlink(&disk.device, link).unwrap();
        self.listed.send_modify(|listed| {
            listed.retain(|entry| entry["lun"] != *lun.to_string());
            listed.push(json!({"lun": lun.to_string(), "managedDisk": {"id": handle}}));
        });
    }

    /// Makes an attached Primary, with the handle in another spelling, and returns its uid.
    pub async fn record(&self, name: &str, handle: &str, node: &str, lun: u8, content: Option<Content>) -> String {
        let labels = names::record_labels(DRIVER, &DiskId::new(handle), name, node, Role::Primary);
        let spec = json!({"volumeName": name, "volume_id": handle.to_uppercase(), "nodeName": node, "role": "Primary"});
        let mut record = AzVolumeAttachment::new(name, serde_json::from_value(spec).unwrap());
        record.metadata.labels = Some(labels);
        let record = self.records.create(&Default::default(), &record).await.unwrap();
        self.set_status(name, json!({"state": "Attaching"})).await;
        let detail = json!({"role": "Primary", "publish_context": {"LUN": lun.to_string()}});
        self.set_status(name, json!({"state": "Attached", "detail": detail, "content": content})).await;
        record.uid().unwrap()
    }

    pub async fn set_status(&self, record: &str, status: Value) {
        self.records.patch_status(record, &Default::default(), &Patch::Merge(json!({"status": status}))).await.unwrap();
    }

    /// Puts the device on the SCSI bus, and returns the file by which it is removed.
    pub fn show_on_bus(&self, lun: u8, disk: &Disk) -> PathBuf {
        let name = disk.device.file_name().unwrap().display();
        let entry = format!("sys/bus/scsi/devices/1:0:0:{lun}");
        self.put(&format!("{entry}/device_id"), "{f8b3781b-1e82-4818-a1c3-63d806ec15bb}");
        self.put(&format!("{entry}/model"), "Virtual Disk");
        self.put(&format!("{entry}/block/{name}/size"), "0");
        symlink(&disk.device, self.path(&format!("dev/{name}"))).unwrap();
        self.put(&format!("sys/dev/block/{}/device/delete", disk.number()), "")
    }

    pub fn put(&self, path: &str, text: &str) -> PathBuf {
        let file = self.path(path);
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, text)).unwrap();
        file
    }

    /// Sets `spec.fenced`.
    pub async fn list_fenced(&self, volumes: &[&Volume<'_>]) {
        let entry = |it: &&Volume| json!({"uid": it.uid, "volumeId": it.handle, "lun": it.lun, "bootId": "boot"});
        let patch = Patch::Merge(json!({"spec": {"fenced": volumes.iter().map(entry).collect::<Vec<_>>()}}));
        until("the AzDriverNode", async || self.reports.patch(NODE, &Default::default(), &patch).await).await;
    }

    pub async fn until_cleaned(&self, volumes: &[&Volume<'_>]) {
        let wanted: Vec<_> = volumes.iter().map(|volume| volume.uid.clone()).collect();
        let probe = async || Some(self.report().await.cleaned).filter(|it| *it != wanted).map_or(Ok(()), Err);
        until(&format!("{wanted:?} in status.cleaned"), probe).await;
    }

    pub async fn until_logged(&self, words: &str) {
        eventually(words, async || self.log().contains(words)).await;
    }

    pub async fn report(&self) -> AzDriverNodeStatus {
        self.reports.get_opt(NODE).await.unwrap().and_then(|report| report.status).unwrap_or_default()
    }
}

impl Volume<'_> {
    pub fn record(&self) -> String {
        format!("record-{}", self.lun)
    }

    pub async fn set_status(&self, status: Value) {
        self.rig.set_status(&self.record(), status).await;
    }

    /// The disk's entry in `status.disks`.
    pub async fn report(&self) -> DiskReport {
        let mut disks = self.rig.report().await.disks.into_iter();
        disks.find(|disk| disk.volume_id == self.handle.to_lowercase()).unwrap_or_default()
    }

    pub async fn until_epochs(&self, staged: Option<i64>, released: Option<i64>) {
        let probe = async || {
            let report = self.report().await;
            ((report.staged_epoch, report.released_epoch) == (staged, released)).then_some(()).ok_or(report)
        };
        until(&format!("epoch {staged:?} staged and {released:?} released"), probe).await;
    }

    /// Makes a new request the only entry of `spec.releaseRequests`.
    pub async fn request_release(&self, epoch: i64) {
        let request = json!({
            "volumeId": self.handle.to_lowercase(),
            "epoch": epoch,
            "publishContext": {"LUN": self.lun.to_string()},
            "time": format!("{:.6}", jiff::Timestamp::now()),
        });
        let patch = Patch::Merge(json!({"spec": {"releaseRequests": [request]}}));
        until("the AzDriverNode", async || self.rig.reports.patch(NODE, &Default::default(), &patch).await).await;
    }

    /// Waits for this answer to the present request.
    pub async fn until_answered(&self, outcome: ReleaseOutcome) -> ReleaseReply {
        let request = self.rig.reports.get(NODE).await.unwrap().spec.release_requests.remove(0);
        let probe = async || match self.report().await.reply {
            Some(reply) if (&reply.request_time, reply.outcome) == (&request.time, outcome) => Ok(reply),
            other => Err(other),
        };
        until(&format!("the answer {outcome:?}"), probe).await
    }

    pub async fn revoke(&self) {
        self.set_status(json!({"fence": {"since": "2026-01-01T00:00:00Z", "step": "Revoked"}})).await;
    }

    pub async fn delete_record(&self) {
        self.rig.records.delete(&self.record(), &Default::default()).await.unwrap();
    }

    /// Cuts the device off, takes its link and its place in the metadata, and returns the file with the data.
    pub fn force_detach(&self) -> PathBuf {
        fs::remove_file(self.rig.path(&format!("dev/disk/azure/data/by-lun/{}", self.lun))).unwrap();
        self.rig.listed.send_modify(|listed| listed.retain(|entry| entry["lun"] != *self.lun.to_string()));
        self.disk.cut_off()
    }

    /// Attaches the disk again, under a new record, and returns its uid.
    pub async fn reattach(&self, lun: u8, disk: &Disk) -> String {
        self.rig.plug(lun, disk, &self.handle);
        self.rig.record(&format!("again-{lun}"), &self.handle, NODE, lun, Some(Content::Used)).await
    }

    pub async fn until_opened(&self) {
        eventually("the uid in status.opened", async || self.rig.report().await.opened.contains(&self.uid)).await;
    }

    /// Waits for the node to open the disk, and marks it Used.
    pub async fn answer(&self) {
        self.until_opened().await;
        self.set_status(json!({"content": "Used"})).await;
    }
}
