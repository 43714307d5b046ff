use diskmoor_cloud::Secrets;
use diskmoor_emulator::openstack::{ApiError, Fault, MULTIATTACH_TYPE, Quota};
use diskmoor_types::{
    self as types, AccessMode, CINDER_ZONE_KEY, Resize, Snapshot, SnapshotRequest, Topology, VolumeRequest,
};

use super::*;

fn volume_request(parameters: &[(&str, &str)]) -> VolumeRequest {
    let parameters = parameters.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    VolumeRequest {
        pv: "pvc-1&x=y".into(),
        required_bytes: 1,
        access_modes: vec![AccessMode::SingleNodeMultiWriter],
        parameters,
        ..VolumeRequest::default()
    }
}

fn zone(name: &str) -> Vec<Topology> {
    vec![[(CINDER_ZONE_KEY.into(), name.into())].into()]
}

impl TestCloud {
    async fn create(&self, request: &VolumeRequest) -> Result<types::VolumeSpec, CloudError> {
        self.cloud.create_disk(request, "", Secrets::NONE, Primary).await
    }

    async fn grow(&self, volume: &str, gib: i64) -> Result<i64, CloudError> {
        let resize = Resize { required_bytes: gib << 30, limit_bytes: None, capability: None };
        Ok(self.cloud.resize_disk(&DiskId::new(volume), &resize, Secrets::NONE, Primary).await?.bytes >> 30)
    }

    async fn take(&self, volume: &str, key: &str, value: &str) -> Result<Snapshot, CloudError> {
        let parameters = [(key.into(), value.into())].into();
        let request =
            SnapshotRequest { name: "snapshot-1".into(), source: volume.into(), parameters, ..Default::default() };
        self.cloud.create_snapshot(&request, Secrets::NONE, Primary).await
    }

    fn ids(&self) -> Vec<String> {
        self.volumes().into_iter().map(|volume| volume.id).collect()
    }
}

#[tokio::test]
async fn a_create_whose_reply_is_lost_is_found_and_not_sent_again() {
    let test_cloud = TestCloud::new().await;
    test_cloud.inject(Fault::drop_after_effect().on(Op::CreateVolume));
    assert_fails(test_cloud.create(&volume_request(&[])).await, ErrorKind::Uncertain, Code::Unavailable, "broke");
    let made = test_cloud.create(&VolumeRequest { unsettled: true, ..volume_request(&[]) }).await.unwrap();
    assert_eq!((test_cloud.ids(), test_cloud.count(Op::CreateVolume)), (vec![made.handle], 1));
}

#[tokio::test]
async fn nothing_is_sent_while_a_request_may_land_and_one_that_lands_later_still_is_deleted() {
    let test_cloud = TestCloud::new().await;
    let (request, late) = (volume_request(&[]), test_cloud.inject(Fault::hold_request().on(Op::CreateVolume).once()));
    tokio::select! {
        early = test_cloud.create(&request) => panic!("{early:?}"),
        () = late.reached() => {}
    }
    assert_fails(test_cloud.create(&request).await, ErrorKind::Retryable, Code::Unavailable, "may yet reach Cinder");
    skip(crate::api::creation::MAY_LAND_FOR).await;
    let waiting = test_cloud.create(&VolumeRequest { unsettled: true, ..request.clone() }).await;
    assert_fails(waiting, ErrorKind::Retryable, Code::Unavailable, "may yet reach Cinder");
    assert_eq!(test_cloud.ids(), [""; 0]);

    let slow = test_cloud.inject(Fault::hold_operation().on(Op::CreateVolume).once());
    let meanwhile = async {
        slow.reached().await;
        late.release();
        while test_cloud.ids().len() < 2 {
            test_cloud.polled().await;
        }
        slow.release();
    };
    let made = outlasting(test_cloud.create(&request), meanwhile).await.unwrap();
    assert_eq!(test_cloud.ids(), [made.handle]);
}

#[tokio::test]
async fn a_namesake_is_adopted_only_if_the_upstream_driver_made_it() {
    let (test_cloud, request) = (TestCloud::new().await, volume_request(&[]));
    let foreign = test_cloud.add_volume(VolumeSpec::new(&request.pv).size(1));
    assert_fails(test_cloud.create(&request).await, ErrorKind::Final, Code::AlreadyExists, &foreign);
    let begun =
        test_cloud.add_volume(VolumeSpec::new(&request.pv).size(1).metadata("cinder.csi.openstack.org/cluster", "k8s"));
    assert_eq!((test_cloud.create(&request).await.unwrap().handle, test_cloud.ids().len()), (begun, 2));
}

#[tokio::test]
async fn the_class_and_the_topology_decide_the_type_and_the_zone() {
    let mut test_cloud =
        TestCloud::with(Options { volume_zones: vec!["a".into(), "b".into()], ..Options::default() }).await;
    let placed = |pv: &str, parameters| VolumeRequest {
        pv: pv.into(),
        topology_requirement: zone("b"),
        ..volume_request(parameters)
    };
    let made = test_cloud.create(&placed("by-node", &[("Type", MULTIATTACH_TYPE), ("fstype", "XFS")])).await.unwrap();
    let volume = test_cloud.volume(&made.handle).unwrap();
    assert_eq!(
        (&*volume.zone, volume.multiattach, made.accessible_topology, made.fs_type),
        ("b", true, zone("b"), Some("xfs".into()))
    );
    assert_eq!(
        test_cloud.create(&placed("by-class", &[("availability", "a")])).await.unwrap().accessible_topology,
        zone("a")
    );
    test_cloud.cloud.ignore_volume_zone = true;
    let topology_requirement = [zone("b"), zone("c")].concat();
    let either = VolumeRequest { topology_requirement, ..placed("either", &[("availability", "a"), ("stray", "key")]) };
    assert_eq!(test_cloud.create(&either).await.unwrap().accessible_topology, either.topology_requirement);
}

#[tokio::test]
async fn a_copy_is_made_in_its_sources_zone_unless_its_class_names_another_and_all_bear_the_clusters_name() {
    let test_cloud =
        TestCloud::with(Options { volume_zones: vec!["a".into(), "b".into()], ..Options::default() }).await;
    let source = test_cloud.create(&volume_request(&[("availability", "b")])).await.unwrap().handle;
    let snapshot = test_cloud.take(&source, "stray", "key").await.unwrap().handle;
    assert_eq!(test_cloud.cloud.all_disks().await.unwrap(), [(source.clone(), 1 << 30)]);
    assert_eq!(test_cloud.cloud.all_snapshots().await.unwrap()[0].handle, snapshot);
    let marks = [test_cloud.volume(&source).unwrap().metadata, test_cloud.snapshot(&snapshot).unwrap().metadata];
    assert_eq!(marks.map(|marks| marks["cinder.csi.openstack.org/cluster"].clone()), ["kubernetes"; 2]);

    for (pv, source) in
        [("clone", types::ContentSource::Disk(source)), ("restored", types::ContentSource::Snapshot(snapshot))]
    {
        let copy = |parameters| VolumeRequest {
            pv: pv.into(),
            source: Some(source.clone()),
            topology_requirement: zone("a"),
            ..volume_request(parameters)
        };
        let stated = test_cloud.create(&copy(&[("availability", "a")])).await;
        assert_fails(stated, ErrorKind::Final, Code::InvalidArgument, "same availability zone");
        assert_eq!(test_cloud.create(&copy(&[])).await.unwrap().accessible_topology, zone("b"));
    }
}

#[tokio::test]
async fn a_refused_create_says_why_and_leaves_nothing() {
    use {Code::*, ErrorKind::Final};
    let test_cloud =
        TestCloud::with(Options { quota: Quota { gigabytes: Some(5), ..Quota::default() }, ..Options::default() })
            .await;
    let shared = VolumeRequest { access_modes: vec![AccessMode::MultiNodeMultiWriter], ..volume_request(&[]) };
    for (request, code, words) in [
        (volume_request(&[("availability", "mars")]), InvalidArgument, "zones can differ"),
        (volume_request(&[("type", "gold")]), NotFound, "`type`"),
        (volume_request(&[("type", "a"), ("TYPE", "b")]), InvalidArgument, "twice"),
        (VolumeRequest { required_bytes: 6 << 30, ..volume_request(&[]) }, ResourceExhausted, "quota"),
        (VolumeRequest { required_bytes: i64::MAX, ..volume_request(&[]) }, OutOfRange, "no volume can have"),
        (VolumeRequest { limit_bytes: Some(1 << 20), ..volume_request(&[]) }, OutOfRange, "rounds up to 1 GiB"),
        (shared.clone(), InvalidArgument, "volumeMode: Block"),
        (VolumeRequest { block: true, ..shared }, InvalidArgument, "multiattach"),
    ] {
        assert_fails(test_cloud.create(&request).await, Final, code, words);
    }
    test_cloud.inject(Fault::fail_operation().on(Op::CreateVolume));
    assert_fails(test_cloud.create(&volume_request(&[])).await, Final, ResourceExhausted, "could not make");
    assert_eq!(test_cloud.ids(), [""; 0]);

    test_cloud.inject(Fault::reject(ApiError::new(400, "Invalid filter")).on(Op::ReadVolume));
    assert!(
        !test_cloud.create(&volume_request(&[])).await.unwrap_err().proves_absence(),
        "a failed look passed for proof"
    );
}

#[tokio::test]
async fn a_volume_in_use_is_extended_or_the_obstacle_is_named() {
    let test_cloud =
        TestCloud::with(Options { quota: Quota { gigabytes: Some(30), ..Quota::default() }, ..Options::default() })
            .await;
    let (_, volume) = test_cloud.attached_pair();
    test_cloud.inject(Fault::drop_after_effect().on(Op::Extend).once());
    assert_eq!((test_cloud.grow(&volume, 20).await, test_cloud.volume(&volume).unwrap().size_gib), (Ok(20), 20));
    assert_fails(test_cloud.grow(&volume, 40).await, ErrorKind::Final, Code::OutOfRange, "quota");
    let policy = ApiError::new(403, "Policy doesn't allow volume:extend_attached_volume to be performed.");
    test_cloud.inject(Fault::reject(policy).on(Op::Extend).once());
    assert_fails(test_cloud.grow(&volume, 25).await, ErrorKind::Final, Code::FailedPrecondition, "in use");
    test_cloud.inject(Fault::fail_operation().on(Op::Extend));
    assert_fails(test_cloud.grow(&volume, 25).await, ErrorKind::Uncertain, Code::Internal, "`error_extending`");
}

#[tokio::test]
async fn a_snapshot_of_a_volume_in_use_needs_force_is_taken_once_and_keeps_its_volume() {
    let test_cloud = TestCloud::new().await;
    let (server, volume) = test_cloud.attached_pair();
    assert_fails(
        test_cloud.take(&volume, "type", "snapshot").await,
        ErrorKind::Final,
        Code::InvalidArgument,
        "force-create",
    );
    assert_fails(test_cloud.take(&volume, "type", "backup").await, ErrorKind::Final, Code::InvalidArgument, "backups");
    let take = async || test_cloud.take(&volume, "force-create", "True").await;
    test_cloud.inject(Fault::fail_operation().on(Op::CreateSnapshot).once());
    assert_fails(take().await, ErrorKind::Final, Code::Internal, "could not take");
    assert!(test_cloud.snapshots().is_empty());

    test_cloud.inject(Fault::drop_after_effect().on(Op::CreateSnapshot));
    assert_fails(take().await, ErrorKind::Uncertain, Code::Unavailable, "broke");
    let snapshot = take().await.unwrap();
    assert!(snapshot.ready && snapshot.taken.is_some() && test_cloud.snapshots().len() == 1, "{snapshot:?}");

    let of_a_deleted_one = SnapshotRequest {
        name: "other".into(),
        source: volume.clone(),
        known: Some(server.clone()),
        ..Default::default()
    };
    let repeated = test_cloud.cloud.create_snapshot(&of_a_deleted_one, Secrets::NONE, Primary).await;
    assert_fails(repeated, ErrorKind::Final, Code::NotFound, "was deleted");

    test_cloud.detach(&server, &volume).unwrap();
    let deleted = test_cloud.cloud.delete_disk(&DiskId::new(&volume), None, Secrets::NONE, Primary).await;
    assert_fails(deleted, ErrorKind::Final, Code::FailedPrecondition, "snapshots");
}

#[tokio::test]
async fn a_snapshot_that_a_delayed_request_made_goes_with_the_one_that_was_reported_and_no_other_does() {
    // Without the name of a VolumeSnapshotContent, a namesake may be somebody's own.
    for (content_name, deletes_later, left) in [("content-1", false, 0), ("content-1", true, 1), ("", false, 1)] {
        let test_cloud = TestCloud::new().await;
        let (name, source) = ("snapshot-1".into(), test_cloud.pair().1);
        let request = SnapshotRequest { name, source, content_name: content_name.into(), ..Default::default() };
        let take = || test_cloud.cloud.create_snapshot(&request, Secrets::NONE, Primary);
        let late = test_cloud.inject(Fault::hold_request().on(Op::CreateSnapshot).once());
        tokio::select! {
            early = take() => panic!("{early:?}"),
            () = late.reached() => {}
        }
        skip(crate::api::creation::MAY_LAND_FOR).await;
        let reported = take().await.unwrap().handle;
        late.release();
        let later = loop {
            match test_cloud.snapshots().into_iter().find(|it| it.id != reported && it.status == "available") {
                Some(later) => break later.id,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        };
        let deleted = if deletes_later { &later } else { &reported };
        test_cloud.cloud.delete_snapshot(deleted, Secrets::NONE, Primary).await.unwrap();
        assert_eq!(test_cloud.snapshots().len(), left, "{content_name:?} {deletes_later}");
    }
}
