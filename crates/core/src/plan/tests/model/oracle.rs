//! Asks the real planner, once for each distinct view.

use std::{collections::HashMap, sync::Arc, time::Duration};

use diskmoor_api::{DiskReport, FencedDisk, ReleaseOutcome, ReleaseReply, ReleaseRequest, keys};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::MicroTime};

use super::{
    catalogue::{Catalogue, Object, Write},
    state::{ATTACHMENTS, HOSTS, Id, Job, NONE, RECORDS, SLOTS, VOLUME, host},
};
use crate::{
    batch::Outcome,
    ids::DiskId,
    plan::tests::world::{HANDLE, NODES, World},
    pod::Pod,
    safeguard::Safeguard,
    site::Standing,
    step::{Kind, New, Plan, Reread, Step},
    trim,
    view::{Fresh, Meta, Node, Report, Subject, Task, View},
    vigil::{Host, Vigil},
};

/// All that a controller's plan depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Question {
    pub cache: [Id; SLOTS],
    pub jobs: [Option<Job>; 3],
    pub sighting: Id,
    pub holders: u8,
    pub fresh: Option<Read>,
    /// The node to fail over.
    pub silent: Option<u8>,
}

/// A read from the API server that a plan asked for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Read {
    pub slots: u16,
    /// The AzVolume as it was known before.
    volume: Id,
    listed: bool,
}

#[derive(Default)]
pub struct Answer {
    /// The slots and writes of each plan: before the cloud is read, after each read, and for the failover.
    pub plans: Vec<Vec<(usize, Id)>>,
    pub read: Option<Read>,
    /// Each read of the cloud.
    pub sightings: Vec<Id>,
}

pub struct Oracle {
    world: World,
    /// The view without its objects and Nodes.
    blank: View,
    nodes: Vec<Node>,
    removed: Option<Safeguard>,
    answers: HashMap<Question, Arc<Answer>>,
}

impl Oracle {
    pub fn new(world: World, removed: Option<Safeguard>) -> Self {
        let (pvs, wishes) = (world.view.pvs.clone(), world.view.wishes.clone());
        let blank = View { pvs, wishes, ..View::new(world.view.subject.clone()) };
        let nodes = world.view.nodes.values().cloned().collect();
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
        let mut note = |catalogue: &mut Catalogue, view: &View, mut steps: Vec<Step>| {
            steps.retain(|step| step.target().0 != Kind::Report);
            let writes: Vec<_> = steps.into_iter().map(|step| number(catalogue, view, step)).collect();
            if !writes.is_empty() && !answer.plans.contains(&writes) {
                answer.plans.push(writes);
            }
        };
        self.world.view = self.view(catalogue, &question);
        self.world.holders = (0..3).filter(|node| question.holders >> node & 1 == 1).map(|n| NODES[n].into()).collect();
        if let Some(node) = question.silent {
            let mut steps = self.plan(&silent_node(&self.world.view, NODES[usize::from(node)])).steps;
            // The pod can stop at any time anyway.
            steps.retain(|step| step.target().0 != Kind::Pod);
            note(catalogue, &self.world.view, steps);
        }
        let (mut read, mut sightings) = (None, Vec::new());
        loop {
            self.add_holders(&question);
            add_reports(&mut self.world.view, &question, self.world.now);
            let plan = self.plan(&self.world.view);
            note(catalogue, &self.world.view, plan.steps);
            read = plan.reread.map(|extent| reach(&self.world.view, question.cache[VOLUME], extent)).or(read);
            let Some(query) = plan.observe else { break };
            self.world.observe(query);
            sightings.extend(self.world.view.sighting.clone().map(|it| catalogue.sightings.number(it)));
        }
        let answer = Arc::new(Answer { read, sightings, ..answer });
        self.answers.insert(question, answer.clone());
        answer
    }

    /// A view has the Nodes that were seen to hold the disk.
    fn add_holders(&mut self, question: &Question) {
        let disk = self.world.view.sighting.as_ref().and_then(|sighting| sighting.disk.as_ref().ok()?.as_ref());
        let holds = |node: &usize| disk.is_some_and(|it| it.holders.iter().any(|vm| vm.name() == NODES[*node]));
        let holders: Vec<_> = (0..3).filter(holds).filter_map(|node| self.node(question, node)).collect();
        self.world.view.nodes.extend(holders);
    }

    fn plan(&self, view: &View) -> Plan {
        match self.removed {
            Some(safeguard) => safeguard.removed_for(|| self.world.plan(view)),
            None => self.world.plan(view),
        }
    }

    fn view(&self, catalogue: &Catalogue, question: &Question) -> View {
        let mut view = View { sighting: catalogue.sightings.get(question.sighting).cloned(), ..self.blank.clone() };
        for object in question.cache[..HOSTS.start].iter().filter_map(|id| catalogue.object(*id)) {
            match object.clone() {
                Object::Volume(volume) => view.volumes.push(volume),
                Object::Record(record) => view.records.push(record),
                Object::Attachment(attachment) => view.attachments.push(attachment),
            }
        }
        let named = view.node_names();
        for (node, name) in NODES.into_iter().enumerate() {
            let shares_vm = self.nodes[0].vm == self.nodes[2].vm && node != 1;
            if named.contains(name) || shares_vm || question.cache[HOSTS.start + node] & host::IN_USE != 0 {
                view.nodes.extend(self.node(question, node));
            }
            if let Some(job) = question.jobs[node] {
                let id = question.cache[RECORDS.start + node];
                let record = catalogue.record(id).filter(|_| catalogue.birth(id) == Some(job.birth));
                let task = match (job.ended, job.attach) {
                    (false, _) => Task::Running(None),
                    (true, true) => Task::Ended(Outcome::Attached([(keys::LUN.into(), "0".into())].into())),
                    (true, false) => Task::Ended(Outcome::Detached),
                };
                view.tasks.insert(record.map_or(name.into(), |record| record.meta.uid.clone()), task);
            }
        }
        if let Some(read) = question.fresh {
            let nodes = (0..3).filter(|node| read.slots >> (HOSTS.start + node) & 1 == 1);
            view.fresh = Fresh {
                nodes: nodes.map(|node| NODES[node].into()).collect(),
                writers: catalogue.writers(read.volume).iter().map(|writer| writer.uid.clone()).collect(),
                listed: read.listed,
                ..Fresh::default()
            };
        }
        view
    }

    fn node(&self, question: &Question, node: usize) -> Option<(String, Node)> {
        let id = Some(question.cache[HOSTS.start + node]).filter(|id| *id != NONE)?;
        let (ready, in_use) = (id & host::READY != 0, id & host::IN_USE != 0);
        Some((NODES[node].into(), Node { ready, in_use, ..self.nodes[node].clone() }))
    }
}

/// Requests and the list of overriding detaches only hold a step back, so they are taken as stored. A request
/// is taken as overdue where the node lists the disk, and elsewhere as answered without a refusal. No plugin is seen to
/// report its mount: that report may be late, and one writer must not depend on it.
fn add_reports(view: &mut View, question: &Question, now: Timestamp) {
    for (node, name) in NODES.into_iter().enumerate() {
        let id = question.cache[HOSTS.start + node];
        let (released_epoch, needs_epoch) = (Some(host::released_epoch(id)), id & host::NEEDS_EPOCH != 0);
        let publish_context = [(keys::LUN.into(), "0".into())].into();
        let is_answered = id & host::IN_USE == 0;
        let time = MicroTime(if is_answered { now } else { Timestamp::UNIX_EPOCH });
        let outcome = ReleaseOutcome::Unconfirmed;
        let reply = is_answered.then(|| ReleaseReply { request_time: time.clone(), outcome, message: String::new() });
        let report = Report {
            reports_disks: true,
            disks: [(DiskId::new(HANDLE), DiskReport { released_epoch, needs_epoch, reply, ..DiskReport::default() })]
                .into(),
            requests: vec![ReleaseRequest { volume_id: HANDLE.into(), epoch: i64::MAX, publish_context, time }],
            fenced: listed(view, name),
            ..Report::default()
        };
        view.nodes.get_mut(name).into_iter().for_each(|node| node.report = Some(report.clone().into()));
    }
}

fn listed(disk: &View, node: &str) -> Vec<FencedDisk> {
    let uids = disk.record_on(node).into_iter().map(|record| record.meta.uid.clone());
    uids.map(|uid| FencedDisk { uid, volume_id: HANDLE.into(), lun: None, boot_id: String::new(), vm: None }).collect()
}

/// A read covers only what the view has or refers to.
fn reach(view: &View, volume: Id, extent: Reread) -> Read {
    let (named, listed) = (view.node_names(), extent == Reread::Listed);
    let mut slots = 1 << VOLUME;
    for (node, name) in NODES.into_iter().enumerate() {
        let known = view.record_on(name).is_some() || view.writers().any(|writer| writer.node_name == name);
        slots |= u16::from(known || listed) << (RECORDS.start + node);
        slots |= u16::from(named.contains(name)) << (ATTACHMENTS.start + node);
        slots |= u16::from(named.contains(name)) << (HOSTS.start + node);
    }
    Read { slots, volume, listed }
}

/// The taint and the list of fenced disks only hold a revocation back, so they are taken as stored already.
fn silent_node(disk: &View, node: &str) -> View {
    let mut view = View::new(Subject::Node(node.into()));
    let claims = disk.claims().map(|claim| claim.key()).collect();
    let meta = Meta { uid: "pod".into(), ..Meta::default() };
    view.pods.push(Arc::new(Pod { meta, node: node.into(), claims, ..Pod::default() }));
    view.fresh.nodes.insert(node.into());
    let taint = Taint { key: keys::FENCED_TAINT.into(), ..Taint::default() };
    let standing = Arc::new(Standing { taints: vec![taint], ..Standing::default() });
    view.vigil = Some(Box::new(Vigil {
        host: Some(Host { standing, ..Host::default() }),
        silence: Some(Duration::from_secs(60)),
        report: Some(Arc::new(Report { fenced: listed(disk, node), ..Report::default() })),
        disks: vec![disk.clone()],
        ..Vigil::default()
    }));
    view
}

fn number(catalogue: &mut Catalogue, view: &View, step: Step) -> (usize, Id) {
    let index = |node: &str| NODES.iter().position(|name| *name == node).unwrap();
    let (slot, write) = match step {
        Step::Create { object: New::Record(record), .. } => {
            let record = trim::record(*record, keys::AZURE_DRIVER).unwrap();
            (RECORDS.start + index(&record.node), Write::Create(Object::Record(record.into())))
        }
        Step::Change { kind: Kind::Volume, change, .. } => (VOLUME, Write::Change(change)),
        Step::Change { kind: Kind::Record, meta, change, .. } => {
            let record = view.records.iter().find(|record| record.meta.uid == meta.uid).unwrap();
            (RECORDS.start + index(&record.node), Write::Change(change))
        }
        Step::Change { kind: Kind::Attachment, meta, change, .. } => {
            let attachment = view.attachments.iter().find(|attachment| attachment.meta.uid == meta.uid).unwrap();
            (ATTACHMENTS.start + index(&attachment.node), Write::Change(change))
        }
        other => unreachable!("{other:?}"),
    };
    (slot, catalogue.add_write(write))
}
