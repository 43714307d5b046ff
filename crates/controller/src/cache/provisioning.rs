//! The classes in the cache, and the objects of one provisioning.

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_core::{
    names,
    objects::{self, AzVolume, PendingPvc, snapshot_api::VolumeAttributesClass},
    view::{Key, ProvisioningInput, ProvisioningObjects, VolumeObjects},
};
use diskmoor_types::{Attributes, PvName, Topology};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Api, Client};

use super::{
    Cache,
    kinds::{Affected, Cached},
    store::{Change, Store},
};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const REGION_LABEL: &str = "topology.kubernetes.io/region";

impl Cache {
    /// The objects of one PersistentVolume's provisioning, with those that name the disk which it makes.
    pub(crate) fn provisioning(&self, pv: &PvName) -> ProvisioningObjects {
        let names = names::provisioning(&self.driver, pv);
        let volumes = [names.plain, names.spare].into_iter().filter_map(|name| self.volumes.store.open(&name));
        let volumes: Vec<_> = volumes.filter(|volume| volume.made_for.as_ref() == Some(pv)).collect();
        let stored = volumes.iter().find_map(|volume| volume.provisioning.as_ref()).filter(|it| !it.handle.is_empty());
        let of_disk = stored.map(|stored| self.volume_objects(&self.key_of_handle(&stored.handle)));
        let mut volume = VolumeObjects { volumes, ..of_disk.unwrap_or_default() };
        if volume.pvs.iter().all(|known| known.meta.name != *pv) {
            volume.pvs.extend(self.pvs.store.open(pv));
        }
        let input = self.waiting_claim(pv).map(|claim| self.provisioning_input(claim));
        ProvisioningObjects { pv: pv.clone(), volume, input }
    }

    /// The claim that waits for this PersistentVolume to be made.
    pub(crate) fn waiting_claim(&self, pv: &PvName) -> Option<Arc<PendingPvc>> {
        self.claims.of(&Key::Provisioning(pv.clone())).pop()?.waiting.clone()
    }

    fn provisioning_input(&self, claim: Arc<PendingPvc>) -> ProvisioningInput {
        let class = self.classes.get(&claim.class).filter(|class| !class.is_foreign).cloned();
        let is_allowed = |node: &&str| {
            let labels = self.nodes.get(node).map(|node| &node.scheduling.labels);
            class.as_ref().zip(labels).is_none_or(|(class, labels)| class.allows_node(labels))
        };
        let everywhere = || {
            let nodes = self.registrations.iter().map(|(node, _)| node).filter(is_allowed);
            nodes.filter_map(|node| self.topology_of(node, class.as_deref())).collect()
        };
        let widened = claim.selected_node.is_some() && self.capabilities.other_topologies;
        let other_topologies = if widened { everywhere() } else { BTreeSet::new() };
        let topologies = match &claim.selected_node {
            Some(node) => self.topology_of(node, None).into_iter().collect(),
            None if class.as_ref().is_none_or(|class| class.waits_for_pod) => BTreeSet::new(),
            None => everywhere(),
        };
        let selected_node_exists = claim.selected_node.as_ref().is_some_and(|node| self.nodes.get(node).is_some());
        let attributes = claim.attributes_class.as_ref().and_then(|name| self.attribute_classes.get(name)).cloned();
        let source = claim.source.as_ref().and_then(|source| self.resolve(source));
        ProvisioningInput { claim, class, attributes, source, topologies, other_topologies, selected_node_exists }
    }

    /// The node's topology. `None` until the Node has every label that its plugin registered as a topology key.
    ///
    /// A cloud's back end is also told the node's region, and its zone if `class` chooses by that label. A CSI driver gets
    /// only its own keys.
    fn topology_of(&self, node: &str, class: Option<&objects::StorageClass>) -> Option<Topology> {
        let (labels, keys) = (&self.nodes.get(node)?.scheduling.labels, &self.registrations.get(node)?.topology_keys);
        let label = |key: &str| Some((key.to_owned(), labels.get(key)?.clone()));
        let mut topology: Topology = keys.iter().map(|key| label(key)).collect::<Option<_>>()?;
        if !self.capabilities.attaches_by_publish() {
            let names_zone = class.iter().flat_map(|it| &it.allowed_topologies).any(|it| it.contains_key(ZONE_LABEL));
            topology.extend(label(REGION_LABEL).into_iter().chain(label(ZONE_LABEL).filter(|_| names_zone)));
        }
        Some(topology)
    }

    pub(crate) fn pv_handles_and_sizes(&self) -> Vec<(String, i64)> {
        self.pvs.store.open_all().map(|pv| (pv.source.handle.clone(), pv.bytes)).collect()
    }

    pub(super) fn open_provisionings(&self) -> impl Iterator<Item = Key> {
        let key =
            |volume: Arc<AzVolume>| Some(Key::Provisioning(volume.provisioning.as_ref()?.request.pv.as_str().into()));
        self.volumes.store.open_all().filter_map(key)
    }

    /// The AzVolumes for which a request to create the disk got no answer.
    pub(crate) fn unanswered_volumes(&self) -> Vec<Arc<AzVolume>> {
        self.unanswered.iter().filter_map(|name| self.volumes.store.open(name)).collect()
    }

    /// The key of this PersistentVolume's provisioning, if that has anything to do.
    pub(super) fn provisioning_of(&self, pv: &PvName) -> Option<Key> {
        let ProvisioningObjects { input, volume, .. } = self.provisioning(pv);
        (input.is_some() || volume.volumes.iter().any(|it| it.provisioning.is_some()))
            .then(|| Key::Provisioning(pv.clone()))
    }
}

impl Cached for StorageClass {
    type Trimmed = objects::StorageClass;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<objects::StorageClass> {
        objects::StorageClass::trim(self, &cache.driver, &cache.capabilities)
    }

    fn store(cache: &mut Cache) -> &mut Store<objects::StorageClass> {
        &mut cache.classes
    }

    fn reindex(cache: &mut Cache, name: &str, (old, new): Change<objects::StorageClass>) -> Affected {
        let mut keys = Vec::from_iter(cache.claims.keys().cloned());
        let [before, after] =
            [&old, &new].map(|class| class.as_ref().map(|it| &it.options).filter(|it| !it.is_empty()));
        if before != after {
            let pvs = cache.pvs.store.open_all().filter(|pv| pv.class.as_deref() == Some(name));
            keys.extend(pvs.filter_map(|pv| cache.pvs.key_of(&pv.meta.name)).cloned());
        }
        keys.into()
    }
}

impl Cached for VolumeAttributesClass {
    type Trimmed = Attributes;
    const OPTIONAL: bool = true;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Attributes> {
        (self.driver_name == cache.driver).then_some(self.parameters)
    }

    fn store(cache: &mut Cache) -> &mut Store<Attributes> {
        &mut cache.attribute_classes
    }

    fn reindex(cache: &mut Cache, _: &str, _: Change<Attributes>) -> Affected {
        let claims = cache.claims.store.iter();
        let changing =
            claims.filter(|(_, claim)| claim.bound.as_ref().is_some_and(|it| it.open().status.modification.is_some()));
        let disks = changing.filter_map(|(key, _)| cache.key_of_claim(key));
        Vec::from_iter(cache.claims.keys().chain(disks).cloned()).into()
    }
}
