//! A back end whose operations are counted, timed and traced, and tell whether the cloud can be used.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc, time::Duration};

use async_trait::async_trait;
use diskmoor_cloud::{Cloud, Secrets, traffic::Traffic};
use diskmoor_types::{
    Attributes, Capabilities, CloudError, Disk, DiskId, ErrorKind, Modified, Power, Priority, Resize, Resized,
    SizeLimits, Snapshot, SnapshotRequest, Update, Vm, VmId, VolumeCapability, VolumeRequest, VolumeSpec,
};
use tokio::time::Instant;
use tracing::{Instrument, Span, debug_span, field::Empty};

use self::CloudCall::*;
use super::Telemetry;

type CloudResult<T> = Result<T, CloudError>;

macro_rules! operations {
    ($($variant:ident => $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(super) enum CloudCall { $($variant,)* }

        impl CloudCall {
            pub(super) const NAMES: &[&str] = &[$($name,)*];
        }
    };
}

operations! {
    Read => "read",
    Audit => "audit",
    UpdateVm => "update_vm",
    PowerOff => "power_off",
    Publish => "publish",
    Unpublish => "unpublish",
    Create => "create",
    Delete => "delete",
    Resize => "resize",
    Modify => "modify",
    CreateSnapshot => "create_snapshot",
    DeleteSnapshot => "delete_snapshot",
}

pub(super) const RESULTS: [&str; 4] = ["ok", "throttled", "failed", "abandoned"];

pub(super) struct Measured {
    pub(super) cloud: Arc<dyn Cloud>,
    pub(super) telemetry: Arc<Telemetry>,
}

/// An operation under way. It is counted when dropped, which is how a deadline ends it.
struct Timing<'a> {
    telemetry: &'a Telemetry,
    operation: CloudCall,
    began: Instant,
    span: Span,
    result: Option<&'static str>,
}

impl Timing<'_> {
    fn end(mut self, error: Option<&CloudError>) {
        self.telemetry.access.note(self.operation, error);
        self.span.record("otel.status_description", error.map(|error| error.message.as_str()));
        self.result = Some(match error.map(|error| error.kind) {
            None => "ok",
            Some(ErrorKind::Throttled { .. }) => "throttled",
            Some(_) => "failed",
        });
    }
}

impl Drop for Timing<'_> {
    fn drop(&mut self) {
        if self.result.is_none() {
            self.telemetry.access.note_abandoned();
        }
        let (name, result) = (CloudCall::NAMES[self.operation as usize], self.result.unwrap_or("abandoned"));
        self.telemetry.counters.cloud_operation(name, result, self.began.elapsed());
    }
}

impl Measured {
    fn begin(&self, operation: CloudCall) -> Timing<'_> {
        let name = CloudCall::NAMES[operation as usize];
        let span = debug_span!("cloud", otel.name = name, otel.status_description = Empty);
        Timing { telemetry: &self.telemetry, operation, began: Instant::now(), span, result: None }
    }

    async fn measure<T>(&self, operation: CloudCall, work: impl Future<Output = CloudResult<T>>) -> CloudResult<T> {
        let timing = self.begin(operation);
        let answer = work.instrument(timing.span.clone()).await;
        timing.end(answer.as_ref().err());
        answer
    }
}

// A method left to its default would hide the back end's own.
#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Cloud for Measured {
    fn capabilities(&self) -> Capabilities {
        self.cloud.capabilities()
    }

    fn uses_node_identity(&self) -> bool {
        self.cloud.uses_node_identity()
    }

    fn traffic(&self) -> Traffic {
        self.cloud.traffic()
    }

    async fn probe(&self) -> CloudResult<()> {
        self.cloud.probe().await
    }

    fn disk_id(&self, handle: &str) -> CloudResult<DiskId> {
        self.cloud.disk_id(handle)
    }

    fn vm_id(&self, provider_id: &str) -> CloudResult<VmId> {
        self.cloud.vm_id(provider_id)
    }

    /// Finds a VM without measuring the call, as `release` does too. Either can succeed without a call, which would
    /// prove nothing.
    async fn find_vm(&self, node_id: &str, priority: Priority) -> CloudResult<Option<VmId>> {
        self.cloud.find_vm(node_id, priority).await
    }

    async fn release(&self, disk: &DiskId, deleted: &VmId, priority: Priority) -> CloudResult<()> {
        self.cloud.release(disk, deleted, priority).await
    }

    async fn all_disks(&self) -> CloudResult<Vec<(String, i64)>> {
        self.measure(Read, self.cloud.all_disks()).await
    }

    async fn all_snapshots(&self) -> CloudResult<Vec<Snapshot>> {
        self.measure(Read, self.cloud.all_snapshots()).await
    }

    async fn disk(&self, disk: &DiskId, priority: Priority) -> CloudResult<Option<Disk>> {
        self.measure(Read, self.cloud.disk(disk, priority)).await
    }

    async fn vm(&self, vm: &VmId, priority: Priority) -> CloudResult<Option<Vm>> {
        self.measure(Read, self.cloud.vm(vm, priority)).await
    }

    /// One VM that cannot be read, such as one in another subscription, does not make the list a failure.
    async fn list_vms(&self, vms: &[VmId]) -> Vec<(VmId, CloudResult<Option<Vm>>)> {
        if vms.is_empty() {
            return self.cloud.list_vms(vms).await;
        }
        let timing = self.begin(Audit);
        let answers = self.cloud.list_vms(vms).instrument(timing.span.clone()).await;
        let any_read = answers.iter().any(|(_, answer)| answer.is_ok());
        timing.end(answers.first().filter(|_| !any_read).and_then(|(_, answer)| answer.as_ref().err()));
        answers
    }

    fn fewest_to_list(&self, disk: &DiskId, priority: Priority) -> Option<usize> {
        self.cloud.fewest_to_list(disk, priority)
    }

    /// Lists without measuring the call, which hides its failures. The single reads that follow one show them.
    async fn list_for_burst(&self, disks: &[DiskId], vms: &[VmId], priority: Priority) -> (Vec<Disk>, Vec<Vm>) {
        self.cloud.list_for_burst(disks, vms, priority).await
    }

    async fn list_disks(&self, disks: &[DiskId]) -> CloudResult<Vec<Disk>> {
        self.measure(Audit, self.cloud.list_disks(disks)).await
    }

    async fn disks_made_for(&self, pv: &str, handle: &str) -> CloudResult<Vec<DiskId>> {
        self.measure(Audit, self.cloud.disks_made_for(pv, handle)).await
    }

    async fn holders(&self, disks: &[DiskId]) -> CloudResult<BTreeMap<DiskId, Vec<VmId>>> {
        let holders = self.cloud.holders(disks);
        if disks.is_empty() { holders.await } else { self.measure(Audit, holders).await }
    }

    async fn size_limits(&self, vm: &VmId, size: &str) -> Option<SizeLimits> {
        self.cloud.size_limits(vm, size).await
    }

    fn update_delay(&self, vm: &VmId, priority: Priority) -> Duration {
        self.cloud.update_delay(vm, priority)
    }

    async fn update(&self, vm: &Vm, update: &Update, priority: Priority) -> CloudResult<()> {
        self.measure(UpdateVm, self.cloud.update(vm, update, priority)).await
    }

    async fn publish(
        &self,
        disk: &DiskId,
        node: &VmId,
        capability: &VolumeCapability,
        context: &Attributes,
        secrets: &Secrets,
    ) -> CloudResult<Attributes> {
        self.measure(Publish, self.cloud.publish(disk, node, capability, context, secrets)).await
    }

    async fn unpublish(&self, disk: &DiskId, node: &VmId, secrets: &Secrets) -> CloudResult<()> {
        self.measure(Unpublish, self.cloud.unpublish(disk, node, secrets)).await
    }

    async fn power(&self, vm: &VmId, priority: Priority) -> CloudResult<Option<Power>> {
        self.measure(Read, self.cloud.power(vm, priority)).await
    }

    async fn power_off(&self, vm: &VmId, unique_id: Option<&str>, priority: Priority) -> CloudResult<()> {
        self.measure(PowerOff, self.cloud.power_off(vm, unique_id, priority)).await
    }

    fn sharing_obstacle(&self, attributes: &Attributes) -> Option<String> {
        self.cloud.sharing_obstacle(attributes)
    }

    fn resolve_volume(&self, request: &VolumeRequest) -> CloudResult<VolumeSpec> {
        self.cloud.resolve_volume(request)
    }

    async fn create_disk(
        &self,
        request: &VolumeRequest,
        handle: &str,
        secrets: &Secrets,
        at: Priority,
    ) -> CloudResult<VolumeSpec> {
        self.measure(Create, self.cloud.create_disk(request, handle, secrets, at)).await
    }

    async fn delete_disk(
        &self,
        disk: &DiskId,
        made_for: Option<&str>,
        secrets: &Secrets,
        at: Priority,
    ) -> CloudResult<()> {
        self.measure(Delete, self.cloud.delete_disk(disk, made_for, secrets, at)).await
    }

    async fn resize_disk(
        &self,
        disk: &DiskId,
        resize: &Resize,
        secrets: &Secrets,
        at: Priority,
    ) -> CloudResult<Resized> {
        self.measure(Resize, self.cloud.resize_disk(disk, resize, secrets, at)).await
    }

    async fn modify_disk(
        &self,
        disk: &DiskId,
        class: &Attributes,
        secrets: &Secrets,
        at: Priority,
    ) -> CloudResult<Modified> {
        self.measure(Modify, self.cloud.modify_disk(disk, class, secrets, at)).await
    }

    async fn create_snapshot(
        &self,
        request: &SnapshotRequest,
        secrets: &Secrets,
        at: Priority,
    ) -> CloudResult<Snapshot> {
        self.measure(CreateSnapshot, self.cloud.create_snapshot(request, secrets, at)).await
    }

    fn is_snapshot_handle(&self, handle: &str) -> bool {
        self.cloud.is_snapshot_handle(handle)
    }

    async fn snapshot(&self, handle: &str, secrets: &Secrets, at: Priority) -> CloudResult<Option<Snapshot>> {
        self.measure(Read, self.cloud.snapshot(handle, secrets, at)).await
    }

    async fn delete_snapshot(&self, handle: &str, secrets: &Secrets, at: Priority) -> CloudResult<()> {
        self.measure(DeleteSnapshot, self.cloud.delete_snapshot(handle, secrets, at)).await
    }
}
