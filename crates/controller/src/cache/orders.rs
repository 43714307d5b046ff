//! The cache's side of provisioning: the classes, and the view of one order.

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_core::{
    claim::{self, Claim, Class},
    foreign::VolumeAttributesClass,
    names,
    offer::Demand,
    order::Segments,
    view::{Attributes, Subject, View, Volume},
};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Api, Client};

use super::{
    Cache, Cached,
    kinds::Changes,
    store::{Store, Swap},
};

impl Cache {
    /// Beside the order's own objects, it has those that name the order's disk.
    pub(super) fn order_view(&self, subject: &Subject, pv: &str) -> View {
        let mut view = View::new(subject.clone());
        let names = names::order(&self.driver, pv);
        let volumes = [names.plain, names.spare].into_iter().filter_map(|name| self.volumes.store.open(&name));
        view.volumes = volumes.filter(|volume| volume.made_for.as_deref() == Some(pv)).collect();
        view.demand = self.claims.of(subject).pop().and_then(|claim| Some(self.demand(claim.waiting.clone()?)));
        if let Some(placed) =
            view.volumes.iter().find_map(|volume| volume.order.as_ref()).filter(|it| !it.handle.is_empty())
        {
            let disk = self.subject(&placed.handle);
            (view.pvs, view.records, view.attachments) =
                (self.pvs.open(&disk), self.records.open(&disk), self.attachments.open(&disk));
        }
        if view.pvs.iter().all(|known| known.meta.name != pv) {
            view.pvs.extend(self.pvs.store.open(pv));
        }
        view
    }

    fn demand(&self, claim: Arc<Claim>) -> Demand {
        let class = self.classes.get(&claim.class).cloned();
        let everywhere = || self.registrations.iter().filter_map(|(node, _)| self.place(node)).collect();
        let widened = claim.selected_node.is_some() && self.cloud.capabilities().other_places;
        let other_places = if widened { everywhere() } else { BTreeSet::new() };
        let places = match &claim.selected_node {
            Some(node) => self.place(node).into_iter().collect(),
            None if class.as_ref().is_none_or(|class| class.waits_for_pod) => BTreeSet::new(),
            None => everywhere(),
        };
        let selected_node_exists = claim.selected_node.as_ref().is_some_and(|node| self.nodes.get(node).is_some());
        let attributes = claim.attributes_class.as_ref().and_then(|name| self.attribute_classes.get(name)).cloned();
        let source = claim.source.as_ref().and_then(|source| self.find(source));
        Demand { claim, class, attributes, source, places, other_places, selected_node_exists }
    }

    /// `None` until the Node has every label that its plugin registered as a topology key.
    fn place(&self, node: &str) -> Option<Segments> {
        let (labels, keys) = (&self.nodes.get(node)?.standing.labels, &self.registrations.get(node)?.topology_keys);
        keys.iter().map(|key| Some((key.clone(), labels.get(key)?.clone()))).collect()
    }

    pub(super) fn open_orders(&self) -> impl Iterator<Item = Subject> {
        let order = |volume: Arc<Volume>| Some(Subject::Order(volume.order.as_ref()?.order.pv.as_str().into()));
        self.volumes.store.open_all().filter_map(order)
    }

    /// The AzVolumes for which a request to create the disk got no answer.
    pub(crate) fn unanswered_volumes(&self) -> Vec<Arc<Volume>> {
        self.unanswered.iter().filter_map(|name| self.volumes.store.open(name)).collect()
    }

    /// The order for this PersistentVolume, if there is anything to it.
    pub(super) fn order_for(&self, pv: &str) -> Option<Subject> {
        let subject = Subject::Order(pv.into());
        let view = self.order_view(&subject, pv);
        (view.demand.is_some() || view.volumes.iter().any(|volume| volume.order.is_some())).then_some(subject)
    }
}

impl Cached for StorageClass {
    type Trimmed = Class;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Class> {
        claim::class(self, &cache.driver, &cache.cloud.capabilities())
    }

    fn store(cache: &mut Cache) -> &mut Store<Class> {
        &mut cache.classes
    }

    fn refile(cache: &mut Cache, _: &str, _: Swap<Class>) -> Changes {
        Vec::from_iter(cache.claims.subjects().cloned()).into()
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

    fn refile(cache: &mut Cache, _: &str, _: Swap<Attributes>) -> Changes {
        let claims = cache.claims.store.iter();
        let changing =
            claims.filter(|(_, claim)| claim.bound.as_ref().is_some_and(|it| it.open().status.modification.is_some()));
        let disks = changing.filter_map(|(key, _)| cache.subject_of_claim(key));
        Vec::from_iter(cache.claims.subjects().chain(disks).cloned()).into()
    }
}
