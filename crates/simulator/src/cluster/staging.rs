//! Mounting, in steps that anything can come between.

use std::time::Duration;

use diskmoor_core::names;
use serde_json::json;

use super::{kubelet::unique_name, reserving::Series};
use crate::{
    api::{Kind, Object},
    world::{Actor::Kubernetes, DRIVER, World, trace},
};

#[derive(Clone, Debug, Default)]
pub(crate) struct Mount {
    /// The uids of the record that allowed it, and of the pod that uses it.
    pub(crate) record: String,
    pub(crate) pod: String,
    /// Writes reach the disk. Once its device has gone, they never do again.
    pub(crate) is_live: bool,
    /// One of the exceptions under which a disk that is in use may be detached has applied to the mount.
    pub(crate) may_be_detached: bool,
    pub(crate) epoch: i64,
    /// Until when writes that were queued land, although a reservation refuses new ones.
    pub(crate) queued_until: Duration,
    /// The kubelet does not know of it.
    pub(crate) is_forgotten: bool,
    /// Until when a process that is no pod's keeps the disk from being unmounted.
    pub(crate) held_until: Duration,
    /// Until when the mount's pod is still stopping, although the API server no longer has it.
    pub(crate) pod_ends_at: Duration,
    /// The uid of the Node that has listed it as in use all along.
    pub(crate) listed_by: Option<String>,
    /// A restore of etcd has taken back the promotion that allowed it.
    pub(crate) outlived_promotion: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Staging {
    /// The kubelet has seen the VolumeAttachment attached, or needs none, and calls the plugin.
    Called,
    /// The plugin has read this record as Primary in this epoch, and mounts what is at this LUN if that is the disk.
    /// The flag becomes the mount's `may_be_detached`, since the mount is under way from here on.
    Granted(String, i64, u8, bool),
}

impl World {
    pub(crate) fn record_on(&self, node: &str, disk: &str) -> Option<std::sync::Arc<Object>> {
        self.api.iter(Kind::Record).find(|record| (record.node(), record.disk()) == (node, disk)).cloned()
    }

    /// Whether the node's mount is another pod's, and its record does not allow this pod to have it. The plugin then waits for a
    /// grant, and mounts the disk anew.
    pub(super) fn is_outdated_for(&self, name: &str, disk: &str, pod: &Object) -> bool {
        let kubelet = &self.kubelets[name];
        let mount = kubelet.mounts.get(disk).filter(|mount| mount.pod != pod.uid() && mount.is_live && mount.epoch > 0);
        let Some(mount) = mount.filter(|_| !kubelet.plugin.is_old) else { return false };
        let record =
            self.record_on(name, disk).filter(|record| record.allows_staging() && record.uid() == mount.record);
        record.is_none_or(|record| record.at("status.epoch").as_i64() > Some(mount.epoch))
    }

    pub(super) fn stage(&mut self, name: &str, disk: &str, pod: &Object) {
        let next = match self.kubelets[name].staging.get(disk).cloned() {
            None => self.may_call_plugin(name, disk).then_some(Staging::Called),
            Some(_) if self.is_sending_commands(name, disk) || self.plugin_hangs(name) || !self.gets_round_to_it() => {
                return;
            }
            Some(Staging::Called) => self.read_grant(name, disk),
            Some(Staging::Granted(record, epoch, lun, may_be_detached)) => {
                if self.cloud.vms[name].attached.get(disk) == Some(&lun) {
                    let listed_by =
                        self.api.get(Kind::Node, name).map(|node| node.uid().to_owned()).filter(|_| !may_be_detached);
                    let mount = Mount {
                        record,
                        epoch,
                        pod: pod.uid().into(),
                        is_live: true,
                        listed_by,
                        may_be_detached,
                        ..Mount::default()
                    };
                    self.mount(name, disk, mount);
                }
                None
            }
        };
        let staging = &mut self.kubelet(name).staging;
        match next {
            Some(next) => {
                let progress = !matches!(next, Staging::Called);
                staging.insert(disk.into(), next);
                if progress { self.changed.notify_one() } else { self.look_again_in(0) }
            }
            None if staging.remove(disk).is_some() => self.look_again_in(2),
            None => {}
        }
    }

    fn may_call_plugin(&self, name: &str, disk: &str) -> bool {
        let reported = |node: &Object| node.list("status.volumesInUse").contains(&unique_name(disk));
        let attachment = self.api.get(Kind::Attachment, &names::volume_attachment(DRIVER, disk, name));
        let is_listed = self.kubelets[name].treats_as_direct(disk)
            || self.api.get(Kind::Node, name).is_some_and(|it| reported(&it));
        is_listed
            && (self.is_direct() || attachment.is_some_and(|it| *it.at("status.attached") == true && !it.is_deleting()))
    }

    /// A Blank disk is formatted, and mounted only once its record says Used.
    fn read_grant(&mut self, name: &str, disk: &str) -> Option<Staging> {
        let record = self.record_on(name, disk).filter(|record| record.allows_staging())?;
        if record.text("status.content") == "Blank" {
            self.format_and_open(name, &record);
            return None;
        }
        let is_multi_node = self.is_multi_node(disk);
        let plugin = &mut self.kubelet(name).plugin;
        let epoch = record.at("status.epoch").as_i64().filter(|_| !plugin.is_old).unwrap_or(0);
        if plugin.has_released(disk, epoch) {
            plugin.needs_epoch.insert(disk.into());
            return None;
        }
        plugin.needs_epoch.remove(disk);
        let lun = record.text("status.detail.publish_context.LUN").parse().ok()?;
        if !plugin.is_old && !is_multi_node {
            let series = Series::before_mount(record.uid(), epoch, record.at("status.reservation"));
            plugin.reservations.series.insert(disk.into(), series);
        }
        Some(Staging::Granted(record.uid().into(), epoch, lun, false))
    }

    /// The plugin takes a disk that it has listed as opened for Used, and so formats it only before that.
    fn format_and_open(&mut self, name: &str, record: &Object) {
        let report = self.api.get(Kind::Report, name);
        let mut opened = report.map(|report| report.list("status.opened").to_vec()).unwrap_or_default();
        if opened.iter().all(|uid| uid != record.uid()) {
            self.check_format(name, record.disk());
            opened.retain(|uid| {
                self.api.iter(Kind::Record).any(|it| uid == it.uid() && it.text("status.content") != "Used")
            });
            opened.push(record.uid().into());
            self.patch(Kubernetes, Kind::Report, name, &json!({"status": {"opened": opened}}));
        }
    }

    /// A mount that the kubelet forgot is used again only in its own epoch, and otherwise has to go first.
    fn mount(&mut self, name: &str, disk: &str, mut mount: Mount) {
        // A mount writes to the disk, and so fails if that is reserved for another node.
        if self.kubelets[name].plugin.opened_by_hand.contains_key(disk) || self.is_refused(name, disk) {
            return;
        }
        if let Some(old) = self.kubelets[name].mounts.get(disk) {
            if !old.is_live || (&old.record, old.epoch) != (&mount.record, mount.epoch) {
                if old.held_until <= self.now() {
                    self.unmount(name, disk);
                }
                return;
            }
            (mount.may_be_detached, mount.listed_by) = (true, None);
        }
        trace!(self, "node {name} mounts {disk} in epoch {}", mount.epoch);
        self.kubelet(name).mounts.insert(disk.into(), mount);
        self.cloud.disks.get_mut(disk).into_iter().for_each(|disk| disk.has_data = true);
        self.note_forfeits();
        self.step((name, disk));
    }

    pub(crate) fn lose_device(&mut self, name: &str, disk: &str) {
        if let Some(kubelet) = self.kubelets.get_mut(name) {
            kubelet.mounts.get_mut(disk).into_iter().for_each(|mount| mount.is_live = false);
            // The plugin has the device open from before it reads the record until it has mounted it.
            kubelet.staging.remove(disk);
            kubelet.plugin.opened_by_hand.remove(disk);
            kubelet.plugin.reservations.series.remove(disk);
        }
    }
}
