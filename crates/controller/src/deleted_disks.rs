//! Sends a VM's update, and repairs a VM that lists a disk which no longer exists.
//!
//! Azure applies a VM's whole model with each update, and answers 404 if any disk in it has been deleted. No other
//! disk can then reach or leave that VM.

use std::sync::Arc;

use diskmoor_core::{
    cloud::{CloudError, Code, ErrorKind, Priority, Update, Vm},
    ids::DiskId,
    step::{Kind, Notice, Remark},
};
use futures::future::join_all;

use crate::{context::Context, observe::in_time, write};

/// `node` is the VM's, and gets an event for each disk that is dropped.
pub(crate) async fn update_vm(
    context: &Arc<Context>,
    node: &str,
    vm: &Vm,
    update: &Update,
    priority: Priority,
) -> Result<(), CloudError> {
    let refusal = match context.cloud.update(vm, update, priority).await {
        Err(error) if (error.kind, error.code) == (ErrorKind::Final, Code::NotFound) => error,
        result => return result,
    };
    let deleted = if context.policy.can.reapply { deleted_disks(context, vm, priority).await } else { Vec::new() };
    if deleted.is_empty() {
        return Err(refusal);
    }
    let mut repair = Update { deleted, ..update.clone() };
    repair.attach.retain(|attach| !repair.deleted.contains(&attach.disk.id));
    context.cloud.update(vm, &repair, priority).await?;
    for disk in &repair.deleted {
        let message =
            format!("Disk {disk} no longer exists, and failed each update of the VM. The VM no longer lists it.");
        let notice = Notice { warning: true, reason: "DeletedDiskDropped", message };
        write::publish(context, Remark { kind: Kind::Node, name: node.into(), uid: String::new(), notice });
    }
    Ok(())
}

/// The listed disks that a fresh read does not find. One that cannot be read may still exist.
async fn deleted_disks(context: &Context, vm: &Vm, priority: Priority) -> Vec<DiskId> {
    let reads = vm.entries.iter().filter_map(|entry| entry.disk.clone()).map(|disk| async move {
        (in_time(context, context.cloud.disk(&disk, priority)).await == Ok(None)).then_some(disk)
    });
    join_all(reads).await.into_iter().flatten().collect()
}
