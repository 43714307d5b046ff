//! The claims and VolumeSnapshots that other claims are filled from.

use diskmoor_core::{
    objects::DataSource,
    view::{Key, ResolvedDataSource},
};
use diskmoor_types::ContentSource;

use super::Cache;

impl Cache {
    pub(super) fn resolve(&self, source: &DataSource) -> Option<ResolvedDataSource> {
        match source {
            DataSource::Claim(full_name) => {
                let claim = self.claims.store.get(full_name)?.bound.as_ref()?.open();
                ResolvedDataSource::claim(claim.clone(), self.pvs.store.open(&claim.pv)?)
            }
            DataSource::Snapshot(full_name) => {
                let snapshot = self.snapshots.get(full_name)?;
                ResolvedDataSource::snapshot(snapshot.clone(), self.contents.store.get(&snapshot.content)?.clone())
            }
        }
    }

    pub(super) fn unused(&self, source: &DataSource) -> Option<ResolvedDataSource> {
        let is_copied =
            |found: &ResolvedDataSource| self.copied_from.values().any(|content_source| found.is(content_source));
        self.resolve(source).filter(|found| self.claims_by_source.get(source).is_empty() && !is_copied(found))
    }

    /// Notes what an AzVolume's disk is being made from. Gives the keys of the data sources that this frees.
    pub(super) fn note_copy(&mut self, volume: &str, content_source: Option<ContentSource>) -> Vec<Key> {
        if let Some(content_source) = content_source {
            self.copied_from.insert(volume.into(), content_source);
        } else if self.copied_from.remove(volume).is_some() {
            return self.idle_protections().collect();
        }
        Vec::new()
    }

    /// The key that takes the finalizer off a data source which no claim needs any more.
    pub(super) fn idle_protection(&self, source: DataSource) -> Option<Key> {
        self.unused(&source).filter(ResolvedDataSource::is_protected).map(|_| Key::DataSource(source))
    }

    pub(super) fn idle_protections(&self) -> impl Iterator<Item = Key> {
        let claims = self.claims.store.iter().map(|(full_name, _)| DataSource::Claim(full_name.into()));
        let snapshots = self.snapshots.iter().map(|(full_name, _)| DataSource::Snapshot(full_name.into()));
        claims.chain(snapshots).filter_map(|source| self.idle_protection(source))
    }

    /// The keys that a change to `source` affects.
    pub(super) fn concerned_with(&self, source: DataSource) -> Vec<Key> {
        let provisionings =
            self.claims_by_source.get(&source).iter().filter_map(|full_name| self.claims.key_of(full_name));
        provisionings.cloned().chain(self.idle_protection(source)).collect()
    }
}
