//! Changing a VM's data disks.
//!
//! `attachDetachDataDisks` is preferred: it names only our disks, so it cannot undo another writer. The whole
//! list is written where that call is refused, and where nobody knows what it does: for a disk that is already
//! listed, leaving or gone.

mod change;
mod list;
mod outcome;

use std::{collections::HashMap, sync::Arc, time::Duration};

use diskmoor_types::{CloudError, Code, ErrorKind, Priority, Update, Vm};
use parking_lot::Mutex;
use reqwest::{Method, header::HeaderValue};
use serde_json::Value;
use tokio::time::Instant;

use self::{change::Change, outcome::Outcome};
use crate::{
    arm::{
        Admission, Arm, Call, FRESH,
        durations::Durations,
        fault::{Failure, Fault},
        limits::{Cost, Policy},
        operation::{Operation, Timing},
    },
    config::endpoints::Dialect,
    http::{Bounds, Reply},
    inventory::Inventory,
    resource::{Collection, VmRef},
};

/// How long a refusal of `attachDetachDataDisks` is remembered. Roles do get fixed.
const REFUSAL_MEMORY: Duration = Duration::from_secs(900);

/// The operator's choices about updates of VMs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UpdateOptions {
    /// `attachDetachDataDisks` is never called.
    pub write_disk_lists: bool,
    /// An in-tree volume with `ReadWrite` caching is attached with `ReadOnly`.
    pub in_tree_caches_reads_only: bool,
}

pub(crate) struct Updater {
    options: UpdateOptions,
    arm: Arc<Arm>,
    inventory: Arc<Inventory>,
    /// When the POST was last refused, by resource group or scale set.
    refusals: Mutex<HashMap<Collection, Instant>>,
    attach_durations: Durations,
    detach_durations: Durations,
}

/// Azure's first reply to an update.
struct Accepted {
    reply: Reply,
    /// Halfway between the request and the reply.
    began: Instant,
}

impl Updater {
    pub(crate) fn new(arm: Arc<Arm>, inventory: Arc<Inventory>, options: UpdateOptions) -> Self {
        let (attach_durations, detach_durations) = Default::default();
        Self { options, arm, inventory, refusals: Mutex::default(), attach_durations, detach_durations }
    }

    pub(crate) fn delay(&self, vm: &VmRef, priority: Priority) -> Duration {
        self.arm.delay(&cost(vm, self.may_post(vm)), priority)
    }

    pub(crate) async fn update(&self, vm: &Vm, update: &Update, priority: Priority) -> Result<(), CloudError> {
        let change = Change::new(vm, update, self.arm.dialect, self.options)?;
        let posted =
            if self.may_post(&change.target) && change.is_plain() { self.post(&change, priority).await? } else { None };
        let Accepted { reply, began } = match posted {
            Some(accepted) => accepted,
            None => self.write_list(&change, priority).await?,
        };
        let written = Outcome { updater: self, change: &change, priority };
        let operation = Operation { arm: &self.arm, written: &written, priority };
        let timing = self.durations(update, priority).map(|durations| Timing { durations, began });
        operation.follow_timed(reply, timing).await.map_err(|error| CloudError { kind: ErrorKind::Uncertain, ..error })
    }

    /// The durations by which the update's polls are timed, if it only attaches or only detaches. A fence's polls are never
    /// put off.
    fn durations(&self, update: &Update, priority: Priority) -> Option<&Durations> {
        match (update.attach.is_empty(), update.detach.is_empty()) {
            _ if priority == Priority::Fence || update.detach.iter().any(|it| it.force) => None,
            (false, true) => Some(&self.attach_durations),
            (true, false) => Some(&self.detach_durations),
            _ => None,
        }
    }

    async fn send(&self, call: &Call, admission: Admission) -> Result<Accepted, Failure> {
        let sent = Instant::now();
        let reply = self.arm.send(call, admission).await?;
        Ok(Accepted { reply, began: sent + sent.elapsed() / 2 })
    }

    fn may_post(&self, vm: &VmRef) -> bool {
        let mut refusals = self.refusals.lock();
        refusals.retain(|_, when| when.elapsed() < REFUSAL_MEMORY);
        self.arm.dialect == Dialect::Azure && !self.options.write_disk_lists && !refusals.contains_key(&vm.collection)
    }

    fn call(&self, change: &Change, method: Method, priority: Priority) -> Call {
        let posting = method == Method::POST;
        let cost = cost(&change.target, posting);
        let action = if posting { "/attachDetachDataDisks" } else { "" };
        let url = self.arm.url(&format!("{}{action}", change.target.path()), cost.policy);
        Call { method, bounds: Bounds::WRITE, ..Call::get(url, cost, priority, change.purpose()) }
    }

    /// Sends the change as an attach and detach call. Gives `None` if this cloud, or our role, does not have that call.
    async fn post(&self, change: &Change<'_>, priority: Priority) -> Result<Option<Accepted>, CloudError> {
        let call = Call { body: Some(change.post_body()?), ..self.call(change, Method::POST, priority) };
        let asked = Instant::now();
        let admission = self.arm.admit(&call).await.map_err(|failure| change.error(failure))?;
        // The call takes no If-Match, and by now the name could belong to another VM.
        if asked.elapsed() > FRESH {
            let (fresh, _) = self.reread(change, priority).await?;
            change.check(&fresh)?;
        }
        let fault = match self.send(&call, admission).await {
            Ok(accepted) => return Ok(Some(accepted)),
            Err(Failure::Refused(fault)) if is_unavailable(&fault) => fault,
            Err(failure) => return Err(self.explain(change, failure, priority).await),
        };
        self.note_refusal(&change.target, &fault);
        Ok(None)
    }

    /// Has lists written for a while, for `vm` and the VMs beside it.
    fn note_refusal(&self, vm: &VmRef, fault: &Fault) {
        let (status, code) = (fault.status, fault.code());
        tracing::warn!(status, code, "attachDetachDataDisks is refused for {vm}; writing disk lists");
        self.refusals.lock().insert(vm.collection.clone(), Instant::now());
    }

    async fn write_list(&self, change: &Change<'_>, priority: Priority) -> Result<Accepted, CloudError> {
        let method = if change.target.is_uniform() { Method::PUT } else { Method::PATCH };
        let mut call = self.call(change, method, priority);
        // Wait first and read second: a stale list detaches other writers' disks, and not every cloud gives an ETag.
        let admission = self.arm.admit(&call).await.map_err(|failure| change.error(failure))?;
        let (fresh, reply) = self.reread(change, priority).await?;
        change.check(&fresh)?;
        let raw: Value = serde_json::from_slice(&reply.body).map_err(|_| call.unreadable())?;
        call.if_match = reply.header("etag").or(raw["etag"].as_str()).and_then(|etag| HeaderValue::from_str(etag).ok());
        call.body = Some(list::body(change, &fresh, &raw, self.arm.dialect).to_string());
        match self.send(&call, admission).await {
            Ok(accepted) => Ok(accepted),
            Err(failure) => Err(self.explain(change, failure, priority).await),
        }
    }

    async fn reread(&self, change: &Change<'_>, priority: Priority) -> Result<(Vm, Reply), CloudError> {
        self.inventory.vm_with_reply(&change.target, priority).await?.ok_or_else(|| gone(&change.target))
    }

    /// A 404 for a write can be about the VM or about any disk. Only a read of the VM tells which.
    async fn explain(&self, change: &Change<'_>, failure: Failure, priority: Priority) -> CloudError {
        if matches!(&failure, Failure::Refused(fault) if fault.is_absence())
            && let Err(error) = self.reread(change, priority).await
        {
            return error;
        }
        change.error(failure)
    }
}

fn cost(vm: &VmRef, posting: bool) -> Cost {
    let policy = match (vm.is_uniform(), posting) {
        (true, _) => Policy::UpdateInstance,
        (false, true) => Policy::AttachDetach,
        (false, false) => Policy::UpdateVm,
    };
    Cost::new(policy, vm.subscription(), &vm.path())
}

fn gone(vm: &VmRef) -> CloudError {
    let message = format!("{vm} is deleted or being deleted; its disks come free when Azure has removed it");
    CloudError::new(ErrorKind::VmGone, Code::NotFound, message)
}

/// Whether Azure refused `attachDetachDataDisks` as such, rather than what it asked for.
fn is_unavailable(fault: &Fault) -> bool {
    const CODES: &[&str] = &[
        "AuthorizationFailed",
        "NoRegisteredProviderFound",
        "InvalidApiVersionParameter",
        "InvalidResourceType",
        "UnsupportedApiVersion",
    ];
    // The status that comes with these words is not known.
    let names_call =
        ["attachdetach", "attach detach", "attach/detach", "attach-detach"].iter().any(|it| fault.says(it));
    let denials = ["not supported", "not enabled", "not available", "not registered", "unsupported", "unavailable"];
    match fault.status {
        _ if names_call && denials.iter().any(|phrase| fault.says(phrase)) => true,
        Some(405 | 501) => true,
        Some(404) => !fault.is_absence() && !fault.has_code(&["SubscriptionNotFound"]),
        Some(400 | 403 | 409) => fault.has_code(CODES),
        _ => false,
    }
}
