//! A controller holds every Lease, and its standbys are ready.

use diskmoor_core::objects::HandbackStage;

use super::{
    installation::Installation,
    line::{Line, Lines},
    workload::{Instance, Workload},
};
use crate::{
    cluster::Failure,
    page::{age, count},
};

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let (stage, candidate) = (installation.stage()?, installation.candidate()?);
    let mut lines = Vec::from_iter(stage.map(|stage| handback(stage).by(installation.undo_handback())));
    if stage == Some(HandbackStage::Released) {
        return Ok(lines);
    }
    let Some(candidate) = candidate else {
        lines.push(vacancy(installation).await?);
        return Ok(lines);
    };
    // The rest of an identity only tells one start of the pod from the next.
    let pod = candidate.split('_').next().unwrap_or_default();
    lines.push(match (installation.awaited()?, installation.setup.version.as_str()) {
        (Some(lease), _) => Line::fail(
            format!("Controller {pod} does not lead: it waits for Lease {}/{lease}.", installation.lease_namespace),
            "Stop whatever holds that Lease. If nothing does, the controller's log says why it cannot take it.",
        ),
        (None, "") => Line::pass(format!("Controller {pod} leads.")),
        (None, version) => Line::pass(format!("Controller {pod} leads, at version {version}.")),
    });
    if let Ok(Some((deployment, _))) = installation.controller() {
        lines.extend(standbys(installation, deployment).await.unwrap_or_else(|failure| Some(Line::unknown(&failure))));
    }
    Ok(lines)
}

fn handback(stage: HandbackStage) -> Line {
    let remedy = "Run the handback again to finish it, or call it off:";
    match stage {
        HandbackStage::Draining => Line::warn("A handback has begun, so volumes get no replicas.", remedy),
        HandbackStage::Pausing | HandbackStage::Paused => {
            Line::fail("A handback has paused the controller, so no disk moves.", remedy)
        }
        HandbackStage::Released => Line::fail(
            "The volumes have been handed back, so no controller of diskmoor will lead.",
            "Uninstall diskmoor and start the upstream driver, or take the volumes over again:",
        ),
    }
}

async fn vacancy(installation: &Installation<'_>) -> Result<Line, Failure> {
    let renewed = installation.own_lease()?.and_then(|lease| Some(lease.spec.as_ref()?.renew_time.as_ref()?.0));
    let message = match renewed {
        Some(at) => format!("No controller leads: its Lease was last renewed {} ago.", age(at, installation.now)),
        None => format!("No controller has taken a Lease in namespace {}.", installation.lease_namespace),
    };
    let Ok(Some((deployment, flags))) = installation.controller() else {
        return Ok(Line::fail(message, "Install the chart, or start `diskmoor controller` with leader election."));
    };
    let (namespace, reference) = (deployment.namespace.as_str(), &deployment.reference());
    if deployment.wanted == Some(0) {
        let scale = installation.kubectl(&["-n", namespace, "scale", reference, "--replicas=2"]);
        return Ok(Line::fail(message, "Its Deployment is scaled to zero:").by(scale));
    }
    let pods = installation.cluster.optional(deployment.pods(installation.cluster).await)?.unwrap_or_default();
    if flags.get("leader-election") == Some("false") && pods.iter().any(|pod| pod.trouble.is_none()) {
        let message = "The controller runs without election: it reports nothing, and keeps no other driver out.";
        return Ok(Line::warn(message, "Remove --leader-election=false."));
    }
    let (remedy, verb) =
        if pods.is_empty() { ("See why it has no pod:", "describe") } else { ("See its log:", "logs") };
    let line = Line::fail(message, remedy).by(installation.kubectl(&["-n", namespace, verb, reference]));
    Ok(line.listing(pods.iter().filter_map(Instance::error_message).collect()))
}

async fn standbys(installation: &Installation<'_>, deployment: &Workload) -> Result<Option<Line>, Failure> {
    let pods = deployment.pods(installation.cluster).await?;
    let (ready, wanted) = (pods.iter().filter(|pod| pod.trouble.is_none()).count(), deployment.wanted.unwrap_or(1));
    Ok((ready < wanted).then(|| {
        let message = format!("{deployment} has {ready} of {} ready.", count(wanted, "pod"));
        let remedy =
            "Without a standby, the leader's own node cannot be failed over. Each pod needs a node of its own.";
        Line::warn(message, remedy).listing(pods.iter().filter_map(Instance::error_message).collect())
    }))
}
