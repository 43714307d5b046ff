//! What the leader says in its Lease.

use diskmoor_core::{names, objects::AccessState::*, objects::LeaderStatus};
use diskmoor_emulator::{ArmError, CallKind, Fault, Options};
use diskmoor_sandbox::Signal;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;

use crate::rig::{Rig, endpoint::ENDPOINT};

impl Rig {
    async fn own_lease(&self) -> Lease {
        Api::namespaced(self.client.clone(), &self.id).get(&names::own_lease(&self.driver)).await.unwrap()
    }

    pub async fn report_where(&self, holds: impl Fn(&LeaderStatus) -> bool) -> LeaderStatus {
        let probe = async || match LeaderStatus::of(&self.own_lease().await) {
            Some(report) if holds(&report) => Ok(report),
            other => Err(other),
        };
        self.until("the leader's report", probe).await
    }
}

#[tokio::test]
async fn an_idle_leader_reports_a_denial_and_its_end_with_no_other_write_and_leaves_the_report_behind() {
    let mut rig = Rig::idle(Options::default()).await;
    let denial = rig.azure.inject(Fault::reject(ArmError::forbidden("read", "/")).on(CallKind::Read));
    rig.restart(&[ENDPOINT, "--leader-election=true", "--audit-interval=1s"]).await;
    let failing = rig.report_where(|report| report.access.state == Failing).await;
    assert!(failing.access.cause.as_ref().unwrap().contains("AuthorizationFailed"), "{failing:?}");
    rig.measures(&[("cloud_access_failing", 1), ("leader", 1)]).await;

    denial.release();
    rig.node("a").await;
    let working = rig.report_where(|report| report.access.state == Working).await;
    assert!(working.access.cause.is_none() && working.access.since > failing.access.since, "{working:?}");
    assert!(working.throttling.budgets.iter().any(|budget| budget.name == "reads"), "{working:?}");
    rig.measures(&[("cloud_access_failing", 0)]).await;
    assert_eq!(rig.writes(), [""; 0]);

    let leader = rig.controller.take().unwrap();
    leader.signal(Signal::TERM).unwrap();
    assert!(leader.wait().await.unwrap().success());
    let lease = rig.own_lease().await;
    let left = LeaderStatus::of(&lease).unwrap();
    assert_eq!(lease.spec.unwrap().holder_identity, None);
    assert_eq!([&left.driver, &left.namespace, &left.backend], [&rig.driver, &rig.id, "azure"]);
    assert_eq!((&left.leases[0], &*left.jobs[0]), (&names::own_lease(&rig.driver), "attacher"));
}
