//! A node dies under a pod that is writing, and later returns. Nobody helps the pod, and the chart has its defaults.

mod benchmark;
mod direct;
mod existing_disk;
mod kubelet_restart;
mod ledger;
mod stage;
mod timing;

use self::stage::WritingPod;
use crate::program::Program;

#[tokio::test]
async fn a_pod_whose_node_loses_power_resumes_on_the_replica_with_every_acknowledged_record() {
    let stage = WritingPod::set("power-cut").await;
    let WritingPod { scene, old, .. } = &stage;
    let boot_id = stage.boot_id().await;

    stage.cut_power();
    let superblock = Program::new("dumpe2fs -h").arg(stage.disk_file()).run().unwrap();
    assert!(superblock.contains("needs_recovery"), "the filesystem was unmounted cleanly");

    let successor = stage.fail_over().await;
    stage.assert_old_writer_stopped_before(&successor);
    let events = scene.run("get events --field-selector reason=FailoverStarted");
    assert!(events.contains("answers no probe"), "{events}");

    old.reconnect().unwrap();
    old.boot().unwrap();
    stage.move_back(&successor).await;
    assert_ne!(stage.boot_id().await, boot_id);
}

/// `run --no-fence` runs this one, and expects it to fail.
#[tokio::test]
async fn a_pod_that_goes_on_writing_on_a_cut_off_node_is_stopped_before_its_successor_starts() {
    let stage = WritingPod::set("partition").await;
    let WritingPod { scene, old, writer, .. } = &stage;
    let boot_id = stage.boot_id().await;

    old.cut_off().unwrap();
    let before = writer.acknowledged().len();
    writer.acknowledges(scene, before + 5).await;

    let successor = stage.fail_over().await;
    successor.acknowledges(scene, 5).await;
    stage.assert_old_writer_stopped_before(&successor);
    let is_killed = async || old.shell("! grep -l '[a]cknowledged' /proc/[0-9]*/cmdline");
    scene.until("the plugin, which cannot reach the API server, to kill the old writer", is_killed).await;

    old.reconnect().unwrap();
    stage.move_back(&successor).await;
    assert_eq!(stage.boot_id().await, boot_id);
}
