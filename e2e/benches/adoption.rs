//! The first start on attachments that the upstream driver made, under Azure's limits, while a pod asks for a disk.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use diskmoor_api::{
    AzVolumeAttachment, Role,
    keys::{AZURE_DRIVER, DEFAULT_NAMESPACE},
};
use diskmoor_core::names;
use diskmoor_emulator::{CallKind, Options, Throttling};
use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1::VolumeAttachment};
use kube::{Api, ResourceExt, runtime::watcher::Config};
use serde_json::{from_value, json};

use crate::{
    attacher::Program,
    feed::Feed,
    rig::{create, patch},
    row::Row,
    short,
    stage::{BenchCluster, Host, Volume, deal, for_all, set_status},
};

/// Attachments, nodes, and the seconds that their adoption may take.
const SIZES: [(usize, usize, f64); 2] = [(1000, 200, 30.0), (10_000, 1000, 180.0)];
const SHORT_SIZE: (usize, usize, f64) = (4, 2, 30.0);

pub async fn run(program: &Program, thousands: usize) -> Vec<Row> {
    let mut rows = Vec::new();
    for (count, nodes, target) in
        short::pick(&SIZES[..], &[SHORT_SIZE]).iter().copied().filter(|(count, ..)| *count <= thousands * 1000)
    {
        rows.extend(first_start(program, count, nodes, target).await);
    }
    rows
}

async fn first_start(program: &Program, count: usize, nodes: usize, target: f64) -> [Row; 6] {
    // The cloud takes no time, so that a pod's wait is all the controller's.
    let stage = BenchCluster::bare(program, Options { throttling: Throttling::enforced(), ..Options::default() }).await;
    let (hosts, volumes) = (stage.hosts(0..nodes).await, stage.volumes(0..count + 2).await);
    let (inherited, new) = volumes.split_at(count);
    for_all(deal(inherited, &hosts), async |(volume, host)| attach_as_upstream(&stage, volume, host).await).await;
    stage.use_in_pods(inherited, &hosts).await;
    stage.mount(inherited, &hosts).await;
    let records = Api::<AzVolumeAttachment>::namespaced(stage.client.clone(), DEFAULT_NAMESPACE);
    let (mut records, writes) = (Feed::open(records, Config::default()).await, stage.writes().await);

    let start = Instant::now();
    let attacher = stage.lead().await;
    let adopt = async {
        let mut waiting = BTreeSet::from_iter(inherited.iter().map(|volume| volume.name.clone()));
        while !waiting.is_empty() {
            let adopted =
                |it: AzVolumeAttachment| (it.status?.usable_as() == Some(Role::Primary)).then_some(it.spec.volume_name);
            waiting.remove(&records.applied(&format!("{} more adoptions", waiting.len()), adopted).await.1);
        }
        start.elapsed()
    };
    let (adoption, during) =
        stage.beside(&attacher, async { tokio::join!(adopt, stage.attach(&new[..1], &hosts)) }).await;
    let (reads, writes) = (stage.calls(&[CallKind::Read]), stage.writes().await - writes);
    let after = stage.beside(&attacher, stage.attach(&new[1..], &hosts[1..])).await;

    let size = format!("First start on {count} attachments");
    let seconds = |what: &str, time: Duration| Row::new(format!("{size}: {what}"), time.as_secs_f64(), "s");
    [
        seconds("all adopted", adoption).at_most(target),
        seconds("a new attach meanwhile", during).at_most(after.as_secs_f64() + 2.0),
        seconds("a new attach afterwards", after),
        Row::count(format!("{size}: cloud reads"), reads).at_most(count as f64 / 5.0),
        Row::new(format!("{size}: Kubernetes writes for each"), writes as f64 / count as f64, "writes"),
        Row::new(format!("{size}: peak RSS"), attacher.peak_mib(), "MiB").at_most(150.0),
    ]
}

pub async fn attach_as_upstream(stage: &BenchCluster<'_>, volume: &Volume, host: &Host) {
    let (lun, finalizers) =
        (stage.azure.attach(&host.vm, &volume.id).unwrap(), [names::attacher_finalizer(AZURE_DRIVER)]);
    patch(&stage.all::<PersistentVolume>(), &volume.name, json!({"metadata": {"finalizers": finalizers}})).await;
    let attachment = json!({
        "metadata": {
            "name": names::volume_attachment(AZURE_DRIVER, &volume.id, &host.name),
            "finalizers": finalizers,
            "annotations": {names::NODE_ID_ANNOTATION: host.name},
        },
        "spec": {"attacher": AZURE_DRIVER, "nodeName": host.name, "source": {"persistentVolumeName": volume.name}},
    });
    let name = create::<VolumeAttachment>(&stage.all(), from_value(attachment).unwrap()).await.name_any();
    let attached = json!({"attached": true, "attachmentMetadata": {"LUN": lun.to_string()}});
    set_status(stage.all::<VolumeAttachment>(), &name, attached).await;
}
