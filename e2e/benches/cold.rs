//! One attach to an idle VM, and one move between two: how much longer a client waits than the cloud works.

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
    short,
    stage::{self, BenchCluster, Host, PROFILES, Volume},
};

/// Between one request and the next, so that the attacher has one to begin at a time.
const GAP: Duration = Duration::from_millis(500);

struct Sample {
    waited: Duration,
    cloud: Duration,
}

fn attaches() -> usize {
    short::pick(40, 2)
}

pub async fn run(program: &Program) -> Vec<Row> {
    let mut rows = recorded(program).await;
    for profile in PROFILES.into_iter().filter(|_| !short::is_on()) {
        rows.extend(spread(program, profile).await);
    }
    rows
}

/// Attaches and moves where every operation takes the recorded time. The first of each kind runs alone and is shown apart,
/// since an attacher can learn from it.
async fn recorded(program: &Program) -> Vec<Row> {
    // So few that all detaches have begun before any ends.
    let moves = short::pick(10, 1);
    let stage = BenchCluster::bare(program, stage::exactly(Profile::Recorded)).await;
    let (hosts, volumes) = (stage.hosts(0..attaches() + 1).await, stage.volumes(0..=attaches()).await);
    let others = stage.hosts(hosts.len()..hosts.len() + moves + 1).await;
    let attacher = stage.lead().await;
    let attach = async |nth: usize| attach(&stage, &volumes[nth], &hosts[nth]).await;
    let relocate = async |nth: usize| {
        let (volume, old, new) = (&volumes[nth], &hosts[nth], &others[nth]);
        let work = async {
            stage.detach(volume, &old.name).await;
            stage.attach(from_ref(volume), from_ref(new)).await;
        };
        let start = Instant::now();
        let ((), cloud) = with_cloud_time(&stage, &[old, new], work).await;
        Sample { waited: start.elapsed(), cloud }
    };
    let work = async {
        let attaches = (attach(0).await, in_turn(1..=attaches(), &attach).await);
        (attaches, (relocate(0).await, in_turn(1..=moves, &relocate).await))
    };
    let ((first_attach, attaches), (first_move, moves)) = stage.beside(&attacher, work).await;

    let first = |work: &str, sample: Sample| {
        Row::new(
            format!("{work}: beyond the cloud's time, the first after a start"),
            sample.beyond().as_secs_f64(),
            "s",
        )
    };
    let (attach, relocation) = ("Cold attach, recorded", "Move with no replica, recorded");
    let ([attach_time, attach_beyond], [move_time, move_beyond]) =
        (means(attach, &attaches), means(relocation, &moves));
    let journal = stage.azure.journal();
    let early = hosts.iter().chain(&others).map(|host| early_polls(&journal, host, Profile::Recorded.latencies()));
    vec![
        attach_time,
        attach_beyond.at_most(0.7),
        first(attach, first_attach),
        move_time,
        move_beyond.at_most(1.5),
        first(relocation, first_move),
        Row::count(format!("{attach}: polls sooner than Retry-After"), early.sum()).at_most(0.0),
    ]
}

/// Attaches whose times are spread over one `Retry-After` or more. Polls that keep to it are then 1 s late on average,
/// however they are timed.
async fn spread(program: &Program, profile: Profile) -> [Row; 3] {
    let stage = BenchCluster::bare(program, stage::azure(profile)).await;
    let (hosts, volumes) = (stage.hosts(0..attaches()).await, stage.volumes(0..attaches()).await);
    let attacher = stage.lead().await;
    let attach = async |nth: usize| attach(&stage, &volumes[nth], &hosts[nth]).await;
    let samples = stage.beside(&attacher, in_turn(0..attaches(), attach)).await;

    let (work, journal) = (format!("Cold attach, {profile}, times spread"), stage.azure.journal());
    let early = hosts.iter().map(|host| early_polls(&journal, host, profile.latencies())).sum();
    let [waited, beyond] = means(&work, &samples);
    [waited, beyond, Row::count(format!("{work}: polls sooner than Retry-After"), early).at_most(0.0)]
}

impl Sample {
    fn beyond(&self) -> Duration {
        self.waited.saturating_sub(self.cloud)
    }
}

/// The mean wait, and its part beyond the cloud's time.
fn means(work: &str, samples: &[Sample]) -> [Row; 2] {
    [
        Row::mean(work, &Vec::from_iter(samples.iter().map(|it| it.waited))),
        Row::mean(format!("{work}: beyond the cloud's time"), &Vec::from_iter(samples.iter().map(Sample::beyond))),
    ]
}

/// Begins the work for each number one [`GAP`] after the last.
async fn in_turn(numbers: impl Iterator<Item = usize>, work: impl AsyncFn(usize) -> Sample) -> Vec<Sample> {
    let begin = async |(number, nth)| {
        sleep(GAP * nth).await;
        work(number).await
    };
    join_all(numbers.zip(1..).map(begin)).await
}

async fn attach(stage: &BenchCluster<'_>, volume: &Volume, host: &Host) -> Sample {
    let (waited, cloud) = with_cloud_time(stage, &[host], stage.attach(from_ref(volume), from_ref(host))).await;
    Sample { waited, cloud }
}

/// Does `work`, and also gives how long one of the hosts' VMs was being updated meanwhile.
async fn with_cloud_time<T>(stage: &BenchCluster<'_>, hosts: &[&Host], work: impl Future<Output = T>) -> (T, Duration) {
    let is_updating = |host: &&Host| stage.azure.vm_model(&host.vm).unwrap().state == ProvisioningState::Updating;
    let mut cloud = Duration::ZERO;
    let count = async {
        loop {
            let (looked, was_updating) = (Instant::now(), hosts.iter().any(is_updating));
            sleep(Duration::from_millis(10)).await;
            cloud += if was_updating { looked.elapsed() } else { Duration::ZERO };
        }
    };
    let done = tokio::select! { done = work => done, never = count => never };
    (done, cloud)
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
