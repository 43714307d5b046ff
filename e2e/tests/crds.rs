//! The CRDs, and what a real API server makes of them.

use std::process::Command;

use diskmoor_api::{AzVolumeAttachmentStatus, Role::*, State, State::*, TABLE};
use diskmoor_emulator::Options;
use kube::{ResourceExt, api::Patch};
use serde_json::{Value, json};

use crate::rig::{Disk, Rig, create, plane};

/// Written out apart from the table in the source, which it checks. Each state comes with a way to reach it.
const DESIGN: [(&[State], &[State]); 9] = [
    (&[], &[Pending, Attaching, Detaching]),
    (&[Pending], &[Attaching, Detaching]),
    (&[Attaching], &[Attached, AttachmentFailed, Pending]),
    (&[Attaching, Attached], &[Detaching, ForceDetachPending, Pending]),
    (&[Attaching, AttachmentFailed], &[Detaching, Pending]),
    (&[Detaching], &[Detached, DetachmentFailed, Attached]),
    (&[Detaching, Detached], &[]),
    (&[Detaching, DetachmentFailed], &[ForceDetachPending, Detaching]),
    (&[Detaching, DetachmentFailed, ForceDetachPending], &[Detaching]),
];

fn repository_file(path: &str) -> String {
    std::fs::read_to_string(format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[tokio::test]
async fn rust_and_the_api_server_judge_all_72_pairs_as_designed() {
    let rig = Rig::idle(Options::default()).await;
    let (node, disk) = (rig.node("a").await, rig.disk("d"));
    let mut pairs = 0;
    for (index, (path, allowed)) in DESIGN.into_iter().enumerate() {
        let name = rig.request(&Disk { name: format!("r{index}"), ..disk.clone() }, &node, Primary).await;
        let mut status = AzVolumeAttachmentStatus::default();
        for state in path {
            rig.set_status(&name, json!({"state": state})).await.unwrap();
            status.transition(*state).unwrap();
        }
        let dry_run = async |status: Value| {
            let params = kube::api::PatchParams::default().dry_run();
            rig.records.patch_status(&name, &params, &Patch::Merge(json!({"status": status}))).await
        };
        for to in State::ALL {
            let expected = allowed.contains(&to) || path.last() == Some(&to);
            let answer = dry_run(json!({"state": to, "annotation": {"touched": "yes"}})).await;
            assert_eq!(
                (answer.is_ok(), status.clone().transition(to).is_ok()),
                (expected, expected),
                "{path:?} to {to}"
            );
            if let Err(error) = answer {
                assert!(
                    matches!(&error, kube::Error::Api(status) if status.message.contains("status.state: ")),
                    "{error}"
                );
            }
            pairs += 1;
        }
        for removal in [json!({"state": null}), json!(null)] {
            assert_eq!(dry_run(removal).await.is_ok(), path.is_empty(), "removing {path:?}");
        }
        assert!(dry_run(json!({"state": "Unknown"})).await.is_err());
    }
    assert_eq!(pairs, 72);
}

#[tokio::test]
async fn only_the_role_can_be_edited_and_a_begun_detach_cannot_be_erased() {
    let rig = Rig::idle(Options::default()).await;
    let name = rig.request(&rig.disk("d"), &rig.node("a").await, Primary).await;
    let edit =
        async |spec: Value| rig.records.patch(&name, &Default::default(), &Patch::Merge(json!({"spec": spec}))).await;
    for (field, value) in [
        ("volumeName", json!("x")),
        ("volume_id", json!("x")),
        ("nodeName", json!("x")),
        ("volume_context", json!({"a": "b"})),
    ] {
        let error = edit(json!({field: value})).await.unwrap_err().to_string();
        assert!(error.contains(&format!("spec.{field} is immutable")), "{error}");
    }
    assert!(edit(json!({"role": "primary"})).await.is_err());
    edit(json!({"role": "Replica", "volume_context": {}})).await.unwrap();

    rig.set_status(&name, json!({"state": Detaching, "detach": {}})).await.unwrap();
    assert!(rig.set_status(&name, json!({"state": Attached, "detach": null})).await.is_err());
}

#[tokio::test]
async fn kubectl_get_shows_role_state_and_what_blocks() {
    let rig = Rig::start().await;
    let (a, b, disk) = (rig.node("a").await, rig.node("b").await, rig.disk("d"));
    let first = rig.attach(&disk, &a, Primary).await;
    let second = create(&rig.records, rig.record(&disk, &b, Primary)).await.name_any();
    rig.blocked(&second, "OtherPrimary").await;

    let kubectl = diskmoor_sandbox::Binaries::find(|_| {}).await.unwrap().kubectl.expect("kubectl is needed on PATH");
    let mut command = Command::new(kubectl);
    command.arg("--kubeconfig").arg(plane::shared().kubeconfig()).arg("--cache-dir").arg(&rig.dir);
    let output = command.args(["-n", &rig.id, "get", "azva,azv", "--no-headers"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<Vec<&str>> =
        text.lines().map(|line| line.split_whitespace().collect()).filter(|row: &Vec<_>| !row.is_empty()).collect();
    assert!(rows[0][0].ends_with(&first), "{text}");
    assert_eq!(rows[0][1..7], [&disk.name, &a.name, "Primary", "Primary", "Attached", "0"]);
    assert_eq!(rows[1][1..6], [&disk.name, &b.name, "Primary", "Pending", "OtherPrimary"]);
    assert_eq!(rows[2][1..3], ["Created", &a.name]);
}

#[test]
fn the_committed_crds_are_what_the_binary_prints() {
    let printed = Command::new(env!("CARGO_BIN_EXE_diskmoor")).arg("crds").output().unwrap();
    let printed = String::from_utf8(printed.stdout).unwrap();
    assert!(printed == repository_file("crds/diskmoor.yaml"), "run `cargo run -- crds > crds/diskmoor.yaml`");
    let parsed: Vec<Value> = serde_saphyr::from_multiple(&printed).unwrap();
    let definitions: Vec<_> = parsed.into_iter().map(|crd| serde_json::from_value(crd).unwrap()).collect();
    assert!(diskmoor_api::crds() == definitions);
}

#[test]
fn the_diagram_in_the_docs_is_the_table() {
    let edges = TABLE.iter().map(|edge| {
        let from = edge.from.map_or("[*]".into(), |from| from.to_string());
        format!("    {from} --> {}: {}\n", edge.to, edge.cause)
    });
    let diagram = format!("```mermaid\nstateDiagram-v2\n{}```\n", edges.collect::<String>());
    assert!(
        repository_file("docs/internals/states.md").contains(&diagram),
        "docs/internals/states.md should have:\n{diagram}"
    );
}

#[test]
fn the_docs_explain_every_reason_for_waiting() {
    let docs = repository_file("docs/reference/reasons.md");
    for reason in diskmoor_core::reason::Reason::ALL {
        assert!(docs.contains(&format!("`{}`", reason.name())), "docs/reference/reasons.md lacks {}", reason.name());
    }
}
