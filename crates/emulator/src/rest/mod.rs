//! The REST service, with no I/O: a request goes in, and passes faults, authentication and buckets on its
//! way to the model.

mod body;
mod disk_body;
mod login;
mod message;
mod metadata;
mod poll;
mod read;
mod route;
mod view;
mod write;

use std::{collections::BTreeMap, time::Instant};

use jiff::Timestamp;
use route::Route;
use tokio::sync::oneshot;

use crate::{
    ArmError, Call, CallKind, Effect, Options, Post,
    fault::{FaultId, Faults, Stage},
    id::Id,
    identity::Identity,
    journal::{Bodies, Recent},
    model::{Change, Model, Work},
    throttle::{Buckets, Headers},
};

pub(crate) use message::{Reply, Request};

/// The first api-version with VM ETags and `attachDetachDataDisks`.
const LATE_2023: &str = "2023-09-01";

pub(crate) struct Service {
    pub model: Model,
    pub faults: Faults,
    pub journal: Recent<Call>,
    pub identity: Identity,
    buckets: Buckets,
    url: String,
    /// The same moment on the monotonic clock and as a time of day.
    epoch: (Instant, Timestamp),
    in_transit: Vec<(FaultId, Request, oneshot::Sender<Reply>)>,
    /// When each VM was last given its metadata.
    metadata_served: BTreeMap<Id, Vec<Instant>>,
}

impl Service {
    pub fn new(options: Options, url: String, epoch: (Instant, Timestamp)) -> Self {
        Self {
            model: Model::new(options, epoch.0),
            faults: Faults::default(),
            journal: Recent::default(),
            identity: Identity::new(),
            buckets: Buckets::default(),
            url,
            epoch,
            in_transit: Vec::new(),
            metadata_served: BTreeMap::new(),
        }
    }

    /// The reply is ready at once, unless a fault holds the request.
    pub fn receive(&mut self, request: Request) -> oneshot::Receiver<Reply> {
        let (client, reply) = oneshot::channel();
        let call = self.describe(&request);
        match self.faults.strike(Stage::InTransit, &call) {
            Some(hit) => self.in_transit.push((hit.id, request, client)),
            None => {
                let _ = client.send(self.land(&request, call));
            }
        }
        reply
    }

    pub fn release(&mut self, fault: FaultId) {
        self.faults.remove(fault);
        self.model.release(fault);
        let held: Vec<_> = self.in_transit.extract_if(.., |(holder, ..)| *holder == fault).collect();
        for (_, request, client) in held {
            // Described afresh: what a list means depends on the model that it meets.
            let reply = self.land(&request, self.describe(&request));
            // The client may have gone, and the request counts all the same.
            drop(client.send(reply));
            self.model.advance(self.model.now);
        }
    }

    fn land(&mut self, request: &Request, mut call: Call) -> Reply {
        let mut limits = Headers::new();
        let mut reply = match self.faults.strike(Stage::Arrival, &call).map(|hit| hit.effect) {
            Some(Effect::Reject(error)) if call.kind == CallKind::Token => login::refusal(&error),
            Some(Effect::Reject(error)) => error.into(),
            Some(_) => Reply::dropped(),
            None => self.dispatch(request, &call, &mut limits).unwrap_or_else(Reply::from),
        };
        if (200..300).contains(&reply.status) {
            if call.is_write() {
                reply.delay = self.model.options.profile.latencies().first_reply;
            }
            match self.faults.strike(Stage::Answer, &call).map(|hit| hit.effect) {
                Some(Effect::ErrorAfterEffect(error)) => reply = error.into(),
                Some(_) => reply = Reply::dropped(),
                None => {}
            }
        }
        reply.headers.extend(limits);
        (call.status, call.error_code) = (reply.status, reply.error_code());
        if self.model.options.keep_bodies && matches!(request.route, Route::Arm(_)) {
            call.bodies =
                Some(Bodies { request: serde_json::from_slice(&request.body).ok(), reply: reply.body.clone() }.into());
        }
        tracing::debug!(method = %call.method, path = %call.path, status = call.status, "emulated call");
        self.journal.push(call);
        reply
    }

    fn dispatch(&mut self, request: &Request, call: &Call, limits: &mut Headers) -> Result<Reply, ArmError> {
        let route = match &request.route {
            Route::Login(endpoint) => return Ok(self.login(endpoint, request)),
            Route::Unknown(error) => return Err(error.clone()),
            Route::Arm(route) => route,
        };
        self.identity.check_bearer(request.header("authorization"), self.model.now)?;
        let version = request.checked_api_version()?;
        if let route::Arm::AttachDetach(vm) = route {
            let post = self.model.options.switches.post;
            if post == Post::Unsupported || version < LATE_2023 {
                let message = format!(
                    "No registered resource provider found for API version '{version}' and type \
                     'virtualMachines/attachDetachDataDisks'."
                );
                return Err(ArmError::new(400, "NoRegisteredProviderFound", message));
            }
            if post == Post::Forbidden {
                let kind = if vm.uniform { "virtualMachineScaleSets/virtualMachines" } else { "virtualMachines" };
                let action = format!("Microsoft.Compute/{kind}/attachDetachDataDisks/action");
                return Err(ArmError::forbidden(&action, vm.id.as_str()));
            }
        }
        self.buckets.charge(route.charge(), &self.model.options.throttling, self.model.now, limits)?;
        match route {
            route::Arm::Read(what) => self.read(what, request),
            route::Arm::Poll(id) => self.poll(id, request),
            route::Arm::UpdateVm(vm) => self.update_vm(vm, request, call),
            route::Arm::AttachDetach(vm) => self.attach_detach(vm, request, call),
            route::Arm::PowerOff(vm) => self.power_off(vm, request, call),
            route::Arm::PutDisk(disk) => self.put_disk(disk, request, call),
            route::Arm::PatchDisk(disk) => self.patch_disk(disk, request, call),
            route::Arm::PutSnapshot(snapshot) => self.put_snapshot(snapshot, request, call),
            route::Arm::Delete(id) => self.delete(id, request, call),
        }
    }

    /// What the request asks for, as the journal and the faults see it.
    fn describe(&self, request: &Request) -> Call {
        let model = &self.model;
        let (mut vm, mut disk) = request.route.subjects();
        if let Route::Arm(route::Arm::Poll(id)) = &request.route
            && let Some(operation) = id.parse().ok().and_then(|id| model.operation(id))
        {
            *(if matches!(operation.work, Work::Vm { .. } | Work::PowerOff) { &mut vm } else { &mut disk }) =
                Some(&operation.target);
        }
        let snapshot = disk.take_if(|id| id.is_snapshot());
        let taking = matches!(request.route, Route::Arm(route::Arm::PutSnapshot(_)));
        let source = taking.then(|| disk_body::snapshot(request).ok()).flatten().map(|spec| spec.source);
        let disk = disk.or(source.as_ref().filter(|source| !source.is_snapshot()));
        let change = match &request.route {
            Route::Arm(route::Arm::UpdateVm(target)) => body::list_update(request, target).unwrap_or_default(),
            Route::Arm(route::Arm::AttachDetach(_)) => body::attach_detach(request).unwrap_or_default(),
            _ => Change::default(),
        };
        let leaving = change.all_leaving(vm.and_then(|vm| model.vms.get(vm)));
        let only_kept = |disk| change.whole_list && vm.is_some_and(|vm| model.fabric.connects(vm, disk));
        Call {
            at: model.now,
            method: request.method.to_string(),
            path: request.path.clone(),
            api_version: request.query("api-version").map(str::to_owned),
            kind: request.route.kind(),
            vm: vm.map(|vm| model.spelling(vm)),
            disk: disk.map(|disk| model.spelling(disk)),
            snapshot: snapshot.map(|snapshot| model.spelling(snapshot)),
            attached: change.wanted.iter().filter(|w| !only_kept(&w.disk)).map(|w| model.spelling(&w.disk)).collect(),
            detached: leaving.iter().map(|leaving| model.spelling(&leaving.disk)).collect(),
            forced: leaving.iter().filter(|leaving| leaving.forced).map(|l| model.spelling(&l.disk)).collect(),
            status: 0,
            error_code: None,
            bodies: None,
        }
    }

    fn wall_clock(&self, at: Instant) -> Timestamp {
        self.epoch.1.checked_add(at.duration_since(self.epoch.0)).unwrap_or(Timestamp::MAX)
    }
}
