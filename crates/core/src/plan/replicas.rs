//! Keeps the replicas that were asked for, and lets go of those that we placed and nothing wants.
//!
//! A disk has one cloud operation at a time, so replicas are rearranged only while the Primary is settled. At any
//! other time one goes only if it has to.

use std::{collections::BTreeSet, time::Duration};

use diskmoor_api::{Replicas, Role, State, keys};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Flow, Planner, Stop, intent::Intent, objects};
use crate::{
    cloud::Priority,
    ids::DiskId,
    placement::{Misfit, Placer},
    pod::{MAX_PEER_TERMS, MAX_PEERS, Peers, Pod},
    sighting::Depth,
    step::{Change, Kind, Step},
    view::{Meta, Origin, Policy, Record, View},
    wait::{NO_ROLES, Reason},
    wishes::{self, Request},
};

const IDLE: Duration = Duration::from_secs(300);
/// How long a disk that has to be detached for a change must be idle first. A pod that is only moving takes less.
const STOPPED: Duration = Duration::from_secs(5);
const AVOIDANCE: Duration = Duration::from_secs(600);
const ATTEMPTS: u32 = 3;
/// How many unknown nodes an event names.
const SHOWN_NODES: usize = 5;
/// A slot that comes free on some node causes no event for this disk.
const SHORTFALL_POLL: Duration = Duration::from_secs(15);
/// Nor does the move of a pod that ours has an affinity to.
const PEERS_LIFE: Duration = Duration::from_secs(60);
const PEERS_POLL: Duration = Duration::from_secs(300);

/// Whether a Primary whose pod has gone should stay attached, as a replica.
pub(super) fn keeps_warm(view: &View, policy: &Policy) -> bool {
    let shared = view.replicas().and_then(|replicas| replicas.max_shares).is_some_and(|shares| shares > 1);
    shared
        && !view.handing_back
        && obstacle(view, policy).is_none()
        && wishes::replicas(view).is_ok_and(|request| request.is_some_and(|request| request.count(None) > 0))
}

fn obstacle(view: &View, policy: &Policy) -> Option<String> {
    if !policy.can.roles {
        return Some(format!("{NO_ROLES}; remove the request"));
    }
    if view.is_multi_node() {
        return Some("every node may write to a multi-node volume, so it needs none; remove the request".into());
    }
    view.sources().find_map(|source| policy.rules.sharing_obstacle(&source.attributes))
}

/// The replicas that we placed, on their way to being kept or released.
struct Tally<'a> {
    status: Replicas,
    kept: Vec<&'a Record>,
}

impl<'a> Planner<'a> {
    /// Returns what the AzVolume should say.
    pub(super) fn plan_replicas(&mut self, disk: &DiskId) -> Option<Replicas> {
        let view = self.view;
        if view.handing_back {
            // Also those that were made by hand.
            let kept =
                self.records_where(|it, intent| intent == Intent::Keep(Role::Replica) && !self.is_claimed(&it.node));
            self.release_replicas(&mut Tally { status: Replicas::default(), kept }, |_| true);
            return None;
        }
        let failover = wishes::failover(view).and_then(|wanted| match wanted && !self.policy.can.roles {
            true => Err(format!("{NO_ROLES}, so its node cannot be fenced; remove {}", keys::FAILOVER)),
            false => Ok(()),
        });
        if let Err(cause) = failover {
            self.tell_owner("InvalidFailoverRequest", format!("Failover is off: {cause}."));
        }
        let request = wishes::replicas(view);
        let standby = self.records_where(|_, intent| intent == Intent::Keep(Role::Replica));
        let mut kept = standby.clone();
        kept.retain(|record| self.is_spare(record));
        if request == Ok(None) && kept.is_empty() {
            return None;
        }
        self.announce_replicas();
        let mut tally = Tally { status: view.replicas().cloned().unwrap_or_default(), kept };
        tally.status.avoided.retain(|_, until| until.0 > self.now);
        if let Some(Ok(Some(seen))) = view.sighting.as_ref().map(|sighting| &sighting.disk) {
            tally.status.max_shares = Some(seen.max_shares);
        }
        tally.status.ready = standby.iter().filter(|it| it.status.usable_as() == Some(Role::Replica)).count() as u32;

        let primaries = self.records_where(|_, intent| intent.role() == Some(Role::Primary));
        let primary = primaries.iter().find(|record| record.status.usable_as() == Some(Role::Primary));
        let primary = primary.map(|record| record.node.as_str());
        let request = self.vet(request, primary, &mut tally.status);
        self.shed(&mut tally, !primaries.is_empty());
        match primary.zip(request.filter(|_| self.may_place())) {
            Some((primary, request)) => {
                let by_hand = standby.iter().filter(|record| record.origin != Origin::Replica).count();
                let _ = self.arrange(disk, &mut tally, &request, primary, by_hand);
            }
            None if primary.is_none() => tally.status.pod = None,
            None => {}
        }
        Some(tally.status)
    }

    fn records_where(&self, holds: impl Fn(&Record, Intent) -> bool) -> Vec<&'a Record> {
        self.view.records.iter().map(AsRef::as_ref).filter(|record| holds(record, self.intent(record))).collect()
    }

    fn may_place(&self) -> bool {
        self.condemned().is_none()
            && !self.is_deletion_called()
            && self.view.volumes.first().is_some_and(|volume| !volume.meta.deleting)
    }

    /// Sets the number wanted, and returns the request if replicas can be placed by it. One that cannot be read
    /// changes nothing: a slip of the finger should not cost the replicas that exist.
    fn vet(
        &mut self,
        request: Result<Option<Request>, String>,
        primary: Option<&str>,
        status: &mut Replicas,
    ) -> Option<Request> {
        let refuse = |planner: &mut Self, what: &str, cause: String| {
            planner.tell_owner("InvalidReplicaRequest", format!("{what}: {cause}."));
        };
        let request = request.map_err(|cause| refuse(self, "The replicas stay as they are", cause)).ok()?;
        status.wanted = request.as_ref().map_or(0, |request| request.count(primary));
        let request = request.filter(|request| request.count(None) > 0)?;
        if let Some(cause) = obstacle(self.view, self.policy) {
            status.wanted = 0;
            refuse(self, "The volume cannot have replicas", cause);
            return None;
        }
        if let Some(shares) = status.max_shares.filter(|shares| status.wanted >= *shares) {
            let cause = format!(
                "the disk has maxShares {shares}, which leaves room for {}; ask for fewer, or {}",
                shares.saturating_sub(1),
                self.policy.can.more_shares
            );
            refuse(self, &format!("The volume cannot have {} replicas", status.wanted), cause);
        }
        let unknown = request.nodes.iter().flatten().filter(|node| !self.view.sites.contains_key(node.as_str()));
        let unknown: Vec<String> = unknown.take(SHOWN_NODES).map(|node| format!("{node:?}")).collect();
        if !unknown.is_empty() {
            let cause = format!("the cluster has no Node {}; correct {}", unknown.join(" or "), keys::REPLICA_NODES);
            refuse(self, "Some replicas cannot be placed", cause);
        }
        Some(request)
    }

    /// Releases the replicas that have to go, whatever the Primary is doing.
    fn shed(&mut self, tally: &mut Tally<'a>, awaited: bool) {
        let view = self.view;
        let in_use = awaited
            || view.attachments.iter().any(|attachment| !attachment.meta.deleting)
            || view.records.iter().any(|record| record.acting() == Some(Role::Primary));
        let deadline = tally.status.idle_deadline.take().unwrap_or_else(|| self.stamp_after(IDLE));
        tally.status.idle_deadline = (!in_use && !tally.kept.is_empty()).then_some(deadline);
        let stopped = view.pods.is_empty() && view.records.iter().all(|record| record.status.fence.is_none());
        let early = if stopped && self.needs_detach() { IDLE - STOPPED } else { Duration::ZERO };
        let deadline = tally
            .status
            .idle_deadline
            .as_ref()
            .map(|Time(deadline)| deadline.saturating_sub(early).unwrap_or(*deadline));
        let idle = deadline.is_some_and(|deadline| deadline <= self.now);
        if let Some(deadline) = deadline.filter(|_| !idle) {
            self.wake_at(deadline);
        }
        if idle || tally.status.wanted == 0 && !self.keeps_warm || !self.may_place() {
            return self.release_replicas(tally, |_| true);
        }

        let is_evicted =
            |it: &Record| view.sites.get(it.node.as_str()).is_some_and(|site| site.evicted.contains(&it.meta.uid));
        for record in tally.kept.clone().into_iter().filter(|record| is_evicted(record) || has_failed(record)) {
            tally.status.avoided.insert(record.node.clone(), self.stamp_after(AVOIDANCE));
            if is_evicted(record) {
                let message =
                    format!("The replica on node {} is released, because a Primary needs its slot.", record.node);
                self.tell_owner("ReplicaEvicted", message);
            }
            self.release_replicas(tally, |other| other.node == record.node);
        }
        self.release_replicas(tally, |record| !view.sites.contains_key(record.node.as_str()));

        // A Primary on its way counts even before it has a record.
        let others = self.records_where(|record, intent| {
            !matches!(intent, Intent::Idle | Intent::Leave) && record.is_staying() && !self.is_spare(record)
        });
        let taken = others.len().max(usize::from(awaited));
        let room = tally.status.max_shares.map_or(usize::MAX, |shares| (shares as usize).saturating_sub(taken));
        let usable = |record: &Record| {
            view.sites.get(record.node.as_str()).is_some_and(|it| it.standing.ready && !it.standing.cordoned)
        };
        let was_primary = |record: &Record| record.status.detail.as_ref().is_some_and(|it| it.previous_role.is_some());
        tally
            .kept
            .sort_by_key(|record| (record.acting().is_none(), !usable(record), was_primary(record), &record.node));
        for record in tally.kept.iter().skip(room) {
            let message = format!("The replica on node {} is released, because its share is needed.", record.node);
            self.tell_owner("ReplicaEvicted", message);
        }
        self.release_beyond(tally, room);
    }

    /// A replica that we placed, and that we may therefore release.
    pub(super) fn is_spare(&self, record: &Record) -> bool {
        record.origin == Origin::Replica
            && self.intent(record) == Intent::Keep(Role::Replica)
            && !self.is_claimed(&record.node)
    }

    fn arrange(
        &mut self,
        disk: &DiskId,
        tally: &mut Tally<'a>,
        request: &Request,
        primary: &'a str,
        by_hand: usize,
    ) -> Flow {
        let view = self.view;
        let Some(shares) = tally.status.max_shares else {
            self.wake_at(self.after(SHORTFALL_POLL));
            return self.look(primary, Depth::Glance, Priority::Primary).map(drop);
        };
        let pod = view.pods.iter().find(|pod| pod.node == primary && !pod.meta.deleting).map(AsRef::as_ref);
        // Once the pod is leaving, so is the Primary.
        if pod.is_none() && (tally.status.pod.is_some() || view.pods.iter().any(|pod| pod.node == primary)) {
            return Ok(());
        }
        tally.status.pod = pod.map(|pod| pod.meta.name.clone());
        let target = (tally.status.wanted.min(shares.saturating_sub(1)) as usize).saturating_sub(by_hand);
        if target == 0 {
            self.release_beyond(tally, 0);
            return Ok(());
        }
        let peers = self.peers(pod)?;
        let placer = Placer::new(view, request, primary, pod, peers);

        let mut barred: BTreeSet<Misfit> = BTreeSet::new();
        let mut candidates: BTreeSet<&str> = BTreeSet::new();
        for (name, site) in
            view.sites.iter().filter(|(name, _)| view.record_on(name).is_none() && !self.is_claimed(name))
        {
            match placer.bar(name, site).or(tally.status.avoided.contains_key(&**name).then_some(Misfit::Avoided)) {
                Some(misfit) => _ = barred.insert(misfit),
                None => _ = candidates.insert(name),
            }
        }

        let misfit = |record: &Record| placer.misfit(&record.node, view.sites.get(record.node.as_str())?);
        self.release_replicas(tally, |record| misfit(record).is_some_and(Misfit::lasts));
        tally.kept.sort_by_key(|record| (misfit(record).is_some(), placer.leader_is_on(&record.node) == Some(false)));
        self.release_beyond(tally, target);
        // One that could be better placed goes only if there is such a place, beyond those that a shortfall needs.
        let missing = target - tally.kept.len();
        let beside_leader = candidates.iter().filter(|name| placer.leader_is_on(name) == Some(true)).count();
        if let Some(last) = tally.kept.last().copied() {
            let astray = placer.leader_is_on(&last.node) == Some(false) && beside_leader > missing;
            let replaceable = misfit(last).is_some() && candidates.len() > missing;
            self.release_replicas(tally, |record| record.node == last.node && (astray || replaceable));
        }

        let present =
            view.records.iter().filter(|it| it.state() != Some(State::Detached) && self.intent(it) != Intent::Idle);
        let free_shares = (shares as usize).saturating_sub(present.count());
        let staying = view.records.iter().filter(|record| record.is_staying());
        let mut taken: Vec<&str> = staying.map(|record| record.node.as_str()).collect();
        if candidates.len() < missing {
            self.report_shortfall(tally.status.wanted, missing - candidates.len(), &barred);
        }
        for _ in 0..missing.min(free_shares) {
            let Some(node) = placer.best(&candidates, &taken) else { break };
            let context = view.record_on(primary).map(|record| record.context.clone()).unwrap_or_default();
            self.push(objects::replica_record(&self.policy.driver, disk, self.handle(disk), node, context));
            candidates.remove(node);
            taken.push(node);
        }
        Ok(())
    }

    fn peers(&mut self, pod: Option<&'a Pod>) -> Flow<Option<&'a Peers>> {
        let Some(pod) = pod.filter(|pod| pod.too_many_peer_terms || !pod.peer_terms.is_empty()) else {
            return Ok(None);
        };
        let excess = if pod.too_many_peer_terms {
            format!("has more than {MAX_PEER_TERMS} terms, or a term with more than {MAX_PEER_TERMS} namespaces")
        } else {
            self.wake_at(self.after(PEERS_POLL));
            let known = self.view.peers.as_ref().filter(|peers| peers.pod == pod.meta.uid);
            let recent = known.filter(|peers| self.since(peers.read_at) < PEERS_LIFE);
            if recent.is_none() {
                self.plan.find_peers = Some(pod.clone().into());
            }
            if !known.is_some_and(|peers| peers.too_many) {
                return recent.map(Some).ok_or(Stop::Later);
            }
            format!("selects more than {MAX_PEERS} pods")
        };
        let message = format!(
            "No replica is placed: the required affinity of pod {} to other pods {excess}. Narrow it, or make it preferred.",
            pod.meta.name
        );
        self.tell_owner("InvalidReplicaRequest", message);
        Err(Stop::Later)
    }

    fn report_shortfall(&mut self, wanted: u32, short: usize, barred: &BTreeSet<Misfit>) {
        self.wake_at(self.after(SHORTFALL_POLL));
        // Without counts, or every node that joins would make a new event.
        let causes: Vec<String> = barred.iter().map(Misfit::to_string).collect();
        let causes = match causes.is_empty() {
            true => "There is no other node".into(),
            false => format!("The other nodes are {}", causes.join(", or ")),
        };
        let message = format!(
            "No node can take {short} of the {wanted} replicas wanted, so a move may need a full attach. {causes}. Add a \
             node, or ask for fewer."
        );
        self.tell_owner("ReplicaShortfall", message);
    }

    fn release_replicas(&mut self, tally: &mut Tally<'a>, goes: impl Fn(&Record) -> bool) {
        for record in tally.kept.extract_if(.., |record| goes(record)).collect::<Vec<_>>() {
            // It takes the place of any other step for the record, such as starting its attach.
            self.plan.steps.retain(|step| step.target() != (Kind::Record, &record.meta.name));
            self.change(Kind::Record, &record.meta, Change::Delete, None);
        }
    }

    fn release_beyond(&mut self, tally: &mut Tally<'a>, count: usize) {
        let surplus: Vec<&String> = tally.kept.iter().skip(count).map(|record| &record.node).collect();
        self.release_replicas(tally, |record| surplus.contains(&&record.node));
    }

    /// The upstream events, for the attaches of replicas that this plan brings to an end.
    fn announce_replicas(&mut self) {
        let mut news = Vec::new();
        for record in self
            .records_where(|it, intent| it.state() == Some(State::Attaching) && intent == Intent::Keep(Role::Replica))
        {
            let stored = self.plan.steps.iter().find_map(|step| match step {
                Step::Change { meta, change: Change::RecordStatus(status, _), .. } if meta.uid == record.meta.uid => {
                    Some(status)
                }
                _ => None,
            });
            let what = format!("The replica of volume {} on node {}", record.volume_name, record.node);
            news.extend(stored.and_then(|status| match (status.state()?, &status.error) {
                (State::Attached, _) => Some((false, "ReplicaAttachmentSucceeded", format!("{what} is attached."))),
                (State::AttachmentFailed, Some(error)) => {
                    Some((true, "ReplicaAttachmentFailed", format!("{what} failed to attach: {}", error.message)))
                }
                _ => None,
            }));
        }
        for (warning, reason, message) in news {
            self.view.pods.iter().for_each(|pod| self.remark(Kind::Pod, &pod.meta, warning, reason, message.clone()));
        }
    }

    /// Warns on the claim, or on whichever object is nearest to being one.
    fn tell_owner(&mut self, reason: &'static str, message: String) {
        let view = self.view;
        let claim =
            view.claim().map(|it| (Kind::Claim, Meta { name: it.key(), uid: it.uid.clone(), ..Meta::default() }));
        let pv = || view.pvs.first().map(|pv| (Kind::Pv, pv.meta.clone()));
        if let Some((kind, meta)) =
            claim.or_else(pv).or_else(|| Some((Kind::Volume, view.volumes.first()?.meta.clone())))
        {
            self.remark(kind, &meta, true, reason, message);
        }
    }
}

fn has_failed(record: &Record) -> bool {
    let blocked = record.status.condition(keys::BLOCKED_CONDITION).and_then(|blocked| Reason::named(&blocked.reason));
    matches!(blocked, Some(Reason::VmNotFound | Reason::VmReplaced | Reason::DuplicateNode))
        || record.status.retry.as_ref().is_some_and(|retry| retry.failures >= ATTEMPTS)
}
