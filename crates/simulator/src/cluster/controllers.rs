//! The controllers that bind volumes, protect objects in use, empty a namespace, and notice dead nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::json;

use super::{apps::claims_of, attach_detach::Decision};
use crate::{
    api::{Kind, Namespace},
    world::{Actor::Kubernetes, World, trace},
};

pub(super) const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";
const PV_PROTECTION: &str = "kubernetes.io/pv-protection";
const NODE_GRACE: Duration = Duration::from_secs(40);

#[derive(Default)]
pub(crate) struct Controllers {
    pub(super) decided: Vec<Decision>,
    /// The uids of the VolumeAttachments that the attach-detach controller takes for attached.
    pub(super) confirmed: BTreeSet<String>,
    /// The uids of those that it has lost track of.
    pub(crate) orphaned: BTreeSet<String>,
    /// The controller manager has restarted in direct mode, and so ignores the VolumeAttachments from before.
    pub(super) has_forgotten_attachments: bool,
    pub(super) look_again: Option<Duration>,
    /// Since when each node that pods name has had no Node.
    missing: BTreeMap<String, Duration>,
}

impl Controllers {
    /// Forgets what Kubernetes' controllers have in memory, as when they restart.
    pub(crate) fn forget(&mut self) {
        self.decided.clear();
        self.confirmed.clear();
        self.orphaned.clear();
    }
}

impl World {
    pub(super) fn mind_nodes(&mut self) {
        let now = self.now();
        for (name, last) in Vec::from_iter(self.kubelets.iter().map(|(name, it)| (name.clone(), it.last_heartbeat))) {
            let Some(node) = self.api.get(Kind::Node, &name) else {
                if now > *self.controllers.missing.entry(name.clone()).or_insert(now) + NODE_GRACE {
                    for pod in self.api.all(Kind::Pod).iter().filter(|pod| pod.node() == name) {
                        self.delete_within(Kubernetes, Kind::Pod, pod.name(), 0);
                    }
                }
                continue;
            };
            self.controllers.missing.remove(&name);
            if now < last.unwrap_or_default() + NODE_GRACE {
                continue;
            }
            if node.is_ready() {
                let unknown = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
                self.patch(Kubernetes, Kind::Node, &name, &unknown);
            } else if !self.cloud.vms.contains_key(&name) {
                self.delete_node(&name);
            }
        }
    }

    /// Deletes a Node, with its CSINode and its Lease.
    pub(crate) fn delete_node(&mut self, name: &str) {
        self.note_trouble(name);
        for kind in [Kind::Node, Kind::CsiNode, Kind::Lease] {
            self.delete(Kubernetes, kind, name);
        }
    }

    pub(super) fn run_volume_controllers(&mut self) {
        for pv in self.api.all(Kind::Pv) {
            let claim = self.api.get(Kind::Claim, pv.text("spec.claimRef.name"));
            match (claim, pv.text("status.phase")) {
                (Some(_), "") if !pv.is_deleting() && self.gets_round_to_it() => {
                    let finalizers = Vec::from_iter(pv.finalizers().chain([PV_PROTECTION]));
                    let bound = json!({"metadata": {"finalizers": finalizers}, "status": {"phase": "Bound"}});
                    self.patch(Kubernetes, Kind::Pv, pv.name(), &bound);
                }
                (Some(claim), "Bound") if claim.text("status.phase") == "Pending" && self.gets_round_to_it() => {
                    let status = json!({"phase": "Bound", "capacity": pv.at("spec.capacity")});
                    let bound = json!({"spec": {"volumeName": pv.name()}, "status": status});
                    self.patch(Kubernetes, Kind::Claim, claim.name(), &bound);
                }
                (None, "" | "Bound") if self.gets_round_to_it() => {
                    self.patch(Kubernetes, Kind::Pv, pv.name(), &json!({"status": {"phase": "Released"}}));
                }
                (_, "Released") if pv.is_deleting() && pv.has_finalizer(PV_PROTECTION) => {
                    self.remove_finalizer(Kind::Pv, &pv, PV_PROTECTION);
                }
                _ => {}
            }
        }
        for claim in self.api.all(Kind::Claim) {
            if claim.is_deleting()
                && self.api.iter(Kind::Pod).flat_map(|pod| claims_of(pod)).all(|used| used != claim.name())
            {
                self.remove_finalizer(Kind::Claim, &claim, CLAIM_PROTECTION);
            }
        }
        if self.api.namespace == Namespace::Terminating {
            self.empty_namespace();
        }
    }

    fn empty_namespace(&mut self) {
        for kind in Kind::OURS {
            for object in self.api.all(kind).iter().filter(|object| !object.is_deleting()) {
                self.delete(Kubernetes, kind, object.name());
            }
        }
        if Kind::OURS.iter().all(|kind| self.api.iter(*kind).next().is_none()) {
            trace!(self, "Kubernetes: the namespace is gone");
            self.api.namespace = Namespace::Gone;
        }
    }
}
