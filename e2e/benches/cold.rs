//! One attach to an idle VM: how much longer a client waits than the cloud works.

use std::{
    slice::from_ref,
    time::{Duration, Instant},
};

use diskmoor_emulator::{Call, CallKind, Latencies, Profile, ProvisioningState};
use futures::future::join_all;
use tokio::time::sleep;

use crate::{
    attacher::Program,
    row::Row,
    stage::{self, BenchCluster, Host, PROFILES, Volume},
};

const ATTACHES: usize = 40;
/// Between one request and the next, so that the attacher has one to begin at a time.
const GAP: Duration = Duration::from_millis(500);

struct Sample {
    waited: Duration,
    cloud: Duration,
}

pub async fn run(program: &Program) -> Vec<Row> {
    let mut rows = Vec::new();
    for profile in PROFILES {
        let stage = BenchCluster::bare(program, stage::azure(profile)).await;
        let (hosts, volumes) = (stage.hosts(0..ATTACHES).await, stage.volumes(0..ATTACHES).await);
        let attacher = stage.lead().await;
        let attaches = volumes.iter().zip(&hosts).zip(1..).map(async |((volume, host), nth)| {
            sleep(GAP * nth).await;
            attach(&stage, volume, host).await
        });
        let samples = stage.beside(&attacher, join_all(attaches)).await;

        let waited: Vec<_> = samples.iter().map(|it| it.waited).collect();
        let beyond: Vec<_> = samples.iter().map(|it| it.waited.saturating_sub(it.cloud)).collect();
        let journal = stage.azure.journal();
        let early = hosts.iter().map(|host| early_polls(&journal, host, profile.latencies())).sum();
        let waited = Row::mean(format!("Cold attach, {profile}"), &waited);
        let beyond = Row::mean(format!("Cold attach, {profile}: beyond the cloud's time"), &beyond);
        rows.extend(match profile {
            Profile::Recorded => [waited.stated("V1", 11.2), beyond.at_most(1.5)],
            _ => [waited, beyond],
        });
        rows.push(Row::count(format!("Cold attach, {profile}: polls sooner than Retry-After"), early).at_most(0.0));
    }
    rows
}

async fn attach(stage: &BenchCluster<'_>, volume: &Volume, host: &Host) -> Sample {
    let until = async |state| {
        while stage.azure.vm_model(&host.vm).unwrap().state != state {
            sleep(Duration::from_millis(10)).await;
        }
        Instant::now()
    };
    let cloud = async {
        let began = until(ProvisioningState::Updating).await;
        until(ProvisioningState::Succeeded).await - began
    };
    let (waited, cloud) = tokio::join!(stage.attach(from_ref(volume), from_ref(host)), cloud);
    Sample { waited, cloud }
}

fn early_polls(journal: &[Call], host: &Host, times: Latencies) -> usize {
    let of_host = journal.iter().filter(|call| call.vm.as_ref() == Some(&host.vm.id));
    let calls: Vec<_> = of_host.filter(|call| matches!(call.kind, CallKind::VmUpdate | CallKind::Poll)).collect();
    let asked = |call: &Call| match call.kind {
        CallKind::VmUpdate => times.first_reply + Duration::from_secs(times.first_retry_after.unwrap_or_default()),
        _ => Duration::from_secs(times.poll_retry_after.unwrap_or_default()),
    };
    calls.windows(2).filter(|pair| pair[1].kind == CallKind::Poll && pair[1].at - pair[0].at < asked(pair[0])).count()
}
