//! How the objects of the snapshot API enter the cache.

use std::sync::Arc;

use diskmoor_core::{
    names,
    objects::{
        DataSource, SnapshotClass, SnapshotContent, SnapshotSource, VolumeSnapshot,
        snapshot_api::{self, VolumeSnapshotClass, VolumeSnapshotContent},
    },
    view::{Key, SnapshotView},
};
use kube::{Api, Client, core::ObjectMeta};

use super::{
    Cache,
    indexed_store::Owner,
    kinds::{Affected, Cached},
    pods::locate,
    store::{Change, Store},
};

impl Cache {
    pub(super) fn snapshots_of(&self, key: &Key) -> Vec<SnapshotView> {
        let snapshot = |content: Arc<SnapshotContent>| SnapshotView {
            class: content.class.as_ref().and_then(|name| self.snapshot_classes.get(name)).cloned(),
            in_use: self.is_in_use(&content),
            content,
        };
        let mut contents = self.contents.of(key);
        contents.sort_by_key(|content| content.meta.created);
        contents.into_iter().map(snapshot).collect()
    }

    fn is_in_use(&self, content: &SnapshotContent) -> bool {
        self.resolve(&source(content)).is_some_and(|it| it.is_protected() && it.protection().1.uid == content.owner.uid)
    }
}

fn source(content: &SnapshotContent) -> DataSource {
    DataSource::Snapshot(content.owner.key().into())
}

impl Cached for VolumeSnapshotContent {
    type Trimmed = SnapshotContent;
    const OPTIONAL: bool = true;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<SnapshotContent> {
        SnapshotContent::trim(self, &cache.driver)
    }

    fn store(cache: &mut Cache) -> &mut Store<SnapshotContent> {
        &mut cache.contents.store
    }

    fn reindex(cache: &mut Cache, name: &str, (old, new): Change<SnapshotContent>) -> Affected {
        let key = new.as_ref().filter(|content| !content.is_settled()).map(|content| match &content.source {
            SnapshotSource::Disk(handle) => cache.key_of_handle(handle),
            SnapshotSource::Existing(_) => Key::SnapshotContent(name.into()),
        });
        let mut keys = cache.contents.index(name, key.map(|key| Owner { key, node: None }));
        keys.extend(new.or(old).into_iter().flat_map(|content| cache.concerned_with(source(&content))));
        keys.into()
    }
}

impl Cached for snapshot_api::VolumeSnapshot {
    type Trimmed = VolumeSnapshot;
    const OPTIONAL: bool = true;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn full_name(meta: &ObjectMeta) -> String {
        names::key(meta)
    }

    fn locate<'a>(client: Client, _: &str, full_name: &'a str) -> Option<(Api<Self>, &'a str)> {
        locate(client, full_name)
    }

    fn trim(self, _: &Cache) -> Option<VolumeSnapshot> {
        VolumeSnapshot::trim(self)
    }

    fn store(cache: &mut Cache) -> &mut Store<VolumeSnapshot> {
        &mut cache.snapshots
    }

    fn reindex(cache: &mut Cache, full_name: &str, (old, new): Change<VolumeSnapshot>) -> Affected {
        let mut keys = cache.concerned_with(DataSource::Snapshot(full_name.into()));
        keys.extend(new.or(old).and_then(|snapshot| cache.contents.key_of(&snapshot.content).cloned()));
        keys.into()
    }
}

impl Cached for VolumeSnapshotClass {
    type Trimmed = SnapshotClass;
    const OPTIONAL: bool = true;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<SnapshotClass> {
        SnapshotClass::trim(self, &cache.driver, cache.capabilities.secrets)
    }

    fn store(cache: &mut Cache) -> &mut Store<SnapshotClass> {
        &mut cache.snapshot_classes
    }

    fn reindex(cache: &mut Cache, _: &str, _: Change<SnapshotClass>) -> Affected {
        Vec::from_iter(cache.contents.keys().cloned()).into()
    }
}
