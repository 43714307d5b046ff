//! Lists in place of the single reads of a burst, wherever that takes at most half as many calls.
//!
//! Azure cannot filter a list, and says how long one is only by ending it. So each list's length is remembered from its
//! last use, and one that turns out too long or too slow is broken off.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::ControlFlow,
    sync::Arc,
    time::Duration,
};

use diskmoor_types::{Disk, DiskId, Priority, Vm, VmId};
use futures::future::join_all;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use crate::{
    arm::Call,
    inventory::Inventory,
    models::{DiskModel, VmModel},
    resource::{Collection, DiskRef, Group, VmRef},
};

/// Fewer resources are read singly, since Azure allows far fewer lists than reads.
const FEWEST_WANTED: usize = 4;
/// The most pages of one list. Azure allows 240 pages of disks in three minutes.
const MOST_PAGES: usize = 40;
/// How long one list may take.
const LIST_TIMEOUT: Duration = Duration::from_secs(3);
/// The longest wait for the budget with which a list is begun. It covers one refill of the subscription's reads.
const LONGEST_DELAY: Duration = Duration::from_millis(1200);
/// How long a list's length is remembered.
const LENGTH_MEMORY: Duration = Duration::from_secs(600);
/// How long a list that failed or was too slow is left alone.
const FAILURE_MEMORY: Duration = Duration::from_secs(60);

pub(crate) struct BurstLists {
    inventory: Arc<Inventory>,
    /// By each list's path: how many pages it is expected to take, and until when.
    lengths: Mutex<HashMap<String, (usize, Instant)>>,
}

impl BurstLists {
    pub(crate) fn new(inventory: Arc<Inventory>) -> Self {
        Self { inventory, lengths: Mutex::default() }
    }

    /// How many disks of `group` have to be wanted for it to be listed now.
    pub(crate) fn fewest_disks(&self, group: &Group, priority: Priority) -> Option<usize> {
        self.fewest_wanted(&self.inventory.disk_list_call(group, priority))
    }

    pub(crate) async fn disks(&self, disks: &[DiskId], priority: Priority) -> Vec<Disk> {
        let mut groups: BTreeMap<Group, HashMap<String, DiskRef>> = BTreeMap::new();
        for disk in disks.iter().filter_map(|id| DiskRef::parse(id.as_str()).ok()) {
            groups.entry(disk.group.clone()).or_default().insert(disk.name.clone(), disk);
        }
        let lists = groups.into_iter().map(|(group, mut wanted)| {
            self.find(self.inventory.disk_list_call(&group, priority), wanted.len(), move |model: DiskModel| {
                let disk = wanted.remove(&model.name().to_lowercase()).filter(|disk| model.is(disk))?;
                Some(model.into_disk(disk.id()))
            })
        });
        join_all(lists).await.into_iter().flatten().collect()
    }

    pub(crate) async fn vms(&self, vms: &[VmId], priority: Priority) -> Vec<Vm> {
        let mut collections: BTreeMap<Collection, BTreeSet<VmId>> = BTreeMap::new();
        for vm in vms.iter().filter_map(|id| VmRef::parse(id.as_str()).ok()) {
            collections.entry(vm.collection.clone()).or_default().insert(vm.id());
        }
        let lists = collections.into_iter().map(|(collection, mut wanted)| {
            self.find(self.inventory.vm_list_call(&collection, priority), wanted.len(), move |model: VmModel| {
                self.inventory.convert(&model).filter(|vm| wanted.remove(&vm.id))
            })
        });
        join_all(lists).await.into_iter().flatten().collect()
    }

    /// How many wanted items make the list worth its calls. `None` if it is too long, or cannot begin soon.
    fn fewest_wanted(&self, call: &Call) -> Option<usize> {
        let known = self.lengths.lock().get(call.url.path()).copied().filter(|(_, until)| Instant::now() < *until);
        let pages = known.map_or(1, |(pages, _)| pages);
        let fits = pages <= MOST_PAGES && self.inventory.arm.delay(&call.cost, call.priority) <= LONGEST_DELAY;
        fits.then(|| FEWEST_WANTED.max(pages * 2))
    }

    /// Reads the list until `pick` has taken `wanted` items from it, or going on is not worth the calls or the time.
    async fn find<M: DeserializeOwned, T>(
        &self,
        call: Call,
        wanted: usize,
        mut pick: impl FnMut(M) -> Option<T>,
    ) -> Vec<T> {
        let (mut found, mut pages, most_pages) = (Vec::new(), 0, (wanted / 2).min(MOST_PAGES));
        if self.fewest_wanted(&call).is_none_or(|fewest| wanted < fewest) {
            return found;
        }
        let path = call.url.path().to_owned();
        let take = |page: Vec<M>| {
            pages += 1;
            found.extend(page.into_iter().filter_map(&mut pick));
            if found.len() < wanted && pages < most_pages { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let (length, memory) = match timeout(LIST_TIMEOUT, self.inventory.arm.pages(call, take)).await {
            // The share of the wanted items in the pages that were read tells the length of the whole list.
            Ok(Ok(Some(true))) => (pages * wanted / found.len().max(1), LENGTH_MEMORY),
            Ok(Ok(_)) => (pages, LENGTH_MEMORY),
            Ok(Err(_)) | Err(_) => (usize::MAX, FAILURE_MEMORY),
        };
        tracing::debug!(path, wanted, found = found.len(), pages, "listed for a burst");
        self.lengths.lock().insert(path, (length, Instant::now() + memory));
        found
    }
}
