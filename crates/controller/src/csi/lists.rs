//! ListVolumes and ListSnapshots. Each page lists the cloud anew, and a token is a position in the sorted list.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use diskmoor_api::Role;
use diskmoor_cloud::Secrets;
use diskmoor_csi::v1::{
    ListSnapshotsRequest, ListSnapshotsResponse, ListVolumesRequest, ListVolumesResponse, Snapshot, Volume,
    list_snapshots_response,
    list_volumes_response::{self, VolumeStatus},
};
use diskmoor_types::{DiskId, NodeName, Priority};
use tonic::Status;

use super::{Service, failure};

impl Service {
    /// Lists the back end's disks, and those of PersistentVolumes, which may be elsewhere and spell their own handles.
    pub(super) async fn page_of_volumes(
        &self,
        call: ListVolumesRequest,
        _: Duration,
    ) -> Result<ListVolumesResponse, Status> {
        let cloud = &self.executor.cloud;
        let listed = self.executor.deadline.read(cloud.all_disks()).await.map_err(failure)?;
        let of_pvs = self.cluster.cache.read().pv_handles_and_sizes();
        let by_id = |(handle, bytes): (String, i64)| Some((cloud.disk_id(&handle).ok()?, (handle, bytes)));
        let all: BTreeMap<DiskId, _> = listed.into_iter().chain(of_pvs).filter_map(by_id).collect();
        let (page, next_token) = page(all.into_iter().collect(), &call.starting_token, call.max_entries)?;
        let entries = page.into_iter().map(|(disk, (volume_id, capacity_bytes))| list_volumes_response::Entry {
            volume: Some(Volume { volume_id, capacity_bytes, ..Volume::default() }),
            status: Some(VolumeStatus { published_node_ids: self.published_node_ids(&disk) }),
        });
        Ok(ListVolumesResponse { entries: entries.collect(), next_token })
    }

    /// A replica's node has the disk attached, and not published.
    fn published_node_ids(&self, disk: &DiskId) -> Vec<String> {
        let objects = self.cluster.cache.read().disk(disk);
        let primaries = objects.records.iter().filter(|record| record.status.usable_as() == Some(Role::Primary));
        let id = |node: &NodeName| {
            objects.nodes.get(node).and_then(|it| it.csi_id.clone()).unwrap_or_else(|| node.to_string())
        };
        primaries.map(|record| id(&record.node)).collect()
    }

    pub(super) async fn page_of_snapshots(
        &self,
        call: ListSnapshotsRequest,
        _: Duration,
    ) -> Result<ListSnapshotsResponse, Status> {
        let (cloud, deadline) = (&self.executor.cloud, self.executor.deadline);
        let mut all = match call.snapshot_id.as_str() {
            "" => deadline.read(cloud.all_snapshots()).await.map_err(failure)?,
            handle if cloud.is_snapshot_handle(handle) => {
                let read = cloud.snapshot(handle, Secrets::NONE, Priority::Background);
                Vec::from_iter(deadline.read(read).await.map_err(failure)?)
            }
            _ => Vec::new(),
        };
        if !call.source_volume_id.is_empty() {
            let wanted = cloud.disk_id(&call.source_volume_id).ok();
            all.retain(|it| {
                wanted.is_some() && it.source.as_ref().and_then(|source| cloud.disk_id(source).ok()) == wanted
            });
        }
        all.sort_by(|one, other| one.handle.cmp(&other.handle));
        let (page, next_token) = page(all, &call.starting_token, call.max_entries)?;
        let snapshots = page.into_iter().map(|it| Snapshot {
            size_bytes: it.bytes,
            snapshot_id: it.handle,
            source_volume_id: it.source.unwrap_or_default(),
            creation_time: it.taken.map(|taken| SystemTime::from(taken).into()),
            ready_to_use: it.ready,
        });
        let entries = snapshots.map(|snapshot| list_snapshots_response::Entry { snapshot: Some(snapshot) });
        Ok(ListSnapshotsResponse { entries: entries.collect(), next_token })
    }
}

/// The entries from `token` on, and the token for those that follow. A `max_entries` of 0 is no limit.
fn page<T>(all: Vec<T>, token: &str, max_entries: i32) -> Result<(Vec<T>, String), Status> {
    let most = usize::try_from(max_entries).map_err(|_| Status::invalid_argument("max_entries is negative"))?;
    let start = if token.is_empty() { Some(0) } else { token.parse().ok().filter(|start| *start <= all.len()) };
    let start = start.ok_or_else(|| Status::aborted("starting_token is not valid; list again from the start"))?;
    let end = if most == 0 { all.len() } else { all.len().min(start + most) };
    let next_token = if end < all.len() { end.to_string() } else { String::new() };
    Ok((all.into_iter().take(end).skip(start).collect(), next_token))
}
