//! The periodic audit: reads all VMs or holders in bulk, and raises a doubt wherever they and the records disagree.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use diskmoor_core::{
    audit::{self, Finding},
    capabilities::Sight,
    cloud::Vm,
    ids::{DiskId, VmId},
    step::{Kind, Notice, Remark},
    view::Subject,
};
use tokio::time::MissedTickBehavior;
use tracing::{Instrument, debug, info_span, warn};

use crate::{context::Context, duplicate_nodes::DuplicateNodes, observe::in_time, reconcile, write};

pub(crate) async fn run(context: Arc<Context>) {
    let mut ticks = tokio::time::interval(context.settings.audit_interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut reported = BTreeMap::new();
    let mut duplicates = DuplicateNodes::default();
    loop {
        tokio::select! {
            biased;
            () = context.audit_now.notified() => ticks.reset(),
            _ = ticks.tick() => {}
        }
        if !context.authority.is_held() || context.resync.is_restoring() {
            continue;
        }
        duplicates.report(&context);
        match context.policy.can.sight {
            Sight::Full => audit(&context, &mut reported).instrument(info_span!("audit")).await,
            Sight::Holders => audit_holders(&context).instrument(info_span!("audit")).await,
            Sight::Replies => {}
        }
        context.reads.forget_old();
    }
}

/// `reported` has each node's foreign disks, so that each gets one event.
async fn audit(context: &Arc<Context>, reported: &mut BTreeMap<String, BTreeSet<DiskId>>) {
    let machines = context.cache.read().machines();
    let nodes: BTreeSet<&String> = machines.iter().map(|(_, node)| node).collect();
    reported.retain(|known, _| nodes.contains(known));
    let mut ids: Vec<VmId> = machines.iter().map(|(vm, _)| vm.clone()).collect();
    ids.dedup();
    let vms: BTreeMap<_, _> = context.cloud.survey(&ids).await.into_iter().collect();
    if let Some(error) = vms.values().find_map(|vm| vm.as_ref().err()) {
        let count = vms.values().filter(|vm| vm.is_err()).count();
        warn!(count, %error, "the audit could not read some VMs");
    }
    for (id, node) in &machines {
        let Some(Ok(vm)) = vms.get(id) else { continue };
        let foreign = examine(context, node, id, vm.as_ref());
        let known = reported.entry(node.clone()).or_default();
        foreign.difference(known).for_each(|disk| report_foreign(context, node, disk));
        *known = foreign;
        tokio::task::yield_now().await;
    }
    debug!(vms = ids.len(), "audited");
}

async fn audit_holders(context: &Arc<Context>) {
    let subjects = context.cache.read().subjects().into_iter();
    let disks: Vec<DiskId> =
        subjects.filter_map(|subject| if let Subject::Disk(disk) = subject { Some(disk) } else { None }).collect();
    let listed = match in_time(context, context.cloud.holders(&disks)).await {
        Ok(listed) => listed,
        Err(error) => return warn!(%error, "the audit could not list the volumes' holders"),
    };
    let nodes = context.cache.read().nodes_by_id();
    for (disk, holders) in listed {
        let subject = Subject::Disk(disk);
        let holders: Vec<_> = holders.iter().map(|id| (id.clone(), nodes.get(id).map(String::as_str))).collect();
        let view = context.cache.read().plain_view(&subject);
        audit::examine_holders(&view, &holders).iter().for_each(|node| doubt(context, subject.clone(), node));
        tokio::task::yield_now().await;
    }
    debug!(disks = disks.len(), "audited");
}

fn doubt(context: &Arc<Context>, subject: Subject, node: &str) {
    context.desks.entry(subject.clone()).or_default().doubt(node);
    reconcile::trigger(context, subject);
}

/// Compares one VM with the records of its node. Returns the disks on it that are not ours.
pub(crate) fn examine(context: &Arc<Context>, node: &str, id: &VmId, vm: Option<&Vm>) -> BTreeSet<DiskId> {
    let mut subjects = context.cache.read().subjects_on(node);
    subjects.extend(vm.iter().flat_map(|vm| &vm.entries).filter_map(|entry| entry.disk.clone()).map(Subject::Disk));
    let mut foreign = BTreeSet::new();
    for subject in subjects {
        let Subject::Disk(disk) = &subject else { continue };
        let view = context.cache.read().plain_view(&subject);
        match audit::examine(&view, disk, node, id, vm) {
            Some(Finding::Foreign) => drop(foreign.insert(disk.clone())),
            Some(Finding::Doubt) => doubt(context, subject, node),
            None => {}
        }
    }
    foreign
}

fn report_foreign(context: &Arc<Context>, node: &str, disk: &DiskId) {
    let message = format!(
        "Disk {disk} is attached to this node, and no PersistentVolume or record names it. diskmoor leaves it alone; \
         it takes one of the node's slots until you detach it."
    );
    let notice = Notice { warning: false, reason: "ForeignDisk", message };
    write::publish(context, Remark { kind: Kind::Node, name: node.into(), uid: String::new(), notice });
}
