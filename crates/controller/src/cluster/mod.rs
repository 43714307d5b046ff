//! The cluster's objects: watching, reading and writing them. Every reply goes into the cache. Nothing here calls the cloud.

pub(crate) mod drift;
mod events;
pub(crate) mod evictions;
pub(crate) mod mistakes;
mod patches;
mod pods;
mod read;
mod replies;
pub(crate) mod resync;
pub(crate) mod watch;
mod write;

use std::{collections::BTreeSet, sync::Arc};

use diskmoor_core::{objects, plan::Event, safeguard::Safeguard, state::Input, view::DiskObjects};
use kube::{Api, Client};

use crate::{
    api_server::Events,
    cache::{self, Cached, ListNumber, ObjectVersion, Origin, SharedCache},
    leadership::Leadership,
    relist::Relist,
    states::States,
    telemetry::Telemetry,
};

pub(crate) use self::{read::DetachRefusal, write::Applied};

/// The API server together with the cache of its objects.
pub(crate) struct Cluster {
    pub(crate) client: Client,
    /// A client that repeats no request.
    pub(crate) plain_client: Client,
    /// Where the AzVolumes and AzVolumeAttachments are.
    pub(crate) namespace: String,
    pub(crate) cache: SharedCache,
    /// The states of the keys that a change to the cache affects.
    pub(crate) states: Arc<States>,
    pub(crate) leadership: Arc<Leadership>,
    pub(crate) relist: Arc<Relist>,
    pub(crate) events: Events,
    pub(crate) mistakes: mistakes::Mistakes,
    pub(crate) telemetry: Arc<Telemetry>,
}

impl Cluster {
    pub(crate) fn driver(&self) -> String {
        self.cache.read().driver().into()
    }

    /// The disks of these claims. After a handback there are none, since nothing keeps their records true.
    pub(crate) fn disks_to_steer_to(&self, claims: &BTreeSet<String>) -> Vec<DiskObjects> {
        let cache = self.cache.read();
        let claims = claims.iter().filter(|_| !self.leadership.is_handing_back());
        claims.filter_map(|claim| Some(cache.disk_to_steer_to(cache.key_of_claim(claim)?.disk()?))).collect()
    }

    pub(crate) fn api<K: Cached>(&self) -> Api<K> {
        K::api(self.client.clone(), &self.namespace)
    }

    /// The API and the name of an object. Names come from fields that users write, so one that no object can have gives
    /// `None`, and stays out of URLs.
    fn locate<'a, K: Cached>(&self, full_name: &'a str) -> Option<(Api<K>, &'a str)> {
        K::locate(self.client.clone(), &self.namespace, full_name)
    }

    /// Takes in an object from a list or a watch. One that cannot be parsed gets an event, and counts as absent.
    fn ingest<K: Cached>(&self, origin: Origin, object: K) {
        if let Some(cause) =
            object.parse_error().filter(|_| objects::belongs_to(object.meta(), self.cache.read().driver()))
        {
            let message = format!("This object cannot be read and is ignored: {cause}. Correct or delete it.");
            self.events.publish(object.object_ref(&()), Event::warning("Unreadable", message));
        }
        self.merge(origin, cache::version_of(&object), Some(object));
    }

    /// Puts one version of an object in the cache, and asks for a reconcile of each key that this affects.
    fn merge<K: Cached>(&self, origin: Origin, version: ObjectVersion, object: Option<K>) {
        self.merge_since(None, origin, version, object);
    }

    /// As [`Self::merge`], unless a list of the kind has begun since `sent`. Says whether the cache was given the object.
    fn merge_since<K: Cached>(
        &self,
        sent: Option<ListNumber>,
        origin: Origin,
        version: ObjectVersion,
        object: Option<K>,
    ) -> bool {
        if origin != Origin::Reply {
            let found = object.iter().flat_map(|object| objects::mistakes::of_keys(&K::kind(&()), object.meta()));
            let reference = || self.reference::<K>(&version.name, &version.uid);
            self.mistakes.set(&version.uid, mistakes::Mistake::Key, found.collect(), reference);
        }
        let mut cache = self.cache.write();
        if sent.is_some_and(|sent| sent != K::store(&mut cache).list_number()) && Safeguard::ReplySinceList.stands() {
            return false;
        }
        let affected = cache.merge(origin, version, object);
        // The cache is still locked, so that no reconcile sees a new Node without suspecting its VM.
        if let Some(node) = affected.new_node.filter(|_| self.leadership.is_leading()) {
            for key in cache.keys_on(&node) {
                self.states.note(&key, Input::SuspectDrift(node.clone()));
            }
        }
        drop(cache);
        affected.keys.into_iter().for_each(|key| self.states.enqueue(key));
        true
    }
}
