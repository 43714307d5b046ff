//! Asks the real planner, once for each distinct view.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use diskmoor_api::{
    DiskReport, FenceStep, FencedDisk, ReleaseOutcome, ReleaseReply, ReleaseRequest, ReservationReport, keys,
};
use diskmoor_types::{DiskId, NodeName};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::MicroTime};

use super::{
    catalogue::{Catalogue, ModelWrite, Object},
    memory::disk_view,
    state::{ATTACHMENTS, Id, NODE_SLOTS, NONE, Op, RECORDS, SLOTS, VOLUME, node_bits},
};
use crate::{
    objects::{AzAttachment, DriverNode, Kind, Meta, NodeScheduling, Pod},
    ops::{AttachmentResult, CloudObservation, OpState},
    plan::{Change, NewObject, Plan, Write},
    planner,
    safeguard::Safeguard,
    state::{Input, KeyState},
    testing::{HANDLE, NODES, World, direct::pod_on, give_observation, record_name, volume_attachment_name},
    view::{
        DiskObjects, DiskView, Liveness, Node, NodeObjects, NodeState, NodeView, Reachability, ReadSet, Round, View,
        VolumeObjects,
    },
};

/// All that a controller's plan depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Question {
    pub cache: [Id; SLOTS],
    pub ops: [Option<Op>; 3],
    pub observation: Id,
    pub holders: u8,
    pub fresh: Option<Read>,
    /// The node to fail over.
    pub silent: Option<u8>,
}

/// A read from the API server that a plan asked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Read {
    pub slots: u16,
    /// What the read shows to be current.
    covers: Id,
}

#[derive(Default)]
pub struct Answer {
    /// The slots and writes of each plan: before the cloud is read, after each read, and for the failover.
    pub plans: Vec<Vec<(usize, Id)>>,
    pub read: Option<Read>,
    /// Each read of the cloud.
    pub observations: Vec<Id>,
}

pub struct Oracle {
    world: World,
    /// The disk without the objects that have slots.
    blank: DiskObjects,
    nodes: Vec<Node>,
    pub removed: Option<Safeguard>,
    answers: HashMap<Question, Arc<Answer>>,
}

impl Oracle {
    pub fn new(world: World, removed: Option<Safeguard>) -> Self {
        let volume = VolumeObjects { pvs: world.disk.pvs.clone(), ..VolumeObjects::default() };
        let blank = DiskObjects { volume, nodes: BTreeMap::new(), pods: Vec::new(), ..world.disk.clone() };
        let nodes = world.disk.nodes.values().cloned().collect();
        Self { world, blank, nodes, removed, answers: HashMap::new() }
    }

    pub fn views(&self) -> usize {
        self.answers.len()
    }

    pub fn ask(&mut self, catalogue: &mut Catalogue, question: Question) -> Arc<Answer> {
        if let Some(answer) = self.answers.get(&question) {
            return answer.clone();
        }
        let mut answer = Answer::default();
        let mut note = |catalogue: &mut Catalogue, disk: &DiskObjects, mut writes: Vec<Write>| {
            writes.retain(|write| write.target().0 != Kind::DriverNode);
            let writes: Vec<_> = writes.into_iter().map(|write| number(catalogue, disk, write)).collect();
            if !writes.is_empty() && !answer.plans.contains(&writes) {
                answer.plans.push(writes);
            }
        };
        let mut view = self.view(catalogue, &question);
        self.world.holders = (0..3).filter(|node| question.holders >> node & 1 == 1).map(|n| NODES[n].into()).collect();
        if let Some(node) = question.silent {
            add_driver_nodes(&mut view.objects, catalogue, &question, self.world.now);
            let lost = silent_node(&view.objects, NODES[usize::from(node)]);
            // The replica's time to confirm a preempt may run out at any moment.
            let is_preempting = view.objects.records.iter().any(|it| it.fence_step() == Some(FenceStep::Preempt));
            for later in [0, 2].into_iter().take(1 + usize::from(is_preempting)) {
                let now = self.world.now + Duration::from_secs(later);
                let mut writes = self.without_safeguard(|| planner::plan(&lost, &self.world.config, now)).writes;
                // The pod can stop at any time anyway.
                writes.retain(|write| write.target().0 != Kind::Pod);
                note(catalogue, &view.objects, writes);
            }
        }
        let (mut read, mut observations) = (None, Vec::new());
        loop {
            self.add_holders(&mut view, &question);
            add_driver_nodes(&mut view.objects, catalogue, &question, self.world.now);
            let plan = self.plan(&View::Disk(view.clone().into()));
            note(catalogue, &view.objects, plan.writes.clone());
            read = plan.api_read().map(|set| Read::of(catalogue, set)).or(read);
            let Some(query) = plan.cloud_read() else { break };
            let observation = view.pending.observation.insert(self.world.observe(query.clone()));
            observations.push(catalogue.observations.number(observation.clone()));
        }
        let answer = Arc::new(Answer { read, observations, ..answer });
        self.answers.insert(question, answer.clone());
        answer
    }

    /// Adds the Nodes that were seen to hold the disk, as the cache does.
    fn add_holders(&self, view: &mut DiskView, question: &Question) {
        let disk = view.pending.observation.as_ref().and_then(CloudObservation::found_disk);
        let holds = |node: &usize| disk.is_some_and(|it| it.attached_to.iter().any(|vm| vm.name() == NODES[*node]));
        view.objects.nodes.extend((0..3).filter(holds).filter_map(|node| self.node(question, node)));
    }

    fn plan(&self, view: &View) -> Plan {
        self.without_safeguard(|| planner::plan(view, &self.world.config, self.world.now))
    }

    /// Runs `work` without the safeguard that this run has removed, if any.
    pub fn without_safeguard<T>(&self, work: impl FnOnce() -> T) -> T {
        match self.removed {
            Some(safeguard) => safeguard.removed_for(work),
            None => work(),
        }
    }

    fn view(&self, catalogue: &Catalogue, question: &Question) -> DiskView {
        let (mut disk, mut state, now) = (self.blank.clone(), KeyState::default(), Instant::now());
        for object in question.cache[..NODE_SLOTS.start].iter().filter_map(|id| catalogue.object(*id)) {
            match object.clone() {
                Object::Volume(volume) => disk.volumes.push(volume),
                Object::Record(record) => disk.records.push(record),
                Object::Attachment(it) if disk.is_direct => disk.pods.push(pod_on(&it.node, it.meta.clone())),
                Object::Attachment(attachment) => disk.volume_attachments.push(attachment),
            }
        }
        let named = BTreeSet::from_iter(disk.named_nodes().chain(disk.requesting_nodes().cloned()));
        for (node, name) in NODES.into_iter().enumerate() {
            let shares_vm = self.nodes[0].vm == self.nodes[2].vm && node != 1;
            if named.contains(name) || shares_vm || question.cache[NODE_SLOTS.start + node] & node_bits::IN_USE != 0 {
                disk.nodes.extend(self.node(question, node));
            }
            if let Some(op) = question.ops[node] {
                let id = question.cache[RECORDS.start + node];
                let record = catalogue.record(id).filter(|_| catalogue.incarnation(id) == Some(op.incarnation));
                let op_state = match (op.ended, op.attach) {
                    (false, _) => OpState::Running(None),
                    (true, true) => OpState::Done(AttachmentResult::Attached([(keys::LUN.into(), "0".into())].into())),
                    (true, false) => OpState::Done(AttachmentResult::Detached),
                };
                state.handle(
                    Input::AttachmentOp(record.map_or(name.into(), |record| record.meta.uid.clone()), op_state),
                    now,
                );
            }
        }
        if let Some(observation) = catalogue.observations.get(question.observation) {
            give_observation(&mut state, observation.clone(), now);
        }
        if let Some(fresh) = question.fresh.and_then(|read| catalogue.fresh_reads.get(read.covers)) {
            state.handle(Input::ApiRead(fresh.clone().into()), now);
        }
        disk_view(&mut state, disk)
    }

    fn node(&self, question: &Question, node: usize) -> Option<(NodeName, Node)> {
        let id = Some(question.cache[NODE_SLOTS.start + node]).filter(|id| *id != NONE)?;
        let (ready, in_use) = (id & node_bits::READY != 0, id & node_bits::IN_USE != 0 && !self.blank.is_direct);
        Some((NODES[node].into(), Node { ready, in_use, ..self.nodes[node].clone() }))
    }
}

/// Requests and the list of overriding detaches only hold a step back, so they are taken as stored. A request
/// is taken as overdue where the node lists the disk, and elsewhere as answered without a refusal. Only in direct mode is
/// a plugin seen to report its mount, and that report may be late.
fn add_driver_nodes(disk: &mut DiskObjects, catalogue: &Catalogue, question: &Question, now: Timestamp) {
    for (node, name) in NODES.into_iter().enumerate() {
        let id = question.cache[NODE_SLOTS.start + node];
        let (released_epoch, needs_epoch) = (Some(node_bits::released_epoch(id)), id & node_bits::NEEDS_EPOCH != 0);
        let publish_context = [(keys::LUN.into(), "0".into())].into();
        let is_answered = id & node_bits::IN_USE == 0;
        let time = MicroTime(if is_answered { now } else { Timestamp::UNIX_EPOCH });
        let outcome = ReleaseOutcome::Unconfirmed;
        let reply = is_answered.then(|| ReleaseReply { request_time: time.clone(), outcome, message: String::new() });
        let reservation = catalogue.findings.get(node_bits::finding(id)).map(|(request, finding)| {
            let probes_unanswered = request.probe.is_some() && question.silent.is_some();
            ReservationReport { probes_unanswered, ..finding.report(request) }
        });
        let staged_epoch = released_epoch.filter(|_| disk.is_direct && !is_answered).map(|released| released + 1);
        let report = DriverNode {
            by_plugin: true,
            reports_disks: true,
            reserves_disks: true,
            disks: [(
                DiskId::new(HANDLE),
                DiskReport { staged_epoch, released_epoch, needs_epoch, reply, reservation, ..DiskReport::default() },
            )]
            .into(),
            requests: vec![ReleaseRequest { volume_id: HANDLE.into(), epoch: i64::MAX, publish_context, time }],
            fenced: listed(disk, name),
            ..DriverNode::default()
        };
        if let Some(node) = disk.nodes.get_mut(name) {
            node.driver_node = Some(report.into());
        }
    }
}

fn listed(disk: &DiskObjects, node: &str) -> Vec<FencedDisk> {
    let uids = disk.record_on(node).into_iter().map(|record| record.meta.uid.to_string());
    uids.map(|uid| FencedDisk { uid, volume_id: HANDLE.into(), lun: None, boot_id: String::new(), vm: None }).collect()
}

impl Read {
    /// The slots of the objects that `set` names.
    fn of(catalogue: &mut Catalogue, set: &ReadSet) -> Self {
        let ReadSet::Volume(named) = set else { unreachable!("{set:?}") };
        let mut slots = u16::from(!named.volumes.is_empty()) << VOLUME;
        for (node, name) in NODES.into_iter().enumerate() {
            slots |= u16::from(named.records.contains(&record_name(name)) || named.list_records_of.is_some())
                << (RECORDS.start + node);
            let has_request = match named.pod_namespaces {
                Some(_) => named.nodes.contains(name),
                None => named.volume_attachments.contains(&volume_attachment_name(name)),
            };
            slots |= u16::from(has_request) << (ATTACHMENTS.start + node);
            slots |= u16::from(named.nodes.contains(name)) << (NODE_SLOTS.start + node);
        }
        Self { slots, covers: catalogue.fresh_reads.number(set.covers()) }
    }
}

/// The view of a silent node. Its taint and its list of fenced disks only hold a revocation back, so they are taken as stored.
fn silent_node(disk: &DiskObjects, node: &str) -> View {
    let (meta, claims) =
        (Meta { uid: "pod".into(), ..Meta::default() }, disk.claims().map(|claim| claim.key()).collect());
    let taint = Taint { key: keys::FENCED_TAINT.into(), ..Taint::default() };
    let scheduling = Arc::new(NodeScheduling { taints: vec![taint], ..NodeScheduling::default() });
    // An armed disk is fenced by probes alone, so that the node still counts as sending heartbeats.
    let is_armed = disk.volumes.iter().filter_map(|it| it.status.as_ref()?.reservation.as_ref()).any(|it| it.armed);
    let liveness = match is_armed {
        true => Liveness {
            silence: Some(Duration::ZERO),
            heard_ago: Some(Duration::ZERO),
            reachability: Reachability::Unanswered(Duration::from_secs(12)),
            is_unreachable_alone: true,
            ..Liveness::default()
        },
        false => Liveness { silence: Some(Duration::from_secs(60)), ..Liveness::default() },
    };
    let driver_node = DriverNode { fenced: listed(disk, node), knows_scheduled_events: true, ..DriverNode::default() };
    let objects = NodeObjects {
        name: node.into(),
        node: Some(NodeState { scheduling, ..NodeState::default() }),
        driver_node: Some(driver_node.into()),
        liveness,
        other_fences: Vec::new(),
        pods: vec![Pod { meta, node: node.into(), claims, ..Pod::default() }.into()],
        disks: vec![disk.clone()],
    };
    let round = Round { fresh: ReadSet::of_node(&objects).covers(), ..Round::default() };
    View::Node(NodeView { objects, power: None, round }.into())
}

/// The slot that `write` is for, and its number.
fn number(catalogue: &mut Catalogue, disk: &DiskObjects, Write { change, then, .. }: Write) -> (usize, Id) {
    let index = |node: &str| NODES.iter().position(|name| *name == node).unwrap();
    let (slot, write) = match change {
        Change::Create(NewObject::AzAttachment { object, .. }) => {
            let record = AzAttachment::trim(*object, keys::AZURE_DRIVER).unwrap();
            (RECORDS.start + index(&record.node), ModelWrite::Create(Object::Record(record.into())))
        }
        Change::Create(other) => unreachable!("{other:?}"),
        Change::Edit(meta, edit) => {
            let slot = match edit.kind() {
                Kind::AzVolume => VOLUME,
                Kind::AzAttachment => {
                    RECORDS.start + index(&disk.records.iter().find(|it| it.meta.uid == meta.uid).unwrap().node)
                }
                Kind::VolumeAttachment => {
                    ATTACHMENTS.start
                        + index(&disk.volume_attachments.iter().find(|it| it.meta.uid == meta.uid).unwrap().node)
                }
                _ => unreachable!("{edit:?}"),
            };
            (slot, ModelWrite::Edit(edit, then))
        }
    };
    (slot, catalogue.add_write(write))
}
