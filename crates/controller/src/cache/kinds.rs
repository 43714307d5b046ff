//! How each kind of object enters the cache, and which disks a change to it concerns.

use std::{collections::BTreeSet, fmt::Debug};

use diskmoor_api::{AzVolume, AzVolumeAttachment, Role};
use diskmoor_core::{
    copy::DataSource,
    names, trim,
    view::{Attachment, Pv, Record, Subject, Volume},
};
use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1::VolumeAttachment};
use kube::{
    Api, Client, Resource,
    core::{DeserializeGuard, ObjectMeta},
};
use serde::de::DeserializeOwned;

use super::{
    Cache,
    packed::Packed,
    shelf::Place,
    store::{Stamp, Store, Swap, Via},
    volume_names,
};

/// Guarded, so that one object that does not parse cannot fail a whole list.
pub(crate) type RecordObject = DeserializeGuard<AzVolumeAttachment>;
pub(crate) type VolumeObject = DeserializeGuard<AzVolume>;

#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) subjects: Vec<Subject>,
    /// A Node object that is new. If records already name it, its VM may be new too.
    pub(crate) new_node: Option<String>,
}

impl From<Vec<Subject>> for Changes {
    fn from(subjects: Vec<Subject>) -> Self {
        Self { subjects, new_node: None }
    }
}

pub(crate) trait Cached:
    Resource<DynamicType = ()> + DeserializeOwned + Clone + Debug + Send + Sync + 'static
{
    type Trimmed;
    /// A field selector for the watch.
    const FIELDS: &str = "";
    /// The cluster may lack the kind, or get it later.
    const OPTIONAL: bool = false;

    fn api(client: Client, namespace: &str) -> Api<Self>;
    fn trim(self, cache: &Cache) -> Option<Self::Trimmed>;
    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed>;
    /// Updates the indexes after the store has changed.
    fn refile(cache: &mut Cache, name: &str, swap: Swap<Self::Trimmed>) -> Changes;

    /// What the store knows the object by.
    fn key(meta: &ObjectMeta) -> String {
        meta.name.clone().unwrap_or_default()
    }

    /// The API and the name through which the object with this key is read and written.
    fn locate<'a>(client: Client, namespace: &str, key: &'a str) -> Option<(Api<Self>, &'a str)> {
        names::is_object_name(key).then(|| (Self::api(client, namespace), key))
    }

    /// Why the object could not be parsed.
    fn flaw(&self) -> Option<&str> {
        None
    }
}

pub(crate) fn stamp<K: Cached>(object: &K) -> Stamp {
    let meta = object.meta();
    Stamp {
        name: K::key(meta),
        uid: meta.uid.clone().unwrap_or_default(),
        version: meta.resource_version.as_ref().and_then(|version| version.parse().ok()).unwrap_or_default(),
    }
}

pub(super) fn open<T: DeserializeOwned>((old, new): Swap<Packed<T>>) -> Swap<T> {
    (old.map(|it| it.open()), new.map(|it| it.open()))
}

impl Cache {
    pub(crate) fn merge<K: Cached>(&mut self, via: Via, stamp: Stamp, object: Option<K>) -> Changes {
        let name = stamp.name.clone();
        let value = object.and_then(|object| object.trim(self));
        match K::store(self).merge(via, stamp, value) {
            None | Some((None, None)) => Changes::default(),
            Some(swap) => K::refile(self, &name, swap),
        }
    }

    fn file_attachment(&mut self, name: &str) -> Vec<Subject> {
        let place = self.attachments.store.open(name).map(|attachment| {
            let own = attachment.handle.as_ref().or(attachment.inline.as_ref().map(|source| &source.handle));
            let pv = attachment.pv.as_deref().unwrap_or("(inline)");
            let subject = own.map(|handle| self.subject(handle)).or_else(|| self.pvs.subject_of(pv).cloned());
            Place {
                subject: subject.unwrap_or_else(|| Subject::UnknownPv(pv.into())),
                node: Some(self.nodes.shared(&attachment.node)),
            }
        });
        self.attachments.file(name, place)
    }
}

impl Cached for RecordObject {
    type Trimmed = Packed<Record>;

    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        trim::record(self.0.ok()?, &cache.driver).map(Packed::new)
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.records.store
    }

    fn refile(cache: &mut Cache, name: &str, swap: Swap<Self::Trimmed>) -> Changes {
        let (old, new) = open(swap);
        cache.tally.swap(old.as_deref(), new.as_deref());
        let place = |record: &Record| Place {
            subject: cache.subject(&record.handle),
            node: Some(cache.nodes.shared(&record.node)),
        };
        let mut subjects = cache.records.file(name, new.as_deref().map(place));
        old.as_ref().inspect(|record| cache.fenced_by_node.remove(&record.node, name));
        if let Some(record) = new.as_ref().filter(|record| record.status.fence.is_some()) {
            cache.fenced_by_node.insert(record.node.clone(), name.into());
        }
        if old.as_deref().is_some_and(Record::is_staying) != new.as_deref().is_some_and(Record::is_staying)
            && old.iter().chain(&new).any(|record| record.role == Role::Replica)
        {
            subjects.extend(subjects.first().map(|subject| cache.siblings_of(subject)).unwrap_or_default());
        }
        for node in BTreeSet::from_iter(old.iter().chain(&new).map(|record| &record.node)) {
            subjects.extend(cache.survey(node));
            subjects.extend(cache.failover_of(node));
        }
        subjects.into()
    }

    fn flaw(&self) -> Option<&str> {
        self.0.as_ref().err().map(|invalid| invalid.error.as_str())
    }
}

impl Cached for VolumeObject {
    type Trimmed = Packed<Volume>;

    fn api(client: Client, namespace: &str) -> Api<Self> {
        Api::namespaced(client, namespace)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        trim::volume(self.0.ok()?, &cache.driver).map(Packed::new)
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.volumes.store
    }

    fn refile(cache: &mut Cache, name: &str, swap: Swap<Self::Trimmed>) -> Changes {
        let (old, new) = open(swap);
        cache.tally.swap(old.as_deref(), new.as_deref());
        let handle = new.as_ref().and_then(|volume| volume.handle.as_ref());
        let mut subjects =
            cache.volumes.file(name, handle.map(|handle| Place { subject: cache.subject(handle), node: None }));
        let replicas = new.as_ref().and_then(|volume| volume.status.as_ref()?.replicas.as_ref());
        match replicas.is_some_and(|replicas| replicas.ready < replicas.wanted) {
            true => cache.wanting.insert(name.into()),
            false => cache.wanting.remove(name),
        };
        match new.as_ref().and_then(|volume| volume.late_disks_until()) {
            Some(_) => cache.unanswered.insert(name.into()),
            None => cache.unanswered.remove(name),
        };
        subjects.extend(cache.note_copy(name, new.as_ref().and_then(|volume| volume.copied_from.clone())));
        let versions = || old.iter().chain(&new);
        subjects.extend(versions().filter_map(|volume| cache.order_for(volume.made_for.as_ref()?)));
        if versions().any(|volume| volume.handle.is_none() && volume.made_for.is_none()) {
            let unbound = cache.records.subjects().filter(|subject| cache.volumes.filed(subject).is_none());
            let named = unbound.filter(|subject| {
                matches!(subject, Subject::Disk(disk) if volume_names(disk, &cache.plain_view(subject)).any(|known| known == name))
            });
            subjects.extend(named.cloned());
        }
        subjects.into()
    }

    fn flaw(&self) -> Option<&str> {
        self.0.as_ref().err().map(|invalid| invalid.error.as_str())
    }
}

impl Cached for VolumeAttachment {
    type Trimmed = Packed<Attachment>;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        trim::attachment(self, &cache.driver).map(Packed::new)
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.attachments.store
    }

    fn refile(cache: &mut Cache, name: &str, swap: Swap<Self::Trimmed>) -> Changes {
        let (old, new) = open(swap);
        cache.tally.swap(old.as_deref(), new.as_deref());
        if let Some(pv) = old.as_ref().and_then(|attachment| attachment.pv.as_ref()) {
            cache.attachments_by_pv.remove(pv.as_str(), name);
        }
        let node = old.iter().chain(&new).next().map(|attachment| attachment.node.clone());
        if let Some(pv) = new.and_then(|attachment| attachment.pv.clone()) {
            cache.attachments_by_pv.insert(pv, cache.attachments.store.shared(name));
        }
        let mut subjects = cache.file_attachment(name);
        // One whose PersistentVolume is missing may claim any disk on its node.
        if let Some(node) = node.filter(|_| subjects.iter().any(|subject| matches!(subject, Subject::UnknownPv(_)))) {
            subjects.extend(cache.subjects_on(&node));
        }
        subjects.into()
    }
}

impl Cached for PersistentVolume {
    type Trimmed = Packed<Pv>;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<Self::Trimmed> {
        trim::pv(self, &cache.driver).map(Packed::new)
    }

    fn store(cache: &mut Cache) -> &mut Store<Self::Trimmed> {
        &mut cache.pvs.store
    }

    fn refile(cache: &mut Cache, name: &str, swap: Swap<Self::Trimmed>) -> Changes {
        let (old, new) = open(swap);
        old.and_then(|pv| pv.claim.clone()).inspect(|claim| cache.pvs_by_claim.remove(&claim.key(), name));
        new.as_ref()
            .and_then(|pv| pv.claim.as_ref())
            .inspect(|claim| cache.pvs_by_claim.insert(claim.key(), cache.pvs.store.shared(name)));
        let claim = new.as_ref().and_then(|pv| pv.claim.as_ref()).map(|claim| DataSource::Claim(claim.key().into()));
        let place = new.map(|pv| Place { subject: cache.subject(&pv.source.handle), node: None });
        let mut subjects = cache.pvs.file(name, place);
        subjects.extend(claim.into_iter().flat_map(|claim| cache.concerned_with(claim)));
        subjects.extend(cache.order_for(name));
        for attachment in cache.attachments_by_pv.get(name).to_vec() {
            subjects.extend(cache.file_attachment(&attachment));
        }
        subjects.into()
    }
}
