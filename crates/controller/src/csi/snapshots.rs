//! Taking and deleting snapshots, within the share of the cloud that all snapshot work has.

use std::time::{Duration, SystemTime};

use diskmoor_cloud::Secrets;
use diskmoor_csi::v1::*;
use diskmoor_types::SnapshotRequest;
use tonic::Status;

use super::{
    Service, failure,
    locks::LockKey,
    request::{self, Parameters},
};
use crate::executor::SNAPSHOT_PRIORITY;

impl Service {
    pub(super) async fn take_snapshot(
        &self,
        call: CreateSnapshotRequest,
        time_left: Duration,
    ) -> Result<CreateSnapshotResponse, Status> {
        let (name, source) = (request::name(&call.name)?, call.source_volume_id);
        let disk = request::disk(&*self.executor.cloud, request::required("source_volume_id", &source)?)?;
        // With the disk's lock, no call grows or deletes it while the snapshot is cut.
        let keys = vec![LockKey::SnapshotName(name.clone()), LockKey::Disk(disk)];
        let (parameters, secrets) = (Parameters::split(call.parameters), Secrets::from_iter(call.secrets));
        let wanted = SnapshotRequest {
            known: None,
            name,
            source: source.clone(),
            snapshot_namespace: parameters.reserved("volumesnapshot/namespace"),
            snapshot_name: parameters.reserved("volumesnapshot/name"),
            content_name: parameters.reserved("volumesnapshotcontent/name"),
            parameters: parameters.plain,
        };
        let taken = self.run_detached(keys, time_left, |executor| async move {
            executor
                .snapshot_call(executor.cloud.create_snapshot(&wanted, &secrets, SNAPSHOT_PRIORITY))
                .await
                .map_err(failure)
        });
        let taken = taken.await?;
        let snapshot = Snapshot {
            size_bytes: taken.bytes,
            snapshot_id: taken.handle,
            source_volume_id: source,
            creation_time: Some(taken.taken.map_or_else(SystemTime::now, SystemTime::from).into()),
            ready_to_use: taken.ready,
        };
        Ok(CreateSnapshotResponse { snapshot: Some(snapshot) })
    }

    pub(super) async fn remove_snapshot(
        &self,
        call: DeleteSnapshotRequest,
        time_left: Duration,
    ) -> Result<DeleteSnapshotResponse, Status> {
        let (handle, secrets) = (call.snapshot_id, Secrets::from_iter(call.secrets));
        // No snapshot has an id that is not one.
        if self.executor.cloud.is_snapshot_handle(request::required("snapshot_id", &handle)?) {
            let deletion =
                self.run_detached(vec![LockKey::Snapshot(handle.clone())], time_left, |executor| async move {
                    executor
                        .snapshot_call(executor.cloud.delete_snapshot(&handle, &secrets, SNAPSHOT_PRIORITY))
                        .await
                        .map_err(failure)
                });
            deletion.await?;
        }
        Ok(DeleteSnapshotResponse {})
    }
}
