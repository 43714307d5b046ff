//! Asks the cloud for what a decision needs, and reads the answer.

use super::{Flow, Planner, Stop};
use crate::{
    cloud::{Disk, Priority},
    ids::{DiskId, VmId},
    sighting::{Depth, Machine, Presence, Probe, Query},
    view::Record,
    wait::Wait,
};

/// The cloud's answer about the disk and one node.
#[derive(Clone, Copy)]
pub(super) struct Seen<'a> {
    /// `None` if the disk does not exist.
    pub(super) disk: Option<&'a Disk>,
    pub(super) machine: &'a Machine,
}

impl Seen<'_> {
    pub(super) fn holders(&self) -> &[VmId] {
        self.disk.map_or(&[], |disk| &disk.holders)
    }

    pub(super) fn is_held(&self) -> bool {
        self.machine.id.as_ref().is_some_and(|id| self.holders().contains(id))
    }
}

impl<'a> Planner<'a> {
    /// Widens this plan's query. A new query repeats the last one, so that two decisions cannot keep displacing each
    /// other's answers.
    fn ask(&mut self, depth: Depth, priority: Priority) -> &mut Query {
        let (view, sighting) = (self.view, self.view.sighting.as_ref());
        let asked = self.asked.get_or_insert_with(|| {
            let probes = sighting.map(|sighting| sighting.query.probes.clone()).unwrap_or_default();
            let (depth, priority) = sighting.map_or((depth, priority), |it| (it.query.depth, it.query.priority));
            let leaving = view.records.iter().filter(|record| record.detach_has_begun());
            Query { depth, priority, probes, leaving: leaving.map(|record| record.meta.uid.clone()).collect() }
        });
        asked.depth = asked.depth.max(depth);
        asked.priority = asked.priority.min(priority);
        asked
    }

    /// The disk alone, as upkeep. `None` if it does not exist.
    pub(super) fn look_at_disk(&mut self) -> Flow<Option<&'a Disk>> {
        self.ask(Depth::Glance, Priority::Upkeep);
        match self.view.sighting.as_ref().map(|sighting| &sighting.disk) {
            Some(Ok(disk)) => Ok(disk.as_ref()),
            Some(Err(error)) => Err(Wait::unreadable(error).into()),
            None => {
                self.unanswered = true;
                Err(Stop::Later)
            }
        }
    }

    pub(super) fn look(&mut self, node: &str, depth: Depth, priority: Priority) -> Flow<Seen<'a>> {
        let probe = self.probe(node);
        let (view, sighting) = (self.view, self.view.sighting.as_ref());
        let leaving = || view.records.iter().filter(|record| record.detach_has_begun());
        self.ask(depth, priority).probes.insert(node.into(), probe.clone());

        // Another leader may have attached the disk since an earlier read, and the node may have mounted it.
        let recent = |query: &Query| leaving().all(|it| it.node != node || query.leaving.contains(&it.meta.uid));
        let answer =
            sighting.filter(|sighting| sighting.query.depth >= depth && recent(&sighting.query)).and_then(|sighting| {
                let machine = sighting.machines.get(node)?;
                let found_it =
                    matches!((&probe, machine), (Probe::Known(id), Ok(machine)) if machine.id.as_ref() == Some(id));
                (found_it || sighting.query.probes.get(node) == Some(&probe)).then_some((&sighting.disk, machine))
            });
        let may_write = self.view.record_on(node).is_some_and(|record| self.node_may_write(record));
        match answer {
            Some((Ok(Some(_)), Ok(Machine { vm: Some(vm), .. }))) if vm.deletion_unconfirmed && may_write => {
                self.plan.open_doubts.insert(node.into());
                Err(Wait::deletion_unconfirmed(&vm.id).into())
            }
            Some((Ok(disk), Ok(machine))) => Ok(Seen { disk: disk.as_ref(), machine }),
            Some((Err(error), _) | (_, Err(error))) => {
                self.plan.open_doubts.insert(node.into());
                Err(Wait::unreadable(error).into())
            }
            None => {
                self.unanswered = true;
                Err(Stop::Later)
            }
        }
    }

    /// Whether the record's disk is on its VM. A glance is accepted only as proof that it is.
    pub(super) fn locate(&mut self, disk: &DiskId, record: &Record, priority: Priority) -> Flow<(Seen<'a>, Presence)> {
        let seen = self.look(&record.node, Depth::Glance, priority)?;
        match self.presence(disk, record, seen) {
            presence @ Presence::Proven(_) => Ok((seen, presence)),
            _ => self.prove(disk, record, priority),
        }
    }

    pub(super) fn prove(&mut self, disk: &DiskId, record: &Record, priority: Priority) -> Flow<(Seen<'a>, Presence)> {
        let seen = self.look(&record.node, Depth::Proof, priority)?;
        Ok((seen, self.presence(disk, record, seen)))
    }

    pub(super) fn presence(&self, disk: &DiskId, record: &Record, seen: Seen<'_>) -> Presence {
        if seen.machine.id.is_none() {
            // The VM is unknown, so any holder that is not some other node's could be it.
            let was_attached =
                record.status.detail.is_some() || self.view.attachments_on(&record.node).any(|va| va.attached);
            let held = was_attached && seen.holders().iter().any(|holder| self.node_of(holder).is_none());
            return if held { Presence::Partial { held } } else { Presence::Absent };
        }
        let unique_id = record.status.vm.as_ref().and_then(|vm| vm.unique_id.as_deref());
        Presence::judge(disk, seen.is_held(), seen.machine.vm.as_ref(), unique_id)
    }

    /// The VM stored in the record comes first: the Node may be gone, or be another machine by now.
    fn probe(&self, name: &str) -> Probe {
        let record = self.view.record_on(name);
        let node = self.view.nodes.get(name);
        if let Some(vm) = record.and_then(Record::vm).or_else(|| node?.vm.clone()) {
            return Probe::Known(vm);
        }
        let noted = self.view.attachments_on(name).find_map(|attachment| attachment.node_id.clone());
        let ours = node.is_some()
            || self.departing_on(name).is_some()
            || record.is_some_and(|record| record.acting().is_some());
        match node.and_then(|node| node.csi_id.clone()).or(noted) {
            Some(node_id) => Probe::ByNodeId(node_id),
            None if ours => Probe::ByNodeId(name.into()),
            None => Probe::Nowhere,
        }
    }

    /// The node, present or past, whose VM this is.
    pub(super) fn node_of(&self, vm: &VmId) -> Option<&'a str> {
        let view = self.view;
        let by_record =
            || view.records.iter().find(|record| record.vm().as_ref() == Some(vm)).map(|record| &record.node);
        let by_node = || view.nodes.iter().find(|(_, node)| node.vm.as_ref() == Some(vm)).map(|(name, _)| name);
        let by_lookup = || {
            let mut machines = view.sighting.as_ref()?.machines.iter();
            machines
                .find(|(_, machine)| machine.as_ref().is_ok_and(|m| m.id.as_ref() == Some(vm)))
                .map(|(name, _)| name)
        };
        by_record().or_else(by_node).or_else(by_lookup).map(String::as_str)
    }

    /// The VM that the record names, if its Node has since moved to another address.
    pub(super) fn former_vm(&self, record: &Record) -> Option<VmId> {
        let current = self.view.nodes.get(&record.node)?.vm.as_ref()?;
        record.vm().filter(|stored| stored != current)
    }
}
