//! The Cinder back end on real kubelets.

use std::{fs, io::Write, os::unix::fs::symlink};

use diskmoor_api::keys::CINDER_DRIVER;
use diskmoor_emulator::openstack::{Bus, OpenStack, Options, ServerSpec, ServerStatus, VolumeSpec};
use serde_json::json;

use crate::{
    cluster::{GATEWAY, TestNamespace, chart, manifests},
    program::Program,
};

/// The namespace of the second release. It stays, so that no pod of that loses its permissions while it ends.
const NAMESPACE: &str = "cinder-system";

/// Makes two of the cluster's nodes servers of an OpenStack as well, and returns their ids.
async fn install(scene: &TestNamespace) -> (OpenStack, [String; 2]) {
    let dir = scene.dir.join("cloud/openstack");
    let options = Options {
        address: GATEWAY.into(),
        metadata_address: Some((GATEWAY, 0).into()),
        backing: Some(dir.clone()),
        ..Options::default()
    };
    let cloud = OpenStack::start(options).await.unwrap();
    let nodes = [
        // The metadata service does not know it by its node's name, which leaves it the config drive.
        ("node-a", ServerSpec::new("another-name").config_drive(true)),
        ("node-b", ServerSpec::new("node-b").bus(Bus::Scsi)),
    ];
    let servers = nodes.map(|(node, spec)| {
        let id = cloud.add_server(spec.misleading_names(true)).id;
        symlink(&id, dir.join("servers").join(node)).unwrap();
        scene.run(&format!("label node {node} openstack=yes"));
        id
    });

    let files = cloud.write_config(dir.join("config")).unwrap();
    let config = fs::read_to_string(files.cloud_conf).unwrap();
    let config = config.replace(files.ca_cert.to_str().unwrap(), "/etc/config/ca.crt");
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "cloud-config"},
        "stringData": {"cloud.conf": config, "ca.crt": cloud.ca_pem()},
    });
    let mut node =
        chart::node_values(&cloud.metadata_url("$(NODE_NAME)").unwrap(), &dir.join("servers"), "$(NODE_NAME)");
    (node["healthPort"], node["nodeSelector"]) = (29614.into(), json!({"openstack": "yes"}));
    let values = json!({
        "cloud": "cinder",
        "recordsNamespace": NAMESPACE,
        "steering": false,
        "controller": {"replicas": 1, "leaseNamespace": NAMESPACE},
        "node": node,
    });
    chart::install_beside(scene, NAMESPACE, &secret, values).unwrap();

    let registered = async || {
        let path = format!("{{.items[*].spec.drivers[?(@.name==\"{CINDER_DRIVER}\")].nodeID}}");
        let ids = scene.run(&format!("get csinodes --output jsonpath={path}"));
        if ids == servers.join(" ") { Ok(()) } else { Err(ids) }
    };
    scene.until("each plugin to register with its server's id", registered).await;
    (cloud, servers)
}

/// The guests' names for the two disks are not Nova's, and the one that Nova gives the second is that of the first.
#[tokio::test]
async fn what_a_pod_wrote_to_two_cinder_volumes_is_read_back_on_another_server() {
    let scene = TestNamespace::shared("cinder").await;
    let (cloud, [a, b]) = install(&scene).await;
    let claims = ["one", "two"];
    let run_on = async |node: &str| {
        let mut pod = manifests::pod(node, &claims);
        pod["spec"]["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        scene.apply(pod);
        scene.running(node).await;
    };
    claims.iter().for_each(|claim| scene.apply(manifests::claim(claim, "diskmoor-cinder")));
    run_on("node-a").await;
    let volumes = [scene.disk_of("one").await, scene.disk_of("two").await];
    assert!(volumes.iter().all(|volume| cloud.holders(volume) == [a.as_str()]));
    // Not synced: unmounting has to do that.
    let write = "for dir in /mnt/*; do head -c 4194304 /dev/urandom > $dir/noise; echo \"I am $dir\" > $dir/name; done";
    let sums = scene.shell("node-a", &format!("{write}; sha256sum /mnt/*/noise")).unwrap();

    scene.run("delete pod node-a");
    run_on("node-b").await;
    assert_eq!(scene.shell("node-b", "sha256sum /mnt/*/noise").unwrap(), sums);
    assert!(volumes.iter().all(|volume| cloud.holders(volume) == [b.as_str()]));
    // From the cloud's side, since two disks that both nodes swap alike would pass so far.
    for (claim, volume) in claims.iter().zip(&volumes) {
        let name = Program::new("debugfs -c -R").arg("cat /name").arg(cloud.volume_file(volume).unwrap()).run();
        assert_eq!(name.unwrap(), format!("I am /mnt/{claim}"));
    }

    scene.run("delete pod/node-b persistentvolumeclaim/one persistentvolumeclaim/two");
    scene.until("the volumes to be deleted", async || cloud.volumes().pop().map_or(Ok(()), Err)).await;
    assert_eq!(cloud.backing_failures(), [""; 0]);
    scene.kubectl(&format!("delete deployments,daemonsets --all --namespace {NAMESPACE}")).run().unwrap();
}

#[tokio::test]
async fn a_server_has_a_device_by_serial_only_while_it_has_memory_and_the_volume() {
    let dir = tempfile::tempdir().unwrap();
    let cloud = OpenStack::start(Options { backing: Some(dir.path().into()), ..Options::default() }).await.unwrap();
    let server = cloud.add_server(ServerSpec::new("a").misleading_names(true)).id;
    let (volume, dev) = (cloud.add_volume(VolumeSpec::new("data")), cloud.dev_root(&server).unwrap());
    let link = dev.join(format!("disk/by-id/virtio-{}", &volume[..20]));
    cloud.attach(&server, &volume).unwrap();
    assert_eq!(link.canonicalize().unwrap(), dev.join("vdc").canonicalize().unwrap());
    let mut device = fs::File::options().write(true).open(&link).unwrap();
    let mut write = || device.write_all(&[1; 4096]).and_then(|()| device.sync_all());

    cloud.set_server_status(&server, ServerStatus::Suspended).unwrap();
    write().unwrap();
    cloud.set_server_status(&server, ServerStatus::Shutoff).unwrap();
    assert!(write().is_err() && !link.is_symlink());
    cloud.set_server_status(&server, ServerStatus::Active).unwrap();
    assert!(link.exists());
    cloud.detach(&server, &volume).unwrap();
    assert!(!link.is_symlink());
    assert_eq!(cloud.backing_failures(), [""; 0]);
}
