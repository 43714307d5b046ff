//! How a volume's objects enter the cache: its AzVolume, its records, its VolumeAttachments and its PersistentVolume.

use std::collections::BTreeSet;

use diskmoor_api::{AzVolume, AzVolumeAttachment, Role};
use diskmoor_core::{
    objects::{self, AzAttachment, DataSource, Pv},
    view::Key,
};
use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1::VolumeAttachment};
use kube::{Api, Client, core::DeserializeGuard};

use super::{
    Cache,
    disks::volume_names,
    indexed_store::Owner,
    kinds::{Affected, Cached, open},
    packed::Packed,
    store::{Change, Store},
};

/// A record as it is read. The guard means that one object that does not parse cannot fail a whole list.
pub(crate) type RecordObject = DeserializeGuard<AzVolumeAttachment>;
pub(crate) type VolumeObject = DeserializeGuard<AzVolume>;

impl Cache {
    fn index_volume_attachment(&mut self, name: &str) -> Vec<Key> {
        let owner = self.volume_attachments.store.open(name).map(|attachment| {
            let own = attachment.handle.as_ref().or(attachment.inline.as_ref().map(|source| &source.handle));
            let pv = attachment.pv.as_deref().unwrap_or("(inline)");
            let key = own.map(|handle| self.key_of_handle(handle)).or_else(|| self.pvs.key_of(pv).cloned());
            Owner {
                key: key.unwrap_or_else(|| Key::UnknownPv(pv.into())),
                node: Some(self.nodes.shared(&attachment.node)),
            }
        });
        self.volume_attachments.index(name, owner)
    }
}

impl Cached for RecordObject {
    type Trimmed = Packed<AzAttachment>;

    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        AzAttachment::trim(self.0.ok()?, &cache.driver).map(|trimmed| cache.packer.pack(trimmed))
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.records.store
    }

    fn reindex(cache: &mut Cache, name: &str, change: Change<Self::Trimmed>) -> Affected {
        let (old, new) = open(change);
        cache.counts.replace(old.as_deref(), new.as_deref());
        let owner = |record: &AzAttachment| Owner {
            key: cache.key_of_handle(&record.handle),
            node: Some(cache.nodes.shared(&record.node)),
        };
        let mut keys = cache.records.index(name, new.as_deref().map(owner));
        if let Some(record) = &old {
            cache.fenced_by_node.remove(&record.node, name);
        }
        if let Some(record) = new.as_ref().filter(|record| record.status.fence.is_some() || record.drill.is_some()) {
            cache.fenced_by_node.insert(record.node.clone(), name.into());
        }
        if old.as_deref().is_some_and(AzAttachment::is_staying) != new.as_deref().is_some_and(AzAttachment::is_staying)
            && old.iter().chain(&new).any(|record| record.role == Role::Replica)
        {
            keys.extend(keys.first().map(|key| cache.siblings_of(key)).unwrap_or_default());
        }
        for node in BTreeSet::from_iter(old.iter().chain(&new).map(|record| &record.node)) {
            keys.extend(cache.update_node_info(node));
            keys.extend(cache.failover_of(node));
        }
        keys.into()
    }

    fn parse_error(&self) -> Option<&str> {
        self.0.as_ref().err().map(|invalid| invalid.error.as_str())
    }
}

impl Cached for VolumeObject {
    type Trimmed = Packed<objects::AzVolume>;

    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        objects::AzVolume::trim(self.0.ok()?, &cache.driver).map(|trimmed| cache.packer.pack(trimmed))
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.volumes.store
    }

    fn reindex(cache: &mut Cache, name: &str, change: Change<Self::Trimmed>) -> Affected {
        let (old, new) = open(change);
        cache.counts.replace(old.as_deref(), new.as_deref());
        let handle = new.as_ref().and_then(|volume| volume.handle.as_ref());
        let mut keys =
            cache.volumes.index(name, handle.map(|handle| Owner { key: cache.key_of_handle(handle), node: None }));
        let replicas = new.as_ref().and_then(|volume| volume.status.as_ref()?.replicas.as_ref());
        match replicas.is_some_and(|replicas| replicas.ready < replicas.wanted) {
            true => cache.short_of_replicas.insert(name.into()),
            false => cache.short_of_replicas.remove(name),
        };
        match new.as_ref().and_then(|volume| volume.status.as_ref()?.protection.as_ref()) {
            Some(_) => cache.reviews.watched.insert(name.into()),
            None => cache.reviews.watched.remove(name),
        };
        match new.as_ref().and_then(|volume| volume.late_disks_until()) {
            Some(_) => cache.unanswered.insert(name.into()),
            None => cache.unanswered.remove(name),
        };
        keys.extend(cache.note_copy(name, new.as_ref().and_then(|volume| volume.copied_from.clone())));
        let versions = || old.iter().chain(&new);
        keys.extend(versions().filter_map(|volume| cache.provisioning_of(volume.made_for.as_ref()?)));
        if versions().any(|volume| volume.handle.is_none() && volume.made_for.is_none()) {
            let unbound = cache.records.keys().filter(|key| cache.volumes.indexed(key).is_none());
            let named = unbound.filter(|key| {
                matches!(key, Key::Disk(disk) if volume_names(disk, &cache.disk(disk)).any(|known| known == name))
            });
            keys.extend(named.cloned());
        }
        keys.into()
    }

    fn parse_error(&self) -> Option<&str> {
        self.0.as_ref().err().map(|invalid| invalid.error.as_str())
    }
}

impl Cached for VolumeAttachment {
    type Trimmed = Packed<objects::VolumeAttachment>;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        objects::VolumeAttachment::trim(self, &cache.driver).map(|trimmed| cache.packer.pack(trimmed))
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.volume_attachments.store
    }

    fn reindex(cache: &mut Cache, name: &str, change: Change<Self::Trimmed>) -> Affected {
        let (old, new) = open(change);
        cache.counts.replace(old.as_deref(), new.as_deref());
        if let Some(pv) = old.as_ref().and_then(|attachment| attachment.pv.as_ref()) {
            cache.volume_attachments_by_pv.remove(pv.as_str(), name);
        }
        let node = old.iter().chain(&new).next().map(|attachment| attachment.node.clone());
        if let Some(pv) = new.and_then(|attachment| attachment.pv.clone()) {
            cache.volume_attachments_by_pv.insert(pv, cache.volume_attachments.store.shared(name));
        }
        let mut keys = cache.index_volume_attachment(name);
        // A VolumeAttachment whose PersistentVolume is missing may ask for any disk on its node.
        if let Some(node) = node.filter(|_| keys.iter().any(|key| matches!(key, Key::UnknownPv(_)))) {
            keys.extend(cache.keys_on(&node));
        }
        keys.into()
    }
}

impl Cached for PersistentVolume {
    type Trimmed = Packed<Pv>;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        Pv::trim(self, &cache.driver).map(|trimmed| cache.packer.pack(trimmed))
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.pvs.store
    }

    fn reindex(cache: &mut Cache, name: &str, change: Change<Self::Trimmed>) -> Affected {
        let (old, new) = open(change);
        if let Some(claim) = old.as_ref().and_then(|pv| pv.claim.as_ref()) {
            cache.pvs_by_claim.remove(&claim.key(), name);
        }
        if let Some(claim) = new.as_ref().and_then(|pv| pv.claim.as_ref()) {
            cache.pvs_by_claim.insert(claim.key(), cache.pvs.store.shared(name));
        }
        let claim = new.as_ref().and_then(|pv| pv.claim.as_ref()).map(|claim| DataSource::Claim(claim.key().into()));
        let owner = new.map(|pv| Owner { key: cache.key_of_handle(&pv.source.handle), node: None });
        let mut keys = cache.pvs.index(name, owner);
        keys.extend(claim.into_iter().flat_map(|claim| cache.concerned_with(claim)));
        keys.extend(cache.provisioning_of(&name.into()));
        for attachment in cache.volume_attachments_by_pv.get(name).to_vec() {
            keys.extend(cache.index_volume_attachment(&attachment));
        }
        keys.into()
    }
}
