//! Which drivers diskmoor serves and whether a controller runs for each, as its Leases show.

use diskmoor_core::{
    names,
    objects::{HandbackStage, LeaderStatus},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;

use crate::cluster::{Cluster, Failure, Query};

const OWN_PREFIX: &str = "diskmoor-";
const ATTACHER_PREFIX: &str = "external-attacher-leader-";
/// The allowance for the difference between the controller's clock and the API server's.
const LEEWAY: SignedDuration = SignedDuration::from_secs(2);

/// diskmoor's own Lease for one driver. A controller that runs without election has none.
pub struct Leader {
    pub lease: String,
    pub namespace: String,
    /// The Lease's holder, which is set only while the Lease is being renewed.
    pub holder: Option<String>,
    pub renewed: Option<Timestamp>,
    /// What the last leader said. Without a holder, only the parts that describe its set-up still mean anything.
    pub report: Option<LeaderStatus>,
    /// Who renews the attacher's Lease in diskmoor's place. A controller that waits for it still holds our own.
    pub successor: Option<String>,
    pub handback: Option<HandbackStage>,
}

impl Leader {
    pub fn serves(&self, driver: &str) -> bool {
        self.lease == names::own_lease(driver)
    }

    /// The driver's name. Without a status from the leader, it is as the Lease's name spells it.
    pub fn driver(&self) -> &str {
        let reported = self.report.as_ref().map(|report| report.driver.as_str()).filter(|driver| self.serves(driver));
        reported.unwrap_or(self.lease.strip_prefix(OWN_PREFIX).unwrap_or_default())
    }

    pub fn current_report(&self) -> Option<&LeaderStatus> {
        self.report.as_ref().filter(|_| self.holder.is_some())
    }
}

/// Running ones first. `None` if the caller may not read Leases.
pub async fn find(cluster: &Cluster) -> Result<Option<Vec<Leader>>, Failure> {
    let keep = |lease: Lease| {
        let name = lease.metadata.name.as_deref()?;
        (name.starts_with(OWN_PREFIX) || name.starts_with(ATTACHER_PREFIX)).then_some(lease)
    };
    let now = cluster.now().await?;
    let leases = match cluster.gather(Query::default().except("metadata.namespace", "kube-node-lease"), keep).await {
        Err(Failure::Forbidden(_)) => cluster.gather(Query::within("kube-system"), keep).await,
        leases => leases,
    };
    Ok(cluster.optional(leases)?.map(|leases| {
        let mut leaders: Vec<Leader> = leases.iter().filter_map(|lease| leader(lease, &leases, now)).collect();
        leaders.sort_by_key(|leader| (leader.holder.is_none(), std::cmp::Reverse(leader.renewed)));
        leaders
    }))
}

fn leader(lease: &Lease, all: &[Lease], now: Timestamp) -> Option<Leader> {
    let name = lease.metadata.name.clone()?;
    let attacher = format!("{ATTACHER_PREFIX}{}", name.strip_prefix(OWN_PREFIX)?);
    let attacher = all.iter().find(|other| {
        other.metadata.name.as_ref() == Some(&attacher) && other.metadata.namespace == lease.metadata.namespace
    });
    let last_holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_ref());
    let holder = live_holder(lease, now);
    let report = LeaderStatus::of(lease);
    let left_to_sidecar = report.as_ref().is_some_and(|report| report.jobs.iter().all(|job| job != "attacher"));
    // A new leader takes ours first, and then finds the other in the name of the leader before it.
    let acquired = lease.spec.as_ref().and_then(|spec| Some(spec.acquire_time.as_ref()?.0));
    let attacher = attacher.filter(|attacher| !left_to_sidecar && renewed(attacher) > acquired);
    let successor = attacher.and_then(|lease| live_holder(lease, now));
    Some(Leader {
        lease: name,
        namespace: lease.metadata.namespace.clone()?,
        renewed: renewed(lease),
        report,
        handback: HandbackStage::of(lease),
        successor: successor.filter(|other| Some(other) != last_holder),
        holder,
    })
}

fn renewed(lease: &Lease) -> Option<Timestamp> {
    Some(lease.spec.as_ref()?.renew_time.as_ref()?.0)
}

/// Who holds a Lease that has not run out.
pub fn live_holder(lease: &Lease, now: Timestamp) -> Option<String> {
    let spec = lease.spec.as_ref()?;
    let term = SignedDuration::from_secs(spec.lease_duration_seconds?.into()) + LEEWAY;
    let fresh = now.duration_since(spec.renew_time.as_ref()?.0) <= term;
    spec.holder_identity.clone().filter(|holder| fresh && !holder.is_empty())
}
