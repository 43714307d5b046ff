//! The claims and VolumeSnapshots that other claims are filled from.

use diskmoor_core::{
    copy::{DataSource, Found},
    order::Original,
    view::Subject,
};

use super::Cache;

impl Cache {
    pub(super) fn find(&self, source: &DataSource) -> Option<Found> {
        match source {
            DataSource::Claim(key) => {
                let claim = self.claims.store.get(key)?.bound.as_ref()?.open();
                Found::claim(claim.clone(), self.pvs.store.open(&claim.pv)?)
            }
            DataSource::Snapshot(key) => {
                let request = self.snapshots.get(key)?;
                Found::snapshot(request.clone(), self.contents.store.get(&request.content)?.clone())
            }
        }
    }

    pub(super) fn unused(&self, source: &DataSource) -> Option<Found> {
        let is_copied = |found: &Found| self.copied_from.values().any(|original| found.is(original));
        self.find(source).filter(|found| self.claims_by_source.get(source).is_empty() && !is_copied(found))
    }

    /// Notes what an AzVolume's disk is being made from. Returns the data sources that this lets go.
    pub(super) fn note_copy(&mut self, volume: &str, original: Option<Original>) -> Vec<Subject> {
        match original {
            Some(original) => drop(self.copied_from.insert(volume.into(), original)),
            None if self.copied_from.remove(volume).is_some() => return self.idle_guards().collect(),
            None => {}
        }
        Vec::new()
    }

    /// The subject that takes the finalizer off a source that no claim needs any more.
    pub(super) fn idle_guard(&self, source: DataSource) -> Option<Subject> {
        self.unused(&source).filter(Found::is_guarded).map(|_| Subject::Source(source))
    }

    pub(super) fn idle_guards(&self) -> impl Iterator<Item = Subject> {
        let claims = self.claims.store.iter().map(|(key, _)| DataSource::Claim(key.into()));
        let snapshots = self.snapshots.iter().map(|(key, _)| DataSource::Snapshot(key.into()));
        claims.chain(snapshots).filter_map(|source| self.idle_guard(source))
    }

    /// The subjects that a change to `source` matters to.
    pub(super) fn concerned_with(&self, source: DataSource) -> Vec<Subject> {
        let orders = self.claims_by_source.get(&source).iter().filter_map(|key| self.claims.subject_of(key));
        orders.cloned().chain(self.idle_guard(source)).collect()
    }
}
