//! The errors that Azure answers with. The model raises them, and tests inject them.
//!
//! Codes and the key phrase of each message follow public reports. The rest of the wording is ours, and so
//! is the status or code where no report gives one.

use serde_json::{Value, json};

use crate::{CLIENT_ID, LOCATION, SUBSCRIPTION, id::Id};

/// An error in ARM's shape, sent as a first reply or inside a poll.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{status} {code}: {message}")]
pub struct ArmError {
    pub status: u16,
    pub code: String,
    pub message: String,
    /// The parameter at fault or, for a 429 from Compute, the bucket.
    pub target: Option<String>,
    /// Compute's own code, which it sends as `innererror.internalErrorCode` under a general one.
    pub inner_code: Option<String>,
    /// The `Retry-After` header, in seconds.
    pub retry_after: Option<u64>,
}

impl ArmError {
    pub fn new(status: u16, code: impl Into<String>, message: impl Into<String>) -> Self {
        Self { status, code: code.into(), message: message.into(), target: None, inner_code: None, retry_after: None }
    }

    pub fn target(self, target: impl Into<String>) -> Self {
        Self { target: Some(target.into()), ..self }
    }

    pub fn inner_code(self, code: impl Into<String>) -> Self {
        Self { inner_code: Some(code.into()), ..self }
    }

    pub fn retry_after(self, seconds: u64) -> Self {
        Self { retry_after: Some(seconds), ..self }
    }

    pub(crate) fn invalid(target: &str, message: impl Into<String>) -> Self {
        Self::new(400, "InvalidParameter", message).target(target)
    }

    pub(crate) fn not_allowed(message: impl Into<String>) -> Self {
        Self::new(409, "OperationNotAllowed", message)
    }

    /// A Compute bucket, such as `UpdateVMResource`, is empty.
    pub fn throttled(bucket: &str, seconds: u64) -> Self {
        let message =
            "The server rejected the request because too many requests have been received for this subscription.";
        Self::new(429, "OperationNotAllowed", message).target(bucket).retry_after(seconds)
    }

    /// One of ARM's own buckets is empty.
    pub fn subscription_throttled(seconds: u64) -> Self {
        let message = format!(
            "Number of requests for subscription '{SUBSCRIPTION}' exceeded the limit. \
             Please try again after '{seconds}' seconds."
        );
        Self::new(429, "SubscriptionRequestsThrottled", message).retry_after(seconds)
    }

    pub fn conflict() -> Self {
        Self::new(409, "Conflict", "The request failed due to conflict with a concurrent request.")
    }

    pub fn precondition_failed() -> Self {
        Self::new(412, "PreconditionFailed", "The etag in the If-Match header does not match etag of the resource.")
    }

    pub fn preempted() -> Self {
        Self::new(409, "OperationPreempted", "Operation execution has been preempted by a more recent operation.")
    }

    pub fn force_detached() -> Self {
        Self::new(409, "DataDisksForceDetached", "One or more data disks of the VM were force detached.")
    }

    pub fn being_detached(disk: &str) -> Self {
        let message = format!(
            "Cannot attach data disk '{}' because the disk is currently being detached or the last detach failed.",
            Id::new(disk).name()
        );
        Self::new(409, "AttachDiskWhileBeingDetached", message)
    }

    pub fn detach_unattached(disk: &str) -> Self {
        let message = format!("Cannot detach data disk '{disk}' because it is not attached to the VM.");
        Self::new(400, "DetachUnattachedDisk", message)
    }

    pub fn already_attached(disk: &str, holder: &str) -> Self {
        let message = format!("Disk '{disk}' cannot be attached as the disk is already attached to VM '{holder}'.");
        Self::new(409, "ConflictingUserInput", message)
    }

    pub fn shares_used_up(disk: &str, max_shares: u32) -> Self {
        Self::not_allowed(format!("Disk '{disk}' cannot be attached to more VMs than its maxShares of {max_shares}."))
    }

    pub fn disk_in_use(disk: &str) -> Self {
        Self::not_allowed(format!("Disk '{disk}' is being used by another operation. Retry later."))
    }

    pub fn operation_in_progress() -> Self {
        Self::not_allowed("The operation is not allowed because another operation is in progress.")
    }

    pub fn too_many_disks(slots: u32) -> Self {
        let message =
            format!("The maximum number of data disks allowed to be attached to a VM of this size is {slots}.");
        Self::not_allowed(message).target("dataDisks")
    }

    pub fn marked_for_deletion() -> Self {
        Self::not_allowed("The operation is not allowed on the VM since the VM is marked for deletion.")
    }

    pub fn inactive_instance(instance: &str) -> Self {
        let message =
            format!("The provided instanceId {instance} is not an active Virtual Machine Scale Set VM instanceId.");
        Self::invalid("instanceIds", message)
    }

    pub fn lun_taken(lun: u32) -> Self {
        Self::invalid("dataDisk.lun", format!("A disk at LUN {lun} already exists."))
    }

    pub fn wrong_zone(disk: &str) -> Self {
        let message = format!("Disk {disk} cannot be attached to the VM because it is not in the same zone as the VM.");
        Self::new(400, "BadRequest", message)
    }

    pub fn ultra_not_enabled() -> Self {
        let message = "UltraSSD_LRS can be used only when additionalCapabilities.ultraSSDEnabled is set.";
        Self::invalid("managedDisk.storageAccountType", message)
    }

    pub fn caching_not_supported(disk: &str) -> Self {
        Self::new(400, "BadRequest", format!("For disk '{disk}', only Disk CachingType 'None' is supported."))
    }

    pub fn wrong_network_spine(disk: &str) -> Self {
        Self::not_allowed(format!("The VM cannot be placed on the network spine of shared disk '{disk}'."))
    }

    pub fn not_found(id: &str) -> Self {
        let id = Id::new(id);
        let message = format!("The Resource '{}' under resource group '{}' was not found.", id.resource(), id.group());
        Self::new(404, "ResourceNotFound", message)
    }

    /// The error for an update of a VM that lists a disk which has been deleted.
    pub fn listed_disk_not_found(disk: &str) -> Self {
        Self::new(404, "NotFound", format!("Disk {} is not found.", Id::new(disk).name())).target(disk)
    }

    pub fn group_not_found(group: &str) -> Self {
        Self::new(404, "ResourceGroupNotFound", format!("Resource group '{group}' could not be found."))
    }

    pub fn parent_not_found(scale_set: &str) -> Self {
        let message =
            format!("Cannot perform the operation on a nested resource. Parent resource '{scale_set}' not found.");
        Self::new(404, "ParentResourceNotFound", message)
    }

    /// Refuses to delete or reshape a disk that has a holder.
    pub fn disk_is_attached(disk: &str, holder: &str) -> Self {
        Self::not_allowed(format!("Disk {} is attached to VM {holder}.", Id::new(disk).name()))
    }

    /// Refuses a change that only a disk on no running VM can take. `change` is like `resize`.
    pub fn only_while_detached(change: &str, disk: &str, holder: &str) -> Self {
        let name = Id::new(disk);
        Self::not_allowed(format!("Cannot {change} disk {} while it is attached to running VM {holder}.", name.name()))
    }

    /// The error for a quota that would be exceeded. The sizes are in GiB.
    pub fn quota_exceeded(limit: u64, used: u64, more: u64) -> Self {
        Self::not_allowed(format!(
            "Operation could not be completed as it results in exceeding approved TotalDiskSizeInGB quota. \
             Additional details - Deployment Model: Resource Manager, Location: {LOCATION}, Current Limit: {limit}, \
             Current Usage: {used}, Additional Required: {more}, (Minimum) New Limit Required: {}.",
            used + more
        ))
    }

    pub(crate) fn immutable(property: &str) -> Self {
        Self::new(409, "PropertyChangeNotAllowed", format!("Changing property '{property}' is not allowed."))
    }

    pub fn token_expired() -> Self {
        Self::new(401, "ExpiredAuthenticationToken", "The access token expiry time is earlier than the current time.")
    }

    pub fn forbidden(action: &str, scope: &str) -> Self {
        let message = format!(
            "The client '{CLIENT_ID}' does not have authorization to perform action '{action}' over scope '{scope}' \
             or the scope is invalid."
        );
        Self::new(403, "AuthorizationFailed", message)
    }

    /// The caller may update the VM, but may not use the disk.
    pub fn linked_forbidden(disk: &str) -> Self {
        let message = format!(
            "The client '{CLIENT_ID}' does not have permission to perform action 'Microsoft.Compute/disks/write' \
             on the linked scope '{disk}'."
        );
        Self::new(403, "LinkedAuthorizationFailed", message)
    }

    pub fn internal() -> Self {
        Self::new(500, "InternalExecutionError", "An internal execution error occurred. Please retry later.")
    }

    /// The value of `error` in a reply.
    pub(crate) fn to_json(&self) -> Value {
        let mut error = json!({"code": self.code, "message": self.message});
        if let Some(code) = &self.inner_code {
            error["innererror"] = json!({"internalErrorCode": code});
        }
        match &self.target {
            Some(bucket) if self.status == 429 => {
                let measured = json!({"operationGroup": bucket}).to_string();
                error["details"] = json!([{"code": "TooManyRequests", "target": bucket, "message": measured}]);
            }
            Some(target) => error["target"] = json!(target),
            None => {}
        }
        error
    }
}
