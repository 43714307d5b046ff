//! The service accounts may do what the controller and the node plugin will ask. A test holds these lists to the chart.

use diskmoor_cloud_azure::{SECRET_NAME, SECRET_NAMESPACE};
use diskmoor_core::{names, objects::LeaderStatus};

use super::{
    installation::Installation,
    line::{Line, Lines, or_pass},
    workload::{Flags, Workload},
};
use crate::{
    cluster::Failure,
    page::count,
    rights::{self, GROUP, Principal, Right},
};

const READ: &str = "get list watch";
/// The verbs for the kinds of which no single object is ever read.
const WATCH: &str = "list watch";
const STORAGE: &str = "storage.k8s.io";
const LEASES: &str = "coordination.k8s.io";
const REMEDY: &str = "Upgrade the chart to restore its roles and bindings, or grant these.";

pub(super) async fn check(installation: &Installation<'_>) -> Lines {
    let (mut faults, mut accounts) = (Vec::new(), Vec::new());
    if let Some((controller, flags)) = installation.controller()? {
        let elected = flags.get("leader-election") != Some("false");
        let needed = of_controller(&installation.setup, elected.then_some(&installation.lease_namespace));
        let (message, lacking) = review(installation, controller, needed).await?;
        faults.extend((!lacking.is_empty()).then(|| Line::fail(message + ":", REMEDY).listing(lacking)));
        let (message, lacking) = review(installation, controller, optional(&installation.setup, flags)).await?;
        let line = Line::warn(message + " that it can start without:", REMEDY);
        faults.extend((!lacking.is_empty()).then(|| line.listing(lacking)));
        accounts.push(controller.account.as_str());
    }
    for (plugin, flags) in installation.plugins()? {
        let (message, lacking) = review(installation, plugin, of_plugin(flags.namespace())).await?;
        faults.extend((!lacking.is_empty()).then(|| Line::fail(message + ":", REMEDY).listing(lacking)));
        accounts.push(&plugin.account);
    }
    if accounts.is_empty() {
        return Ok(vec![Line::skip("No Deployment or DaemonSet runs diskmoor, so there is no account to ask about.")]);
    }
    or_pass(faults, format!("Every permission is granted to {}.", accounts.join(" and ")))
}

/// A sentence without its end, and the rights that it is about.
async fn review(
    installation: &Installation<'_>,
    workload: &Workload,
    rights: Vec<Right>,
) -> Result<(String, Vec<String>), Failure> {
    let Workload { namespace, account: name, .. } = workload;
    let lacking = rights::lacking(installation.cluster, Principal::Account { namespace, name }, rights).await?;
    let message = format!("Service account {namespace}/{name} lacks {}", count(lacking.len(), "permission"));
    Ok((message, lacking.iter().map(Right::to_string).collect()))
}

fn of_controller(setup: &LeaderStatus, leases_in: Option<&String>) -> Vec<Right> {
    let (each, records) = (Right::each, Some(setup.namespace.as_str()));
    let does = |job: &str| setup.jobs.iter().any(|it| it == job);
    let mut rights = vec![
        each(records, GROUP, "azvolumeattachments azvolumes", "get list watch create patch delete"),
        each(records, GROUP, "azvolumeattachments/status azvolumes/status", "patch"),
        each(records, GROUP, "azdrivernodes", WATCH),
        each(None, "", "nodes pods persistentvolumes persistentvolumeclaims", READ),
        each(None, "", "events", "create"),
        each(None, STORAGE, "csinodes volumeattachments", READ),
        each(None, STORAGE, "storageclasses", WATCH),
    ];
    if let Some(namespace) = leases_in {
        rights.push(each(Some(namespace), LEASES, "leases", "create"));
        let renew = each(Some(namespace), LEASES, "leases", "get update");
        rights.extend(setup.leases.iter().map(|name| named(renew.clone(), name)));
        let in_kube_system = |verbs| each(Some(names::RECORDS_LEASE_NAMESPACE), LEASES, "leases", verbs);
        rights.push(named(in_kube_system("get update"), &names::records_lease(&setup.driver, &setup.namespace)));
        rights.extend((namespace != names::RECORDS_LEASE_NAMESPACE).then(|| in_kube_system("create")));
    }
    if does("attacher") {
        rights.push(each(None, STORAGE, "volumeattachments volumeattachments/status", "patch"));
    }
    if !setup.jobs.is_empty() {
        rights.push(each(None, "", "persistentvolumes", "patch"));
    }
    if does("provisioner") {
        rights.push(each(None, "", "persistentvolumes", "create delete"));
        rights.push(each(None, "", "persistentvolumeclaims", "patch"));
    }
    if does("resizer") {
        rights.push(each(None, "", "persistentvolumeclaims/status", "patch"));
    }
    // For failover.
    if setup.node_plugin {
        rights.extend([
            each(records, GROUP, "azdrivernodes", "get create patch delete"),
            each(None, "", "nodes nodes/status", "patch"),
            each(None, "", "pods", "delete"),
            each(None, "", "pods/eviction", "create"),
            each(None, STORAGE, "volumeattachments", "delete"),
            each(Some("kube-node-lease"), LEASES, "leases", READ),
        ]);
    }
    if setup.webhook {
        let configuration =
            each(None, "admissionregistration.k8s.io", "mutatingwebhookconfigurations", "get list watch patch");
        let secret = each(records, "", "secrets", "get list watch update");
        rights.push(named([configuration, secret].concat(), &names::steering(&setup.driver)));
    }
    rights.concat()
}

/// What the controller starts without.
fn optional(setup: &LeaderStatus, flags: &Flags) -> Vec<Right> {
    let (each, snapshots) = (Right::each, "snapshot.storage.k8s.io");
    let read_crd = each(None, "apiextensions.k8s.io", "customresourcedefinitions", "get");
    let crds = diskmoor_api::crds().into_iter().filter_map(|crd| crd.metadata.name);
    let mut rights: Vec<_> = crds.map(|name| named(read_crd.clone(), &name)).collect();
    rights.extend(setup.node_plugin.then(|| each(None, "", "namespaces", WATCH)));
    rights.extend(setup.node_plugin.then(|| each(None, STORAGE, "csidrivers", READ)));
    if setup.webhook {
        rights.push(each(None, "", "pods pods/status", "patch"));
    }
    if setup.jobs.iter().any(|job| job == "resizer") {
        rights.push(each(None, STORAGE, "volumeattributesclasses", WATCH));
    }
    if setup.jobs.iter().any(|job| job == "snapshotter") {
        rights.push(each(None, snapshots, "volumesnapshotclasses", WATCH));
        rights.push(each(None, snapshots, "volumesnapshots volumesnapshotcontents", READ));
        rights.push(each(
            None,
            snapshots,
            "volumesnapshots volumesnapshotcontents volumesnapshotcontents/status",
            "patch",
        ));
    }
    let secret = flags.get("cloud-config-secret-name").unwrap_or(SECRET_NAME);
    if setup.backend == "azure" && flags.get("cloud-config").is_none() && !secret.is_empty() {
        let namespace = flags.get("cloud-config-secret-namespace").unwrap_or(SECRET_NAMESPACE);
        rights.push(named(each(Some(namespace), "", "secrets", "get"), secret));
    }
    rights.concat()
}

fn of_plugin(namespace: &str) -> Vec<Right> {
    let each = |resources, verbs| Right::each(Some(namespace), GROUP, resources, verbs);
    [
        each("azvolumeattachments", "get list"),
        each("azdrivernodes", "get list watch create"),
        each("azdrivernodes/status", "patch"),
    ]
    .concat()
}

fn named(rights: Vec<Right>, name: &str) -> Vec<Right> {
    rights.into_iter().map(|right| right.on(name)).collect()
}
