//! What this process knows about one disk beyond Kubernetes. All of it can be lost without harm.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use diskmoor_api::State;
use diskmoor_core::{
    alteration::Alteration,
    cloud::{CloudError, Priority},
    ids::VmId,
    order::{Done, Progress},
    pod::Peers,
    sighting::Sighting,
    snapshot::{SnapshotWork, Trip},
    step::Remark,
    view::{Subject, Task, View},
    vigil::PowerReading,
};
use tokio::{sync::Notify, task::AbortHandle, time::Instant};

use crate::{cache::Cache, calls::Callers, rewording::Rewordings};

/// A sighting that has waited longer than this for its pass is made again.
const SIGHTING_LIFE: Duration = Duration::from_secs(20);

/// Events expire after an hour, so a remark that still holds is made again this often.
const REMINDER: Duration = Duration::from_secs(1200);

#[derive(Default)]
pub(crate) struct Desk {
    pub(crate) timer: Option<AbortHandle>,
    /// Passes in a row in which a call to the API server failed.
    pub(crate) failures: u32,
    pub(crate) rewordings: Rewordings,
    tasks: BTreeMap<String, Task>,
    chores: BTreeMap<String, Progress>,
    abandon: Option<Arc<Notify>>,
    /// By the content's uid.
    trips: BTreeMap<String, Trip>,
    /// What a caller of the CSI Controller service waits for, and what wakes it after each pass.
    pub(crate) request: Option<((String, Alteration), Arc<Notify>)>,
    /// Its other callers.
    pub(crate) callers: Callers,
    /// The remarks that have been published and still hold.
    told: Vec<(Instant, Remark)>,
    pub(crate) peers: Option<Peers>,
    pub(crate) finding_peers: bool,
    power: Option<PowerReading>,
    asking_power: bool,
    doubts: BTreeSet<String>,
    sighting: Option<(Instant, Sighting)>,
    /// The pass that is running has seen the sighting.
    sighting_used: bool,
    observation: Observation,
    /// The priority of the observation that is running, and what tells it to give way to a more urgent one.
    observer: Option<(Priority, Arc<Notify>)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Observation {
    #[default]
    None,
    Running,
    /// It is running, but began before something that it has to reflect.
    Overtaken,
}

impl Desk {
    /// The view for the next round of a pass.
    pub(crate) fn view(&mut self, cache: &Cache, subject: &Subject) -> View {
        self.sighting = self.sighting.take().filter(|(at, _)| at.elapsed() < SIGHTING_LIFE);
        self.sighting_used = self.sighting.is_some();
        let sighting = self.sighting.as_ref().map(|(_, sighting)| sighting.clone());
        let disk = sighting.as_ref().and_then(|sighting| sighting.disk.as_ref().ok()?.as_ref());
        let holders: &[VmId] = disk.map_or(&[], |disk| &disk.holders);
        let mut view = cache.view(subject, &self.doubts, holders.iter());

        // An outcome is kept until its record has left the in-flight state, however many writes that takes.
        let in_flight = |uid: &String| {
            let mut records = view.records.iter();
            records.any(|record| {
                record.meta.uid == *uid && matches!(record.state(), Some(State::Attaching | State::Detaching))
            })
        };
        self.tasks.retain(|uid, task| matches!(task, Task::Running(_)) || in_flight(uid));
        view.tasks = self.tasks.clone();
        self.chores.retain(|uid, progress| {
            let mut volumes = view.volumes.iter().filter(|volume| volume.meta.uid == *uid);
            *progress == Progress::Running || volumes.any(|volume| volume.is_in_flight())
        });
        view.chores = self.chores.clone();
        let mut trips = BTreeMap::from_iter(self.trips.extract_if(.., |_, trip| trip.end.is_some()));
        for case in &mut view.snapshots {
            let uid = &case.content.meta.uid;
            self.trips.extend(trips.remove_entry(uid));
            case.trip = self.trips.get(uid).cloned();
        }
        view.request = self.request.as_ref().map(|(request, _)| request.clone());
        view.calls = self.callers.calls();
        view.peers.clone_from(&self.peers);
        view.vigil.iter_mut().for_each(|vigil| vigil.power.clone_from(&self.power));
        view.doubts = self.doubts.clone();
        view.sighting = sighting;
        view
    }

    /// A sighting serves one pass: the next decision asks again.
    pub(crate) fn end_pass(&mut self) {
        self.request.as_ref().inspect(|(_, caller)| caller.notify_one());
        if std::mem::take(&mut self.sighting_used) {
            self.sighting = None;
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        let idle = self.timer.is_none() && self.observation == Observation::None;
        let at_rest = !self.asking_power && self.tasks.is_empty() && self.chores.is_empty() && self.told.is_empty();
        idle && at_rest
            && !self.finding_peers
            && self.trips.is_empty()
            && self.request.is_none()
            && self.callers.is_empty()
            && self.doubts.is_empty()
            && self.sighting.is_none()
    }

    pub(crate) fn has_callers(&self) -> bool {
        self.request.is_some() || !self.callers.is_empty()
    }

    /// Drops what was learnt about objects that a restore of etcd may have replaced. Cloud work that is running stays,
    /// since the disk's next job has to wait for it, but a chore is called off.
    pub(crate) fn forget_history(&mut self) {
        self.tasks.retain(|_, task| matches!(task, Task::Running(_)));
        self.chores.retain(|_, progress| *progress == Progress::Running);
        self.trips.retain(|_, trip| trip.end.is_none());
        self.abandon_chore();
        self.outdate_sighting();
        self.told.clear();
        (self.peers, self.power, self.failures) = (None, None, 0);
    }

    /// Says whether that is a change.
    pub(crate) fn set_task(&mut self, uid: &str, task: Task) -> bool {
        if self.tasks.get(uid) == Some(&task) {
            return false;
        }
        self.tasks.insert(uid.into(), task);
        self.outdate_sighting();
        true
    }

    /// Says whether the caller should start one. If one is running, its end brings another pass.
    pub(crate) fn begin_power_query(&mut self) -> bool {
        !std::mem::replace(&mut self.asking_power, true)
    }

    pub(crate) fn end_power_query(&mut self, reading: PowerReading) {
        (self.power, self.asking_power) = (Some(reading), false);
    }

    /// Returns what tells the chore to give up.
    pub(crate) fn begin_chore(&mut self, uid: &str) -> Arc<Notify> {
        self.chores.insert(uid.into(), Progress::Running);
        self.abandon.insert(Arc::default()).clone()
    }

    pub(crate) fn abandon_chore(&mut self) {
        self.abandon.take().inspect(|abandon| abandon.notify_one());
    }

    pub(crate) fn end_chore(&mut self, uid: &str, result: Result<Done, CloudError>) {
        self.chores.insert(uid.into(), Progress::Ended(result));
    }

    pub(crate) fn begin_trip(&mut self, uid: &str, work: SnapshotWork) {
        self.trips.insert(uid.into(), Trip::begin(work, self.trips.get(uid)));
    }

    pub(crate) fn trip(&mut self, uid: &str) -> Option<&mut Trip> {
        self.trips.get_mut(uid)
    }

    /// The remarks that are due to be published.
    pub(crate) fn news(&mut self, remarks: &[Remark]) -> Vec<Remark> {
        self.told.retain(|(at, _)| at.elapsed() < REMINDER);
        let new: Vec<Remark> =
            remarks.iter().filter(|remark| self.told.iter().all(|(_, told)| told != *remark)).cloned().collect();
        self.told.extend(new.iter().map(|remark| (Instant::now(), remark.clone())));
        new
    }

    /// Forgets the remarks that the last plan of a pass no longer makes.
    pub(crate) fn keep_remarks(&mut self, remarks: &[Remark]) {
        self.told.retain(|(_, told)| remarks.contains(told));
    }

    /// How long until a remark is to be made again.
    pub(crate) fn next_reminder(&self) -> Option<Duration> {
        self.told.iter().map(|(at, _)| REMINDER.saturating_sub(at.elapsed())).min()
    }

    pub(crate) fn doubt(&mut self, node: &str) {
        if self.doubts.insert(node.into()) {
            self.outdate_sighting();
        }
    }

    /// Drops the doubts that `view` had, now that a plan made from it has nothing left to ask or do.
    pub(crate) fn settle_doubts(&mut self, view: &View, open: &BTreeSet<String>) -> bool {
        let before = self.doubts.len();
        self.doubts.retain(|node| !view.doubts.contains(node) || open.contains(node));
        self.doubts.len() < before
    }

    /// If the caller should start one, returns what tells it to give way. If one is running, its end brings another pass.
    pub(crate) fn begin_observation(&mut self, priority: Priority) -> Option<Arc<Notify>> {
        // Upkeep can wait a minute for the call budget.
        self.observer.as_ref().filter(|(running, _)| priority < *running).inspect(|(_, it)| it.notify_one());
        let idle = self.observation == Observation::None && (self.sighting.is_none() || self.sighting_used);
        idle.then(|| {
            self.observation = Observation::Running;
            self.observer.insert((priority, Arc::default())).1.clone()
        })
    }

    pub(crate) fn end_observation(&mut self, sighting: Option<Sighting>) {
        self.observer = None;
        if let (Observation::Running, Some(sighting)) = (std::mem::take(&mut self.observation), sighting) {
            self.sighting = Some((Instant::now(), sighting));
            self.sighting_used = false;
        }
    }

    fn outdate_sighting(&mut self) {
        self.sighting = None;
        if self.observation == Observation::Running {
            self.observation = Observation::Overtaken;
        }
    }
}
