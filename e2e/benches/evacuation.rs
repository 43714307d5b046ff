//! A full node dies while the attacher is busy: from its last heartbeat until all of its disks are attached elsewhere.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use diskmoor_api::keys::FAILOVER;
use diskmoor_emulator::{Options, Profile};
use diskmoor_sandbox::objects;
use k8s_openapi::api::{coordination::v1::Lease, storage::v1::VolumeAttachment};
use kube::{
    Api,
    api::{Patch, PatchParams},
    runtime::watcher::Config,
};
use serde_json::json;
use tokio::time::{sleep, sleep_until, timeout};

use crate::{
    attacher::Program,
    burst,
    cluster::{fence_after, heartbeat},
    feed::Feed,
    rig::create,
    row::Row,
    short,
    stage::{self, BenchCluster, NAMESPACE, Volume, for_all},
};

const TARGET: f64 = 50.0;
/// An attacher that waits for a person is given up on.
const LIMIT: Duration = Duration::from_secs(300);

fn disks() -> usize {
    short::pick(32, 2)
}

/// When a burst begins so that the node dies during it, from the node's last heartbeat but one.
fn at_the_death() -> Duration {
    heartbeat() - Duration::from_secs(1)
}

/// When a burst begins so that the fence and the new attaches have to get through it, from that same heartbeat.
fn at_the_fence() -> Duration {
    heartbeat() + fence_after() - Duration::from_secs(2)
}

pub async fn run(program: &Program) -> Vec<Row> {
    let (mut rows, cases) =
        (Vec::new(), [(" during a burst", at_the_death()), (", burst at its fence", at_the_fence())]);
    for (case, burst_after) in cases.into_iter().take(short::pick(cases.len(), 1)) {
        let work = format!("Node with {} disks dies{case}", disks());
        rows.push(evacuate(program, &work, Profile::Recorded, burst_after).await.at_most(TARGET));
    }
    rows
}

/// Runs the evacuation at Azure's lower speeds, which the short form does not have.
pub async fn run_profiles(program: &Program) -> Vec<Row> {
    let mut rows = Vec::new();
    for profile in [Profile::ScaleSet, Profile::Degraded].into_iter().filter(|_| !short::is_on()) {
        let work = format!("Node with {} disks dies during a burst, {profile}", disks());
        rows.push(evacuate(program, &work, profile, at_the_death()).await);
    }
    rows
}

async fn evacuate(program: &Program, work: &str, profile: Profile, burst_after: Duration) -> Row {
    let cloud = stage::azure(profile);
    let stage = BenchCluster::whole(program, Options { profile: Profile::Instant, ..cloud.clone() }).await;
    let attacher = stage.lead().await;
    let (others, disks) = (stage.volumes(disks()..disks() + burst::attaches()).await, stage.volumes(0..disks()).await);
    let mut attachments = Feed::open(stage.all(), Config::default()).await;
    for_all(&disks, async |disk| start_database(&stage, disk).await).await;
    // The only node so far, so every pod goes there.
    let doomed = stage.hosts(0..1).await.remove(0);
    stage.beside(&attacher, all_attached(&mut attachments, &disks, None)).await;
    let hosts = stage.hosts(1..1 + burst::nodes()).await;
    stage.azure.set_profile(cloud.profile);

    let (name, vm) = (doomed.name.clone(), doomed.vm.clone());
    let leases = Api::<Lease>::namespaced(stage.client.clone(), "kube-node-lease");
    let mut renewals = Feed::open(leases, Config::default().fields(&format!("metadata.name={name}"))).await;
    let (last_but_one, _) = renewals.applied("a heartbeat", |lease| lease.spec?.renew_time).await;
    let burst = async {
        sleep_until((last_but_one + burst_after).into()).await;
        stage.attach(&others, &hosts).await
    };
    let death = async {
        let (_, renewed) = renewals.applied("the last heartbeat", |lease| lease.spec?.renew_time).await;
        drop(doomed);
        // From when it was sent, which is a little before anyone saw it.
        let start = Instant::now() - jiff::Timestamp::now().duration_since(renewed.0).unsigned_abs();
        let (end, places) = timeout(LIMIT, all_attached(&mut attachments, &disks, Some(&name))).await.ok()?;
        for disk in &disks {
            let host = hosts.iter().find(|host| host.name == places[&disk.name]).unwrap();
            assert!(stage.azure.is_attached(&host.vm, &disk.id), "{} is reported attached, and is not", disk.name);
            assert!(!stage.azure.is_attached(&vm, &disk.id), "{} is still attached to the dead node", disk.name);
        }
        Some((end - start).as_secs_f64())
    };
    let (burst, time) = stage.beside(&attacher, async { tokio::join!(burst, death) }).await;
    let refusals = stage.azure.journal().iter().filter(|call| call.status == 429).count();
    Row::new(work, time, "s").noting(format!("the burst took {burst:.1?}; {refusals} replies of 429"))
}

/// A StatefulSet of one pod, whose claim asks for failover.
async fn start_database(stage: &BenchCluster<'_>, disk: &Volume) {
    let option = Patch::Merge(json!({"metadata": {"annotations": {FAILOVER: "true"}}}));
    let claims = stage.claims();
    let mut claim = claims.patch(&disk.name, &PatchParams::default(), &option).await.unwrap();
    let bound = async {
        while claim.status.and_then(|status| status.phase).as_deref() != Some("Bound") {
            sleep(Duration::from_millis(200)).await;
            claim = claims.get(&disk.name).await.unwrap();
        }
    };
    timeout(LIMIT, bound).await.expect("a claim was not bound");
    let pod = objects::pod(NAMESPACE, &disk.name, &[&disk.name], None);
    create(&Api::namespaced(stage.client.clone(), NAMESPACE), objects::stateful_set(&pod)).await;
}

/// When the last of the disks was attached to a node other than `not_on`, and the node of each.
async fn all_attached(
    feed: &mut Feed<VolumeAttachment>,
    disks: &[Volume],
    not_on: Option<&str>,
) -> (Instant, BTreeMap<String, String>) {
    let mut places = BTreeMap::new();
    loop {
        let place = |it: VolumeAttachment| {
            let (pv, node) = (it.spec.source.persistent_volume_name?, it.spec.node_name);
            (it.status?.attached && not_on != Some(&node) && disks.iter().any(|it| it.name == pv)).then_some((pv, node))
        };
        let (at, (pv, node)) = feed.applied("the databases' disks to be attached", place).await;
        places.insert(pv, node);
        if places.len() == disks.len() {
            return (at, places);
        }
    }
}
