//! The objects of one kind, merged from a watch and from our own reads and writes.
//!
//! Our own replies run ahead of the watch. The store keeps whichever is newer, so that a pass never acts on a
//! version that it has itself replaced, and an object that is known to be gone does not come back.

use std::{collections::BTreeMap, sync::Arc};

use diskmoor_core::view::Meta;
use serde::de::DeserializeOwned;

use super::packed::Packed;

/// How we learned of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Via {
    /// The list with which a watch starts or restarts.
    List,
    Watch,
    WatchedDeletion,
    /// The reply to a read or write of our own.
    Reply,
    /// A reply that the object, as we last knew it, is gone.
    Absence,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) name: String,
    pub(crate) uid: String,
    /// Resource versions of one kind are increasing integers.
    pub(crate) version: u64,
}

impl From<Stamp> for Meta {
    fn from(Stamp { name, uid, version }: Stamp) -> Self {
        Self { name, uid, version: version.to_string(), ..Self::default() }
    }
}

pub(crate) struct Store<T> {
    slots: BTreeMap<Arc<str>, Slot<T>>,
    /// Objects that we know to be gone and the watch does not yet.
    graves: BTreeMap<String, Slot<()>>,
    /// The watch has reported everything up to this version.
    watermark: u64,
    /// A list comes in the order of names, so this counts towards the watermark only when the list is whole.
    highest_listed: u64,
    /// Counts the lists.
    epoch: u32,
}

struct Slot<T> {
    uid: Box<str>,
    version: u64,
    epoch: u32,
    value: Arc<T>,
}

/// A value before and after a change.
pub(crate) type Swap<T> = (Option<Arc<T>>, Option<Arc<T>>);

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { slots: BTreeMap::new(), graves: BTreeMap::new(), watermark: 0, highest_listed: 0, epoch: 0 }
    }
}

impl<T> Store<T> {
    pub(crate) fn get(&self, name: &str) -> Option<&Arc<T>> {
        self.slots.get(name).map(|slot| &slot.value)
    }

    pub(crate) fn stamp(&self, name: &str) -> Option<Stamp> {
        self.slots.get(name).map(|slot| Stamp { name: name.into(), uid: slot.uid.to_string(), version: slot.version })
    }

    /// The object that changed last.
    pub(crate) fn newest(&self) -> Option<Stamp> {
        self.stamp(self.slots.iter().max_by_key(|(_, slot)| slot.version)?.0)
    }

    /// Whether a listed object is older than what we had seen before the list began, as only a restore of etcd makes it.
    pub(crate) fn has_gone_back(&self, listed: &Stamp) -> bool {
        self.slots.get(&*listed.name).is_some_and(|slot| slot.epoch != self.epoch && listed.version < slot.version)
    }

    /// The name, for an index to keep without a copy of its own.
    pub(super) fn shared(&self, name: &str) -> Arc<str> {
        self.slots.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Arc<T>)> {
        self.slots.iter().map(|(name, slot)| (&**name, &slot.value))
    }

    /// Takes in one report. `value` is `None` for an object that is gone or is none of our business.
    /// Returns nothing if the report is old news.
    pub(crate) fn merge(&mut self, via: Via, stamp: Stamp, value: Option<T>) -> Option<Swap<T>> {
        let Stamp { name, uid, version } = stamp;
        let uid = uid.into_boxed_str();
        let covered = via == Via::Reply && version <= self.watermark;
        match via {
            Via::Watch | Via::WatchedDeletion => self.watermark = self.watermark.max(version),
            Via::List => self.highest_listed = self.highest_listed.max(version),
            Via::Reply | Via::Absence => {}
        }
        if let Some(grave) = self.graves.get(&name).filter(|grave| grave.uid == uid || version <= grave.version) {
            if via == Via::WatchedDeletion && grave.uid == uid {
                self.graves.remove(&name);
            }
            return None;
        }
        let known = self.slots.get(&*name);
        let is_news = match (via, known) {
            (Via::Absence, known) => known.is_some_and(|slot| slot.uid == uid),
            (Via::WatchedDeletion, Some(slot)) => slot.uid == uid || slot.version < version,
            // A list outranks what came before it whatever the numbers say: etcd may have been restored.
            (Via::List, Some(slot)) if slot.epoch != self.epoch => true,
            (_, Some(slot)) => !covered && slot.version < version,
            (_, None) => !covered,
        };
        if !is_news {
            return None;
        }
        if let (Via::Absence, Some(slot)) = (via, known) {
            // A version from before this list may be from before a restore, and above those of the object's successors.
            let version = if slot.epoch == self.epoch { slot.version } else { 0 };
            let grave = Slot { uid: uid.clone(), version, epoch: self.epoch, value: Arc::new(()) };
            self.graves.insert(name.clone(), grave);
        }
        let new = value.filter(|_| !matches!(via, Via::WatchedDeletion | Via::Absence)).map(Arc::new);
        let old = match new.clone() {
            Some(value) => self.slots.insert(name.into(), Slot { uid, version, epoch: self.epoch, value }),
            None => self.slots.remove(&*name),
        };
        Some((old.map(|slot| slot.value), new))
    }

    pub(crate) fn begin_list(&mut self) {
        self.epoch += 1;
        (self.watermark, self.highest_listed) = (0, 0);
        // The list can have one of them only if etcd has been restored.
        self.graves.clear();
    }

    /// The objects that the list did not have, and which the caller should now report as deleted.
    pub(crate) fn end_list(&mut self) -> Vec<Stamp> {
        self.watermark = self.highest_listed;
        let missing = self.slots.iter().filter(|(_, slot)| slot.epoch != self.epoch);
        missing.map(|(name, slot)| Stamp { name: name.to_string(), uid: slot.uid.to_string(), version: 0 }).collect()
    }
}

impl<T: DeserializeOwned> Store<Packed<T>> {
    pub(crate) fn open(&self, name: &str) -> Option<Arc<T>> {
        self.get(name).map(|packed| packed.open())
    }

    pub(crate) fn open_all(&self) -> impl Iterator<Item = Arc<T>> {
        self.slots.values().map(|slot| slot.value.open())
    }
}

#[cfg(test)]
mod tests {
    use super::{Via::*, *};

    fn after(reports: &[(Via, &str, u64)]) -> Option<u64> {
        let mut store = Store::default();
        feed(&mut store, reports);
        store.get("a").map(|version| **version)
    }

    fn feed(store: &mut Store<u64>, reports: &[(Via, &str, u64)]) {
        for &(via, uid, version) in reports {
            store.merge(via, Stamp { name: "a".into(), uid: uid.into(), version }, Some(version));
        }
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_own_write() {
        assert_eq!(after(&[(Watch, "x", 1), (Reply, "x", 3), (Watch, "x", 2)]), Some(3));
    }

    #[test]
    fn a_lagging_watch_does_not_revive_what_we_know_to_be_gone() {
        assert_eq!(after(&[(Reply, "x", 3), (Absence, "x", 3), (Watch, "x", 2), (Watch, "x", 4)]), None);
        assert_eq!(after(&[(Reply, "y", 5), (Absence, "y", 5), (Watch, "x", 2)]), None);
    }

    #[test]
    fn a_slow_reply_does_not_revive_what_the_watch_saw_deleted() {
        assert_eq!(after(&[(Watch, "x", 1), (WatchedDeletion, "x", 3), (Reply, "x", 2)]), None);
    }

    #[test]
    fn news_of_an_old_object_leaves_its_successor_alone() {
        assert_eq!(after(&[(Watch, "x", 1), (Reply, "y", 4), (WatchedDeletion, "x", 3)]), Some(4));
        assert_eq!(after(&[(Watch, "y", 4), (Absence, "x", 1)]), Some(4));
        assert_eq!(after(&[(Watch, "x", 1), (Absence, "x", 1), (Reply, "y", 4)]), Some(4));
    }

    #[test]
    fn a_fresh_read_counts_while_a_list_is_half_way() {
        let mut store = Store::default();
        feed(&mut store, &[(Watch, "x", 1)]);
        store.begin_list();
        store.merge(List, Stamp { name: "other".into(), uid: "o".into(), version: 9 }, Some(9));
        feed(&mut store, &[(Reply, "x", 5)]);
        assert_eq!(**store.get("a").unwrap(), 5);
    }

    #[test]
    fn a_restore_brings_back_what_we_knew_to_be_gone() {
        let mut store = Store::default();
        feed(&mut store, &[(Watch, "x", 9), (Absence, "x", 9)]);
        store.begin_list();
        feed(&mut store, &[(List, "x", 2)]);
        assert_eq!(store.get("a").map(|version| **version), Some(2));
    }

    #[test]
    fn an_object_that_a_restore_removed_can_be_made_again_at_a_lower_version() {
        let mut store = Store::default();
        feed(&mut store, &[(Watch, "x", 9)]);
        store.begin_list();
        feed(&mut store, &[(Absence, "x", 9)]);
        store.end_list();
        feed(&mut store, &[(Watch, "y", 3)]);
        assert_eq!(store.get("a").map(|version| **version), Some(3));
    }

    #[test]
    fn only_a_list_that_is_behind_what_came_before_it_shows_a_restore() {
        let (mut store, listed) = (Store::default(), Stamp { name: "a".into(), uid: "x".into(), version: 5 });
        feed(&mut store, &[(Watch, "x", 7)]);
        store.begin_list();
        assert!(store.has_gone_back(&listed));
        feed(&mut store, &[(Reply, "x", 8)]);
        assert!(!store.has_gone_back(&listed));
    }

    #[test]
    fn a_new_list_replaces_what_came_before_and_names_what_it_lacks() {
        let mut store = Store::default();
        feed(&mut store, &[(Watch, "x", 9)]);
        store.begin_list();
        feed(&mut store, &[(List, "x", 2)]);
        assert_eq!((store.end_list(), **store.get("a").unwrap()), (vec![], 2));
        store.begin_list();
        let missing = store.end_list();
        store.merge(WatchedDeletion, missing[0].clone(), None);
        assert!(store.get("a").is_none());
    }
}
