//! Reading whether a VM can write, and stopping it.

mod state;

use std::sync::Arc;

use async_trait::async_trait;
use diskmoor_types::{CloudError, Code, ErrorKind, Power, Priority, ProvisioningState};
use reqwest::Method;
use tokio::time::Instant;

use self::state::State;
use crate::{
    arm::{
        Arm, Call, FRESH,
        fault::Failure,
        limits::{Cost, Policy},
        operation::{Operation, Progress, Written},
    },
    http::Bounds,
    resource::VmRef,
};

pub(crate) struct PowerControl {
    arm: Arc<Arm>,
}

impl PowerControl {
    pub(crate) fn new(arm: Arc<Arm>) -> Self {
        Self { arm }
    }

    pub(crate) async fn power(&self, vm: &VmRef, priority: Priority) -> Result<Option<Power>, CloudError> {
        Ok(read(&self.arm, vm, priority).await?.map(|state| Power { off: state.is_off(), unique_id: state.unique_id }))
    }

    pub(crate) async fn power_off(
        &self,
        vm: &VmRef,
        unique_id: Option<&str>,
        priority: Priority,
    ) -> Result<(), CloudError> {
        let began = Instant::now();
        let Some(first) = read(&self.arm, vm, priority).await? else { return Ok(()) };
        let stop = Stop { arm: &self.arm, vm, unique_id: unique_id.unwrap_or(&first.unique_id), priority };
        if stop.is_done(&first) {
            return Ok(());
        }
        if first.may_resume() {
            let why = "it has hibernation enabled, so a stop would not show that its memory is lost; \
                       deallocate or delete it, or use the fence method detach";
            let message = format!("cannot {}: {why}", stop.purpose());
            return Err(CloudError::new(ErrorKind::Final, Code::FailedPrecondition, message));
        }
        let call = stop.call();
        let admission = self.arm.admit(&call).await.map_err(|failure| stop.error(failure))?;
        // The call takes no If-Match, and by now the name could belong to another VM.
        if began.elapsed() > FRESH && stop.pending().await?.is_none() {
            return Ok(());
        }
        let outcome = match self.arm.send(&call, admission).await {
            Ok(accepted) => (Operation { arm: &self.arm, written: &stop, priority }.follow(accepted).await)
                .map_err(|error| CloudError { kind: ErrorKind::Uncertain, ..error }),
            Err(failure) => Err(stop.error(failure)),
        };
        match outcome {
            // Azure fails the call if the VM was deleted or deallocated meanwhile, which serves as well.
            Err(_) if matches!(stop.pending().await, Ok(None)) => Ok(()),
            outcome => outcome,
        }
    }
}

/// The model and the instance view come in one reply, so the state is known to belong to that `vmId`.
async fn read(arm: &Arm, vm: &VmRef, priority: Priority) -> Result<Option<State>, CloudError> {
    let policy = if vm.is_uniform() { Policy::GetInstance } else { Policy::GetVm };
    let mut url = arm.url(&vm.path(), policy);
    url.set_query(Some(&format!("{}&$expand=instanceView", url.query().unwrap_or_default())));
    let cost = Cost::new(policy, vm.subscription(), &vm.path());
    let call = Call::get(url, cost, priority, format!("read the power state of {vm}"));
    let Some(reply) = arm.read(&call).await? else { return Ok(None) };
    State::of(vm, &reply.body).map(Some).ok_or_else(|| call.unreadable())
}

/// The stopping of the one VM that has `unique_id`.
struct Stop<'a> {
    arm: &'a Arm,
    vm: &'a VmRef,
    unique_id: &'a str,
    priority: Priority,
}

impl Stop<'_> {
    fn is_done(&self, state: &State) -> bool {
        state.is_off() || !state.unique_id.eq_ignore_ascii_case(self.unique_id)
    }

    /// The VM's state, unless it is off, gone or replaced.
    async fn pending(&self) -> Result<Option<State>, CloudError> {
        Ok(read(self.arm, self.vm, self.priority).await?.filter(|state| !self.is_done(state)))
    }

    fn call(&self) -> Call {
        let policy = if self.vm.is_uniform() { Policy::StopInstance } else { Policy::UpdateVm };
        // The version for instances, because Azure Stack's version for VMs is older than `skipShutdown`.
        let mut url = self.arm.url(&format!("{}/powerOff", self.vm.path()), Policy::StopInstance);
        url.query_pairs_mut().append_pair("skipShutdown", "true");
        let cost = Cost::new(policy, self.vm.subscription(), &self.vm.path());
        // An empty body, because ARM answers 411 to a POST without a length.
        let body = Some(String::new());
        Call {
            method: Method::POST,
            body,
            bounds: Bounds::WRITE,
            ..Call::get(url, cost, self.priority, self.purpose())
        }
    }
}

#[async_trait]
impl Written for Stop<'_> {
    fn purpose(&self) -> String {
        format!("power off {}", self.vm)
    }

    fn subscription(&self) -> &str {
        self.vm.subscription()
    }

    fn error(&self, failure: Failure) -> CloudError {
        failure.of_write(&self.purpose(), &[])
    }

    fn pace(&self) -> Policy {
        Policy::GetVm
    }

    async fn look(&self) -> Result<Progress, CloudError> {
        Ok(match self.pending().await?.map(|state| state.provisioning_state) {
            None => Progress::Done,
            Some(ProvisioningState::Updating | ProvisioningState::Deleting) => Progress::Running { retry_after: None },
            Some(ProvisioningState::Succeeded | ProvisioningState::Failed) => {
                let why = "the operation ended and the VM is not off; if this lasts, see the VM's activity log";
                let message = format!("cannot {}: {why}", self.purpose());
                Progress::Failed(CloudError::new(ErrorKind::Uncertain, Code::Aborted, message))
            }
        })
    }
}
