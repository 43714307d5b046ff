//! The CSIDriver, of which only one thing is kept: whether it has `attachRequired: false`, which is direct mode.

use std::sync::Arc;

use diskmoor_core::{objects::Pod, view::Key};
use k8s_openapi::api::storage::v1::CSIDriver;
use kube::{Api, Client};

use super::{
    Cache,
    kinds::{Affected, Cached},
    store::{Change, Store},
};

/// The store has this under the driver's name while the cluster is in direct mode.
pub(crate) struct DirectMode;

impl Cache {
    pub(super) fn is_direct(&self) -> bool {
        self.direct_mode.get(&self.driver).is_some()
    }

    /// The pods that have the volume of `key`, if the cluster is in direct mode.
    pub(super) fn direct_pods(&self, key: &Key) -> Vec<Arc<Pod>> {
        let pvs = if self.is_direct() { self.pvs.open(key) } else { Vec::new() };
        let claims = pvs.iter().filter(|pv| !pv.released).filter_map(|pv| pv.claim.as_ref());
        claims.flat_map(|claim| self.pods_named(self.pods_by_claim.get(&claim.key()))).collect()
    }
}

impl Cached for CSIDriver {
    type Trimmed = DirectMode;
    const OPTIONAL: bool = true;

    fn api(client: Client, _: &str) -> Api<Self> {
        Api::all(client)
    }

    fn trim(self, cache: &Cache) -> Option<DirectMode> {
        let is_ours = self.metadata.name.as_ref() == Some(&cache.driver);
        (is_ours && self.spec.attach_required == Some(false)).then_some(DirectMode)
    }

    fn store(cache: &mut Cache) -> &mut Store<DirectMode> {
        &mut cache.direct_mode
    }

    fn reindex(cache: &mut Cache, _: &str, (old, new): Change<DirectMode>) -> Affected {
        if old.is_some() == new.is_some() { Affected::default() } else { Vec::from_iter(cache.keys()).into() }
    }
}
