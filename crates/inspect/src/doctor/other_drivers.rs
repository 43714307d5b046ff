//! No part of the upstream driver is at work on the same volumes, or waiting to be.

use diskmoor_core::objects::HandbackStage;
use kube::ResourceExt;

use super::{
    installation::Installation,
    line::{Line, Lines, or_pass},
    workload::Program,
};
use crate::leaders::live_holder;

const MANAGED: &str =
    "On AKS, turn it off with `az aks update --disable-disk-driver`, after reading docs/guides/swap.md.";

pub(super) fn check(installation: &Installation<'_>) -> Lines {
    if installation.stage()? == Some(HandbackStage::Released) {
        return Ok(vec![Line::skip("After a handback the upstream driver is meant to run.")]);
    }
    let mut faults = leases(installation)?;
    match installation.workloads() {
        Ok(_) => faults.extend(workloads(installation)?),
        Err(failure) => faults.push(Line::unknown(&failure)),
    }
    or_pass(faults, "No other controller or plugin serves this driver.")
}

fn leases(installation: &Installation<'_>) -> Lines {
    // Also one that has just died, whose Leases run out a moment apart.
    let ours = installation.own_lease()?.and_then(|lease| lease.spec.as_ref()?.holder_identity.as_ref());
    let (mut here, mut elsewhere) = (Vec::new(), Vec::new());
    for lease in installation.leases()? {
        let Some(holder) = live_holder(lease, installation.now).filter(|holder| Some(holder) != ours) else { continue };
        let namespace = lease.namespace().unwrap_or_default();
        let list = if namespace == installation.lease_namespace { &mut here } else { &mut elsewhere };
        list.push(format!("{holder} holds Lease {namespace}/{}", lease.name_any()));
    }
    let mut faults = Vec::new();
    if !here.is_empty() {
        let remedy = format!("Stop that controller. {MANAGED}");
        faults.push(Line::fail("Another controller is at work, and keeps diskmoor's out:", remedy).listing(here));
    }
    if !elsewhere.is_empty() {
        let message = "Another controller has its Leases in another namespace, so both can act on a disk at once:";
        let remedy = "Stop one of them now. Set controller.leaseNamespace to where upstream has its Leases.";
        faults.push(Line::fail(message, remedy).listing(elsewhere));
    }
    Ok(faults)
}

fn workloads(installation: &Installation<'_>) -> Lines {
    let (setup, mut faults) = (&installation.setup, Vec::new());
    for workload in installation.workloads()?.iter().filter(|workload| workload.wanted != Some(0)) {
        let message = match &workload.program {
            Program::UpstreamController(driver) if *driver == setup.driver => {
                format!("{workload} is upstream's controller. It takes over whenever diskmoor's leader stops.")
            }
            Program::OtherPlugin(drivers) if setup.node_plugin && drivers.contains(&setup.driver) => {
                format!("{workload} is another plugin for this driver, and a node has one socket for it.")
            }
            _ => continue,
        };
        let delete = installation.kubectl(&["-n", &workload.namespace, "delete", &workload.reference()]);
        faults.push(match workload.is_add_on {
            true => Line::fail(message, format!("The cluster manages it, and would put it back. {MANAGED}")),
            false => Line::fail(message, "Delete it. Mounted volumes keep working:").by(delete),
        });
    }
    Ok(faults)
}
