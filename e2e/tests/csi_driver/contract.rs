//! The promises of the `Cloud` trait that hold without VMs, checked on the back end itself.

use std::time::Duration;

use diskmoor_cloud::{Authority, Cloud, Secrets, contract};
use diskmoor_cloud_csi::{Config, CsiCloud, DriverLost, MAX_REPLY_BYTES};
use diskmoor_csi::v1::{Snapshot, volume_content_source::Type as Source};
use diskmoor_types::{
    self as types, AccessMode, AttachModel, CloudError, ContentSource, DiskId, ErrorKind, Resize, VmId,
    VolumeCapability, VolumeRequest,
};
use diskmoor_types::{ErrorKind::*, Priority::Primary};
use tonic::Code;

use super::script::{
    Driver, PUBLISH,
    Rpc::{self, *},
    ScriptedFault,
    volume_expansion::Type as Expansion,
};

const NONE: &Secrets = Secrets::NONE;

async fn connect(driver: &mut Driver, authority: Authority) -> CsiCloud {
    driver.start();
    CsiCloud::connect(
        Config { socket: driver.socket(), extra_create_metadata: false, strict_topology: false },
        authority,
    )
    .await
}

/// A driver with one volume, `Vol`, and a back end on it.
async fn bench(rpcs: &[Rpc]) -> (Driver, CsiCloud, DiskId) {
    let mut driver = Driver::new("example.com", rpcs);
    driver.add_volume("Vol");
    let cloud = connect(&mut driver, Authority::unlimited()).await;
    (driver, cloud, DiskId::exact("Vol"))
}

async fn publish(cloud: &CsiCloud, disk: &DiskId) -> Result<(), ErrorKind> {
    kind(cloud.publish(disk, &VmId::exact("N"), &VolumeCapability::default(), &Default::default(), NONE).await)
}

fn kind<T>(result: Result<T, CloudError>) -> Result<(), ErrorKind> {
    result.map(drop).map_err(|error| error.kind)
}

fn volume_request() -> VolumeRequest {
    VolumeRequest {
        pv: "pv".into(),
        required_bytes: 1 << 30,
        access_modes: vec![AccessMode::SingleNodeMultiWriter],
        ..VolumeRequest::default()
    }
}

#[tonic::async_trait]
impl contract::Storage for Driver {
    async fn disk_bytes(&self, disk: &str) -> i64 {
        self.state().volumes[disk].bytes
    }

    async fn disk_source(&self, disk: &str) -> Option<String> {
        match self.state().volumes[disk].source.clone()?.r#type? {
            Source::Volume(source) => Some(source.volume_id),
            Source::Snapshot(source) => Some(source.snapshot_id),
        }
    }

    async fn snapshots_of(&self, disk: &str) -> Vec<String> {
        let state = self.state();
        state.snapshots.values().filter(|it| it.source_volume_id == disk).map(|it| it.snapshot_id.clone()).collect()
    }
}

#[tokio::test]
async fn the_storage_contract_holds_for_a_driver_that_does_everything_and_one_that_only_provisions() {
    let everything = [CreateDeleteVolume, ExpandVolume, ModifyVolume, CreateDeleteSnapshot, ListSnapshots, CloneVolume];
    for rpcs in [&everything[..], &[CreateDeleteVolume]] {
        let (driver, cloud, _) = bench(rpcs).await;
        contract::run_storage(&cloud, &driver).await;
    }
}

#[tokio::test]
async fn five_codes_leave_a_call_uncertain_but_no_room_for_a_new_volume_is_final() {
    let (driver, cloud, disk) = bench(&[PublishUnpublishVolume, CreateDeleteVolume]).await;
    for code in (1..=16).map(Code::from) {
        [PUBLISH, "CreateVolume"]
            .into_iter()
            .for_each(|method| driver.play(method, ScriptedFault::Refuse(code, "no".into())));
        let may_go_on = matches!(code, Code::Cancelled | Code::DeadlineExceeded | Code::Unavailable | Code::Aborted);
        let expected = |uncertain| Err(if uncertain { Uncertain } else { Final });
        assert_eq!(publish(&cloud, &disk).await, expected(may_go_on || code == Code::ResourceExhausted), "{code:?}");
        assert_eq!(
            kind(cloud.create_disk(&volume_request(), "", NONE, Primary).await),
            expected(may_go_on),
            "{code:?}"
        );
    }
}

#[tokio::test]
async fn a_reply_is_read_up_to_the_stated_size_and_a_larger_one_is_uncertain() {
    let (driver, cloud, _) = bench(&[ListSnapshots]).await;
    for (bytes, expected) in [(MAX_REPLY_BYTES - 100, Ok(())), (MAX_REPLY_BYTES, Err(Uncertain))] {
        driver.state().snapshots.insert("s".into(), Snapshot { snapshot_id: "x".repeat(bytes), ..Default::default() });
        assert_eq!(kind(cloud.snapshot("s", NONE, Primary).await), expected);
    }
}

#[tokio::test]
async fn a_held_volume_is_not_deleted_and_a_free_one_is_gone_on_return() {
    let (driver, cloud, disk) = bench(&[PublishUnpublishVolume, CreateDeleteVolume]).await;
    assert_eq!(publish(&cloud, &disk).await, Ok(()));
    assert_eq!(kind(cloud.delete_disk(&disk, None, NONE, Primary).await), Err(Held));
    assert_eq!(cloud.unpublish(&disk, &VmId::exact("N"), NONE).await, Ok(()));
    assert_eq!(cloud.delete_disk(&disk, None, NONE, Primary).await, Ok(()));
    assert!(driver.state().volumes.is_empty());
}

#[tokio::test]
async fn only_the_drivers_own_word_reads_as_absent() {
    let missing = DiskId::exact("vol");
    for (rpc, method) in [(GetVolume, "ControllerGetVolume"), (ListVolumes, "ListVolumes")] {
        let (driver, cloud, disk) = bench(&[rpc]).await;
        driver.play(method, ScriptedFault::Refuse(Code::PermissionDenied, "no".into()));
        assert!(cloud.disk(&disk, Primary).await.is_err());
        driver.play(method, ScriptedFault::Refuse(Code::Internal, "no".into()));
        assert!(cloud.holders(std::slice::from_ref(&disk)).await.unwrap_or_default().is_empty());
        assert_eq!(cloud.disk(&missing, Primary).await.unwrap().is_none(), rpc == GetVolume);
        assert_eq!(cloud.holders(std::slice::from_ref(&missing)).await, Ok([(missing.clone(), vec![])].into()));
    }
}

#[tokio::test]
async fn a_volume_that_is_too_small_or_lacks_its_source_is_not_handed_on() {
    let (driver, cloud, disk) = bench(&[CreateDeleteVolume, ExpandVolume]).await;
    let restore = VolumeRequest { source: Some(ContentSource::Snapshot("s".into())), ..volume_request() };
    for (request, size) in [(volume_request(), 1 << 20), (restore, 1 << 30)] {
        driver.state().fixed_size = Some(size);
        driver.play("DeleteVolume", ScriptedFault::Refuse(Code::Internal, "no".into()));
        assert_eq!(kind(cloud.create_disk(&request, "", NONE, Primary).await), Err(Uncertain));
        assert_eq!(kind(cloud.create_disk(&request, "", NONE, Primary).await), Err(Final));
        assert_eq!(driver.state().volumes.len(), 1);
    }
    let resize = Resize { required_bytes: 2 << 30, limit_bytes: None, capability: None };
    assert!(cloud.resize_disk(&disk, &resize, NONE, Primary).await.is_err());
    driver.state().fixed_size = Some(0);
    assert_eq!(cloud.create_disk(&volume_request(), "", NONE, Primary).await.map(|made| made.bytes), Ok(1 << 30));
}

#[tokio::test]
async fn a_snapshot_is_looked_up_by_its_id_or_believed_where_that_cannot_be_done() {
    let (driver, cloud, _) = bench(&[ListSnapshots]).await;
    driver.state().snapshots.insert("a".into(), Snapshot { snapshot_id: "a".into(), ..Default::default() });
    assert_eq!(cloud.snapshot("A", NONE, Primary).await, Ok(None));
    assert_eq!(cloud.snapshot("a", NONE, Primary).await.unwrap().map(|it| it.ready), Some(false));
    let (_driver, cloud, _) = bench(&[CreateDeleteSnapshot]).await;
    assert_eq!(cloud.snapshot("a", NONE, Primary).await.unwrap().map(|it| it.ready), Some(true));
}

#[tokio::test]
async fn growth_and_sight_follow_from_what_the_driver_lists() {
    for (rpcs, expansion, expected) in [
        (&[ExpandVolume, PublishUnpublishVolume, ListVolumes, GetVolume][..], None, types::Expansion::Online),
        (
            &[ExpandVolume, PublishUnpublishVolume, ListVolumesPublishedNodes],
            Some(Expansion::Offline),
            types::Expansion::Offline,
        ),
        (&[CreateDeleteVolume], Some(Expansion::Online), types::Expansion::None),
    ] {
        let mut driver = Driver::new("example.com", rpcs);
        driver.state().expansion = expansion;
        let can = connect(&mut driver, Authority::unlimited()).await.capabilities();
        assert_eq!((can.expansion, can.attach_model), (expected, AttachModel::PublishOnly));
    }
}

#[tokio::test]
async fn nothing_is_sent_without_authority() {
    let mut driver = Driver::new("example.com", &[PublishUnpublishVolume]);
    let cloud = connect(&mut driver, Authority::default()).await;
    assert_eq!((publish(&cloud, &DiskId::exact("Vol")).await, driver.count(PUBLISH)), (Err(Retryable), 0));
}

#[tokio::test]
async fn a_call_to_a_driver_that_stays_away_is_not_sent_and_the_driver_is_given_up() {
    let (mut driver, cloud, disk) = bench(&[PublishUnpublishVolume]).await;
    driver.stop();
    tokio::time::pause();
    // The first may still go out on the dead connection.
    assert!(publish(&cloud, &disk).await.is_err());
    assert_eq!(publish(&cloud, &disk).await, Err(Retryable));
    let lost = tokio::time::timeout(Duration::from_secs(70), cloud.lost()).await;
    assert_eq!(lost, Ok(DriverLost::Away("example.com".into())));
}

#[tokio::test]
async fn the_probe_fails_while_the_driver_says_that_it_is_not_ready() {
    let (driver, cloud, _) = bench(&[PublishUnpublishVolume]).await;
    assert_eq!(kind(cloud.probe().await), Ok(()));
    driver.state().unready = true;
    assert_eq!(kind(cloud.probe().await), Err(Retryable));
    assert_eq!(cloud.traffic().requests.count(diskmoor_cloud::traffic::Ending::Ok), 2);
}
