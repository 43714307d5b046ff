//! The finalizer that keeps a claim or a VolumeSnapshot while another claim is filled from it.

use super::{
    builder::{Flow, PlanBuilder},
    now::Now,
};
use crate::{
    config::Config,
    plan::{MetadataPatch, Plan},
    view::{ResolvedDataSource, Round},
};

/// Passes once the data source cannot be deleted, or if it is too late for that.
pub(super) fn protect(out: &mut PlanBuilder<'_>, source: Option<&ResolvedDataSource>) -> Flow {
    match source.map(ResolvedDataSource::protection) {
        Some((kind, meta, finalizer)) if !meta.deleting => {
            out.ensure(kind, meta, MetadataPatch::adding_finalizer(meta, finalizer))
        }
        _ => Ok(()),
    }
}

/// Takes the finalizer off a data source that no claim needs any more.
pub(super) fn plan(unused: Option<&ResolvedDataSource>, config: &Config, now: Now) -> Plan {
    let round = Round::default();
    let mut out = PlanBuilder::new(&round, now);
    if let Some((kind, meta, finalizer)) =
        unused.filter(|_| config.sidecars.provisioner).map(ResolvedDataSource::protection)
    {
        out.remove_finalizer(kind, meta, finalizer);
    }
    out.finish_without_read()
}
