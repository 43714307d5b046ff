//! `diskmoor protection`.

use diskmoor_api::keys::{FAILOVER, MAX_SHARES, REPLICAS};
use diskmoor_emulator::{ArmError, CallKind, DiskSku, DiskSpec, Fault, LOCATION};
use diskmoor_sandbox::objects;
use k8s_openapi::api::{
    core::v1::Namespace,
    rbac::v1::{ClusterRole, ClusterRoleBinding},
};
use serde_json::{Value, from_value, json};

use crate::rig::{Disk, Rig, create, operator, patch};

async fn report(rig: &Rig, flags: &str) -> (i32, Value) {
    let run = rig.operate(&format!("protection -n {} -o json{flags}", rig.id)).await;
    let pods = run.json()["pods"].as_array().unwrap().clone();
    let short = |pod: &Value| pod["name"].as_str().unwrap().split('-').nth(1).unwrap().to_owned();
    (run.code, pods.iter().map(|pod| (short(pod), pod.clone())).collect())
}

/// A ZRS disk reaches every zone, and any other only zone 1.
async fn disk(rig: &Rig, short: &str, sku: DiskSku, options: Value) -> Disk {
    let spec = DiskSpec::new(rig.name(short)).sku(sku).max_shares(2);
    let is_zonal = sku != DiskSku::PremiumZrs;
    let disk = Disk { name: rig.name(short), handle: rig.azure.add_disk(if is_zonal { spec.zone("1") } else { spec }) };
    let zone = json!({"key": objects::ZONE_KEY, "operator": "In", "values": [format!("{LOCATION}-1")]});
    let affinity = is_zonal.then(|| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [zone]}]}}));
    let csi = json!({"driver": rig.driver, "volumeHandle": disk.handle, "volumeAttributes": {"skuName": sku}});
    rig.pv(&disk, json!({"csi": csi, "nodeAffinity": affinity})).await;
    rig.claim_for(&disk, options).await;
    disk
}

#[tokio::test]
async fn each_pod_is_shown_with_what_it_survives_and_the_step_that_would_change_that() {
    let rig = Rig::with(Default::default(), &["--leader-election=true"]).await;
    let (_a, a) = rig.live_node("a", Some(1)).await;
    let protected = json!({FAILOVER: "true", REPLICAS: "1"});
    let zrs = disk(&rig, "zrs", DiskSku::PremiumZrs, protected.clone()).await;
    let zonal = disk(&rig, "zonal", DiskSku::PremiumLrs, protected).await;
    let data = disk(&rig, "data", DiskSku::PremiumLrs, json!({FAILOVER: "true"})).await;
    let wal = disk(&rig, "wal", DiskSku::PremiumLrs, json!({})).await;
    for (short, disks) in [("zrs", &[&zrs][..]), ("zonal", &[&zonal]), ("half", &[&data, &wal])] {
        rig.runs_on(&rig.database(short, disks, json!({})).await, &a).await;
    }
    let (_c, c) = rig.live_node("c", Some(2)).await;
    rig.replicas_on(&zrs, &[&c]).await;
    let (_b, b) = rig.live_node("b", Some(1)).await;
    rig.replicas_on(&zonal, &[&b]).await;

    let (code, pods) = report(&rig, " --check").await;
    let (zrs_pod, zonal_pod, half) = (&pods["zrs"], &pods["zonal"], &pods["half"]);
    assert_eq!(
        (code, [zrs_pod, zonal_pod, half].map(|pod| pod["verdict"].clone())),
        (1, ["Protected", "Protected", "Unprotected"].map(Value::from))
    );
    let warm_on_c = json!({"survives": true, "toNode": c.name, "warm": true});
    assert_eq!([&zrs_pod["nodeLoss"], &zrs_pod["zoneLoss"]], [&warm_on_c; 2]);
    assert_eq!(
        json!([zrs_pod["fence"], zrs_pod["expectedSeconds"], zrs_pod["replicaSlots"], zrs_pod["billedMounts"]]),
        json!(["Detach", 19, 1, 1])
    );
    assert!(
        zonal_pod["zoneLoss"]["survives"] == false && zonal_pod["zoneLoss"]["next"].to_string().contains("ZRS"),
        "{zonal_pod}"
    );
    assert!(
        half["nodeLoss"]["cause"].to_string().contains(&wal.name)
            && half["withFailover"]["nodeLoss"]["survives"] == true,
        "{half}"
    );
    let text = rig.operate(&format!("protection -n {}", rig.id)).await;
    assert!(text.code == 0 && text.out.contains("3 pods") && text.out.contains("Next: add it there"), "{text:?}");

    let status = async || {
        let run = operator::run(rig.plane().kubeconfig(), &format!("status -n {} -o json", rig.id)).await;
        let rows = run.json()["disks"].as_array().unwrap().clone();
        let shown = [&data, &wal, &zrs].map(|disk| {
            let row = rows.iter().find(|row| row["object"]["name"] == disk.name).unwrap();
            json!([row["verdict"], row["reason"], row["failover"], row["protected"]])
        });
        let expected = json!([
            ["Degraded", "FailoverOff", "true", false],
            ["Healthy", null, "false", false],
            ["Healthy", null, "true", true],
        ]);
        if json!(shown) == expected { Ok(()) } else { Err(shown) }
    };
    rig.until("status to show no tick for the claim whose sibling lacks failover", status).await;

    rig.option(&wal, json!({FAILOVER: "true"})).await;
    assert_eq!(report(&rig, " --check").await.0, 0);
    let (code, pods) = report(&rig, &format!(" --check --without node/{}", b.name)).await;
    assert_eq!(
        (code, &pods["zonal"]["nodeLoss"]["reason"], &pods["zrs"]["verdict"]),
        (1, &json!("NoNode"), &json!("Protected"))
    );
    let (_, pods) = report(&rig, &format!(" --without zone/{LOCATION}-2")).await;
    assert_eq!(
        (&pods["zrs"]["verdict"], &pods["zrs"]["nodeLoss"]["reason"]),
        (&json!("Degraded"), &json!("ReplicaMissing"))
    );
    let unknown = rig.operate("protection --without zone/nowhere").await;
    assert!(unknown.code == 1 && unknown.err.contains(&format!("{LOCATION}-1")), "{unknown:?}");
}

#[tokio::test]
async fn nothing_passes_for_protected_that_is_misnamed_unscheduled_lost_or_cut_off_from_the_cloud() {
    let rig = Rig::with(Default::default(), &["--leader-election=true"]).await;
    for command in ["protection --check", "status"] {
        let run = operator::run(rig.plane().kubeconfig(), &format!("{command} -n {}-typo", rig.id)).await;
        assert!(run.code == 1 && run.err.contains("has no namespace"), "{run:?}");
    }

    let data = disk(&rig, "data", DiskSku::PremiumZrs, json!({FAILOVER: "true"})).await;
    let pod = rig.database("db", &[&data], json!({})).await;
    let is_left_out = async || {
        let run = rig.operate(&format!("protection -n {} -o json --check", rig.id)).await;
        if run.code == 1 && run.json()["unscheduled"] == json!([format!("{}/{pod}", rig.id)]) {
            Ok(())
        } else {
            Err(run)
        }
    };
    rig.until("the pod with no node to fail the check", is_left_out).await;

    let (kubelet, a) = rig.live_node("a", Some(1)).await;
    rig.runs_on(&pod, &a).await;
    let (_b, b) = rig.live_node("b", Some(1)).await;
    let reason = async |wanted: Value| {
        let has_it = async || {
            let (code, pods) = report(&rig, " --check").await;
            let found = (code, pods["db"]["nodeLoss"]["reason"].clone());
            if found == (i32::from(!wanted.is_null()), wanted.clone()) { Ok(()) } else { Err(found) }
        };
        rig.until("the pod's verdict", has_it).await;
    };
    reason(Value::Null).await;

    patch(&rig.all::<Namespace>(), &rig.id, json!({"metadata": {"annotations": {MAX_SHARES: "two"}}})).await;
    let notes = rig.operate("protection -o json").await.json()["notes"].to_string();
    assert!(notes.contains(&format!("Namespace {}: The annotation {MAX_SHARES} is", rig.id)), "{notes}");
    rig.option(&data, json!({MAX_SHARES: "many"})).await;
    let explained = operator::run(rig.plane().kubeconfig(), &format!("explain pod/{pod} -n {}", rig.id)).await.out;
    assert!(explained.contains("InvalidAnnotation") && explained.contains("many"), "{explained}");

    let denial = ArmError::forbidden("Microsoft.Compute/virtualMachines/write", "/the/scope");
    let _denied = rig.azure.inject(Fault::reject(denial).on(CallKind::VmUpdate));
    let other = rig.disk("other");
    rig.pv(&other, json!({})).await;
    create(&rig.all(), rig.va_object(&other, &b)).await;
    reason(json!("NoCloudAccess")).await;

    drop(kubelet);
    rig.set_not_ready(&a).await;
    reason(json!("NodeLost")).await;
}

#[tokio::test]
async fn a_cluster_with_nothing_of_ours_is_shown_as_it_would_be_to_a_user_who_may_only_read() {
    let rig = Rig::on_own_plane(Default::default()).await;
    let crds =
        rig.all::<k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition>();
    for crd in diskmoor_api::crds() {
        let name = crd.metadata.name.unwrap();
        crds.delete(&name, &Default::default()).await.unwrap();
        rig.gone(&crds, &name).await;
    }
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.disk("d"));
    // No controller here takes off the taint that the API server gives a new Node.
    rig.edit_node(&b, json!({"spec": {"taints": null}})).await;
    rig.pv(&disk, json!({"claimRef": {"namespace": rig.id, "name": disk.name}})).await;
    create(&rig.claims(), objects::claim(&rig.id, &disk.name, &disk.name)).await;
    create(
        &rig.own(),
        from_value::<k8s_openapi::api::core::v1::ServiceAccount>(json!({"metadata": {"name": "default"}})).unwrap(),
    )
    .await;
    let mut pod = objects::pod(&rig.id, "db-0", &[&disk.name], Some(&a.name));
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "db", "controller": true});
    pod.metadata.owner_references = from_value(json!([owner])).unwrap();
    create(&rig.pods(), pod).await;

    let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["list"]});
    create::<ClusterRole>(&rig.all(), from_value(json!({"metadata": {"name": "lister"}, "rules": [rule]})).unwrap())
        .await;
    let binding = json!({
        "metadata": {"name": "lister"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "lister"},
        "subjects": [{"kind": "User", "name": "reader"}],
    });
    create::<ClusterRoleBinding>(&rig.all(), from_value(binding).unwrap()).await;
    let mut kubeconfig = kube::config::Kubeconfig::read_from(rig.plane().kubeconfig()).unwrap();
    kubeconfig.auth_infos[0].auth_info.as_mut().unwrap().impersonate = Some("reader".into());
    let reader = rig.dir.join("reader.kubeconfig");
    std::fs::write(&reader, json!(kubeconfig).to_string()).unwrap();

    let words = format!("protection --check --driver-name {} -o json", rig.driver);
    let run = rig
        .until("the role to apply", async || {
            Some(operator::run(&reader, &words).await).filter(|it| !it.out.is_empty()).ok_or(())
        })
        .await;
    let (report, pod) = (run.json(), run.json()["pods"][0].clone());
    assert_eq!(
        (run.code, &report["controller"], &pod["nodeLoss"]["survives"]),
        (1, &json!("NotInstalled"), &json!(false))
    );
    assert_eq!(pod["withFailover"]["nodeLoss"], json!({"survives": true, "toNode": b.name, "warm": false}));
    assert_eq!(pod["expectedSeconds"], 28);
    let text = operator::run(&reader, &format!("protection --driver-name {}", rig.driver)).await.out;
    assert!(text.contains("which diskmoor does not serve") && text.contains("attaches anew"), "{text}");
}
