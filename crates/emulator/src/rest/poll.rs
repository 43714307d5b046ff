//! The URLs of long-running operations, and what they answer.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use super::{Reply, Request, Service, view};
use crate::{
    ArmError, FirstReply, LOCATION, SUBSCRIPTION,
    model::{Operation, OperationId, Status, Work},
};

/// What a `Location` URL yields once its operation has succeeded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Monitor {
    Vm,
    StorageProfile,
    Disk,
}

/// Stands in for Azure's signature, at its size of about 3 KB.
fn signature(id: OperationId) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, id.as_bytes())).repeat(68)
}

impl Service {
    /// Adds the headers that lead the client to the operation.
    pub(super) fn announce(
        &self,
        mut reply: Reply,
        id: OperationId,
        style: FirstReply,
        monitor: Monitor,
        request: &Request,
    ) -> Reply {
        let collection = if monitor == Monitor::Disk { "DiskOperations" } else { "operations" };
        let url = format!(
            "{}/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Compute/locations/{LOCATION}/{collection}/{id}\
             ?api-version={}&c={}",
            self.url,
            request.api_version(),
            signature(id),
        );
        if style != FirstReply::Ok {
            let result = if monitor == Monitor::StorageProfile { "&p=storageProfile" } else { "" };
            reply = reply.header("location", format!("{url}&monitor=true{result}"));
        }
        if style != FirstReply::LocationOnly {
            reply = reply.header("azure-asyncoperation", url);
        }
        let latencies = self.model.options.profile.latencies();
        reply.retry_after(if monitor == Monitor::Disk {
            latencies.poll_retry_after
        } else {
            latencies.first_retry_after
        })
    }

    pub(super) fn poll(&self, id: &str, request: &Request) -> Result<Reply, ArmError> {
        let operation = id.parse().ok().and_then(|id| self.model.operation(id));
        let operation =
            operation.ok_or_else(|| ArmError::new(404, "NotFound", format!("Operation {id} was not found.")))?;
        if request.query("c") != Some(&signature(operation.id)) {
            let message = "The signature of the operation URL is missing or wrong. Use the URL as it was given.";
            return Err(ArmError::new(400, "InvalidAsyncOperationSignature", message));
        }
        let reply = match (request.query("monitor"), &operation.status) {
            (None, _) => Reply::json(200, self.status(operation)),
            (Some(_), Status::InProgress) => {
                let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(&request.query).finish();
                Reply::empty(202).header("location", format!("{}{}?{query}", self.url, request.path))
            }
            (Some(_), Status::Failed(error) | Status::Canceled(error)) => return Err(error.clone()),
            (Some(_), Status::Succeeded) => match operation.work {
                Work::Vm { .. } if request.query("p").is_some() => {
                    Reply::json(200, view::storage_profile(&self.model, self.model.vm(&operation.target)?))
                }
                Work::Vm { .. } => self.vm_reply(self.model.vm(&operation.target)?, request),
                Work::WriteDisk | Work::ChangeDisk(_) | Work::WriteSnapshot => {
                    Reply::json(200, view::result(self.disk_or_snapshot(&operation.target)?))
                }
                Work::PowerOff | Work::DeleteDisk | Work::DeleteSnapshot => Reply::empty(200),
            },
        };
        let wait = self.model.options.profile.latencies().poll_retry_after;
        Ok(reply.retry_after(wait.filter(|_| operation.status == Status::InProgress)))
    }

    fn status(&self, operation: &Operation) -> Value {
        let (status, error) = match &operation.status {
            Status::InProgress => ("InProgress", None),
            Status::Succeeded => ("Succeeded", None),
            Status::Failed(error) => ("Failed", Some(error)),
            Status::Canceled(error) => ("Canceled", Some(error)),
        };
        let mut body = json!({"name": operation.id.to_string(), "status": status, "startTime": self.wall_clock(operation.started)});
        if operation.status != Status::InProgress {
            body["endTime"] = json!(self.wall_clock(operation.ends));
        }
        if let Some(error) = error {
            body["error"] = error.to_json();
        }
        if matches!(operation.work, Work::WriteDisk | Work::ChangeDisk(_) | Work::WriteSnapshot)
            && operation.status == Status::Succeeded
            && let Ok(output) = self.disk_or_snapshot(&operation.target)
        {
            body["properties"] = json!({"output": view::result(output)});
        }
        body
    }
}
