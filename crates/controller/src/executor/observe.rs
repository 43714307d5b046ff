//! Reads one disk and some VMs for the planner.

use std::sync::Arc;

use diskmoor_core::{
    ops::{CloudObservation, CloudQuery, Freshness, ObservedVm, VmLookup},
    state::Input,
    urgency::Urgency,
    view::Key,
};
use diskmoor_types::{CloudError, DiskId, Priority};
use futures::future::join_all;
use tokio::sync::Notify;
use tracing::{Instrument, info_span};

use super::{Executor, bursts::Found, deadline::SETTLE_TIMEOUT};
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
            self.cluster.leadership.authority.wait_out_lapse().await;
            let listed = if adopting { Arc::default() } else { self.list_with_others(&disk, &query).await };
            // Boxed, so that the thousands that may wait for a permit stay small.
            Box::pin(self.observe(&disk, query, &listed)).await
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

    /// What lists show of the query's disk and VMs, if it is one of a burst. A fence never waits for others, and a settled
    /// read has an order to keep.
    async fn list_with_others(self: &Arc<Self>, disk: &DiskId, query: &CloudQuery) -> Arc<Found> {
        let priority = query.priority;
        let bursts = match (query.freshness, priority) {
            (Freshness::Settled, _) | (_, Priority::Fence) => return Arc::default(),
            (Freshness::Recent, Priority::Primary) => &self.primary_bursts,
            (Freshness::Recent, Priority::Background) => &self.background_bursts,
        };
        let unread = query.lookups.values().filter_map(|lookup| match lookup {
            VmLookup::Known(id) if !self.vm_reads.has_recent(id) => Some(id.clone()),
            _ => None,
        });
        let Some(ticket) = bursts.join(disk, unread.collect(), || self.cloud.fewest_to_list(disk, priority)) else {
            return Arc::default();
        };
        if ticket.is_first {
            // In a task of its own, since this read may be cancelled.
            let (executor, bursts) = (self.clone(), bursts.clone());
            let list = async move {
                let Some(gathering) = bursts.close(|| executor.cluster.states.queue.is_busy()).await else { return };
                let disks = Vec::from_iter(gathering.disks.iter().cloned());
                let vms = Vec::from_iter(gathering.vms.iter().cloned());
                executor.cluster.leadership.authority.wait_out_lapse().await;
                let (disks, vms) = executor.cloud.list_for_burst(&disks, &vms, priority).await;
                gathering.answer(disks, vms);
            };
            tokio::spawn(list.instrument(info_span!(parent: None, "burst")));
        }
        ticket.found().await
    }

    async fn observe(&self, disk: &DiskId, query: CloudQuery, listed: &Found) -> CloudObservation {
        let read_vm = |lookup| self.deadline.read(self.observe_vm(lookup, &query, listed));
        let vms = join_all(query.lookups.values().map(read_vm));
        let read_disk = async {
            match listed.disks.get(disk) {
                Some(found) => Ok(Some(found.clone())),
                None => self.deadline.read(self.cloud.disk(disk, query.priority)).await,
            }
        };
        let (vms, disk) = match query.freshness {
            Freshness::Recent => tokio::join!(vms, read_disk),
            // The disk is read last, so that it reflects the update that was waited for.
            Freshness::Settled => (vms.await, read_disk.await),
        };
        let vms = query.lookups.keys().cloned().zip(vms).collect();
        CloudObservation { query, disk, vms }
    }

    async fn observe_vm(
        &self,
        lookup: &VmLookup,
        query: &CloudQuery,
        listed: &Found,
    ) -> Result<ObservedVm, CloudError> {
        let id = match lookup {
            VmLookup::Known(id) => Some(id.clone()),
            VmLookup::ByNodeId(node_id) => self.cloud.find_vm(node_id, query.priority).await?,
            VmLookup::Nowhere => None,
        };
        let vm = match (&id, query.freshness) {
            (None, _) => None,
            _ if self.capabilities.attaches_by_publish() => None,
            (Some(id), Freshness::Recent) if listed.vms.contains_key(id) => listed.vms.get(id).cloned(),
            (Some(id), Freshness::Recent) => self.vm_reads.recent(id, query.priority).await?,
            (Some(id), Freshness::Settled) => self.vm_reads.settled(id, query.priority, SETTLE_TIMEOUT).await?,
        };
        Ok(ObservedVm { id, vm })
    }
}
