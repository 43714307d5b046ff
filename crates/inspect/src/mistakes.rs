//! Collects the keys, values and records that were meant for diskmoor, and that it never reads.

use std::collections::BTreeMap;

use diskmoor_core::{
    objects::{mistakes, option_annotations},
    view::options::{self, OptionError},
};
use k8s_openapi::{
    api::apps::v1::{DaemonSet, Deployment, StatefulSet},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{Resource, core::PartialObjectMeta};
use parking_lot::Mutex;

use crate::cluster::{Cluster, Failure, Query};

/// For each correction, the first object that needs it and how many do.
#[derive(Default)]
pub(crate) struct Mistakes(Mutex<BTreeMap<String, (String, usize)>>);

impl Mistakes {
    pub(crate) fn check_keys<K: Resource<DynamicType = ()>>(&self, object: &K) {
        for message in mistakes::of_keys(&K::kind(&()), object.meta()) {
            self.add::<K>(object.meta(), message);
        }
        let annotations = option_annotations(object.meta());
        for OptionError { key, fault, .. } in options::errors_of_object(&K::kind(&()), "", &annotations) {
            self.add::<K>(object.meta(), format!("The annotation {key} {fault}; {}.", fault.remedy()));
        }
    }

    /// Checks that the controller of `driver`, which reads `namespace`, sees a record or an AzVolume that no controller has
    /// taken on. Without a driver's label, one counts as meant for it if it is in that namespace.
    pub(crate) fn check_place<K: Resource<DynamicType = ()>>(&self, object: &K, driver: &str, namespace: &str) {
        let is_there = object.meta().namespace.as_deref() == Some(namespace);
        if let Some(message) = mistakes::of_place(object.meta(), driver, namespace, is_there) {
            self.add::<K>(object.meta(), message);
        }
    }

    fn add<K: Resource<DynamicType = ()>>(&self, object: &ObjectMeta, message: String) {
        let name = [&object.namespace, &object.name].into_iter().flatten().cloned().collect::<Vec<_>>().join("/");
        self.0.lock().entry(message).or_insert((format!("{} {name}", K::kind(&())), 0)).1 += 1;
    }

    /// Checks the keys of every object of a kind that the caller may list.
    pub(crate) async fn check_kind<K: Resource<DynamicType = ()>>(&self, cluster: &Cluster) -> Result<(), Failure> {
        match cluster.visit(Query::default(), |object: PartialObjectMeta<K>| self.check_keys(&object)).await {
            Ok(_) | Err(Failure::Forbidden(_) | Failure::NotFound(_)) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    /// Checks the kinds on which an option is most often set in vain. The controller does not watch them.
    pub(crate) async fn check_workloads(&self, cluster: &Cluster) -> Result<(), Failure> {
        let (sets, deployments) = (self.check_kind::<StatefulSet>(cluster), self.check_kind::<Deployment>(cluster));
        futures::try_join!(sets, deployments, self.check_kind::<DaemonSet>(cluster)).map(drop)
    }

    /// One sentence or two for each correction.
    pub(crate) fn into_lines(self) -> Vec<String> {
        let line = |(message, (first, objects)): (String, (String, usize))| match objects {
            1 => format!("{first}: {message}"),
            _ => format!("{first}, and {} more: {message}", objects - 1),
        };
        self.0.into_inner().into_iter().map(line).collect()
    }
}
