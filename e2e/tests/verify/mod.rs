//! `diskmoor verify` against the Azure emulator. The faults of a disk itself are in the tests of `diskmoor-verify`.

pub mod command;
pub mod nodes;

use std::{
    net::Ipv4Addr,
    sync::{Arc, atomic::Ordering::SeqCst},
};

use diskmoor_api::{Role, keys};
use diskmoor_emulator::{ArmError, CallKind, Fault, Options, VmSpec};
use diskmoor_sandbox::Signal;
use k8s_openapi::api::{core::v1::ConfigMap, rbac::v1::ClusterRole, storage::v1::StorageClass};
use kube::{ResourceExt, api::ListParams};
use serde_json::json;

use self::{
    command::{Verify, entry, leftovers, with_status},
    nodes::{Nodes, Runtime},
};
use crate::rig::{Disk, Node, Rig, create, patch};

const NONE: [&str; 0] = [];

struct Stage {
    rig: Rig,
    nodes: Nodes,
    /// A class of shared disks, with each setting that a scratch disk must not inherit.
    class: String,
}

impl Stage {
    async fn start() -> Self {
        Self::with(None, &[]).await
    }

    async fn with(runtime: Option<Runtime>, controller_flags: &[&str]) -> Self {
        let options = Options { metadata_address: Some((Ipv4Addr::LOCALHOST, 0).into()), ..Options::default() };
        let rig = Rig::with(options, controller_flags).await;
        let pair = ["a", "b"].map(|short| {
            let vm = rig.azure.add_vm(VmSpec::standalone(rig.name(short)));
            let node = Node { name: vm.computer_name.clone(), vm };
            let spec = rig.live_spec(&node);
            (node, spec)
        });
        let world = rig.azure.world();
        let runtime = runtime.unwrap_or(Runtime::Memory(Arc::new(move |vm, disk| world.is_attached(vm, disk))));
        let nodes = Nodes::start(&rig, pair, "azure", runtime).await;
        let class = json!({
            "metadata": {"name": rig.name("shared"), "annotations": {"diskmoor.io/failover": "true"}},
            "parameters": {"skuName": "Premium_LRS", "maxShares": "3", "maxMountReplicaCount": "2", "diskName": "taken"},
            "reclaimPolicy": "Retain",
        });
        Self { class: rig.class("shared", class).await, rig, nodes }
    }

    fn verify(&self, flags: &str) -> Verify<'_> {
        Verify::start(&self.rig, &self.nodes, &self.class, flags)
    }

    async fn assert_nothing_is_left(&self) {
        assert_eq!(leftovers(&self.rig, &self.nodes).await, NONE);
        assert_eq!(Vec::from_iter(self.rig.disks_made()), NONE);
    }
}

impl Drop for Stage {
    /// The rig's check of one Primary does not know that the shared class's scratch volumes are multi-node.
    fn drop(&mut self) {
        if self.class.ends_with("shared") {
            let disks = self.rig.disk_writes().into_iter().map(|call| Disk { name: String::new(), handle: call.path });
            disks.for_each(|disk| self.rig.allow_primaries(&disk));
        }
    }
}

/// The run's name, from the command that it offers for its removal.
fn run_named_in(said: &str) -> &str {
    said.lines().find_map(|line| line.trim().strip_prefix("kubectl delete storageclass ")).unwrap()
}

fn forbidden() -> Fault {
    Fault::reject(ArmError::forbidden("Microsoft.Compute/virtualMachines/write", "/the/scope"))
}

#[tokio::test]
async fn a_faithful_cloud_passes_and_other_disks_keep_their_place_and_stay_off_the_writers_lun() {
    let stage = Stage::with(None, &["--audit-interval=1s"]).await;
    let (rig, writer) = (&stage.rig, &stage.nodes.writer);
    let (before, during) = (rig.volume("before").await, rig.volume("during").await);
    let record = rig.attach(&before, writer, Role::Primary).await;
    let untouched = rig.records.get(&record).await.unwrap();
    stage.nodes.plugins_clean.store(false, SeqCst);

    let verify = stage.verify("--yes -o json");
    verify.has_said("Reading the detached node's key").await;
    rig.attach(&during, writer, Role::Primary).await;
    let mut luns = Vec::from_iter(rig.azure.disks_on(writer).iter().map(|it| it.lun));
    luns.sort_unstable();
    assert_eq!(luns, [0, 2], "the scratch disk had LUN 1");
    stage.nodes.plugins_clean.store(true, SeqCst);
    let run = verify.end().await;

    let all =
        ["pods", "create", "attach", "attach", "metadata", "holders", "abort", "fence", "key", "detach", "cleanup"];
    assert_eq!((run.code, &run.json()["passed"]), (0, &json!(true)), "{run:#?}");
    assert_eq!(with_status(&run, "pass"), all, "{run:#?}");
    assert!(run.err.contains("one shared disk of 4 GiB") && run.err.contains("It costs"), "{}", run.err);
    stage.assert_nothing_is_left().await;
    assert_eq!(rig.records.get(&record).await.unwrap(), untouched);

    // The writer's VM had the two other attaches as well.
    let scratch = rig
        .updates()
        .into_iter()
        .filter(|it| it.attached.iter().chain(&it.detached).any(|disk| disk.contains("/pvc-")));
    let updates =
        Vec::from_iter(scratch.map(|it| (it.vm.unwrap() == writer.vm.id, it.detached.len(), it.forced.len())));
    assert_eq!(updates, [(true, 0, 0), (false, 0, 0), (true, 1, 1), (false, 1, 0)]);
    assert_eq!(rig.updates().len(), 6);
}

#[tokio::test]
async fn an_unshared_class_is_checked_without_reservations() {
    let mut stage = Stage::start().await;
    stage.class = stage.rig.class("plain", json!({})).await;
    let run = stage.verify("--yes -o json").end().await;
    assert_eq!(
        (run.code, with_status(&run, "skip")),
        (0, ["holders", "abort", "key"].map(String::from).into()),
        "{run:#?}"
    );
    assert_eq!(stage.rig.updates().iter().map(|call| call.forced.len()).sum::<usize>(), 1);
    stage.assert_nothing_is_left().await;
}

#[tokio::test]
async fn the_real_agent_finds_each_broken_assumption_of_a_cloud_whose_disk_is_a_plain_file() {
    let stage = Stage::with(Some(Runtime::Binary), &[]).await;
    let azure = &stage.rig.azure;
    azure.configure(|it| it.violations.metadata_without_disks = true);
    let verify = stage.verify("--yes --timeout 30s");
    verify.has_said(&format!("Attaching the disk to {}", stage.nodes.successor.name)).await;
    azure.configure(|it| it.violations.metadata_without_disks = false);

    let pods = stage.rig.pods().list(&ListParams::default().labels("diskmoor.io/verify")).await.unwrap();
    let spec = json!(pods.items[0].spec);
    assert_eq!(
        (&spec["containers"][0]["image"], &spec["hostNetwork"]),
        (&json!("example.test/diskmoor:1"), &json!(true))
    );
    assert_eq!(spec["volumes"], json!([{"name": "dev", "hostPath": {"path": "/dev", "type": ""}}]));

    let run = verify.end().await;
    let failed = run.out.lines().filter_map(|line| line.strip_prefix("✗ ")?.split(' ').next());
    assert_eq!((run.code, Vec::from_iter(failed)), (1, vec!["metadata", "abort", "fence"]), "{}", run.out);
    let text = Vec::from_iter(run.out.split_whitespace()).join(" ");
    for part in ["it does not list the disk", "not a block device", "192 writes began after it", "power-off"] {
        assert!(text.contains(part), "no {part:?} in {}", run.out);
    }
    stage.assert_nothing_is_left().await;
}

#[tokio::test]
async fn a_shared_disk_that_hides_a_holder_fails_and_ends_the_run() {
    let stage = Stage::start().await;
    stage.rig.azure.configure(|it| it.violations.later_holders_hidden = true);
    let verify = stage.verify("--yes -o json");
    verify.has_said("Removing the scratch objects").await;
    // The controller would otherwise wait some seconds for the holder to show.
    stage.rig.azure.configure(|it| it.violations.later_holders_hidden = false);
    let run = verify.end().await;
    assert_eq!((run.code, with_status(&run, "fail")), (1, vec!["holders".into()]), "{run:#?}");
    assert!(entry(&run, "holders")["message"].as_str().unwrap().contains(&stage.nodes.successor.name), "{run:#?}");
    assert_eq!(entry(&run, "fence")["status"], "skip");
    stage.assert_nothing_is_left().await;
}

#[tokio::test]
async fn each_cloud_call_that_is_forbidden_fails_its_own_check_and_leaves_nothing() {
    let stage = Stage::start().await;
    let cases = [
        ("create", forbidden().on(CallKind::DiskWrite)),
        ("attach", forbidden().attaches()),
        ("fence", forbidden().forced(true)),
        ("detach", forbidden().detaches().forced(false)),
    ];
    for (check, fault) in cases {
        stage.rig.azure.inject(fault);
        let verify = stage.verify("--yes -o json");
        verify.has_said("Removing the scratch objects").await;
        // The clean-up has to find its own way round a forced detach that is refused.
        if check != "fence" {
            stage.rig.azure.clear_faults();
        }
        let run = verify.end().await;
        assert_eq!((run.code, with_status(&run, "fail")), (1, vec![check.into()]), "{run:#?}");
        assert!(entry(&run, check)["message"].as_str().unwrap().contains("AuthorizationFailed"), "{run:#?}");
        stage.assert_nothing_is_left().await;
        stage.rig.azure.clear_faults();
    }
}

#[tokio::test]
async fn an_interrupt_during_a_creation_or_under_a_running_writer_leaves_nothing() {
    let stage = Stage::start().await;
    let cases = [
        (Signal::TERM, Fault::hold_operation().on(CallKind::DiskWrite)),
        (Signal::INT, Fault::hold_operation().forced(true)),
    ];
    for (signal, fault) in cases {
        let held = stage.rig.azure.inject(fault);
        let verify = stage.verify("--yes -o json");
        held.reached().await;
        stage.rig.eventually("the writer's state", || stage.nodes.is_writing() == (signal == Signal::INT)).await;
        verify.signal(signal);
        verify.has_said("Removing the scratch objects").await;
        stage.rig.eventually("the writer to stop", || !stage.nodes.is_writing()).await;
        held.release();
        let run = verify.end().await;
        assert_eq!((run.code, &run.json()["interrupted"]), (1, &json!(true)), "{run:#?}");
        assert_eq!([entry(&run, "fence"), entry(&run, "cleanup")].map(|it| it["status"].clone()), ["skip", "pass"]);
        stage.assert_nothing_is_left().await;
    }
}

#[tokio::test]
async fn a_disk_that_the_cloud_refuses_to_delete_fails_the_cleanup() {
    let stage = Stage::start().await;
    let attaching = stage.rig.azure.inject(Fault::hold_result().attaches().once());
    let verify = stage.verify("--yes -o json --timeout 30s");
    attaching.reached().await;
    stage.rig.azure.inject(forbidden().on(CallKind::DiskWrite));
    attaching.release();
    let run = verify.end().await;
    assert_eq!((run.code, with_status(&run, "fail")), (1, vec!["cleanup".into()]), "{run:#?}");
    assert!(entry(&run, "cleanup")["command"].as_str().unwrap().contains("kubectl delete storageclass"), "{run:#?}");
    assert_eq!(stage.rig.disks_made().len(), 1);
}

#[tokio::test]
async fn a_run_that_is_killed_under_its_writer_is_removed_by_its_own_pods() {
    let stage = Stage::start().await;
    let rig = &stage.rig;
    let held = rig.azure.inject(Fault::hold_operation().forced(true));
    let verify = stage.verify("--yes");
    held.reached().await;
    verify.signal(Signal::KILL);
    held.release();
    let said = verify.end().await.err;
    assert_eq!(rig.disks_made().len(), 1);

    let (classes, run) = (rig.all::<StorageClass>(), run_named_in(&said));
    rig.until("the run's class to go", async || classes.get_opt(run).await.unwrap().map_or(Ok(()), Err)).await;
    let is_clean = async || {
        let mut left = leftovers(rig, &stage.nodes).await;
        left.extend(rig.disks_made());
        left.extend(rig.all::<ClusterRole>().get_opt(run).await.unwrap().map(|role| role.name_any()));
        if left.is_empty() { Ok(()) } else { Err(left) }
    };
    rig.until("the rest of the run to go", is_clean).await;
}

#[tokio::test]
async fn what_a_killed_run_without_pods_has_left_goes_with_the_next_run_or_with_its_class() {
    let stage = Stage::start().await;
    let (rig, mailboxes) = (&stage.rig, stage.rig.own::<ConfigMap>());
    let kill_a_run = async || {
        let held = rig.azure.inject(Fault::hold_result().attaches());
        let verify = stage.verify("--yes");
        held.reached().await;
        verify.signal(Signal::KILL);
        held.release();
        let agents = ListParams::default().labels("diskmoor.io/verify");
        rig.pods().delete_collection(&Default::default(), &agents).await.unwrap();
        verify.end().await
    };
    kill_a_run().await;
    let first = mailboxes.list(&ListParams::default().labels("diskmoor.io/verify")).await.unwrap().items[0].name_any();

    // The second run cannot yet tell that the first has ended, and leaves it alone.
    let said = kill_a_run().await.err;
    assert_eq!(rig.disks_made().len(), 2);
    rig.all::<StorageClass>().delete(run_named_in(&said), &Default::default()).await.unwrap();
    rig.eventually("the second run's disk to go", || rig.disks_made().len() == 1).await;

    patch(&mailboxes, &first, json!({"data": {"renewed": "2020-01-01T00:00:00Z"}})).await;
    let run = stage.verify("--yes -o json").end().await;
    assert_eq!(
        (run.code, &run.json()["notes"]),
        (0, &json!([format!("Removed what the earlier run {first} had left.")]))
    );
    stage.assert_nothing_is_left().await;
}

#[tokio::test]
async fn no_disk_is_made_without_consent_on_a_full_node_or_with_an_image_that_lacks_the_agent() {
    let stage = Stage::with(Some(Runtime::OldImage), &[]).await;
    let (rig, nodes) = (&stage.rig, &stage.nodes);
    let declined = stage.verify("").end().await;
    assert!(
        declined.code == 1 && declined.err.contains("Begin? [y/N]") && declined.err.contains("--yes"),
        "{declined:#?}"
    );

    let foreign = rig.class("foreign", json!({"provisioner": "other.example.test"})).await;
    for (class, cause) in
        [("../nodes", "does not exist"), (&foreign, "has no pod of diskmoor's plugin for other.example.test")]
    {
        let run = Verify::start(rig, nodes, class, "--yes").end().await;
        assert!(run.code == 1 && run.err.contains(cause), "{run:#?}");
    }

    let run = stage.verify("--yes -o json").end().await;
    assert_eq!((run.code, with_status(&run, "fail")), (1, vec!["pods".into()]), "{run:#?}");
    assert!(entry(&run, "pods")["message"].as_str().unwrap().contains("unrecognized subcommand"), "{run:#?}");

    for index in 1..nodes.successor.vm.slots {
        let mut record = rig.record(&rig.disk(&format!("d{index}")), &nodes.successor, Role::Primary);
        record.annotations_mut().clear();
        record.labels_mut().insert(keys::NODE_LABEL.into(), nodes.successor.name.clone());
        create(&rig.records, record).await;
    }
    let run = stage.verify("--yes").end().await;
    assert!(run.code == 1 && run.err.contains("choose one with 2 free"), "{run:#?}");
    assert!(rig.disk_writes().is_empty());
    stage.assert_nothing_is_left().await;
}
