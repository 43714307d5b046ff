//! Claims and the scheduled pods that use them.

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_core::{
    names,
    objects::{self, BoundPvc, DataSource, PendingPvc, Pod, Sharing},
    view::{DiskObjects, Key, SetMember, Sibling, options},
};
use diskmoor_types::{Attributes, NodeName, Uid, is_object_name};
use k8s_openapi::api::core::v1::{self as core, PersistentVolumeClaim};
use kube::{
    Api, Client, Resource,
    core::{NamespaceResourceScope, ObjectMeta},
    runtime::watcher::Event,
};

use super::{
    Cache, SharedCache,
    indexed_store::Owner,
    kinds::{Affected, Cached, open},
    packed::Packed,
    store::{Change, Store},
};

/// How many of a set's pods are considered in placing one's replicas.
const MOST_MEMBERS: usize = 32;

/// A claim that waits for a volume of ours, that may have one, that has annotations of ours, or that several nodes can use.
pub(crate) struct ClaimEntry {
    uid: Uid,
    pub(super) waiting: Option<Arc<PendingPvc>>,
    pub(super) bound: Option<Packed<BoundPvc>>,
    options: Attributes,
    pub(super) sharing: Sharing,
}

impl Cache {
    /// Adds the disk's claim, the pods that use it, and their other disks.
    pub(super) fn add_claim_and_pods(&self, disk: &mut DiskObjects) {
        let Some((full_name, uid)) = disk.claim().map(|claim| (claim.key(), claim.uid.clone())) else { return };
        let claim = self.claims.store.get(&full_name).filter(|claim| uid.is_empty() || claim.uid == uid);
        disk.pvc_options = claim.map(|claim| claim.options.clone()).unwrap_or_default();
        disk.namespace_options = disk.claim().and_then(|claim| self.namespaces.get(&claim.namespace)).cloned();
        disk.pvc = claim.and_then(|claim| Some(claim.bound.as_ref()?.open()));
        let classes =
            disk.pvc.iter().flat_map(|it| it.class.iter().chain(it.status.modification.iter().map(|(class, _)| class)));
        disk.attribute_classes =
            classes.filter_map(|name| Some((name.clone(), self.attribute_classes.get(name)?.clone()))).collect();
        // Several PersistentVolumes can name one disk.
        let users: BTreeSet<_> = disk.claims().flat_map(|claim| self.pods_by_claim.get(&claim.key())).collect();
        disk.pods = users.into_iter().filter_map(|full_name| self.pods.open(full_name)).collect();
        if options::replicas(disk) != Ok(None) {
            disk.siblings =
                self.other_claims(&full_name).into_iter().filter_map(|full_name| self.sibling(&full_name)).collect();
        }
    }

    pub(super) fn pods_named(&self, keys: &[Arc<str>]) -> Vec<Arc<Pod>> {
        keys.iter().filter_map(|full_name| self.pods.open(full_name)).collect()
    }

    fn other_claims(&self, full_name: &str) -> BTreeSet<String> {
        let pods = self.pods_named(self.pods_by_claim.get(full_name));
        pods.iter().flat_map(|pod| &pod.claims).filter(|other| *other != full_name).cloned().collect()
    }

    fn sibling(&self, claim: &str) -> Option<Sibling> {
        let key = self.key_of_claim(claim)?;
        let volumes = self.volumes.open(key);
        let replicas = volumes.iter().find_map(|volume| volume.status.as_ref()?.replicas.as_ref());
        let records = self.records.open(key).into_iter().filter(|record| record.is_staying());
        Some(Sibling {
            claim: claim.into(),
            pvs: self.pvs.open(key),
            wanted: replicas.map_or(0, |it| it.wanted.min(it.max_shares.map_or(u32::MAX, |all| all.saturating_sub(1)))),
            avoided: replicas.map(|replicas| replicas.avoided.clone()).unwrap_or_default(),
            nodes: records.map(|record| record.node.clone()).collect(),
        })
    }

    /// The pods that have the same owner as the disk's pod and are next to it by name, if the disk has replicas to place.
    pub(super) fn set_members(&self, disk: &DiskObjects) -> Vec<SetMember> {
        let pod = disk.pods.iter().find(|pod| !pod.meta.deleting).filter(|_| options::wants_replicas(disk));
        let Some((pod, owner)) = pod.and_then(|pod| Some((pod, pod.owner.as_ref()?))) else { return Vec::new() };
        let all = self.pods_by_owner.get(owner);
        // Each member sees the same group as the others in it.
        let group = all.chunks(MOST_MEMBERS).find(|group| group.iter().any(|name| **name == *pod.meta.name));
        let others = self.pods_named(group.unwrap_or_default()).into_iter().filter(|other| !disk.is_used_by(other));
        let member = |other: Arc<Pod>| {
            let keys = other.claims.iter().filter_map(|claim| self.key_of_claim(claim));
            let nodes = keys.flat_map(|key| self.records.nodes_of(key)).filter(|node| ***node != *other.node);
            let replica_nodes = nodes.cloned().map(NodeName::from).collect();
            SetMember { name: other.meta.name.clone(), node: other.node.clone(), replica_nodes }
        };
        others.map(member).collect()
    }

    /// The other disks of the pods that use the disk of `key`.
    pub(super) fn siblings_of(&self, key: &Key) -> Vec<Key> {
        let claims = self.pvs.open(key).into_iter().filter_map(|pv| Some(pv.claim.as_ref()?.key()));
        let others = claims.flat_map(|full_name| self.other_claims(&full_name));
        others.filter_map(|full_name| self.key_of_claim(&full_name)).cloned().collect()
    }
}

pub(super) fn locate<K>(client: Client, full_name: &str) -> Option<(Api<K>, &str)>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
{
    let (namespace, name) = full_name.split_once('/')?;
    (is_object_name(namespace) && is_object_name(name)).then(|| (Api::namespaced(client, namespace), name))
}

impl Cached for PersistentVolumeClaim {
    type Trimmed = ClaimEntry;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn full_name(meta: &ObjectMeta) -> String {
        names::key(meta)
    }

    fn locate<'a>(client: Client, _: &str, full_name: &'a str) -> Option<(Api<Self>, &'a str)> {
        locate(client, full_name)
    }

    fn trim(self, cache: &Cache) -> Option<ClaimEntry> {
        let (uid, options) = (self.metadata.uid.as_ref()?.into(), objects::option_annotations(&self.metadata));
        let bound = BoundPvc::trim(&self, &cache.driver).map(|trimmed| cache.packer.pack(trimmed));
        let sharing = Sharing::of(&self);
        let waiting = PendingPvc::trim(self, &cache.driver).map(Arc::new);
        let is_kept = waiting.is_some() || bound.is_some() || !options.is_empty() || sharing != Sharing::OneWriter;
        is_kept.then_some(ClaimEntry { uid, waiting, bound, options, sharing })
    }

    fn store(cache: &mut Cache) -> &mut Store<ClaimEntry> {
        &mut cache.claims.store
    }

    fn reindex(cache: &mut Cache, full_name: &str, (old, new): Change<ClaimEntry>) -> Affected {
        let [was, is] = [&old, &new].map(|claim| claim.as_ref()?.waiting.as_ref()?.source.clone());
        if let Some(source) = &was {
            cache.claims_by_source.remove(source, full_name);
        }
        if let Some(source) = is {
            cache.claims_by_source.insert(source.clone(), full_name.into());
        }
        let waiting = new.and_then(|claim| claim.waiting.clone());
        let owner = waiting.map(|claim| Owner { key: Key::Provisioning(claim.pv()), node: None });
        let mut keys = cache.claims.index(full_name, owner);
        keys.extend(cache.key_of_claim(full_name).cloned());
        keys.extend(cache.concerned_with(DataSource::Claim(full_name.into())));
        keys.extend(was.and_then(|source| cache.idle_protection(source)));
        keys.into()
    }
}

impl Cached for core::Pod {
    type Trimmed = Packed<Pod>;
    const FIELDS: &str = "spec.nodeName!=";

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn full_name(meta: &ObjectMeta) -> String {
        names::key(meta)
    }

    fn locate<'a>(client: Client, _: &str, full_name: &'a str) -> Option<(Api<Self>, &'a str)> {
        locate(client, full_name)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        Pod::trim(self).map(|trimmed| cache.packer.pack(trimmed))
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.pods
    }

    fn follow(cache: &SharedCache, event: &Event<Self>) {
        cache.write().follow_pods(event);
    }

    fn reindex(cache: &mut Cache, full_name: &str, change: Change<Self::Trimmed>) -> Affected {
        let (old, new) = open(change);
        if old == new {
            return Affected::default();
        }
        if let Some(old) = &old {
            cache.pods_by_node.remove(&old.node, full_name);
            old.owner.iter().for_each(|owner| cache.pods_by_owner.remove(owner, full_name));
            old.claims.iter().for_each(|claim| cache.pods_by_claim.remove(claim, full_name));
        }
        if let Some(new) = &new {
            cache.pods_by_node.insert(new.node.clone(), cache.pods.shared(full_name));
            new.owner.iter().for_each(|owner| cache.pods_by_owner.insert(owner.clone(), cache.pods.shared(full_name)));
            new.claims.iter().for_each(|claim| cache.pods_by_claim.insert(claim.clone(), cache.pods.shared(full_name)));
        }
        let mut keys = Vec::new();
        for pod in old.iter().chain(&new) {
            keys.extend(pod.claims.iter().filter_map(|claim| cache.key_of_claim(claim)).cloned());
            keys.extend(cache.failover_of(&pod.node));
        }
        keys.into()
    }
}
