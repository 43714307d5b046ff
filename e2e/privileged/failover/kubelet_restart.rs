//! The kubelet restarts between the unpublish and the unstage of a volume, and so forgets that it is mounted.

use std::{fs, path::PathBuf, time::Instant};

use diskmoor_sandbox::Process;

use super::stage::WritingPod;

/// A process outside any pod. It keeps the staging mount busy, so that the unstage fails, and writes to it.
struct HostWriter {
    process: Process,
    log: PathBuf,
}

impl HostWriter {
    async fn start(stage: &WritingPod) -> Self {
        let script = format!(
            "cd {}
            while :; do
                if echo line | dd of=host oflag=append conv=notrunc,fsync status=none; then echo $EPOCHREALTIME; fi
                sleep 0.1
            done",
            stage.staging_path()
        );
        let log = stage.scene.dir.join(format!("{}.log", stage.scene.namespace));
        let writer = Self { process: stage.old.spawn(&script, &log).unwrap(), log };
        stage.scene.until("a write from the host", async || writer.last_write().ok_or(())).await;
        writer
    }

    /// When its last fsync succeeded.
    fn last_write(&self) -> Option<f64> {
        fs::read_to_string(&self.log).unwrap().lines().rev().find_map(|line| line.parse().ok())
    }
}

/// Moves the pod away, and stops the old node's kubelet while it fails to unstage. Returns the successor's uid.
async fn stop_kubelet_before_unstage(stage: &WritingPod) -> String {
    let uid = stage.delete_pod("").await;
    stage.old.stop_kubelet().unwrap();
    assert!(stage.is_listed_in_use().await && is_staged(stage));
    uid
}

fn is_staged(stage: &WritingPod) -> bool {
    stage.old.shell("cat /proc/self/mountinfo").unwrap().contains(&stage.staging_path())
}

#[tokio::test]
async fn a_forgotten_mount_that_is_still_written_to_is_detached_before_the_successor_starts() {
    let stage = WritingPod::set("forgotten-and-busy").await;
    let writer = HostWriter::start(&stage).await;
    let uid = stop_kubelet_before_unstage(&stage).await;
    let began = Instant::now();
    stage.old.start_kubelet().unwrap();

    let successor = stage.successor(&uid).await;
    successor.acknowledges(&stage.scene, 5).await;
    assert!(writer.last_write().unwrap() < successor.started, "two nodes wrote to the disk");
    assert!(stage.cloud_writes_since(began).iter().any(|call| !call.detached.is_empty()));
    let is_killed = async || writer.process.try_wait().unwrap().ok_or("running");
    stage.scene.until("the plugin to kill the writer on the host", is_killed).await;
    stage.move_back(&successor).await;
}

#[tokio::test]
async fn a_forgotten_mount_that_is_idle_is_unmounted_by_the_plugin_and_the_move_needs_no_cloud_write() {
    let stage = WritingPod::set("forgotten-and-idle").await;
    let writer = HostWriter::start(&stage).await;
    let uid = stop_kubelet_before_unstage(&stage).await;
    drop(writer);
    let began = Instant::now();
    stage.old.start_kubelet().unwrap();

    let successor = stage.successor(&uid).await;
    assert!(!is_staged(&stage), "two nodes have the disk mounted");
    assert!(stage.cloud_writes_since(began).is_empty() && !stage.is_tainted().await);
    stage.move_back(&successor).await;
}
