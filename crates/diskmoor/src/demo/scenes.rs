//! The demo's script. A scene acts only as a user or the cloud could, and then waits for the controller.

use anyhow::{Context, Result};
use diskmoor_api::{
    Role::{Primary, Replica},
    State,
    keys::BLOCKED_CONDITION,
};
use diskmoor_sandbox::{Link, objects};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;

use super::{
    observer::{Observed, lun, spot},
    stage::{Demo, Disk, LEASE, listed},
};

pub async fn attach_from_a_record(stage: &mut Demo<'_>) -> Result<()> {
    stage.screen.heading("1/7  Attach a disk from a custom resource");
    let [node, ..] = stage.nodes();
    let disk = stage.add_disk("logs", 1);
    stage.request(&disk, node, Primary).await?;
    stage.until_role(&disk, node, Primary).await?;
    stage.check_holders(&disk, &[node])
}

pub async fn attach_for_a_pod(stage: &mut Demo<'_>) -> Result<()> {
    stage.screen.heading("2/7  Attach a disk for a pod");
    let name = "data";
    stage.act("Create a PersistentVolume, its claim, and a pod that mounts it");
    let disk = Disk { name, id: stage.sandbox.add_volume(name, 1).await?, shares: 1 };
    let pods = Api::<Pod>::namespaced(stage.sandbox.client(), "default");
    let pod = objects::pod("default", "app", &[name], None);
    pods.create(&Default::default(), &pod).await.context("cannot create the pod")?;

    let told = |seen: &Observed| seen.told(name, seen.running_on("app")?);
    stage.until("the pod runs", |seen| told(seen).is_some()).await?;
    let node = stage.seen().running_on("app").context("the pod has no node")?.to_owned();
    let (told, found) = (told(stage.seen()).unwrap_or_default(), stage.holders(&disk));
    stage.check(
        &format!("the pod runs with its disk really where the VolumeAttachment says: {told}"),
        found == [told],
        &listed(&found),
    );
    stage.until_role(&disk, &node, Primary).await?;
    stage.check_holders(&disk, &[&node])
}

pub async fn clear_a_dangling_attachment(stage: &mut Demo<'_>) -> Result<()> {
    stage.screen.heading("3/7  Clear a dangling attachment");
    let [old, new, _] = stage.nodes();
    let disk = stage.add_disk("stray", 1);
    stage.act(&format!("Attach disk {} to {old} in the cloud, without telling Kubernetes", disk.name));
    stage.sandbox.cloud().attach(&Link { disk: disk.id.clone(), node: old, lun: None })?;
    stage.request(&disk, new, Primary).await?;
    stage.until_role(&disk, new, Primary).await?;
    stage.check_holders(&disk, &[new])?;

    stage.until("the clean-up record is deleted", |seen| seen.record(disk.name, old).is_none()).await?;
    let states = stage.seen().states(disk.name, old).to_vec();
    stage.check(
        &format!("it left {old} through a record of its own, which is gone again"),
        states.ends_with(&[State::Detaching, State::Detached]),
        &format!("the states {states:?}"),
    );
    Ok(())
}

pub async fn promote_a_replica(stage: &mut Demo<'_>) -> Result<()> {
    stage.screen.heading("4/7  Promote a replica");
    let [old, _, new] = stage.nodes();
    let disk = stage.add_disk("db", 2);
    for (node, role) in [(old, Primary), (new, Replica)] {
        stage.request(&disk, node, role).await?;
        stage.until_role(&disk, node, role).await?;
    }

    let writes_before = stage.cloud_writes();
    stage.set_role(&disk, new, Primary).await?;
    let answered = |seen: &Observed| {
        let blocked = seen.record(disk.name, new).is_some_and(|record| record.condition(BLOCKED_CONDITION).is_some());
        blocked || seen.role(disk.name, new) == Some(Primary)
    };
    stage.until("the request for a second Primary is answered", answered).await?;
    stage.set_role(&disk, old, Replica).await?;
    stage.until_role(&disk, old, Replica).await?;
    stage.until_role(&disk, new, Primary).await?;

    stage.check_one_primary();
    stage.check_no_writes_since(writes_before);
    stage.check_holders(&disk, &[old, new])
}

pub async fn recover_from_a_crash(stage: &mut Demo<'_>) -> Result<()> {
    stage.screen.heading("5/7  Kill the controller in the middle of an attach");
    let [_, node, _] = stage.nodes();
    let (disk, cloud) = (stage.add_disk("ledger", 1), stage.sandbox.cloud());
    // Holding the operation puts the kill in the middle of it, however slow this machine is.
    let held = cloud.hold_attach(&disk.id);
    stage.request(&disk, node, Primary).await?;
    let state = |seen: &Observed| seen.record(disk.name, node)?.state();
    stage.until("the cloud has the request", |seen| held.hits() > 0 && state(seen) == Some(State::Attaching)).await?;

    stage.act("The cloud has accepted the request and is at work: SIGKILL the controller");
    stage.kill_controller().await?;
    let found = stage.holders(&disk);
    stage.check("the attach was unfinished when the controller died", found.is_empty(), &listed(&found));
    held.release();
    stage.act(&format!("Start another. It waits for the Lease to run out ({LEASE:?}), then asks the cloud"));
    stage.start_controller()?;
    stage.until_role(&disk, node, Primary).await?;

    let sent = cloud.attach_requests(&disk.id);
    stage.check("the attach was sent to the cloud only once", sent == 1, &format!("{sent} requests"));
    stage.check_holders(&disk, &[node])
}

/// Catches harm that a later scene, or the recovery, did to an earlier scene's disk.
pub fn compare_everything(stage: &mut Demo<'_>) {
    stage.screen.heading("In the end");
    let cloud = stage.sandbox.cloud();
    let mut recorded: Vec<_> = (stage.seen().records.iter())
        .map(|((disk, node), status)| match status.usable_as() {
            Some(_) => format!("{disk} on {}", spot(node, lun(status))),
            None => format!("{disk} not usable on {node}"),
        })
        .collect();
    let describe = |real: &Link| format!("{} on {}", cloud.disk_name(&real.disk), spot(real.node, real.lun));
    let mut found: Vec<_> = cloud.links().iter().map(describe).collect();
    recorded.sort();
    found.sort();
    let claim = format!("the {} records are exactly the attachments that the cloud has", recorded.len());
    stage.check(&claim, recorded == found, &listed(&found));
}
