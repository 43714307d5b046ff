//! Operators' edits, wise or not.

use diskmoor_api::keys;
use diskmoor_core::names;
use diskmoor_types::DiskId;
use serde_json::json;

use super::Action;
use crate::{
    api::{Kind, Namespace},
    cluster::attachment,
    world::{Actor::Operator, DRIVER, World},
};

/// The requester in the records that an operator makes.
pub(super) const BY_HAND: &str = "operator";

pub(super) const ACTIONS: &[Action] = &[
    ("create a record", 2, |world, _| {
        let (pv, node) = (world.any(Kind::Pv)?, world.any(Kind::Node)?);
        let name = names::record(DRIVER, &DiskId::new(pv.disk()), node.name()).plain;
        let spec =
            json!({"volumeName": pv.name(), "volume_id": pv.disk(), "nodeName": node.name(), "role": world.any_role()});
        let record = json!({"metadata": {"name": name, "annotations": {keys::ATTACH_REQUEST: BY_HAND}}, "spec": spec});
        world.create(Operator, Kind::Record, record).ok().map(drop)
    }),
    ("edit a record's role", 2, |world, _| {
        let (record, role) = (world.any(Kind::Record)?, world.any_role());
        world.update(Operator, Kind::Record, record.name(), |it| it["spec"]["role"] = json!(role)).ok().map(drop)
    }),
    ("delete a record", 2, |world, _| world.delete_any(Kind::Record)),
    ("ask for a record's detach", 1, |world, _| {
        let record = world.any(Kind::Record)?;
        world.annotate(Kind::Record, record.name(), keys::DETACH_REQUEST, BY_HAND)
    }),
    ("force a record's detach", 1, |world, _| {
        let record = world.any(Kind::Record)?;
        world.annotate(Kind::Record, record.name(), keys::FORCE_DETACH, "true")
    }),
    ("remove a record with its finalizer", 1, |world, _| world.erase_any(Kind::Record)),
    ("delete an AzVolume", 1, |world, _| world.delete_any(Kind::Volume)),
    ("remove an AzVolume with its finalizer", 1, |world, _| {
        // An AzVolume is the only trace of a request to make its disk that is open, or unanswered and may still land.
        let may_land = |until: &str| until.parse().is_ok_and(|until| world.timestamp() < until);
        let open = world.api.iter(Kind::Volume).any(|volume| {
            volume.has_finalizer(names::PROVISIONING_FINALIZER) || may_land(volume.text("status.unsettledUntil"))
        });
        (!open).then(|| world.erase_any(Kind::Volume))?
    }),
    ("delete an AzDriverNode", 1, |world, _| world.delete_any(Kind::Report)),
    ("delete the namespace", 1, |world, _| {
        (world.api.namespace == Namespace::Active).then(|| world.api.namespace = Namespace::Terminating)
    }),
    ("create a VolumeAttachment", 1, |world, _| {
        let (pv, node) = (world.any(Kind::Pv)?, world.any(Kind::Node)?);
        world.create(Operator, Kind::Attachment, attachment(&pv, node.name())).ok().map(drop)
    }),
    ("delete a VolumeAttachment", 2, |world, _| world.delete_any(Kind::Attachment)),
    ("turn direct attach on or off", 2, |world, _| {
        let has_old_plugin = world.kubelets.values().any(|kubelet| kubelet.plugin.is_old);
        (!has_old_plugin).then(|| world.set_direct(!world.is_direct()))
    }),
    ("force-delete a pod", 2, |world, _| {
        let pod = world.any(Kind::Pod)?;
        world.delete_within(Operator, Kind::Pod, pod.name(), 0).map(drop)
    }),
    ("change a reclaim policy", 1, |world, _| {
        let (pv, policy) = (world.any(Kind::Pv)?, world.pick(["Retain", "Delete"])?);
        let change = |it: &mut serde_json::Value| it["spec"]["persistentVolumeReclaimPolicy"] = json!(policy);
        world.update(Operator, Kind::Pv, pv.name(), change).ok().map(drop)
    }),
    ("remove a taint", 1, |world, _| {
        let node = world.pick(world.api.all(Kind::Node).into_iter().filter(|it| !it.list("spec.taints").is_empty()))?;
        world.update(Operator, Kind::Node, node.name(), |it| it["spec"]["taints"] = json!([])).ok().map(drop)
    }),
];

impl World {
    fn any_role(&mut self) -> &'static str {
        if self.rng.bool() { "Primary" } else { "Replica" }
    }

    fn delete_any(&mut self, kind: Kind) -> Option<()> {
        let object = self.any(kind)?;
        self.delete(Operator, kind, object.name()).map(drop)
    }

    fn erase_any(&mut self, kind: Kind) -> Option<()> {
        let object = self.any(kind)?;
        let place = || (object.node().to_owned(), object.disk().to_owned());
        let is_unanswered = !object.at("status.annotation")[names::LATE_DETACH_NOTE].is_null();
        self.history.abandoned.extend((object.has("status.detach") || is_unanswered).then(place));
        self.history.erased_primaries.extend(self.history.primaries.contains(object.uid()).then(place));
        self.delete(Operator, kind, object.name());
        self.patch(Operator, kind, object.name(), &json!({"metadata": {"finalizers": null}}));
        Some(())
    }
}
