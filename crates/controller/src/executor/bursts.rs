//! Gathers the reads of a burst, so that list calls can answer them. Each attach reads its disk, and a cloud allows only so
//! many reads.
//!
//! The lists begin after the last read has joined, so they are as fresh as the reads that they stand for.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use diskmoor_types::{Disk, DiskId, Vm, VmId};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

/// So many reads within [`QUIET_WHILE_BUSY`] make a burst. They go out at once, and those after them are gathered.
const SINGLE_READS: usize = 4;
/// The quiet that ends a gathering while no reconcile is running.
const QUIET: Duration = Duration::from_millis(50);
/// The quiet that ends a gathering while reconciles, which may bring more reads, are running.
const QUIET_WHILE_BUSY: Duration = Duration::from_millis(400);
const LONGEST: Duration = Duration::from_secs(3);

/// The reads of one priority.
#[derive(Default)]
pub(super) struct Bursts(Mutex<State>);

#[derive(Default)]
struct State {
    /// When the last few reads were asked for, oldest first.
    arrivals: VecDeque<Instant>,
    gathering: Option<Gathering>,
}

/// The reads that wait for the same lists.
pub(super) struct Gathering {
    pub(super) disks: BTreeSet<DiskId>,
    pub(super) vms: BTreeSet<VmId>,
    /// How many disks it takes for a list to be made.
    fewest: usize,
    answer: watch::Sender<Arc<Found>>,
}

/// What the lists have shown. Whatever is missing has to be read singly.
#[derive(Default)]
pub(super) struct Found {
    pub(super) disks: BTreeMap<DiskId, Disk>,
    pub(super) vms: BTreeMap<VmId, Vm>,
}

/// A read's place in a gathering.
pub(super) struct Ticket {
    /// This read has begun the gathering, so its caller has to see that [`Bursts::close`] is called.
    pub(super) is_first: bool,
    answer: watch::Receiver<Arc<Found>>,
}

impl Bursts {
    /// Notes a read. If it is part of a burst and its disk can be listed, it joins the gathering. `fewest_to_list` gives how
    /// many disks a list takes.
    pub(super) fn join(
        &self,
        disk: &DiskId,
        vms: Vec<VmId>,
        fewest_to_list: impl FnOnce() -> Option<usize>,
    ) -> Option<Ticket> {
        let mut state = self.0.lock();
        state.arrivals.push_back(Instant::now());
        let oldest = if state.arrivals.len() > SINGLE_READS { state.arrivals.pop_front() } else { None };
        let is_first = state.gathering.is_none();
        if is_first && oldest.is_none_or(|oldest| oldest.elapsed() >= QUIET_WHILE_BUSY) {
            return None;
        }
        let fewest = fewest_to_list()?;
        let gathering = state.gathering.get_or_insert_with(|| Gathering {
            disks: BTreeSet::new(),
            vms: BTreeSet::new(),
            fewest,
            answer: watch::Sender::default(),
        });
        gathering.disks.insert(disk.clone());
        gathering.vms.extend(vms);
        Some(Ticket { is_first, answer: gathering.answer.subscribe() })
    }

    /// Waits until reads stop coming or come too slowly for a list, and ends the gathering. `is_busy` says whether reconciles are running.
    pub(super) async fn close(&self, is_busy: impl Fn() -> bool) -> Option<Gathering> {
        let began = Instant::now();
        loop {
            sleep(QUIET).await;
            let quiet = if is_busy() { QUIET_WHILE_BUSY } else { QUIET };
            let mut state = self.0.lock();
            let (gathering, age) = (state.gathering.as_ref()?, began.elapsed());
            let falls_short =
                age >= QUIET_WHILE_BUSY && LONGEST * gathering.disks.len() as u32 <= age * gathering.fewest as u32;
            if age >= LONGEST || falls_short || state.arrivals.back().is_none_or(|last| last.elapsed() >= quiet) {
                return state.gathering.take();
            }
        }
    }
}

impl Gathering {
    pub(super) fn answer(self, disks: Vec<Disk>, vms: Vec<Vm>) {
        let disks = disks.into_iter().map(|disk| (disk.id.clone(), disk)).collect();
        let vms = vms.into_iter().map(|vm| (vm.id.clone(), vm)).collect();
        self.answer.send_replace(Found { disks, vms }.into());
    }
}

impl Ticket {
    pub(super) async fn found(mut self) -> Arc<Found> {
        // A gathering that is dropped unanswered has found nothing.
        let _ = self.answer.changed().await;
        self.answer.borrow().clone()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn join(bursts: &Bursts, disk: &str) -> Option<Ticket> {
        bursts.join(&DiskId::new(disk), Vec::new(), || Some(4))
    }

    fn in_a_burst() -> Bursts {
        let bursts = Bursts::default();
        assert!((0..SINGLE_READS).all(|_| join(&bursts, "single").is_none()));
        bursts
    }

    #[tokio::test(start_paused = true)]
    async fn reads_that_come_slowly_are_never_held_back() {
        let bursts = Bursts::default();
        for _ in 0..20 {
            assert!(join(&bursts, "d").is_none());
            sleep(Duration::from_millis(100)).await;
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_is_never_answered_by_a_list_that_began_before_it() {
        let (bursts, disk) = (in_a_burst(), DiskId::new("d"));
        let early = join(&bursts, "d").unwrap();
        let listing = bursts.close(|| false).await.unwrap();
        let late = join(&bursts, "d").unwrap();
        listing.answer(vec![Disk::new(disk.clone(), Vec::new())], Vec::new());
        assert!(early.found().await.disks.contains_key(&disk));
        assert!(late.is_first && late.found().now_or_never().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_gathering_lasts_for_a_limited_time_and_only_while_it_may_fill_a_list() {
        for (fewest, expected) in [(40, LONGEST), (400, QUIET_WHILE_BUSY)] {
            let (bursts, began) = (in_a_burst(), Instant::now());
            let keep_coming = async {
                for number in 0..200 {
                    bursts.join(&DiskId::new(&number.to_string()), Vec::new(), || Some(fewest));
                    sleep(QUIET / 2).await;
                }
            };
            let ((), lasted) = tokio::join!(keep_coming, bursts.close(|| true).map(|_| began.elapsed()));
            assert_eq!(lasted, expected);
        }
    }
}
