//! Kills the processes that use a disk which has been taken from the node. They would go on serving from memory.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, Instant},
};

use diskmoor_types::DiskId;
use futures::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::{
    error::Result,
    processes::{self, Process, Use},
    staged_volume::StagedVolume,
    tool::blocking,
    volumes::Volumes,
};

const INTERVAL: Duration = Duration::from_secs(1);
/// A node that is being fenced usually gets no answer at all.
const API_TIMEOUT: Duration = Duration::from_secs(2);
const ASK_INTERVAL: Duration = Duration::from_secs(5);
/// How the names of the node's own programs begin. They open a volume's files on behalf of pods.
const NODE_PROGRAMS: [&str; 11] =
    ["kubelet", "containerd", "dockerd", "cri-dockerd", "crio", "conmon", "runc", "crun", "k3s", "rke2", "systemd"];

/// Runs for ever, and kills the users of each staged disk whose device has gone, unless the API server says that the
/// disk was not taken away. It goes on doing so, since a kubelet that is cut off restarts their containers.
pub async fn follow(volumes: &Volumes) {
    // For each such disk: when the API server was asked, and whether the disk counts as taken.
    let mut verdicts: HashMap<String, (Instant, bool)> = HashMap::new();
    loop {
        sleep(INTERVAL).await;
        let mut gone = volumes.staged_volumes.all().unwrap_or_default();
        gone.retain(StagedVolume::is_gone);
        verdicts.retain(|disk, (asked, _)| asked.elapsed() < ASK_INTERVAL && gone.iter().any(|it| it.disk == *disk));
        let rounds = gone.iter().map(async |staged_volume| {
            let (asked, is_taken) = match verdicts.get(&staged_volume.disk) {
                Some(verdict) => *verdict,
                None => {
                    let in_force = timeout(API_TIMEOUT, volumes.records.is_in_force(staged_volume)).await;
                    (Instant::now(), !matches!(in_force, Ok(Ok(true))))
                }
            };
            if is_taken && staged_volume.is_gone() {
                users_of(volumes, staged_volume).await.unwrap_or_else(|error| warn!("{error}"));
            }
            (staged_volume.disk.clone(), (asked, is_taken))
        });
        verdicts = join_all(rounds).await.into_iter().collect();
    }
}

/// Kills what has the disk open, and the containers that have it mounted as their volume.
pub async fn users_of(volumes: &Volumes, staged_volume: &StagedVolume) -> Result<()> {
    let pods_folder = volumes.real_kubelet_dir()?.join("pods");
    let pods: Vec<_> =
        volumes.published_at(staged_volume)?.iter().filter_map(|path| pod_uid(path, &pods_folder)).collect();
    let (staged_volume, staged_volumes) = (staged_volume.clone(), volumes.staged_volumes.clone());
    blocking(move || {
        let (number, disk) = (staged_volume.device.number, DiskId::new(&staged_volume.disk));
        let ancestors: Vec<_> = Process(std::process::id()).ancestors().collect();
        let is_user = |process: &Process| {
            let is_in_pod = pods.iter().any(|uid| process.is_in_pod(uid));
            let has_files = || (is_in_pod && process.sees(number)) || process.has(Use::Filesystem(number));
            let name = process.name();
            // The container runtime's helpers pass through a pod's cgroup with the host's mount table.
            !ancestors.contains(process)
                && !NODE_PROGRAMS.iter().any(|program| name.starts_with(program) && (!is_in_pod || *program == "runc"))
                && (process.has(Use::Device(number)) || has_files())
        };
        for process in processes::others().filter(is_user) {
            // The disk may have been unstaged during the search, and its number given to another.
            if !staged_volume.owns_number() || staged_volumes.get(&disk)?.as_ref() != Some(&staged_volume) {
                break;
            }
            warn!("killing {process}, which uses the disk {disk} that has been taken from this node");
            if let Some(Err(error)) = Pid::from_raw(process.0.cast_signed()).map(|id| kill_process(id, Signal::KILL)) {
                warn!("cannot kill {process}: {error}");
            }
        }
        Ok(())
    })
    .await
}

/// A pod's filesystems are mounted below `pods/UID`.
fn pod_uid(mount: &Path, pods_folder: &Path) -> Option<String> {
    let uid = mount.strip_prefix(pods_folder).ok()?.iter().next()?.to_str()?;
    uuid::Uuid::try_parse(uid).is_ok().then(|| uid.into())
}
