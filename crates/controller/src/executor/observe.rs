//! Reads one disk and some VMs for the planner.

use std::sync::Arc;

use diskmoor_core::{
    ops::{CloudObservation, CloudQuery, Freshness, ObservedVm, VmLookup},
    state::Input,
    urgency::Urgency,
    view::Key,
};
use diskmoor_types::{CloudError, DiskId};
use futures::future::join_all;
use tokio::sync::Notify;
use tracing::{Instrument, info_span};

use super::{Executor, deadline::SETTLE_TIMEOUT};
use crate::{cache::Listed, states::Cancellable};

impl Executor {
    /// Starts a read of the cloud, whose end brings a reconcile. For a disk that is `adopting`, a listing may answer at once
    /// instead, and then this gives true.
    pub(crate) fn read_cloud(self: &Arc<Self>, disk: &DiskId, query: CloudQuery, adopting: bool) -> bool {
        let (key, states) = (Key::Disk(disk.clone()), &self.cluster.states);
        let observation = match if adopting { self.consult_listing(disk, &query) } else { Listed::Unproven } {
            Listed::Proven(observation) => Some(observation),
            Listed::Later => None,
            Listed::Unproven => {
                let cancelled = states.cancellation(&key, Cancellable::CloudRead);
                tokio::spawn(
                    self.clone().run_read(disk.clone(), query, adopting, cancelled).instrument(info_span!("observe")),
                );
                return false;
            }
        };
        let is_answered = observation.is_some();
        states.note(&key, Input::CloudRead(observation));
        is_answered
    }

    async fn run_read(self: Arc<Self>, disk: DiskId, query: CloudQuery, adopting: bool, cancelled: Arc<Notify>) {
        let read = async {
            let _permit = if adopting { self.adoption_permits.acquire().await.ok() } else { None };
            // Boxed, so that the thousands that may wait for a permit stay small.
            Box::pin(self.observe(&disk, query)).await
        };
        let observation = tokio::select! {
            biased;
            observation = read => Some(observation.into()),
            () = cancelled.notified() => None,
        };
        let (key, states) = (Key::Disk(disk), &self.cluster.states);
        states.note(&key, Input::CloudRead(observation));
        // Behind every adoption, the observation would be too old for its reconcile.
        states.enqueue_within(key, Urgency::Background);
    }

    async fn observe(&self, disk: &DiskId, query: CloudQuery) -> CloudObservation {
        let vms = join_all(query.lookups.values().map(|lookup| self.deadline.read(self.observe_vm(lookup, &query))));
        let read_disk = self.deadline.read(self.cloud.disk(disk, query.priority));
        let (vms, disk) = match query.freshness {
            Freshness::Recent => tokio::join!(vms, read_disk),
            // The disk is read last, so that it reflects the update that was waited for.
            Freshness::Settled => (vms.await, read_disk.await),
        };
        let vms = query.lookups.keys().cloned().zip(vms).collect();
        CloudObservation { query, disk, vms }
    }

    async fn observe_vm(&self, lookup: &VmLookup, query: &CloudQuery) -> Result<ObservedVm, CloudError> {
        let id = match lookup {
            VmLookup::Known(id) => Some(id.clone()),
            VmLookup::ByNodeId(node_id) => self.cloud.find_vm(node_id, query.priority).await?,
            VmLookup::Nowhere => None,
        };
        let vm = match (&id, query.freshness) {
            (None, _) => None,
            _ if self.capabilities.attaches_by_publish() => None,
            (Some(id), Freshness::Recent) => self.vm_reads.recent(id, query.priority).await?,
            (Some(id), Freshness::Settled) => self.vm_reads.settled(id, query.priority, SETTLE_TIMEOUT).await?,
        };
        Ok(ObservedVm { id, vm })
    }
}
