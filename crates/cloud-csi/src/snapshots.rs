//! The calls about snapshots.

use diskmoor_cloud::Secrets;
use diskmoor_csi::v1 as csi;
use diskmoor_types::{CloudError, Snapshot, SnapshotRequest};
use jiff::Timestamp;

use crate::{
    Client, CsiCloud,
    fault::{self, hidden},
    pages::Pages,
    profile::Rpc,
    volumes::map,
};

impl CsiCloud {
    pub(crate) async fn take_snapshot(
        &self,
        wanted: &SnapshotRequest,
        secrets: &Secrets,
    ) -> Result<Snapshot, CloudError> {
        let names = [
            ("volumesnapshot/name", &wanted.snapshot_name),
            ("volumesnapshot/namespace", &wanted.snapshot_namespace),
            ("volumesnapshotcontent/name", &wanted.content_name),
        ];
        let request = csi::CreateSnapshotRequest {
            source_volume_id: wanted.source.clone(),
            name: wanted.name.clone(),
            secrets: map(secrets.expose()),
            parameters: self.parameters(&wanted.parameters, names),
        };
        let send = |mut driver: Client| async move { driver.create_snapshot(request).await };
        let reply = self.link.call("CreateSnapshot", &hidden(secrets, &[]), send).await?;
        let snapshot = reply.snapshot.filter(|snapshot| !snapshot.snapshot_id.is_empty());
        snapshot.map(read).ok_or_else(|| fault::malformed("CreateSnapshot", "snapshot id"))
    }

    pub(crate) async fn find_snapshot(&self, id: &str, secrets: &Secrets) -> Result<Option<Snapshot>, CloudError> {
        // There is no way to ask, so whoever named the snapshot is believed, as by the external-snapshotter.
        if !self.profile.has(Rpc::ListSnapshots) {
            return Ok(Some(Snapshot { handle: id.into(), source: None, ready: true, taken: None, bytes: 0 }));
        }
        let mut pages = Pages::new("ListSnapshots");
        while let Some(starting_token) = pages.next.take() {
            let request = csi::ListSnapshotsRequest {
                starting_token,
                snapshot_id: id.into(),
                secrets: map(secrets.expose()),
                ..Default::default()
            };
            let send = |mut driver: Client| async move { driver.list_snapshots(request).await };
            let page = self.link.call("ListSnapshots", &hidden(secrets, &[]), send).await?;
            // Some drivers ignore the filter.
            if let Some(found) = page.entries.into_iter().filter_map(|it| it.snapshot).find(|it| it.snapshot_id == id) {
                return Ok(Some(read(found)));
            }
            pages.follow(page.next_token)?;
        }
        Ok(None)
    }

    pub(crate) async fn remove_snapshot(&self, id: &str, secrets: &Secrets) -> Result<(), CloudError> {
        let request = csi::DeleteSnapshotRequest { snapshot_id: id.into(), secrets: map(secrets.expose()) };
        let send = |mut driver: Client| async move { driver.delete_snapshot(request).await };
        self.link.call("DeleteSnapshot", &hidden(secrets, &[]), send).await.map(drop)
    }
}

fn read(snapshot: csi::Snapshot) -> Snapshot {
    Snapshot {
        handle: snapshot.snapshot_id,
        source: Some(snapshot.source_volume_id).filter(|source| !source.is_empty()),
        ready: snapshot.ready_to_use,
        taken: snapshot.creation_time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok()),
        bytes: snapshot.size_bytes,
    }
}
