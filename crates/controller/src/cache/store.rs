//! The objects of one kind, merged from a watch and from our own reads and writes.
//!
//! Our own replies run ahead of the watch. The store keeps whichever is newer, so that a reconcile never acts on a
//! version that it has itself replaced, and an object that is known to be gone does not come back.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use diskmoor_core::objects::Meta;
use diskmoor_types::Uid;
use serde::de::DeserializeOwned;

use super::packed::Packed;

/// How we learned of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The list with which a watch starts or restarts.
    List,
    Watch,
    WatchedDeletion,
    /// The reply to a read or write of our own.
    Reply,
    /// A reply that the object, as we last knew it, is gone.
    NotFound,
}

/// One version of one object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ObjectVersion {
    pub(crate) name: String,
    pub(crate) uid: Uid,
    /// The resourceVersion. Those of one kind are increasing integers.
    pub(crate) version: u64,
}

impl From<ObjectVersion> for Meta {
    fn from(ObjectVersion { name, uid, version }: ObjectVersion) -> Self {
        Self { name, uid, version: version.to_string(), ..Self::default() }
    }
}

/// How many lists of one kind have begun.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListNumber(u32);

pub(crate) struct Store<T> {
    slots: BTreeMap<Arc<str>, Slot<T>>,
    /// Objects that we know to be gone and the watch does not yet.
    tombstones: BTreeMap<String, Slot<()>>,
    /// The watch has reported everything up to this version.
    watermark: u64,
    /// The highest version in the present list. A list comes in the order of names, so this counts towards the
    /// watermark only when the list is whole.
    highest_listed: u64,
    /// How many lists have begun.
    list_number: u32,
}

struct Slot<T> {
    uid: Uid,
    version: u64,
    list_number: u32,
    value: Arc<T>,
}

/// A value before and after a change.
pub(crate) type Change<T> = (Option<Arc<T>>, Option<Arc<T>>);

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { slots: BTreeMap::new(), tombstones: BTreeMap::new(), watermark: 0, highest_listed: 0, list_number: 0 }
    }
}

impl<T> Store<T> {
    pub(crate) fn get(&self, name: &str) -> Option<&Arc<T>> {
        self.slots.get(name).map(|slot| &slot.value)
    }

    pub(crate) fn version_of(&self, name: &str) -> Option<ObjectVersion> {
        self.slots.get(name).map(|slot| ObjectVersion {
            name: name.into(),
            uid: slot.uid.clone(),
            version: slot.version,
        })
    }

    pub(crate) fn list_number(&self) -> ListNumber {
        ListNumber(self.list_number)
    }

    /// The object that changed last.
    pub(crate) fn newest(&self) -> Option<ObjectVersion> {
        self.version_of(self.slots.iter().max_by_key(|(_, slot)| slot.version)?.0)
    }

    /// Whether a listed object is older than what we had seen before the list began, as only a restore of etcd makes it.
    pub(crate) fn has_gone_back(&self, listed: &ObjectVersion) -> bool {
        self.slots
            .get(&*listed.name)
            .is_some_and(|slot| slot.list_number != self.list_number && listed.version < slot.version)
    }

    /// If the store has no object of this name: the version up to which the watch has reported everything.
    pub(crate) fn absent_at(&self, name: &str) -> Option<u64> {
        (!self.slots.contains_key(name)).then_some(self.watermark)
    }

    /// The name, for an index to keep without a copy of its own.
    pub(super) fn shared(&self, name: &str) -> Arc<str> {
        self.slots.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Arc<T>)> + Clone {
        self.slots.iter().map(|(name, slot)| (&**name, &slot.value))
    }

    /// Takes in one version of an object. `value` is `None` for an object that is gone or is none of our business.
    /// Gives nothing if the store has something newer.
    pub(crate) fn merge(&mut self, origin: Origin, seen: ObjectVersion, value: Option<T>) -> Option<Change<T>> {
        let ObjectVersion { name, uid, version } = seen;
        let covered = origin == Origin::Reply && version <= self.watermark;
        match origin {
            Origin::Watch | Origin::WatchedDeletion => self.watermark = self.watermark.max(version),
            Origin::List => self.highest_listed = self.highest_listed.max(version),
            Origin::Reply | Origin::NotFound => {}
        }
        if let Some(tombstone) =
            self.tombstones.get(&name).filter(|tombstone| tombstone.uid == uid || version <= tombstone.version)
        {
            if origin == Origin::WatchedDeletion && tombstone.uid == uid {
                self.tombstones.remove(&name);
            }
            return None;
        }
        let known = self.slots.get(&*name);
        let is_news = match (origin, known) {
            (Origin::NotFound, known) => known.is_some_and(|slot| slot.uid == uid),
            (Origin::WatchedDeletion, Some(slot)) => slot.uid == uid || slot.version < version,
            // A list outranks what came before it whatever the numbers say: etcd may have been restored.
            (Origin::List, Some(slot)) if slot.list_number != self.list_number => true,
            (_, Some(slot)) => !covered && slot.version < version,
            (_, None) => !covered,
        };
        if !is_news {
            return None;
        }
        if let (Origin::NotFound, Some(slot)) = (origin, known) {
            // A version from before this list may be from before a restore, and above those of the object's successors.
            let version = if slot.list_number == self.list_number { slot.version } else { 0 };
            let tombstone = Slot { uid: uid.clone(), version, list_number: self.list_number, value: Arc::new(()) };
            self.tombstones.insert(name.clone(), tombstone);
        }
        let new = value.filter(|_| !matches!(origin, Origin::WatchedDeletion | Origin::NotFound)).map(Arc::new);
        let old = match new.clone() {
            Some(value) => self.slots.insert(name.into(), Slot { uid, version, list_number: self.list_number, value }),
            None => self.slots.remove(&*name),
        };
        Some((old.map(|slot| slot.value), new))
    }

    pub(crate) fn begin_list(&mut self) {
        self.list_number += 1;
        (self.watermark, self.highest_listed) = (0, 0);
        // The list can have one of them only if etcd has been restored.
        self.tombstones.clear();
    }

    /// The objects that the list did not have, and which the caller should now report as deleted.
    pub(crate) fn end_list(&mut self) -> Vec<ObjectVersion> {
        self.watermark = self.highest_listed;
        let missing = self.slots.iter().filter(|(_, slot)| slot.list_number != self.list_number);
        missing
            .map(|(name, slot)| ObjectVersion { name: name.to_string(), uid: slot.uid.clone(), version: 0 })
            .collect()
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
    use super::{Origin::*, *};

    fn after(news: &[(Origin, &str, u64)]) -> Option<u64> {
        let mut store = Store::default();
        feed(&mut store, news);
        store.get("a").map(|version| **version)
    }

    fn feed(store: &mut Store<u64>, news: &[(Origin, &str, u64)]) {
        for &(origin, uid, version) in news {
            store.merge(origin, ObjectVersion { name: "a".into(), uid: uid.into(), version }, Some(version));
        }
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_own_write() {
        assert_eq!(after(&[(Watch, "x", 1), (Reply, "x", 3), (Watch, "x", 2)]), Some(3));
    }

    #[test]
    fn a_lagging_watch_does_not_revive_what_we_know_to_be_gone() {
        assert_eq!(after(&[(Reply, "x", 3), (NotFound, "x", 3), (Watch, "x", 2), (Watch, "x", 4)]), None);
        assert_eq!(after(&[(Reply, "y", 5), (NotFound, "y", 5), (Watch, "x", 2)]), None);
    }

    #[test]
    fn a_slow_reply_does_not_revive_what_the_watch_saw_deleted() {
        assert_eq!(after(&[(Watch, "x", 1), (WatchedDeletion, "x", 3), (Reply, "x", 2)]), None);
    }

    #[test]
    fn news_of_an_old_object_leaves_its_successor_alone() {
        assert_eq!(after(&[(Watch, "x", 1), (Reply, "y", 4), (WatchedDeletion, "x", 3)]), Some(4));
        assert_eq!(after(&[(Watch, "y", 4), (NotFound, "x", 1)]), Some(4));
        assert_eq!(after(&[(Watch, "x", 1), (NotFound, "x", 1), (Reply, "y", 4)]), Some(4));
    }

    #[test]
    fn a_fresh_read_counts_while_a_list_is_half_way() {
        let mut store = Store::default();
        feed(&mut store, &[(Watch, "x", 1)]);
        store.begin_list();
        store.merge(List, ObjectVersion { name: "other".into(), uid: "o".into(), version: 9 }, Some(9));
        feed(&mut store, &[(Reply, "x", 5)]);
        assert_eq!(**store.get("a").unwrap(), 5);
    }

    #[test]
    fn a_restore_brings_back_what_we_knew_to_be_gone() {
        let mut store = Store::default();
        feed(&mut store, &[(Watch, "x", 9), (NotFound, "x", 9)]);
        store.begin_list();
        feed(&mut store, &[(List, "x", 2)]);
        assert_eq!(store.get("a").map(|version| **version), Some(2));
    }

    #[test]
    fn an_object_that_a_restore_removed_can_be_made_again_at_a_lower_version() {
        let mut store = Store::default();
        feed(&mut store, &[(Watch, "x", 9)]);
        store.begin_list();
        feed(&mut store, &[(NotFound, "x", 9)]);
        store.end_list();
        feed(&mut store, &[(Watch, "y", 3)]);
        assert_eq!(store.get("a").map(|version| **version), Some(3));
    }

    #[test]
    fn only_a_list_that_is_behind_what_came_before_it_shows_a_restore() {
        let (mut store, listed) = (Store::default(), ObjectVersion { name: "a".into(), uid: "x".into(), version: 5 });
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
