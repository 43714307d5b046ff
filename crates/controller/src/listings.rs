//! Proves many existing attachments from a few list calls, for their adoption.
//!
//! A listing covers only the disks that awaited adoption before it began. Each disk's entry serves once, and is dropped
//! as soon as anything else is asked of that disk. It can only show that a disk is attached: whatever it does not prove
//! is read singly.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use diskmoor_core::{
    capabilities::Sight,
    cloud::{Disk, Vm},
    ids::{DiskId, VmId},
    sighting::{Depth, Machine, Presence, Probe, Query, Sighting},
    view::Subject,
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::{Instrument, info, info_span, warn};

use crate::{context::Context, observe::in_time, reconcile};

/// The disks are listed only once in this time, since a cloud allows few such calls.
const DISKS_LAST: Duration = Duration::from_secs(300);
/// The VMs are listed again and again, and give the recent half of each proof.
const VM_INTERVAL: Duration = Duration::from_secs(15);
const VMS_LAST: Duration = Duration::from_secs(20);
/// The wait after a listing that failed or was not worth its calls.
const RETRY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct Listings(Mutex<State>);

#[derive(Default)]
struct State {
    /// `None` while the list is being read.
    disks: HashMap<DiskId, Option<Disk>>,
    vms: HashMap<VmId, Vm>,
    vms_read: Option<Instant>,
    /// They get a pass when the next list has been read.
    waiting: BTreeSet<DiskId>,
    running: bool,
    next_listing: Option<Instant>,
}

pub(crate) enum Answer {
    Proven(Box<Sighting>),
    /// A list is being read, and its end brings another pass.
    Later,
    Unproven,
}

impl Listings {
    pub(crate) fn forget(&self, disk: &DiskId) {
        self.0.lock().disks.remove(disk);
    }

    /// Drops what has been listed, and lets the next adoption list again.
    pub(crate) fn clear(&self) {
        let mut state = self.0.lock();
        (state.disks, state.next_listing) = (HashMap::new(), None);
    }
}

/// For a disk that awaits adoption.
pub(crate) fn consult(context: &Arc<Context>, id: &DiskId, query: &Query) -> Answer {
    if context.policy.can.sight != Sight::Full || query.depth != Depth::Glance {
        return Answer::Unproven;
    }
    // The cache is always locked first. It stays so, since a change to it must find the entries that it outdates.
    let cache = context.cache.read();
    let mut state = context.listings.0.lock();
    if !state.running && state.next_listing.is_none_or(|next| next <= Instant::now()) {
        let wanted = cache.awaiting_adoption();
        let disks = wanted.iter().map(|disk| (disk.clone(), None)).collect();
        *state = State { disks, running: true, ..State::default() };
        tokio::spawn(keep_listing(context.clone(), wanted).instrument(info_span!(parent: None, "adoption")));
    }
    drop(cache);
    if state.disks.contains_key(id) && state.vms_read.is_none_or(|read| read.elapsed() >= VMS_LAST) {
        state.waiting.insert(id.clone());
        return Answer::Later;
    }
    let sighting = state.disks.remove(id).flatten().and_then(|disk| prove(disk, &state.vms, query));
    sighting.map_or(Answer::Unproven, |sighting| Answer::Proven(sighting.into()))
}

/// The answer to `query`, if the disk is proven to be on every VM that it asks about.
fn prove(disk: Disk, vms: &HashMap<VmId, Vm>, query: &Query) -> Option<Sighting> {
    let machine = |(node, probe): (&String, &Probe)| {
        let Probe::Known(id) = probe else { return None };
        let vm = vms.get(id)?;
        let presence = Presence::judge(&disk.id, disk.holders.contains(id), Some(vm), None);
        let machine = Machine { id: Some(id.clone()), vm: Some(vm.clone()) };
        matches!(presence, Presence::Proven(_)).then(|| (node.clone(), Ok(machine)))
    };
    let machines = query.probes.iter().map(machine).collect::<Option<_>>()?;
    Some(Sighting { query: query.clone(), disk: Ok(Some(disk)), machines })
}

async fn keep_listing(context: Arc<Context>, wanted: Vec<DiskId>) {
    let (began, state) = (Instant::now(), &context.listings.0);
    let listed = in_time(&context, context.cloud.list_disks(&wanted)).await.unwrap_or_else(|error| {
        warn!(%error, "the disks could not be listed, so each is read for its adoption");
        Vec::new()
    });
    if !listed.is_empty() {
        info!(awaiting = wanted.len(), listed = listed.len(), "adopting attachments from a list of their disks");
    }
    {
        let mut state = state.lock();
        state.next_listing = Some(began + if listed.is_empty() { RETRY } else { DISKS_LAST });
        for disk in listed {
            state.disks.entry(disk.id.clone()).and_modify(|entry| *entry = Some(disk));
        }
        state.disks.retain(|_, disk| disk.is_some());
    }
    drop(wanted);
    while began.elapsed() < DISKS_LAST && !state.lock().disks.is_empty() {
        let ids = Vec::from_iter(BTreeSet::from_iter(context.cache.read().machines().into_iter().map(|(vm, _)| vm)));
        let survey = in_time(&context, async { Ok(context.cloud.survey(&ids).await) }).await.unwrap_or_default();
        {
            let mut state = state.lock();
            state.vms = survey.into_iter().filter_map(|(id, vm)| Some((id, vm.ok()??))).collect();
            state.vms_read = Some(Instant::now());
        }
        let waiting = std::mem::take(&mut state.lock().waiting);
        wake(&context, waiting);
        sleep(VM_INTERVAL).await;
    }
    let waiting = {
        let mut state = state.lock();
        let next_listing = state.next_listing;
        std::mem::replace(&mut *state, State { next_listing, ..State::default() }).waiting
    };
    wake(&context, waiting);
}

fn wake(context: &Arc<Context>, disks: BTreeSet<DiskId>) {
    disks.into_iter().for_each(|disk| reconcile::trigger(context, Subject::Disk(disk)));
}

#[cfg(test)]
mod tests {
    use diskmoor_core::{
        cloud::{Entry, Health, Priority},
        ids::Lun,
    };

    use super::*;

    #[test]
    fn a_list_proves_an_attachment_only_if_a_settled_vm_and_the_disk_name_each_other() {
        let (disk, id) = (DiskId::new("d"), VmId::new("vm"));
        let probes = [("node".to_owned(), Probe::Known(id.clone()))].into();
        let query = Query { depth: Depth::Glance, priority: Priority::Upkeep, probes, leaving: BTreeSet::new() };
        let proves = |health, listed: bool, held: bool| {
            let entry = Entry { disk: Some(disk.clone()), lun: Some(Lun::new(3)), leaving: false };
            let entries = Vec::from_iter(listed.then_some(entry));
            let vm =
                Vm { id: id.clone(), unique_id: "1".into(), health, entries, size: None, deletion_unconfirmed: false };
            let disk = Disk::held_by(disk.clone(), Vec::from_iter(held.then(|| id.clone())));
            prove(disk, &[(id.clone(), vm)].into(), &query).is_some()
        };
        assert!(proves(Health::Settled, true, true));
        assert!(!proves(Health::Settled, true, false) && !proves(Health::Settled, false, true));
        assert!(!proves(Health::Busy, true, true) && !proves(Health::Failed, true, true));
    }
}
