//! Whether anything is there to do the work: diskmoor's controller, another driver's, or none.

use diskmoor_core::objects::AccessState;

use super::{Diagnosis, sentence};
use crate::{
    facts::ManagedBy,
    finding::{Finding, Kind, Object, Verdict},
    leaders::Leader,
};

impl Diagnosis<'_> {
    /// `blocker`, seen in the light of who serves the driver of `volume`.
    pub(super) fn under(&self, driver: &str, volume: &Object, blocker: Option<Finding>) -> Vec<Finding> {
        let verdict = if blocker.is_some() { Verdict::Stuck } else { Verdict::Degraded };
        match self.facts.managed_by(driver) {
            ManagedBy::Running(leader) => {
                let is_cloud_work = |it: &Finding| matches!(it.object.kind, Kind::AzVolumeAttachment | Kind::AzVolume);
                // The refusal may be of another operation, so it makes no wait worse than it is.
                let work = blocker.as_ref().filter(|blocker| is_cloud_work(blocker));
                let access =
                    self.cloud_access(leader).zip(work).map(|(it, work)| Finding { verdict: work.verdict, ..it });
                blocker.into_iter().chain(access).collect()
            }
            // What waits for it will not end by itself.
            ManagedBy::Stopped(leader) => {
                let stuck = blocker.filter(|blocker| blocker.verdict == Verdict::Stuck);
                [Finding { verdict, ..self.stopped(driver, leader) }].into_iter().chain(stuck).collect()
            }
            ManagedBy::Other => [self.other_driver(driver, volume)].into_iter().chain(blocker).collect(),
            ManagedBy::Unelected | ManagedBy::Unknown => blocker.into_iter().collect(),
        }
    }

    /// What is wrong with a controller itself.
    pub fn controller(&self, driver: &str) -> Option<Finding> {
        match self.facts.managed_by(driver) {
            ManagedBy::Stopped(leader) => Some(self.stopped(driver, leader)),
            ManagedBy::Running(leader) => self.cloud_access(leader),
            _ => None,
        }
    }

    fn stopped(&self, driver: &str, leader: &Leader) -> Finding {
        let effect = "Attached disks stay usable, but none is made, attached or detached.";
        if leader.handback.is_some() {
            let message =
                format!("Driver {driver} is being handed back, and no other attacher has taken over yet. {effect}");
            return Finding::new(Verdict::Stuck, "HandedBack", lease_of(leader), message)
                .advise("Finish the handback, and start the upstream driver.")
                .suggest("Or have diskmoor go on:", [self.own_command(&["handback", "--undo"])]);
        }
        let message = format!("No controller is running for driver {driver}: nobody renews its Lease. {effect}");
        self.start_controller(Finding::new(Verdict::Stuck, "NoController", lease_of(leader), message))
            .since(leader.renewed)
    }

    pub(super) fn start_controller(&self, finding: Finding) -> Finding {
        finding.suggest("Start the controller, or see why it does not lead:", [self.own_command(&["doctor"])])
    }

    fn cloud_access(&self, leader: &Leader) -> Option<Finding> {
        let access = &leader.current_report().filter(|report| report.access.state == AccessState::Failing)?.access;
        let cause = sentence(access.cause.as_deref().unwrap_or("see its log"));
        let message = format!("The controller's calls to the cloud fail: {cause}");
        let finding = Finding::new(Verdict::Stuck, "NoCloudAccess", lease_of(leader), message).since(access.since);
        Some(
            finding.suggest(
                "Correct its credentials, permissions or network, then check:",
                [self.own_command(&["doctor"])],
            ),
        )
    }

    fn other_driver(&self, driver: &str, volume: &Object) -> Finding {
        let why = match self.facts.leader(driver).and_then(|leader| leader.successor.as_ref()) {
            Some(successor) => format!("which another attacher, {successor}, now serves in diskmoor's place"),
            None => "for which no diskmoor controller has run in this cluster".into(),
        };
        let message = format!("{volume} belongs to driver {driver}, {why}.");
        Finding::new(Verdict::NotManaged, "OtherDriver", volume.clone(), message)
            .advise("For anything about its disk, see that driver's own logs.")
    }
}

fn lease_of(leader: &Leader) -> Object {
    Kind::Lease.within(&leader.namespace, &leader.lease)
}
