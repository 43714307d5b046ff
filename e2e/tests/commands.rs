//! `sandbox up`, `sandbox down` and `demo`, run as a user runs them. Each test has a sandbox of its own.
//!
//! `release` runs the plain demo, from the archive.

mod sandbox;

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    time::{Duration, Instant},
};

use diskmoor_api::{
    AzVolumeAttachment, Role,
    keys::{CINDER_DRIVER, DEFAULT_NAMESPACE, DRIVER_LABEL, REPLICAS},
};
use diskmoor_sandbox::{Binaries, Signal, connect, objects};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod},
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use rustix::process::{Pid, kill_process, kill_process_group};
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;

use crate::rig::{create, patch};

/// An empty folder outside the checkout, which is both the working folder and `TMPDIR`.
pub struct WorkDir(TempDir);

impl WorkDir {
    pub fn new() -> Self {
        // The space must survive every command line and the printed advice.
        Self(tempfile::Builder::new().prefix("my desk").tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    fn diskmoor(&self, args: &str) -> Command {
        self.command(Path::new(env!("CARGO_BIN_EXE_diskmoor")), args)
    }

    pub fn command(&self, program: &Path, args: &str) -> Command {
        let mut command = Command::new(program);
        command.args(args.split(' ')).current_dir(self.0.path()).env("TMPDIR", self.0.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        command
    }

    fn succeeds(&self, args: &str) -> String {
        let output = self.diskmoor(args).output().unwrap();
        assert!(output.status.success(), "diskmoor {args}: {}", text(&output));
        text(&output)
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join("box").join(name)
    }

    fn example<K: DeserializeOwned>(&self, name: &str) -> K {
        serde_saphyr::from_str(&fs::read_to_string(self.file(name)).unwrap()).unwrap()
    }

    /// Every live process that works in the folder or names it in an argument.
    pub fn processes(&self) -> Vec<(Pid, String)> {
        let work_dir = self.0.path().to_str().unwrap();
        let describe = |entry: fs::DirEntry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            let line = fs::read_to_string(entry.path().join("cmdline")).ok()?.replace('\0', " ");
            let cwd = fs::read_link(entry.path().join("cwd")).ok()?;
            (line.contains(work_dir) || cwd.starts_with(work_dir)).then_some((pid, line))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect()
    }

    fn process(&self, words: &str) -> Pid {
        self.processes().into_iter().find(|(_, line)| line.contains(words)).expect(words).0
    }

    fn leftovers(&self) -> Vec<String> {
        let files = fs::read_dir(self.0.path()).unwrap().flatten().map(|entry| entry.path().display().to_string());
        files.chain(self.processes().into_iter().map(|(_, line)| line)).collect()
    }

    #[track_caller]
    pub fn assert_bare(&self) {
        assert_eq!(self.leftovers(), [""; 0]);
    }

    /// Starts `up`, and returns while its control plane is starting.
    async fn half_up(&self) -> Child {
        let up = self.diskmoor("sandbox up --dir box").spawn().unwrap();
        until("the API server is started", async || self.file("run/kube-apiserver.log").exists()).await;
        up
    }
}

impl Drop for WorkDir {
    fn drop(&mut self) {
        let _ = self.diskmoor("sandbox down --dir box").output();
    }
}

pub fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

async fn until(what: &str, holds: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !holds().await {
        assert!(Instant::now() < deadline, "timed out until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test]
async fn a_sandbox_serves_its_own_examples_outlasts_its_controller_and_leaves_nothing() {
    let work_dir = WorkDir::new();
    let said = work_dir.succeeds("sandbox up --dir box");
    assert!(said.contains(&format!("export KUBECONFIG='{}'", work_dir.file("kubeconfig").display())), "{said}");
    let client = connect(&work_dir.file("kubeconfig")).await.unwrap();
    let records = Api::<AzVolumeAttachment>::namespaced(client.clone(), DEFAULT_NAMESPACE);
    let pods = Api::<Pod>::default_namespaced(client.clone());

    let record = records.create(&Default::default(), &work_dir.example("attachment.yaml")).await.unwrap().name_any();
    let pod = pods.create(&Default::default(), &work_dir.example("pod.yaml")).await.unwrap().name_any();
    let role = async || records.get(&record).await.unwrap().status?.usable_as();
    let phase = async || pods.get(&pod).await.unwrap().status?.phase;
    until("the disk is attached", async || role().await == Some(Role::Primary)).await;
    until("the pod runs", async || phase().await.as_deref() == Some("Running")).await;

    assert!(said.contains(&format!("kubectl annotate pvc shared {REPLICAS}=1")), "{said}");
    let claims = Api::<PersistentVolumeClaim>::default_namespaced(client.clone());
    patch(&claims, "shared", json!({"metadata": {"annotations": {REPLICAS: "1"}}})).await;
    create::<StatefulSet>(&Api::default_namespaced(client), work_dir.example("statefulset.yaml")).await;
    until("the StatefulSet's disk has a replica", async || {
        let all = records.list(&Default::default()).await.unwrap();
        all.into_iter().any(|record| record.status.and_then(|status| status.usable_as()) == Some(Role::Replica))
    })
    .await;

    let running = work_dir.processes();
    assert_eq!(running.len(), 6, "{running:#?}");
    assert!(work_dir.succeeds("sandbox up --dir box").contains("already running"));
    assert_eq!(work_dir.processes(), running);

    kill_process(work_dir.process(" controller --kubeconfig"), Signal::KILL).unwrap();
    records.delete(&record, &Default::default()).await.unwrap();
    until("a new controller detaches the disk", async || records.get_opt(&record).await.unwrap().is_none()).await;
    let mut twin: Pod = work_dir.example("pod.yaml");
    twin.metadata.name = Some("twin".into());
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    until("it steers pods", async || pods.create(&dry_run, &twin).await.unwrap().spec.unwrap().affinity.is_some())
        .await;

    work_dir.succeeds("sandbox down --dir box");
    work_dir.assert_bare();
    assert!(work_dir.succeeds("sandbox down --dir box").contains("There is no sandbox"));
}

#[tokio::test]
async fn a_killed_supervisor_takes_its_processes_along_and_down_removes_the_rest() {
    let work_dir = WorkDir::new();
    work_dir.succeeds("sandbox up --dir box --profile recorded");
    kill_process(work_dir.process("sandbox supervise --profile recorded"), Signal::KILL).unwrap();
    until("every process has ended", async || work_dir.processes().is_empty()).await;
    assert!(work_dir.file("kubeconfig").exists());
    work_dir.succeeds("sandbox down --dir box");
    work_dir.assert_bare();
}

#[tokio::test]
async fn an_interrupted_up_has_cleaned_up_when_it_returns() {
    let work_dir = WorkDir::new();
    let up = work_dir.half_up().await;
    kill_process_group(Pid::from_child(&up), Signal::INT).unwrap();
    let output = up.wait_with_output().unwrap();
    assert!(!output.status.success() && text(&output).contains("interrupted"), "{}", text(&output));
    work_dir.assert_bare();
}

#[tokio::test]
async fn a_sandbox_whose_up_is_killed_removes_itself() {
    let work_dir = WorkDir::new();
    let mut up = work_dir.half_up().await;
    up.kill().unwrap();
    up.wait().unwrap();
    until("nothing is left", async || work_dir.leftovers().is_empty()).await;
}

#[tokio::test]
async fn down_stops_a_sandbox_that_is_still_starting() {
    let work_dir = WorkDir::new();
    let up = work_dir.half_up().await;
    work_dir.succeeds("sandbox down --dir box");
    let output = up.wait_with_output().unwrap();
    assert!(!output.status.success() && text(&output).contains("stopped before it was ready"), "{}", text(&output));
    work_dir.assert_bare();
}

#[tokio::test]
async fn a_failed_up_quotes_the_log_and_leaves_nothing() {
    let (work_dir, assets) = (WorkDir::new(), tempfile::tempdir().unwrap());
    let broken = assets.path().join("kube-apiserver");
    let real = Binaries::find(|_| {}).await.unwrap();
    let script = format!("#!/bin/sh\necho v{}\necho no such flag\nexit 1\n", real.kubernetes_version);
    fs::write(&broken, script).unwrap();
    fs::set_permissions(&broken, fs::Permissions::from_mode(0o755)).unwrap();
    for program in [real.etcd, real.controller_manager, real.scheduler] {
        std::os::unix::fs::symlink(&program, assets.path().join(program.file_name().unwrap())).unwrap();
    }

    let output = work_dir.diskmoor("sandbox up --dir box").env("KUBEBUILDER_ASSETS", assets.path()).output().unwrap();
    let said = text(&output);
    assert!(
        !output.status.success() && said.contains("kube-apiserver ended") && said.contains("no such flag"),
        "{said}"
    );
    work_dir.assert_bare();
}

#[tokio::test]
async fn a_cinder_sandbox_serves_its_own_examples_and_gives_a_new_claim_a_volume() {
    let work_dir = WorkDir::new();
    let said = work_dir.succeeds("sandbox up --dir box --cloud cinder");
    assert!(said.contains("emulated OpenStack"), "{said}");
    let client = connect(&work_dir.file("kubeconfig")).await.unwrap();
    let records = Api::<AzVolumeAttachment>::namespaced(client.clone(), DEFAULT_NAMESPACE);
    create(&records, work_dir.example("attachment.yaml")).await;
    let mut claim = objects::claim("default", "new", "");
    claim.spec.as_mut().unwrap().storage_class_name = None;
    create(&Api::default_namespaced(client.clone()), claim).await;
    for pod in [work_dir.example("pod.yaml"), objects::pod("default", "new", &["new"], None)] {
        create(&Api::default_namespaced(client.clone()), pod).await;
    }
    until("three Cinder volumes are attached", async || {
        let all = records.list(&ListParams::default().labels(&format!("{DRIVER_LABEL}={CINDER_DRIVER}"))).await;
        all.unwrap().into_iter().filter_map(|record| record.status?.usable_as()).count() == 3
    })
    .await;
    sandbox::grow_and_restore(&work_dir, &client, "new").await;
    sandbox::start_with_replica(&work_dir, &client).await;
    work_dir.succeeds("sandbox down --dir box");
    work_dir.assert_bare();
}

#[test]
fn the_demo_passes_on_cinder() {
    let work_dir = WorkDir::new();
    let said = work_dir.succeeds("demo --cloud cinder");
    assert!(said.contains("OpenStack emulator") && !said.contains("LUN") && !said.contains("by force"), "{said}");
    assert!(said.contains("7/7  ") && said.contains("checks passed"), "{said}");
    work_dir.assert_bare();
}

#[test]
fn every_scene_of_the_demo_fails_when_the_cloud_is_not_as_the_records_say() {
    let work_dir = WorkDir::new();
    let output = work_dir.diskmoor("demo --tamper").output().unwrap();
    let said = text(&output);
    assert_eq!(output.status.code(), Some(1), "{said}");
    let scenes: Vec<_> = said.split("/7  ").skip(1).collect();
    assert_eq!(scenes.len(), 7, "{said}");
    assert!(scenes.iter().all(|scene| scene.contains("✗ expected: the cloud has")), "{said}");
    assert!(said.contains("✗ expected: the 7 records are exactly"), "{said}");
    work_dir.assert_bare();
}

#[test]
fn ctrl_c_in_the_middle_of_the_demo_leaves_nothing() {
    let work_dir = WorkDir::new();
    let mut demo = work_dir.diskmoor("demo").spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("2/7")), "{}", text(&demo.wait_with_output().unwrap()));
    kill_process_group(Pid::from_child(&demo), Signal::INT).unwrap();
    let output = demo.wait_with_output().unwrap();
    assert!(!output.status.success() && text(&output).contains("interrupted"), "{}", text(&output));
    work_dir.assert_bare();
}
