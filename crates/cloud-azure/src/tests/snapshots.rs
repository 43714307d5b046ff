//! Snapshots, restores and clones, through refusals and faults.

use diskmoor_cloud::Secrets;
use diskmoor_emulator::{DiskSku, OTHER_LOCATION};
use diskmoor_types::Priority::Background;
use diskmoor_types::{ContentSource, Snapshot, SnapshotRequest, VolumeRequest};

use super::{
    provisioning::{attributes, in_zone, volume_request},
    *,
};

const IN_OTHER_LOCATION: &[(&str, &str)] = &[("location", OTHER_LOCATION)];

impl AttachFixture {
    pub(super) async fn take(&self, name: &str, disk: &str, class: &[(&str, &str)]) -> Result<Snapshot, CloudError> {
        self.pursue(name, disk, class, None).await
    }

    async fn pursue(
        &self,
        name: &str,
        disk: &str,
        class: &[(&str, &str)],
        known: Option<&str>,
    ) -> Result<Snapshot, CloudError> {
        let request = SnapshotRequest {
            known: known.map(Into::into),
            name: name.into(),
            source: disk.into(),
            parameters: attributes(class),
            snapshot_namespace: "db".into(),
            snapshot_name: "nightly".into(),
            content_name: "content".into(),
        };
        self.cloud.create_snapshot(&request, Secrets::NONE, Background).await
    }

    async fn is_ready(&self, handle: &str) -> Result<Option<bool>, CloudError> {
        Ok(self.cloud.snapshot(handle, Secrets::NONE, Background).await?.map(|snapshot| snapshot.ready))
    }

    async fn discard(&self, handle: &str) -> Result<(), CloudError> {
        self.cloud.delete_snapshot(handle, Secrets::NONE, Background).await
    }

    async fn holding_snapshots() -> Self {
        Self::on(TestCloud::new(Options { hold_snapshots: true, ..Options::default() }).await, json!({})).await
    }

    fn snapshot_names(&self) -> Vec<String> {
        self.snapshots().iter().map(|snapshot| snapshot.id.rsplit('/').next().unwrap().into()).collect()
    }
}

#[tokio::test]
async fn a_snapshot_has_upstreams_defaults_and_tags_and_follows_its_class() {
    let rig = AttachFixture::new().await;
    let disk = rig.add_disk(DiskSpec::new("d").resource_group("Disks"));
    let plain = rig.take("a", &disk, &[("location", "West Europe")]).await.unwrap();
    assert!(plain.ready && plain.taken.is_some() && plain.handle.contains("/resourceGroups/disks/"), "{plain:?}");
    assert_eq!(rig.cloud.snapshot(&plain.handle, Secrets::NONE, Background).await, Ok(Some(plain.clone())));
    let real = rig.snapshot(&plain.handle).unwrap();
    let tags = json!({
        "k8s-azure-created-by": "kubernetes-azure-dd",
        "kubernetes.io-created-for-snapshot-name": "nightly",
        "kubernetes.io-created-for-snapshot-namespace": "db",
        "source_volume_id": disk,
    });
    assert_eq!((real.incremental, json!(real.tags)), (true, tags));

    let class = [("Incremental", "false"), ("resourcegroup", emulator::RESOURCE_GROUP), ("tags", "team=db")];
    let real = rig.snapshot(rig.take("b", &disk, &class).await.unwrap().handle).unwrap();
    assert!(!real.incremental && real.tags["team"] == "db" && real.id.contains("/mc_diskmoor/"), "{real:?}");
}

#[tokio::test]
async fn a_class_that_cannot_work_is_refused_before_any_write() {
    let rig = AttachFixture::new().await;
    for (key, value) in [
        ("incremantal", "true"),
        ("skuName", "Premium_LRS"),
        ("instantAccessDurationMinutes", "59"),
        ("dataAccessAuthMode", "Key"),
        ("resourceGroup", "../x"),
        ("tags", "Source_Volume_ID=x"),
    ] {
        let words = format!("VolumeSnapshotClass parameter {key} is");
        assert_refused(rig.take("a", &rig.disk, &[(key, value)]).await, Code::InvalidArgument, &words);
    }
    let full = rig.take("a", &rig.disk, &[IN_OTHER_LOCATION[0], ("incremental", "false")]).await;
    assert_refused(full, Code::InvalidArgument, "another region");
    assert_refused(rig.discard(&rig.disk).await, Code::InvalidArgument, "not the id of an Azure snapshot");
    assert_eq!(rig.writes(), [""; 0]);
}

#[tokio::test]
async fn a_snapshot_is_not_ready_or_restored_until_it_is_complete_even_with_instant_access() {
    let rig = AttachFixture::holding_snapshots().await;
    let disk = rig.add_disk(DiskSpec::new("v2").sku(DiskSku::PremiumV2Lrs));
    let instant = rig.take("instant", &disk, &[("instantAccessDurationMinutes", "60")]).await.unwrap();
    let slow = rig.take("slow", &disk, &[]).await.unwrap();
    assert_eq!((instant.ready, slow.ready), (false, false));
    assert!(rig.snapshot(&instant.handle).unwrap().ready, "instant access was not asked for");
    let restore =
        VolumeRequest { source: Some(ContentSource::Snapshot(slow.handle.clone())), ..volume_request("pv", &[]) };
    for (percent, ready) in [(99, false), (100, true)] {
        rig.set_completion(&slow.handle, percent).unwrap();
        assert_eq!(rig.take("slow", &disk, &[]).await, Ok(Snapshot { ready, ..slow.clone() }));
        assert_eq!(rig.is_ready(&slow.handle).await, Ok(Some(ready)));
        assert_eq!(kind(rig.create(&restore).await), (!ready).then_some(ErrorKind::Retryable));
    }
    assert_eq!(rig.writes(), ["PUT"; 3]);
}

#[tokio::test]
async fn a_lost_answer_makes_no_second_snapshot_and_a_failed_one_is_cleared_away() {
    let rig = AttachFixture::new().await;
    let disturb = |fault: Fault| rig.inject(fault.on(CallKind::SnapshotWrite).once());
    disturb(Fault::drop_after_effect());
    assert_eq!(kind(rig.take("lost", &rig.disk, &[]).await), Some(ErrorKind::Uncertain));
    disturb(Fault::fail_operation(ArmError::internal()));
    assert_eq!(kind(rig.take("failed", &rig.disk, &[]).await), Some(ErrorKind::Uncertain));

    rig.delete_disk(&rig.disk).unwrap();
    assert!(rig.take("lost", &rig.disk, &[]).await.unwrap().ready);
    assert_refused(rig.take("failed", &rig.disk, &[]).await, Code::NotFound, "disk data-1 does not exist");
    assert_eq!(rig.snapshot_names(), ["lost"]);
    assert_eq!(rig.writes(), ["PUT", "PUT", "DELETE"]);
}

#[tokio::test]
async fn a_snapshot_that_fails_while_it_fills_is_cut_again_only_if_it_was_never_reported() {
    let rig = AttachFixture::holding_snapshots().await;
    let handle = rig.take("a", &rig.disk, &[]).await.unwrap().handle;
    rig.grow(&rig.disk, 64).await.unwrap();
    assert_refused(rig.pursue("a", &rig.disk, &[], Some(&handle)).await, Code::Internal, "take another");
    assert_refused(rig.is_ready(&handle).await, Code::Internal, "take another");
    assert_eq!(rig.writes(), ["PUT", "PATCH"]);
    assert_eq!(rig.take("a", &rig.disk, &[]).await.unwrap().bytes, 64 << 30);
    assert_eq!(rig.writes()[2..], ["DELETE", "PUT"]);
}

#[tokio::test]
async fn a_reported_snapshot_is_not_cut_again_when_its_class_is_edited_or_it_is_deleted() {
    for class in [&[], IN_OTHER_LOCATION] {
        let rig = AttachFixture::holding_snapshots().await;
        rig.add_disk(DiskSpec::new("neighbour").resource_group("other"));
        let first = rig.take("a", &rig.disk, class).await.unwrap();
        let edited = [("resourceGroup", "other")];
        assert_eq!(rig.pursue("a", &rig.disk, &edited, Some(&first.handle)).await.as_ref(), Ok(&first));
        rig.delete_snapshot(&rig.snapshots()[0].id);
        assert_refused(rig.pursue("a", &rig.disk, class, Some(&first.handle)).await, Code::NotFound, "take another");
        assert_eq!(rig.writes(), ["PUT"]);
    }
}

#[tokio::test]
async fn a_disk_does_not_grow_under_an_incomplete_snapshot_in_any_resource_group() {
    let rig = AttachFixture::holding_snapshots().await;
    let [disk, other] = ["v2", "other"].map(|name| DiskSpec::new(name).sku(DiskSku::PremiumV2Lrs).resource_group("g"));
    let (disk, other) = (rig.add_disk(disk), rig.add_disk(other));
    let class = [("instantAccessDurationMinutes", "60"), ("resourceGroup", emulator::RESOURCE_GROUP)];
    let handle = rig.take("instant", &disk, &class).await.unwrap().handle;
    assert_refused(rig.grow(&disk, 64).await, Code::Aborted, "spoil snapshot instant");
    assert_eq!(rig.grow(&other, 64).await, Ok(64));
    rig.set_completion(&handle, 100).unwrap();
    assert_eq!((rig.grow(&disk, 64).await, rig.is_ready(&handle).await), (Ok(64), Ok(Some(true))));
}

/// Were it uncertain, the VolumeSnapshot could not be deleted.
#[tokio::test]
async fn a_snapshot_that_the_identity_may_not_read_is_refused_for_good_without_proof_of_absence() {
    let rig = AttachFixture::new().await;
    let unseen = rig.take("a", &rig.disk, &[("subscriptionID", "other"), ("resourceGroup", "g")]).await;
    assert_refused(unseen, Code::PermissionDenied, "SubscriptionNotFound");
    rig.inject(Fault::reject(ArmError::forbidden("read", "snapshots")).on(CallKind::Read).snapshots());
    assert_refused(rig.take("a", &rig.disk, &[]).await, Code::PermissionDenied, "grant the identity");
}

#[tokio::test]
async fn a_snapshot_for_another_region_has_one_handle_throughout_and_leaves_nothing_behind() {
    for deleted_after in 1..=3 {
        let rig = AttachFixture::holding_snapshots().await;
        let mut handles = Vec::new();
        for names in [&["local_a"][..], &["a", "local_a"], &["a"]].into_iter().take(deleted_after) {
            rig.snapshots().iter().for_each(|snapshot| rig.set_completion(&snapshot.id, 100).unwrap());
            for _ in 0..2 {
                let snapshot =
                    rig.pursue("a", &rig.disk, IN_OTHER_LOCATION, handles.first().map(String::as_str)).await.unwrap();
                assert_eq!(rig.snapshot_names(), names);
                assert_eq!(snapshot.ready, names == ["a"]);
                assert_eq!(rig.is_ready(&snapshot.handle).await, Ok(Some(snapshot.ready)));
                handles.push(snapshot.handle);
            }
        }
        handles.dedup();
        let [handle] = &handles[..] else { panic!("{handles:?}") };
        assert_eq!(rig.snapshot(handle).map(|it| it.location), (deleted_after > 1).then(|| OTHER_LOCATION.into()));
        rig.discard(handle).await.unwrap();
        assert_eq!((rig.snapshots(), rig.is_ready(handle).await), (vec![], Ok(None)));
    }
}

#[tokio::test]
async fn someone_elses_snapshot_with_our_local_name_is_left_alone() {
    let rig = AttachFixture::new().await;
    let handle = rig.add_snapshot("a", &rig.disk).unwrap();
    rig.add_snapshot("local_a", &rig.disk).unwrap();
    rig.discard(&handle).await.unwrap();
    assert_eq!((rig.snapshot_names(), rig.is_ready(&handle).await), (vec!["local_a".into()], Ok(None)));
}

#[tokio::test]
async fn a_clone_is_in_its_sources_zone_a_restore_in_its_pods_and_neither_is_smaller_than_its_source() {
    let rig = AttachFixture::new().await;
    let disk = rig.add_disk(DiskSpec::new("zonal").zone("1"));
    let snapshot = rig.add_snapshot("a", &disk).unwrap();
    for (pv, source, zone) in
        [("clone", ContentSource::Disk(disk), "1"), ("restored", ContentSource::Snapshot(snapshot), "2")]
    {
        let request = in_zone(2, VolumeRequest { source: Some(source), ..volume_request(pv, &[]) });
        for _ in 0..2 {
            let made = rig.cloud.create_disk(&request, &rig.handle(&request), Secrets::NONE, Primary).await.unwrap();
            let accessible_topology: Vec<_> =
                made.accessible_topology.iter().flat_map(|place| place.values()).collect();
            assert_eq!((made.bytes, accessible_topology), (32 << 30, vec![&format!("{}-{zone}", emulator::LOCATION)]));
            assert_eq!(rig.disk_spec(&made.handle).unwrap().zone.as_deref(), Some(zone));
        }
    }
}

#[tokio::test]
async fn upstreams_hints_and_any_name_give_an_incremental_snapshot() {
    let rig = AttachFixture::new().await;
    let taken = rig.take("../a", &rig.disk, &[("incremental", "no"), ("userAgent", "me")]).await.unwrap();
    assert!(taken.handle.contains("/snapshots/pvc-disk-dynamic-"), "{taken:?}");
    assert!(rig.snapshot(&taken.handle).unwrap().incremental);
}
