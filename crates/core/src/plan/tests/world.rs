//! One disk's Kubernetes objects and cloud, small enough to run thousands of times.

mod plugins;
mod writes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use diskmoor_api::{Role, keys};
use jiff::Timestamp;

use self::{plugins::Plugin, writes::delete};
use crate::{
    audit,
    batch::{Job, Outcome, Work},
    capabilities::{Capabilities, Growth, Sight},
    cloud::{CloudError, Disk, Entry, Health, Vm},
    ids::{DiskId, Lun, VmId},
    order::{Blueprint, Order, Rules},
    plan::plan,
    sighting::{Machine, Probe, Query, Sighting},
    step::{Kind, Plan, Reread},
    usage::Usage,
    view::{Attachment, Attributes, Fresh, Meta, Node, Origin, Policy, Pv, Record, Source, Subject, Task, View},
    vigil::{FailoverPolicy, FenceMethod},
};

pub const NODES: [&str; 3] = ["a", "b", "c"];
pub const TIMEOUT: Duration = Duration::from_secs(200);
pub const HANDLE: &str = "/disks/data";

pub struct World {
    pub now: Timestamp,
    pub policy: Policy,
    /// What the API server has, and what the controller has in memory.
    pub view: View,
    /// The VMs that really have the disk. Each is named as its node is.
    pub holders: BTreeSet<String>,
    pub plugins: BTreeMap<String, Plugin>,
    pub max_shares: u32,
    /// Nodes whose VM is in the middle of an update.
    pub busy: BTreeSet<String>,
    pub queued: Vec<(String, Job)>,
    /// Every job so far, and when it was started.
    pub started: Vec<(Timestamp, Job)>,
    /// While set, jobs fail with this and change nothing.
    pub failure: Option<CloudError>,
    pub writes: usize,
    /// The writes among those that ask a plugin to release the disk.
    pub requests: usize,
    pub observations: usize,
    wake_at: Option<Timestamp>,
    serial: u64,
}

struct AnyDisk;

impl Rules for AnyDisk {
    fn design(&self, _: &Order) -> Result<Blueprint, CloudError> {
        Ok(Blueprint { handle: HANDLE.into(), bytes: 1 << 30, ..Blueprint::default() })
    }

    fn sharing_obstacle(&self, _: &Attributes) -> Option<String> {
        None
    }
}

pub fn policy() -> Policy {
    let fence_after = Duration::from_secs(20);
    let failover = FailoverPolicy { fence_after, method: FenceMethod::Detach, at_once: 3, own_node: None };
    let rules = Arc::new(AnyDisk);
    let can = Capabilities {
        force_detach: true,
        clone: true,
        snapshot: true,
        growth: Growth::Online,
        modify: true,
        ..Capabilities::BASIC
    };
    Policy {
        driver: keys::AZURE_DRIVER.into(),
        cloud_timeout: TIMEOUT,
        can,
        jobs: can.jobs(),
        rules,
        failover,
        allow_inline_volumes: false,
    }
}

fn vm_id(node: &str) -> VmId {
    VmId::new(&format!("/vms/{node}"))
}

impl World {
    pub fn new(max_shares: u32) -> Self {
        let mut view = View::new(Subject::Disk(DiskId::new(HANDLE)));
        let node =
            |name: &str| Node { ready: true, vm: Some(vm_id(name)), csi_id: Some(name.into()), ..Node::default() };
        view.nodes = NODES.map(|name| (name.into(), node(name))).into();
        let source =
            Source { handle: HANDLE.into(), usage: Usage { access_mode: 7, ..Usage::default() }, ..Source::default() };
        view.pvs.push(Arc::new(Pv { meta: Meta { name: "pv".into(), ..Meta::default() }, source, ..Pv::default() }));
        Self {
            now: Timestamp::from_second(1_800_000_000).unwrap(),
            policy: policy(),
            view,
            holders: BTreeSet::new(),
            plugins: BTreeMap::new(),
            max_shares,
            busy: BTreeSet::new(),
            queued: Vec::new(),
            started: Vec::new(),
            failure: None,
            writes: 0,
            requests: 0,
            observations: 0,
            wake_at: None,
            serial: 0,
        }
    }

    /// Behind another CSI driver, whose id for each node is that of its VM here.
    pub fn foreign(sight: Sight) -> Self {
        let mut world = Self::new(NODES.len() as u32);
        world.policy.can = Capabilities { sight, roles: false, force_detach: false, secrets: true, ..world.policy.can };
        world.view.nodes.iter_mut().for_each(|(name, node)| node.csi_id = Some(vm_id(name).to_string()));
        world
    }

    fn born(&mut self, meta: Meta) -> Meta {
        self.serial += 1;
        Meta {
            uid: format!("uid-{}", self.serial),
            version: self.serial.to_string(),
            generation: 1,
            created: self.now,
            ..meta
        }
    }

    pub fn request(&mut self, node: &str, role: Role) {
        if self.record(node).is_none() {
            let record = Record {
                meta: self.born(Meta { name: format!("data-{node}-attachment"), ..Meta::default() }),
                node: node.into(),
                handle: HANDLE.into(),
                volume_name: "data".into(),
                context: BTreeMap::new(),
                role,
                origin: Origin::Elsewhere,
                promoted_in: None,
                publication: None,
                attach_requested: true,
                detach_requested: false,
                force_detach: false,
                labelled: None,
                older_layout: Some(BTreeMap::new()),
                status: Default::default(),
            };
            self.view.records.push(record.into());
        }
    }

    pub fn publish(&mut self, node: &str) {
        if self.attachment(node).is_none() {
            let attachment = Attachment {
                meta: self.born(Meta { name: format!("va-{node}"), ..Meta::default() }),
                node: node.into(),
                pv: Some("pv".into()),
                inline: None,
                node_id: None,
                handle: None,
                attached: false,
                metadata: Attributes::new(),
                attach_error: None,
                detach_error: None,
            };
            self.view.attachments.push(attachment.into());
        }
    }

    pub fn unpublish(&mut self, node: &str) {
        self.touch(Kind::Attachment, &format!("va-{node}"), delete);
    }

    pub fn delete(&mut self, node: &str) {
        self.touch(Kind::Record, &format!("data-{node}-attachment"), delete);
    }

    pub fn delete_volume(&mut self) {
        self.touch(Kind::Volume, "data", delete);
    }

    pub fn edit(&mut self, node: &str, change: impl FnOnce(&mut Record)) {
        let Some(record) = self.view.records.iter_mut().find(|record| record.node == node).map(Arc::make_mut) else {
            return;
        };
        let (role, name) = (record.role, record.meta.name.clone());
        change(record);
        record.meta.generation += i64::from(record.role != role);
        self.touch(Kind::Record, &name, |_| {});
    }

    pub fn set_in_use(&mut self, node: &str, in_use: bool) {
        self.node(node).in_use = in_use;
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        self.view.nodes.get_mut(name).unwrap()
    }

    pub fn record(&self, node: &str) -> Option<&Record> {
        self.view.record_on(node)
    }

    pub fn attachment(&self, node: &str) -> Option<&Attachment> {
        self.view.attachments.iter().map(AsRef::as_ref).find(|attachment| attachment.node == node)
    }

    pub fn role(&self, node: &str) -> Option<Role> {
        self.record(node)?.status.usable_as()
    }

    pub fn blocked(&self, node: &str) -> Option<&str> {
        Some(&self.record(node)?.status.condition(keys::BLOCKED_CONDITION)?.reason)
    }

    /// The controller's memory is lost. Its jobs were either carried out or never sent.
    pub fn crash(&mut self, jobs_land: bool) {
        if jobs_land {
            self.run_jobs();
        }
        self.queued.clear();
        self.view.tasks.clear();
        self.view.doubts.clear();
        self.view.sighting = None;
    }

    pub fn audit(&mut self) {
        let holders: Vec<_> = self.holders.iter().map(|node| (vm_id(node), Some(node.as_str()))).collect();
        let unlisted = audit::examine_holders(&self.view, &holders);
        for node in NODES {
            let found = audit::examine(&self.view, &DiskId::new(HANDLE), node, &vm_id(node), Some(&self.vm(node)));
            if match self.policy.can.sight {
                Sight::Full => found.is_some(),
                Sight::Holders => unlisted.contains(node),
                Sight::Replies => false,
            } {
                self.view.doubts.insert(node.into());
                self.view.sighting = None;
            }
        }
    }

    pub fn plan(&self, view: &View) -> Plan {
        plan(view, &self.policy, self.now)
    }

    /// One round, in which only the steps whose bit is set in `landing` reach the API server. A fresh read counts
    /// for the next round only if nothing happens in between. Says whether there was anything to do.
    pub fn round(&mut self, landing: u8) -> bool {
        let mut plan = self.plan(&self.view);
        let mut busy = !plan.steps.is_empty();
        while let Some(extent) = plan.reread.filter(|_| plan.steps.is_empty()) {
            let writers = self.view.writers().map(|writer| writer.uid.clone()).collect();
            let fresh =
                Fresh { nodes: self.view.node_names(), writers, listed: extent == Reread::Listed, ..Fresh::default() };
            plan = self.plan(&View { fresh, ..self.view.clone() });
            busy = !plan.steps.is_empty();
        }
        self.wake_at = plan.wake_at;
        self.answer(&plan.answers);
        for (_, step) in plan.steps.into_iter().enumerate().filter(|(index, _)| landing >> (index % 8) & 1 == 1) {
            self.apply(step, true);
        }
        busy |= self.answer_requests();
        if let Some(query) = plan.observe {
            self.observe(query);
            return true;
        }
        if !busy && !self.view.doubts.is_subset(&plan.open_doubts) {
            self.view.doubts.retain(|node| plan.open_doubts.contains(node));
            return true;
        }
        if !busy {
            self.view.sighting = None;
        }
        busy
    }

    /// Rounds until the plan is empty, leaving jobs queued.
    pub fn pass(&mut self) {
        assert!((0..60).any(|_| !self.round(u8::MAX)), "a pass does not end: {:#?}", self.plan(&self.view));
    }

    /// Passes and jobs until nothing is left to do at this time.
    pub fn settle(&mut self) {
        for _ in 0..40 {
            self.pass();
            if self.queued.is_empty() {
                return;
            }
            self.run_jobs();
        }
        panic!("jobs do not end: {:#?}", self.view);
    }

    /// Lets time pass, waking the controller only when it asked to be woken.
    pub fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.settle();
        while let Some(due) = self.wake_at.filter(|due| *due <= end) {
            assert!(due > self.now, "a wake-up in the past would spin");
            self.now = due;
            self.settle();
        }
        self.now = end;
    }

    pub fn run_jobs(&mut self) {
        for (uid, job) in std::mem::take(&mut self.queued) {
            let outcome = match (&self.failure, &job.work) {
                (Some(error), Work::Attach { .. } | Work::Detach { force: false }) => Outcome::Failed(error.clone()),
                (_, Work::Attach { .. }) => {
                    self.holders.insert(job.vm.name().into());
                    Outcome::Attached([(keys::LUN.into(), "0".into())].into())
                }
                (_, Work::Detach { .. }) => {
                    self.detach_in_cloud(job.vm.name());
                    Outcome::Detached
                }
            };
            self.view.tasks.insert(uid, Task::Ended(outcome));
            self.view.sighting = None;
        }
    }

    fn vm(&self, node: &str) -> Vm {
        let entry = Entry { disk: Some(DiskId::new(HANDLE)), lun: Some(Lun::new(0)), leaving: false };
        Vm {
            id: vm_id(node),
            unique_id: node.into(),
            health: if self.busy.contains(node) { Health::Busy } else { Health::Settled },
            entries: self.holders.contains(node).then_some(entry).into_iter().collect(),
            size: None,
            deletion_unconfirmed: false,
        }
    }

    pub fn observe(&mut self, query: Query) {
        assert_ne!(self.policy.can.sight, Sight::Replies, "there is nothing to read");
        self.observations += 1;
        let disk = Disk {
            id: DiskId::new(HANDLE),
            holders: self.holders.iter().map(|node| vm_id(node)).collect(),
            max_shares: self.max_shares,
            publish_context: BTreeMap::new(),
            traits: BTreeMap::new(),
            copying: false,
        };
        let machines = query.probes.iter().map(|(node, probe)| {
            let vm = match probe {
                Probe::Known(id) => Some(self.vm(id.name())),
                Probe::ByNodeId(_) => Some(self.vm(node)),
                Probe::Nowhere => None,
            };
            let id = vm.as_ref().map(|vm| vm.id.clone());
            (node.clone(), Ok(Machine { id, vm: vm.filter(|_| self.policy.can.sight == Sight::Full) }))
        });
        self.view.sighting = Some(Sighting { machines: machines.collect(), disk: Ok(Some(disk)), query });
    }
}
