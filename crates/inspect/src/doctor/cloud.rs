//! The cloud answers the leader and accepts its identity, by the leader's own report.

use diskmoor_core::objects::{AccessState, LeaderStatus};

use super::{
    installation::Installation,
    line::{Line, Lines},
};
use crate::page::{age, count};

pub(super) fn check(installation: &Installation<'_>) -> Lines {
    if installation.awaited()?.is_some() {
        return Ok(vec![Line::skip("Only a leader calls the cloud, and there is none.")]);
    }
    let Some(LeaderStatus { backend, access, throttling, node_identity, .. }) =
        installation.own_lease()?.and_then(LeaderStatus::of)
    else {
        let remedy = "Upgrade the controller, and let admission policies allow annotations on its Lease.";
        return Ok(vec![Line::warn("The leader's Lease carries no report.", remedy)]);
    };
    let cloud = match backend.as_str() {
        "azure" => "Azure",
        "cinder" => "OpenStack",
        "csi" => "the CSI driver",
        other => other,
    };
    let mut lines = vec![match access.state {
        AccessState::Working => Line::pass(format!("The leader's calls to {cloud} work.")),
        AccessState::NotTried => {
            Line::warn(format!("The leader has had no answer from {cloud} yet."), "Run this again in a minute.")
        }
        AccessState::Failing => {
            let span = access.since.map(|since| format!(" for {}", age(since, installation.now))).unwrap_or_default();
            let remedy = "Correct its credentials, role or network. It reads a changed secret by itself, and other keys only when it starts.";
            let line = Line::fail(format!("The leader's calls to {cloud} have been failing{span}:"), remedy);
            line.listing(Vec::from_iter(access.cause))
        }
    }];
    if let Some(until) = throttling.paused_until.filter(|until| *until > installation.now) {
        let waiting = count(throttling.waiting as usize, "call");
        let message =
            format!("The leader is throttled for another {}, with {waiting} waiting.", age(installation.now, until));
        lines.push(Line::warn(message, "It ends by itself. If it recurs, look for other clients of the same account."));
    }
    if node_identity {
        lines.push(Line::warn(
            "The leader signs in with its node's managed identity. Any pod there that reaches the instance metadata \
             service gets the same token, and can read or delete every disk.",
            "Give the role to a workload identity, set the chart's controller.workloadIdentity.clientId, and take the \
             role from the nodes' identity.",
        ));
    }
    Ok(lines)
}
