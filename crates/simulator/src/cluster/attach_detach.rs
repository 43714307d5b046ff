//! The attach-detach controller. It decides on one look and acts on the next, as one with a cache does.

use diskmoor_core::names;
use serde_json::{Value, json};

use super::kubelet::unique_name;
use crate::{
    api::{Kind, Object},
    world::{Actor, DRIVER, World, trace},
};

#[derive(Debug)]
pub(super) enum Decision {
    Attach(Value),
    /// Deletes the VolumeAttachment with this name and uid.
    Detach(String, String),
}

pub(crate) fn attachment(pv: &Object, node: &str) -> Value {
    json!({
        "metadata": {"name": names::volume_attachment(DRIVER, pv.disk(), node)},
        "spec": {"attacher": DRIVER, "nodeName": node, "source": {"persistentVolumeName": pv.name()}},
        "status": {"attached": false},
    })
}

impl World {
    pub(super) fn run_attach_detach(&mut self) {
        if !self.controllers.decided.is_empty() && !self.gets_round_to_it() {
            return;
        }
        for decision in std::mem::take(&mut self.controllers.decided) {
            match decision {
                Decision::Attach(object) => {
                    let name = object["metadata"]["name"].as_str().unwrap_or_default();
                    if let Some(existing) = self.api.get(Kind::Attachment, name) {
                        self.controllers.orphaned.remove(existing.uid());
                    }
                    let _ = self.create(Actor::Kubernetes, Kind::Attachment, object);
                }
                Decision::Detach(name, uid)
                    if self.api.get(Kind::Attachment, &name).is_some_and(|it| it.uid() == uid) =>
                {
                    self.delete(Actor::Kubernetes, Kind::Attachment, &name);
                }
                Decision::Detach(..) => {}
            }
        }

        if self.is_direct() && self.controllers.has_forgotten_attachments {
            return;
        }
        self.verify_attachments();
        let has_node = |pod: &Object| self.api.get(Kind::Node, pod.node()).is_some();
        let pods = self.api.iter(Kind::Pod).filter(|pod| !self.is_direct() && has_node(pod));
        let wanted = Vec::from_iter(pods.flat_map(|pod| self.pvs_of(pod).map(|pv| (pv, pod.node()))));
        let pv_name = |attachment: &Object| attachment.text("spec.source.persistentVolumeName").to_owned();
        let tracked = || self.api.iter(Kind::Attachment).filter(|it| !self.controllers.orphaned.contains(it.uid()));
        let mut decided = Vec::new();
        for (pv, node) in &wanted {
            let is_in_the_way = |other: &Object| other.node() == *node || !self.is_multi_node(pv.disk());
            if !tracked().any(|other| pv_name(other) == pv.name() && is_in_the_way(other)) {
                decided.push(Decision::Attach(attachment(pv, node)));
            }
        }
        for found in tracked().filter(|found| !found.is_deleting()) {
            let (pv, node) = (self.api.get(Kind::Pv, &pv_name(found)), self.api.get(Kind::Node, found.node()));
            let in_use = pv
                .zip(node)
                .is_some_and(|(pv, node)| node.list("status.volumesInUse").contains(&unique_name(pv.disk())));
            if !in_use && wanted.iter().all(|(pv, node)| (pv.name(), *node) != (&*pv_name(found), found.node())) {
                decided.push(Decision::Detach(found.name().into(), found.uid().into()));
            }
        }
        if !decided.is_empty() {
            self.changed.notify_one();
        }
        self.controllers.decided = decided;
    }

    /// Kubernetes' periodic check, which forgets a VolumeAttachment that was attached and no longer is. It finds that object
    /// again only when it attaches the volume to that node.
    fn verify_attachments(&mut self) {
        for found in self.api.all(Kind::Attachment).iter().filter(|found| !found.is_deleting()) {
            let uid = found.uid();
            if *found.at("status.attached") == true && !self.controllers.orphaned.contains(uid) {
                self.controllers.confirmed.insert(uid.into());
            } else if self.controllers.confirmed.contains(uid) && self.chance(0.05) {
                trace!(self, "Kubernetes: loses track of VolumeAttachment {}", found.name());
                self.controllers.confirmed.remove(uid);
                self.controllers.orphaned.insert(uid.into());
            }
        }
    }
}
