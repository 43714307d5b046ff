//! Counts the cache's objects as they change, so that a scrape has to look at none of them.

use std::{collections::BTreeMap, fmt::Debug, ops::RangeInclusive};

use diskmoor_api::{Failover, Role, State, keys};
use diskmoor_core::objects::{AzAttachment, AzVolume, VolumeAttachment, VolumeState, Wait};
use jiff::Timestamp;

use super::Cache;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Count {
    Records(Option<State>),
    Volumes(VolumeState),
    /// The VolumeAttachments that are not attached yet.
    Attaching,
    /// The records that a pod waits for in direct mode.
    AwaitedDirectly,
    Attached,
    Detaching,
    /// The objects whose [`Wait`] has this reason.
    Blocked(&'static str),
    ReplicasWanted,
    ReplicasMissing,
    UnconfirmedFences,
    IoFaults,
}

/// The count of each kind of object. Where age matters, a count is split by the second since which it has held.
#[derive(Default)]
pub(crate) struct ObjectCounts(BTreeMap<(Count, Timestamp), i64>);

type Contribution = (Count, Timestamp, u32);

pub(super) trait Counted {
    fn contributions(&self) -> impl Iterator<Item = Contribution>;
}

impl ObjectCounts {
    pub(super) fn replace<T: Counted>(&mut self, old: Option<&T>, new: Option<&T>) {
        for (object, sign) in [(old, -1), (new, 1)] {
            for (count, since, amount) in object.into_iter().flat_map(T::contributions).filter(|amount| amount.2 > 0) {
                let sum = self.0.entry((count, since)).or_default();
                *sum += sign * i64::from(amount);
                if *sum == 0 {
                    self.0.remove(&(count, since));
                }
            }
        }
    }

    pub(crate) fn sum(&self, count: Count) -> i64 {
        self.0.range(every_age(count)).map(|(_, sum)| sum).sum()
    }

    pub(crate) fn oldest(&self, count: Count) -> Option<Timestamp> {
        self.0.range(every_age(count)).next().map(|((_, since), _)| *since)
    }
}

fn every_age(count: Count) -> RangeInclusive<(Count, Timestamp)> {
    (count, Timestamp::MIN)..=(count, Timestamp::MAX)
}

fn ageless(count: Count, amount: impl Into<u32>) -> Contribution {
    (count, Timestamp::UNIX_EPOCH, amount.into())
}

fn blocked(wait: Wait) -> Contribution {
    (Count::Blocked(wait.reason.name()), wait.since, 1)
}

impl Counted for AzAttachment {
    fn contributions(&self) -> impl Iterator<Item = Contribution> {
        let own = [
            ageless(Count::Records(self.state()), true),
            ageless(Count::UnconfirmedFences, self.status.fence.is_some() && !self.is_cut_off()),
            ageless(Count::IoFaults, self.status.condition(keys::IO_FAULT_CONDITION).is_some()),
        ];
        let is_awaited =
            self.role == Role::Primary && self.effective_role() != Some(Role::Primary) && self.is_staying();
        let awaited = self.direct_since().filter(|_| is_awaited).map(|since| (Count::AwaitedDirectly, since, 1));
        own.into_iter().chain(awaited).chain(Wait::of_record(&self.status).map(blocked))
    }
}

impl Counted for AzVolume {
    fn contributions(&self) -> impl Iterator<Item = Contribution> {
        let replicas = self.status.as_ref().and_then(|status| status.replicas.as_ref());
        let (wanted, ready) = replicas.map_or((0, 0), |replicas| (replicas.wanted, replicas.ready));
        let own = [
            ageless(Count::Volumes(self.state()), true),
            ageless(Count::ReplicasWanted, wanted),
            ageless(Count::ReplicasMissing, wanted.saturating_sub(ready)),
        ];
        own.into_iter().chain(self.status.as_ref().and_then(Wait::of_volume).map(blocked))
    }
}

impl Counted for VolumeAttachment {
    fn contributions(&self) -> impl Iterator<Item = Contribution> {
        std::iter::once(match (self.meta.deleting, self.attached) {
            (true, _) => ageless(Count::Detaching, true),
            (false, true) => ageless(Count::Attached, true),
            (false, false) => (Count::Attaching, self.meta.created, 1),
        })
    }
}

impl Cache {
    pub(crate) fn counts(&self) -> &ObjectCounts {
        &self.counts
    }

    /// How many Nodes have our driver's taint. Another driver's controller counts those that it has fenced.
    pub(crate) fn fenced_nodes(&self) -> usize {
        let taints = self.nodes.iter().flat_map(|(_, node)| &node.scheduling.taints);
        taints.filter(|taint| taint.key == keys::FENCED_TAINT && taint.value.as_ref() == Some(&self.driver)).count()
    }

    /// The AzVolume's latest failover.
    pub(crate) fn last_failover_of(&self, volume: &str) -> Option<Failover> {
        self.volumes.store.open(volume)?.status.as_ref()?.failovers.last().cloned()
    }

    pub(crate) fn state_of(&self, record: &str) -> Option<State> {
        self.records.store.open(record)?.state()
    }
}
