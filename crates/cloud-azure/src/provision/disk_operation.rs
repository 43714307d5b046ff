//! One piece of work on a disk or a snapshot: reading it, writing it, and following the write to its end.

use async_trait::async_trait;
use diskmoor_types::{CloudError, Code, ErrorKind, Priority, ProvisioningState, VmId};
use reqwest::Method;
use serde_json::Value;
use tokio::time::Instant;

use super::{Provisioner, naming::Mark};
use crate::{
    arm::{
        Admission, Call, FRESH,
        catalogue::DiskWrite,
        fault::{Failure, Fault},
        limits::{Cost, Policy},
        operation::{Operation, Progress, Written},
    },
    http::Bounds,
    models::DiskModel,
    resource::{DiskRef, Kind, VmRef},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal {
    Provisioned,
    Grown,
    Modified,
    Gone,
    /// No operation is running on the disk.
    AtRest,
}

#[derive(Clone)]
pub(super) struct DiskOperation<'a> {
    pub(super) provisioner: &'a Provisioner,
    pub(super) disk: DiskRef,
    pub(super) goal: Goal,
    pub(super) priority: Priority,
}

impl DiskOperation<'_> {
    pub(super) fn towards(&self, goal: Goal) -> Self {
        Self { goal, ..self.clone() }
    }

    pub(super) fn on(&self, disk: &DiskRef) -> Self {
        Self { disk: disk.clone(), ..self.clone() }
    }

    pub(super) async fn read(&self) -> Result<Option<DiskModel>, CloudError> {
        self.provisioner.inventory.disk_model(&self.disk, self.priority).await
    }

    /// Reads the disk once no operation is running on it. An `admission` is not held through a wait.
    pub(super) async fn read_at_rest(
        &self,
        admission: &mut Option<Admission>,
    ) -> Result<Option<DiskModel>, CloudError> {
        loop {
            match self.read().await? {
                Some(found)
                    if matches!(
                        found.provisioning_state(),
                        ProvisioningState::Updating | ProvisioningState::Deleting
                    ) =>
                {
                    *admission = None
                }
                found => return Ok(found),
            }
            self.wait().await?;
        }
    }

    /// Waits a moment for an operation that was running before this one began.
    pub(super) async fn wait(&self) -> Result<(), CloudError> {
        self.towards(Goal::AtRest).watch().await
    }

    /// Succeeds once reads show that the goal is reached.
    pub(super) async fn watch(&self) -> Result<(), CloudError> {
        self.operation().watch().await
    }

    /// Deletes the disk. With a `mark`, it does so only if the disk bears that mark.
    pub(super) async fn delete(&self, mark: Option<Mark<'_>>) -> Result<(), CloudError> {
        let (disk_operation, mut admission) = (self.towards(Goal::Gone), None);
        let call = disk_operation.call(Method::DELETE, &disk_operation.disk.path(), Policy::DeleteDisk, None);
        loop {
            let Some(found) = disk_operation.read().await? else { return Ok(()) };
            if mark.is_some_and(|mark| !mark.is_on(&found)) {
                tracing::info!("{} was not made for this volume, and is left alone", disk_operation.disk);
                return Ok(());
            }
            disk_operation.check_unheld(&found.holders())?;
            if matches!(found.provisioning_state(), ProvisioningState::Updating | ProvisioningState::Deleting) {
                admission = None;
                disk_operation.wait().await?;
            } else if disk_operation.write(&call, &mut admission).await? {
                return disk_operation.watch().await.map_err(uncertain);
            }
        }
    }

    /// Sends `call` and follows it to its end. If the wait for the budget has made the caller's read stale, sends
    /// nothing, keeps the admission in `admission` for the next time, and returns `false`.
    pub(super) async fn write(&self, call: &Call, admission: &mut Option<Admission>) -> Result<bool, CloudError> {
        let (arm, asked) = (&self.provisioner.arm, Instant::now());
        let admitted = match admission.take() {
            Some(admitted) => admitted,
            None => arm.admit(call).await.map_err(|failure| self.error(failure))?,
        };
        if asked.elapsed() > FRESH {
            *admission = Some(admitted);
            return Ok(false);
        }
        match arm.send(call, admitted).await {
            Ok(reply) if reply.status == 202 || reply.header("azure-asyncoperation").is_some() => {
                self.operation().follow(reply).await.map_err(uncertain)?;
            }
            Ok(_) => {}
            Err(Failure::Refused(fault)) if self.goal == Goal::Gone && fault.is_absence() => {}
            Err(failure) => return Err(self.error(failure)),
        }
        Ok(true)
    }

    pub(super) fn call(&self, method: Method, path: &str, policy: Policy, body: Option<&Value>) -> Call {
        let (url, cost) = (self.provisioner.arm.url(path, policy), Cost::new(policy, self.subscription(), path));
        let body = body.map(Value::to_string);
        Call { method, body, bounds: Bounds::WRITE, ..Call::get(url, cost, self.priority, self.purpose()) }
    }

    fn operation(&self) -> Operation<'_> {
        Operation { arm: &self.provisioner.arm, written: self, priority: self.priority }
    }

    fn check_unheld(&self, holders: &[VmId]) -> Result<(), CloudError> {
        if holders.is_empty() {
            return Ok(());
        }
        let name = |id: &VmId| VmRef::parse(id.as_str()).map_or_else(|_| id.to_string(), |vm| vm.to_string());
        let names = holders.iter().map(name).collect::<Vec<_>>().join(" and ");
        let why = format!("it is attached to {names}; it has to be detached first");
        Err(self.refusal(ErrorKind::Held, Code::FailedPrecondition, &why))
    }

    pub(super) fn undone(&self) -> CloudError {
        let why = "Azure accepted the call but does not show its result; it will be tried again";
        self.refusal(ErrorKind::Uncertain, Code::Aborted, why)
    }

    /// The error for a disk that does not exist. `missing` is the operation's own disk, or its source.
    pub(super) fn lacks(&self, missing: &DiskRef) -> CloudError {
        let why = format!("{missing} does not exist in resource group {}; check its handle", missing.group.name);
        self.refusal(ErrorKind::Final, Code::NotFound, &why)
    }

    pub(super) fn refusal(&self, kind: ErrorKind, code: Code, why: &str) -> CloudError {
        CloudError::new(kind, code, format!("cannot {}: {why}", self.purpose()))
    }
}

#[async_trait]
impl Written for DiskOperation<'_> {
    fn purpose(&self) -> String {
        let verb = match self.goal {
            Goal::Provisioned => "create",
            Goal::Grown => "grow",
            Goal::Modified => "modify",
            Goal::Gone => "delete",
            Goal::AtRest => "wait for",
        };
        format!("{verb} {}", self.disk)
    }

    fn subscription(&self) -> &str {
        &self.disk.group.subscription
    }

    fn error(&self, failure: Failure) -> CloudError {
        let write = match (self.disk.kind, self.goal) {
            (Kind::Snapshot, _) => DiskWrite::Snapshot,
            (Kind::Disk, Goal::Grown | Goal::Modified) => DiskWrite::Change,
            (Kind::Disk, _) => DiskWrite::CreateOrDelete,
        };
        failure.of_disk_write(write, &self.purpose())
    }

    /// Reads of a disk have no limit of their own to set the pace.
    fn pace(&self) -> Policy {
        Policy::GetOperation
    }

    async fn look(&self) -> Result<Progress, CloudError> {
        Ok(match (self.goal, self.read().await?.map(|found| found.provisioning_state())) {
            (_, Some(ProvisioningState::Updating | ProvisioningState::Deleting)) => {
                Progress::Running { retry_after: None }
            }
            (Goal::AtRest, _) | (Goal::Gone, None) => Progress::Done,
            (Goal::Gone, Some(_)) | (_, None) => Progress::Failed(self.undone()),
            (_, Some(ProvisioningState::Succeeded)) => Progress::Done,
            (_, Some(ProvisioningState::Failed)) => {
                Progress::Failed(self.error(Failure::Refused(Box::new(Fault::of_operation(&Value::Null)))))
            }
        })
    }
}

pub(super) fn uncertain(error: CloudError) -> CloudError {
    // Once its kind is gone, only the code tells a rate limit from a lack of capacity.
    let code = if matches!(error.kind, ErrorKind::Throttled { .. }) { Code::Unavailable } else { error.code };
    CloudError { kind: ErrorKind::Uncertain, code, ..error }
}

/// Makes an error uncertain once something has been made. The caller takes a final error to mean that there is nothing
/// to delete.
pub(super) fn never_final(error: CloudError) -> CloudError {
    if error.kind == ErrorKind::Final { uncertain(error) } else { error }
}
