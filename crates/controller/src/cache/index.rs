//! A map from one key to a set of names, which forgets a key with its last name.

use std::{borrow::Borrow, collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;

/// Most keys have one name, which then needs no allocation.
pub(super) struct Index<K>(BTreeMap<K, SmallVec<[Arc<str>; 1]>>);

impl<K> Default for Index<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Index<K> {
    pub(super) fn insert(&mut self, key: K, name: Arc<str>) {
        let names = self.0.entry(key).or_default();
        if let Err(position) = names.binary_search(&name) {
            names.insert(position, name);
        }
    }

    pub(super) fn remove<Q: Ord + ?Sized>(&mut self, key: &Q, name: &str)
    where
        K: Borrow<Q>,
    {
        if let Some(names) = self.0.get_mut(key) {
            names.retain(|known| **known != *name);
            if names.is_empty() {
                self.0.remove(key);
            }
        }
    }

    /// The names under `key`, in order.
    pub(super) fn get<Q: Ord + ?Sized>(&self, key: &Q) -> &[Arc<str>]
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(&[], SmallVec::as_slice)
    }

    /// The index's own copy of `key`.
    pub(super) fn key<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&K>
    where
        K: Borrow<Q>,
    {
        self.0.get_key_value(key).map(|(key, _)| key)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}

impl Index<String> {
    /// The names under each key that begins with `prefix`.
    pub(super) fn under_prefix<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Arc<str>> {
        let from_prefix = self.0.range(prefix.to_owned()..);
        from_prefix.take_while(move |(key, _)| key.starts_with(prefix)).flat_map(|(_, names)| names)
    }
}
