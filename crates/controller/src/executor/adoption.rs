//! Makes the list calls from which existing attachments are adopted. [`crate::cache::CloudListing`] keeps their results.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use diskmoor_core::{
    ops::{CloudQuery, Freshness},
    view::Key,
};
use diskmoor_types::DiskId;
use tokio::time::{Instant, sleep};
use tracing::{Instrument, info, info_span, warn};

use super::Executor;
use crate::cache::Listed;

/// How many single reads for adoptions are open at once, so that they never fill the call budget's queue.
pub(super) const OPEN_READS: usize = 8;
/// The disks are listed only once in this time, since a cloud allows few such calls.
const DISKS_LAST: Duration = Duration::from_secs(300);
/// How often the VMs are listed. They give the recent half of each proof.
const VM_INTERVAL: Duration = Duration::from_secs(15);
/// The wait after a listing that failed or was not worth its calls.
const RETRY: Duration = Duration::from_secs(30);

impl Executor {
    /// Asks the listing about a disk that awaits adoption, and starts a listing if one is due.
    pub(super) fn consult_listing(self: &Arc<Self>, disk: &DiskId, query: &CloudQuery) -> Listed {
        if self.capabilities.attaches_by_publish() || query.freshness != Freshness::Recent {
            return Listed::Unproven;
        }
        // The cache stays locked until the listing has begun, since a change to it must find the entries that it outdates.
        let cache = self.cluster.cache.read();
        let mut listing = self.cluster.states.listing.lock();
        if listing.is_due() {
            let wanted = cache.awaiting_adoption();
            listing.begin(&wanted);
            tokio::spawn(self.clone().keep_listing(wanted).instrument(info_span!(parent: None, "adoption")));
        }
        drop(cache);
        listing.answer(disk, query)
    }

    async fn keep_listing(self: Arc<Self>, wanted: Vec<DiskId>) {
        let (began, states) = (Instant::now(), &self.cluster.states);
        let enqueue = |disks: BTreeSet<DiskId>| disks.into_iter().for_each(|disk| states.enqueue(Key::Disk(disk)));
        let listed = self.deadline.read(self.cloud.list_disks(&wanted)).await.unwrap_or_else(|error| {
            warn!(%error, "the disks could not be listed, so each is read for its adoption");
            Vec::new()
        });
        if !listed.is_empty() {
            info!(awaiting = wanted.len(), listed = listed.len(), "adopting attachments from a list of their disks");
        }
        drop(wanted);
        let next_listing = began + if listed.is_empty() { RETRY } else { DISKS_LAST };
        states.listing.lock().set_disks(listed, next_listing);

        while began.elapsed() < DISKS_LAST && states.listing.lock().has_disks() {
            let ids = Vec::from_iter(BTreeSet::from_iter(
                self.cluster.cache.read().vms_and_nodes().into_iter().map(|(vm, _)| vm),
            ));
            let vms = self.deadline.read(async { Ok(self.cloud.list_vms(&ids).await) }).await.unwrap_or_default();
            let vms = vms.into_iter().filter_map(|(id, vm)| Some((id, vm.ok()??))).collect();
            let waiting = states.listing.lock().set_vms(vms);
            enqueue(waiting);
            sleep(VM_INTERVAL).await;
        }
        let waiting = states.listing.lock().end();
        enqueue(waiting);
    }
}
