//! ListVolumes and ListSnapshots.

use diskmoor_api::Role::Replica;
use diskmoor_csi::v1::{ListSnapshotsRequest, ListVolumesRequest};
use tonic::Code;

use crate::rig::{Rig, service::assert_refused};

#[tokio::test]
async fn volumes_are_listed_in_pages_with_their_primaries_and_snapshots_by_id_or_source() {
    let (rig, service) = Rig::serving(&["--enable-list-volumes", "--enable-list-snapshots"]).await;
    let (a, b, shared, idle) = (rig.node("a").await, rig.node("b").await, rig.shared_disk("d", 2), rig.disk("e"));
    service.publish(&shared, &a).await.unwrap();
    rig.attach(&shared, &b, Replica).await;

    let volumes = async |token: &str| {
        let request = ListVolumesRequest { max_entries: 1, starting_token: token.into() };
        service.client().list_volumes(request).await.map(tonic::Response::into_inner)
    };
    let first = volumes("").await.unwrap();
    let second = volumes(&first.next_token).await.unwrap();
    let listed = [&first, &second].map(|page| {
        let entry = page.entries[0].clone();
        (entry.volume.unwrap().volume_id.to_lowercase(), entry.status.unwrap().published_node_ids)
    });
    assert_eq!(listed, [(shared.handle.to_lowercase(), vec![a.name.clone()]), (idle.handle.to_lowercase(), vec![])]);
    assert_eq!(second.next_token, "");
    assert_refused(volumes("9").await, Code::Aborted, "starting_token");

    let of_idle = rig.azure.add_snapshot("of-idle", &idle).unwrap();
    rig.azure.add_snapshot("of-shared", &shared).unwrap();
    for (snapshot_id, source, count) in
        [("", "", 2), (&*of_idle, "", 1), ("", &*idle.handle, 1), ("none", "", 0), ("", "none", 0)]
    {
        let request = ListSnapshotsRequest {
            snapshot_id: snapshot_id.into(),
            source_volume_id: source.into(),
            ..Default::default()
        };
        let entries = service.client().list_snapshots(request).await.unwrap().into_inner().entries;
        assert_eq!(entries.len(), count, "{snapshot_id} {source}");
    }
}
