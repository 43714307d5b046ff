//! Finding the driver, and losing it.

use diskmoor_sandbox::{ControllerProcess, Signal};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt};

use super::{
    ScriptedDriver,
    own_service::as_in_the_example,
    script::{Driver, PUBLISH, Rpc::*, ScriptedFault},
};
use crate::{chart::Release, doctor::finds, rig::plane};

/// Waits for the controller to fail, and gives its log.
async fn failed(stage: &ScriptedDriver, controller: &ControllerProcess) -> String {
    stage.eventually("the controller to end", || controller.check().is_err()).await;
    assert!(!controller.wait().await.unwrap().success());
    controller.log()
}

#[tokio::test]
async fn the_controller_waits_for_the_driver_learns_its_name_and_takes_the_leases_of_its_jobs() {
    let mut stage = ScriptedDriver::idle(&[CreateDeleteSnapshot]).await;
    let (socket, log) = (stage.csi.socket(), stage.dir.join("controller.log"));
    let (address, id) = (socket.to_str().unwrap(), stage.id.clone());
    let flags = ["--cloud=csi", "--csi-address", address, "--namespace", &id, "--leader-election-namespace", &id];
    let (binary, no_variables) = (env!("CARGO_BIN_EXE_diskmoor"), [("", ""); 0]);
    let controller =
        ControllerProcess::start(binary, plane::shared().controller_kubeconfig(), no_variables, &flags, log);
    let controller = controller.unwrap();
    stage.logged(&controller, "check that it runs").await;
    stage.csi.state().name = format!("{id}.Example.com");
    stage.csi.state().unready = true;
    stage.csi.start();
    stage.logged(&controller, "it says that it is not ready").await;
    stage.csi.state().unready = false;
    stage.logged(&controller, "leading").await;
    let leases = Api::<Lease>::namespaced(stage.client.clone(), &id).list(&Default::default()).await.unwrap();
    let leases: Vec<String> =
        leases.iter().map(|it| it.name_any().replace(&format!("{id}-example-com"), "N")).collect();
    assert_eq!(leases, ["diskmoor-N", "external-attacher-leader-N", "external-snapshotter-leader-N"]);
}

#[tokio::test]
async fn a_call_that_the_drivers_restart_cuts_off_is_made_again() {
    let mut stage = ScriptedDriver::start(&[PublishUnpublishVolume]).await;
    let (node, disk) = (stage.host("a").await, stage.plain("data").await);
    stage.csi.play(PUBLISH, ScriptedFault::HangAfter);
    let va = stage.va(&disk, &node).await;
    stage.eventually("the publish", || stage.csi.count(PUBLISH) == 1).await;
    stage.csi.stop();
    stage.attach_error(&va, "was lost").await;
    stage.csi.start();
    stage.va_where(&va, |status| status.attached.then_some(())).await;
}

#[tokio::test]
async fn a_driver_that_comes_back_as_another_gets_no_call_and_the_controller_ends() {
    for (name, rpcs, cause) in [
        (Some("other.example.com"), vec![], "now served by other.example.com"),
        (None, vec![ExpandVolume], "other capabilities"),
    ] {
        let mut stage = ScriptedDriver::start(&[PublishUnpublishVolume]).await;
        let (node, disk) = (stage.host("a").await, stage.plain("data").await);
        stage.csi.stop();
        stage.va(&disk, &node).await;
        stage.status_where(&disk.on(&node), |status| status.vm.is_some()).await;
        stage.csi.state().name = name.unwrap_or(&stage.driver).into();
        stage.csi.state().rpcs.extend(rpcs);
        stage.csi.start();
        let controller = stage.rig.controller.take().unwrap();
        let log = failed(&stage, &controller).await;
        assert!(log.contains(cause) && stage.csi.count(PUBLISH) == 0, "{log}");
    }
}

#[tokio::test]
async fn flags_that_do_not_fit_are_refused_and_a_wait_for_the_driver_can_be_ended() {
    let mut stage = ScriptedDriver::idle(&[]).await;
    let address = format!("--csi-address={}", stage.csi.socket().display());
    let waiting = stage.spawn(&["--cloud=csi", &address], &[]);
    stage.logged(&waiting, "waiting for the CSI driver").await;
    waiting.signal(Signal::TERM).unwrap();
    assert!(waiting.wait().await.unwrap().success());

    stage.csi.state().name = "other.example.com".into();
    stage.csi.start();
    for (flags, cause) in [
        (&["--cloud=csi"][..], "--csi-address"),
        (&[&*address], "go together"),
        (&["--cloud=csi", "--csi-address=tcp://127.0.0.1:1"], "with an absolute path"),
        (&["--cloud=csi", &address], "is other.example.com, which is not --driver-name"),
    ] {
        let log = failed(&stage, &stage.spawn(flags, &[])).await;
        assert!(log.contains(cause), "{log}");
    }
}

#[tokio::test]
async fn the_doctor_learns_the_driver_from_the_report_and_wants_no_more_than_the_example_grants() {
    let mut release = Release::new().await;
    as_in_the_example(&release).await;
    let rig = &mut release.rig;
    assert!(rig.operate("doctor").await.out.contains("runs diskmoor beside a CSI driver"));

    let mut csi =
        Driver::new(&rig.driver, &[PublishUnpublishVolume, CreateDeleteVolume, CreateDeleteSnapshot, ExpandVolume]);
    csi.start();
    rig.restart(&["--cloud=csi", &format!("--csi-address={}", csi.socket().display()), "--leader-election"]).await;
    finds(rig, "cloud", "pass", "the CSI driver").await;
    finds(rig, "nodes", "fail", "Install the driver's node plugin").await;

    // While one leads, its Deployment is known only by the name of its pod.
    let controller = rig.controller.take().unwrap();
    controller.signal(Signal::TERM).unwrap();
    controller.wait().await.unwrap();
    finds(rig, "rbac", "pass", &rig.name("diskmoor-csi")).await;
}
