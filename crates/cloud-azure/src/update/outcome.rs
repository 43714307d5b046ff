//! What a VM's own state says about an update, where there is no operation to ask.

use async_trait::async_trait;
use diskmoor_types::{CloudError, Priority, ProvisioningState};
use serde_json::Value;

use super::{Updater, change::Change, gone, is_unavailable};
use crate::arm::{
    fault::{Failure, Fault},
    limits::Policy,
    operation::{Progress, Written},
};

pub(super) struct Outcome<'a> {
    pub(super) updater: &'a Updater,
    pub(super) change: &'a Change<'a>,
    pub(super) priority: Priority,
}

#[async_trait]
impl Written for Outcome<'_> {
    fn purpose(&self) -> String {
        self.change.purpose()
    }

    fn subscription(&self) -> &str {
        self.change.target.subscription()
    }

    fn error(&self, failure: Failure) -> CloudError {
        if let Failure::Refused(fault) = &failure
            && is_unavailable(fault)
        {
            self.updater.note_refusal(&self.change.target, fault);
        }
        self.change.error(failure)
    }

    fn pace(&self) -> Policy {
        Policy::GetVm
    }

    async fn look(&self) -> Result<Progress, CloudError> {
        let (change, target) = (self.change, &self.change.target);
        let (vm, reply) =
            self.updater.inventory.vm_with_reply(target, self.priority).await?.ok_or_else(|| gone(target))?;
        Ok(match vm.provisioning_state {
            _ if change.is_replaced(&vm) => Progress::Failed(change.overtaken("it was replaced meanwhile")),
            ProvisioningState::Updating => Progress::Running { retry_after: reply.retry_after() },
            // The update that ended well need not be ours.
            ProvisioningState::Succeeded if change.is_shown_by(&vm) => Progress::Done,
            ProvisioningState::Succeeded => Progress::Failed(change.overtaken("another update overtook ours")),
            ProvisioningState::Deleting => Progress::Failed(gone(target)),
            ProvisioningState::Failed => {
                Progress::Failed(change.error(Failure::Refused(Box::new(Fault::of_operation(&Value::Null)))))
            }
        })
    }
}
