//! `helm uninstall` leaves nothing behind that only diskmoor could end.

use diskmoor_api::{AzDriverNode, Role::*, keys};
use diskmoor_emulator::Options;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use kube::api::PostParams;
use serde_json::{from_value, json};

use super::Release;
use crate::rig::{Rig, create, patch};

#[tokio::test]
async fn an_uninstall_is_refused_while_a_replica_or_a_fence_exists_and_passes_after_a_handback() {
    let release = Release::of(Rig::on_own_plane(Options::default()).await).await;
    let (rig, helm) = (&release.rig, &release.helm);
    let _controller = rig.spawn(&["--leader-election"], &[]);
    let Rig { id, driver, .. } = rig;
    // Nothing routes to a Service here, so the webhook is left out.
    let values = format!("driverName={driver},recordsNamespace={id},steering=false");
    helm.run(&format!("install {id} deploy/chart -n {id} --set {values} --take-ownership --force-conflicts"))
        .await
        .unwrap();
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.shared_disk("d", 2));
    rig.pv(&disk, json!({})).await;
    rig.publish(&disk, &a).await;
    let replica = rig.attach(&disk, &b, Replica).await;

    let hook: ConfigMap = from_value(json!({"metadata": {"name": release.name("pre-delete")}})).unwrap();
    let verdict_is = async |words: &str| {
        let dry_run = PostParams { dry_run: true, ..PostParams::default() };
        let said =
            async || rig.own().create(&dry_run, &hook).await.map_or_else(|it| it.to_string(), |_| "admitted".into());
        rig.until(words, async || Some(said().await).filter(|it| !it.contains(words)).map_or(Ok(()), Err)).await;
    };
    verdict_is("is a replica").await;
    let uninstall = format!("uninstall {id} -n {id}");
    let said = helm.run(&uninstall).await.unwrap_err();
    assert!(said.contains(&replica) && said.contains(&format!("`diskmoor handback --driver-name {driver}`")), "{said}");
    rig.own::<Deployment>().get(&release.name("controller")).await.unwrap();

    let run = rig.operate("handback").await;
    assert_eq!((run.code, rig.azure.disks_on(&b)), (0, Vec::new()), "{run:?}");
    verdict_is("admitted").await;

    let primary = disk.on(&a);
    rig.set_status(&primary, json!({"fence": {"since": "2020-01-01T00:00:00Z", "step": "Revoked"}})).await.unwrap();
    verdict_is("is being fenced").await;
    patch(&rig.records, &primary, json!({"metadata": {"labels": {keys::DRIVER_LABEL: "another.test"}}})).await;
    verdict_is("admitted").await;
    let fenced = json!({"uid": "u", "volumeId": disk.handle, "bootId": "boot"});
    let report = json!({"metadata": {"name": "lost"}, "spec": {"nodeName": "lost", "fenced": [fenced]}});
    create(&rig.own::<AzDriverNode>(), from_value(report).unwrap()).await;
    verdict_is("Node lost is fenced").await;
    patch(&rig.own::<AzDriverNode>(), "lost", json!({"spec": {"fenced": null}})).await;
    verdict_is("admitted").await;

    helm.run(&uninstall).await.unwrap();
    assert_eq!(rig.own::<Deployment>().get_opt(&release.name("controller")).await.unwrap(), None);
    assert_eq!(rig.own::<ConfigMap>().get_opt(&release.name("pre-delete")).await.unwrap(), None);
}
