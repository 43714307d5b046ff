//! Sends a VM's update, and repairs a VM that lists a disk which no longer exists.
//!
//! Azure applies a VM's whole model with each update, and answers 404 if any disk in it has been deleted. No other
//! disk can then reach or leave that VM.

use diskmoor_core::plan::Event;
use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, Priority, Update, Vm};
use futures::future::join_all;

use super::Executor;

impl Executor {
    /// Updates the VM of `node`. The Node gets an event for each deleted disk that has to be dropped.
    pub(super) async fn update_vm(
        &self,
        node: &str,
        vm: &Vm,
        update: &Update,
        priority: Priority,
    ) -> Result<(), CloudError> {
        let refusal = match self.cloud.update(vm, update, priority).await {
            Err(error) if (error.kind, error.code) == (ErrorKind::Final, Code::NotFound) => error,
            result => return result,
        };
        let deleted = if self.capabilities.reapply { self.deleted_disks(vm, priority).await } else { Vec::new() };
        if deleted.is_empty() {
            return Err(refusal);
        }
        let mut repair = Update { deleted, ..update.clone() };
        repair.attach.retain(|attach| !repair.deleted.contains(&attach.disk.id));
        self.cloud.update(vm, &repair, priority).await?;
        for disk in &repair.deleted {
            let message =
                format!("Disk {disk} no longer exists, and failed each update of the VM. The VM no longer lists it.");
            self.cluster.publish_on_node(node, Event::warning("DeletedDiskDropped", message));
        }
        Ok(())
    }

    /// The listed disks that a fresh read does not find. One that cannot be read may still exist.
    async fn deleted_disks(&self, vm: &Vm, priority: Priority) -> Vec<DiskId> {
        let reads = vm.data_disks.iter().filter_map(|entry| entry.disk.clone()).map(|disk| async move {
            (self.deadline.read(self.cloud.disk(&disk, priority)).await == Ok(None)).then_some(disk)
        });
        join_all(reads).await.into_iter().flatten().collect()
    }
}
