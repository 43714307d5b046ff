//! Keeps the replicas that were asked for, and lets go of those that we placed and nothing wants.
//!
//! A disk has one cloud operation at a time, so replicas are rearranged only while the Primary is settled. At any
//! other time one goes only if it has to.

mod arrange;
mod replica_set;
mod shed;

use diskmoor_api::{Replicas, Role, State, keys};
use diskmoor_types::NodeName;

use self::replica_set::{ReplicaSet, records_where};
use super::{
    disk_plan::DiskPlan,
    rules::{DesiredState, DiskFacts},
};
use crate::{
    objects::{Kind, RecordOrigin},
    plan::Event,
    reason,
    view::options::{self, OptionError, ReplicaRequest},
};

/// How many unknown nodes an event names.
const SHOWN_NODES: usize = 5;

/// Gives what the AzVolume should say of the replicas.
pub(super) fn plan(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) -> Option<Replicas> {
    if disk.round.handing_back {
        // The replicas that were made by hand go too.
        let kept =
            records_where(disk, |it, desired| desired == DesiredState::REPLICA && !disk.is_required_on(&it.node));
        ReplicaSet { status: Replicas::default(), kept }.release(out, |_| true);
        return None;
    }
    explain_failover_option(disk, out);
    let request = options::replicas(disk);
    let all = records_where(disk, |_, desired| desired == DesiredState::REPLICA);
    let kept = Vec::from_iter(all.iter().copied().filter(|record| disk.is_spare(record)));
    if request == Ok(None) && kept.is_empty() {
        return None;
    }
    emit_results(disk, out);
    let mut set = ReplicaSet { status: disk.replicas().cloned().unwrap_or_default(), kept };
    set.status.plugin_deadline = None;
    set.status.avoided.retain(|_, until| disk.now.is_before(until.0));
    if let Some(found) = disk.observed_disk() {
        set.status.max_shares = Some(found.max_shares);
    }
    set.status.ready = all.iter().filter(|it| it.status.usable_as() == Some(Role::Replica)).count() as u32;

    let primaries = records_where(disk, |_, desired| desired.wants_primary());
    let primary =
        primaries.iter().find(|record| record.status.usable_as() == Some(Role::Primary)).map(|record| &record.node);
    let request = check_request(disk, out, request, primary, &mut set.status);
    let may_place = disk.pv_pending_deletion().is_none()
        && !disk.is_deletion_called()
        && disk.volumes.first().is_some_and(|volume| !volume.meta.deleting);
    shed::shed(disk, out, &mut set, !primaries.is_empty(), may_place);
    match primary.zip(request.filter(|_| may_place)) {
        Some((primary, request)) => {
            let by_hand = all.iter().filter(|record| record.origin != RecordOrigin::Replica).count();
            arrange::arrange(disk, out, &mut set, &request, primary, by_hand);
        }
        None if primary.is_none() => set.status.pod = None,
        None => {}
    }
    Some(set.status)
}

fn explain_failover_option(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    let cause = match options::failover(disk) {
        Err(error) => error.to_string(),
        Ok(true) if !disk.has_roles() => {
            format!("{}, so its node cannot be fenced; remove {}", reason::NO_ROLES, keys::FAILOVER)
        }
        Ok(_) => return,
    };
    out.warn_owner(disk, "InvalidFailoverRequest", format!("Failover is off: {cause}."));
}

/// Sets the number wanted, and gives the request if replicas can be placed by it. A request that cannot be read
/// changes nothing: a slip of the finger should not cost the replicas that exist.
fn check_request(
    disk: &DiskFacts<'_>,
    out: &mut DiskPlan<'_>,
    request: Result<Option<ReplicaRequest>, OptionError>,
    primary: Option<&NodeName>,
    status: &mut Replicas,
) -> Option<ReplicaRequest> {
    let mut refuse =
        |what: &str, cause: String| out.warn_owner(disk, "InvalidReplicaRequest", format!("{what}: {cause}."));
    let request = request.map_err(|error| refuse("The replicas stay as they are", error.to_string())).ok()?;
    status.wanted = request.as_ref().map_or(0, |request| request.count(primary.map(NodeName::as_str)));
    let request = request.filter(|request| request.count(None) > 0)?;
    if let Some(cause) = disk.replica_obstacle() {
        status.wanted = 0;
        refuse("The volume cannot have replicas", cause);
        return None;
    }
    let awaits_shares = disk.wanted_shares().is_some_and(|request| request.shares > status.wanted);
    if let Some(shares) = status.max_shares.filter(|shares| status.wanted >= *shares && !awaits_shares) {
        let cause = format!(
            "the disk has maxShares {shares}, which leaves room for {}; ask for fewer, or {}",
            shares.saturating_sub(1),
            disk.config.capabilities.more_shares
        );
        refuse(&format!("The volume asks for too many replicas ({})", status.wanted), cause);
    }
    let unknown = request.nodes.iter().flatten().filter(|node| !disk.node_infos.contains_key(node.as_str()));
    let unknown: Vec<String> = unknown.take(SHOWN_NODES).map(|node| format!("{node:?}")).collect();
    if !unknown.is_empty() {
        let cause = format!("the cluster has no Node {}; correct {}", unknown.join(" or "), keys::REPLICA_NODES);
        refuse("Some replicas cannot be placed", cause);
    }
    Some(request)
}

/// Adds the upstream driver's events for the attaches of replicas that this plan brings to an end.
fn emit_results(disk: &DiskFacts<'_>, out: &mut DiskPlan<'_>) {
    for record in
        records_where(disk, |it, desired| it.state() == Some(State::Attaching) && desired == DesiredState::REPLICA)
    {
        let Some(status) = out.writes().iter().find_map(|write| write.status_of(&record.meta.uid)) else { continue };
        let what = format!("The replica of volume {} on node {}", record.volume_name, record.node);
        let event = match (status.state(), &status.error) {
            (Some(State::Attached), _) => Event::normal("ReplicaAttachmentSucceeded", format!("{what} is attached.")),
            (Some(State::AttachmentFailed), Some(error)) => {
                Event::warning("ReplicaAttachmentFailed", format!("{what} failed to attach: {}", error.message))
            }
            _ => continue,
        };
        for pod in &disk.pods {
            out.emit(Kind::Pod, &pod.meta, event.clone());
        }
    }
}
