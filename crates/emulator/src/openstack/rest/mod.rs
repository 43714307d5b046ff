//! The REST services, with no I/O: a request passes faults, authentication and versioning on its way to the model.

mod cinder;
mod keystone;
mod nova;
mod request;
mod view;

use std::time::Instant;

use jiff::Timestamp;
use request::Api;
pub(super) use request::Request;
use serde_json::Value;
use tokio::sync::oneshot;

use super::{ApiError, Call, Fault, Op, Options, drive, error::Answer, fault::Effect, guests::Guests, model::Model};
use crate::{
    armed::{ArmedFaults, FaultId},
    journal::Recent,
    rest::Reply,
};

pub(super) struct Service {
    pub model: Model,
    pub keystone: keystone::Keystone,
    pub faults: ArmedFaults<Fault>,
    pub journal: Recent<Call>,
    /// Whether policy refuses the member everything.
    pub forbidden: bool,
    other_region: Model,
    url: String,
    /// The requests that are held by a fault, or else by a host that is busy or down.
    waiting: Vec<(Option<FaultId>, Request, oneshot::Sender<Reply>)>,
}

/// A request that has passed the checks, with what a handler needs to answer it.
struct CheckedRequest<'a> {
    request: &'a Request,
    /// The emulator's URL.
    url: &'a str,
    /// The minor microversion.
    version: u32,
}

impl Service {
    pub fn new(options: Options, guests: Option<Guests>, url: String) -> Self {
        Self {
            other_region: Model::new(options.clone(), None),
            model: Model::new(options, guests),
            keystone: keystone::Keystone::new(),
            faults: ArmedFaults::default(),
            journal: Recent::default(),
            forbidden: false,
            url,
            waiting: Vec::new(),
        }
    }

    pub fn receive(&mut self, request: Request) -> oneshot::Receiver<Reply> {
        let (client, reply) = oneshot::channel();
        let holder = self.faults.strike_at(&self.describe(&request), |effect| *effect == Effect::HoldRequest);
        self.waiting.push((holder.map(|(id, _)| id), request, client));
        self.advance(self.model.now);
        reply
    }

    pub fn release(&mut self, fault: FaultId) {
        self.faults.remove(fault);
        self.model.release(fault);
        for (holder, ..) in &mut self.waiting {
            holder.take_if(|holder| *holder == fault);
        }
        self.advance(self.model.now);
    }

    pub fn advance(&mut self, now: Instant) {
        self.other_region.advance(now);
        loop {
            self.model.advance(now);
            let free = self.waiting.iter().position(|(holder, request, _)| holder.is_none() && !self.is_kept(request));
            let Some((_, request, client)) = free.map(|index| self.waiting.remove(index)) else { return };
            // The client may have gone, and the request counts all the same.
            drop(client.send(self.land(&request)));
        }
    }

    fn is_kept(&self, request: &Request) -> bool {
        let Call { op: Op::Attach, server: Some(server), volume: Some(volume), .. } = self.describe(request) else {
            return false;
        };
        self.keystone.check(request, self.model.now).is_ok() && self.model.attach_has_to_wait(&server, &volume)
    }

    fn land(&mut self, request: &Request) -> Reply {
        let mut call = self.describe(request);
        let refusal = |error: Option<ApiError>| {
            error.map_or_else(Reply::dropped, |error| {
                Reply::json(error.status, error.body(request.api == Api::Identity)).retry_after(error.retry_after)
            })
        };
        let running = self.model.tasks.len();
        let mut reply = match self.faults.strike_at(&call, |effect| matches!(effect, Effect::Before(_))) {
            Some((_, Effect::Before(error))) => refusal(error),
            _ => self.dispatch(request, call.op).unwrap_or_else(|error| refusal(Some(error))),
        };
        if let Some(task) = self.model.tasks.get_mut(running) {
            task.held_by = self.faults.strike_at(&call, |effect| *effect == Effect::HoldOperation).map(|(id, _)| id);
            if let Some((id, Effect::Deviation(deviation))) =
                self.faults.strike_at(&call, |it| matches!(it, Effect::Deviation(_)))
            {
                task.deviation = Some((id, deviation));
            }
        }
        if (200..300).contains(&reply.status)
            && let Some((_, Effect::After(error))) = self.faults.strike_at(&call, |it| matches!(it, Effect::After(_)))
        {
            reply = refusal(error);
        }
        call.status = reply.status;
        tracing::debug!(method = %call.method, path = %call.path, status = call.status, "emulated call");
        self.journal.push(call);
        reply.header("x-openstack-request-id", &request.id)
    }

    fn dispatch(&mut self, request: &Request, op: Op) -> Answer<Reply> {
        let (options, now) = (&self.model.options, self.model.now);
        let (service, major, range) = match (op, request.api) {
            (Op::Token, _) => return self.keystone.log_in(request, options, &self.url, now),
            (Op::Discovery, _) => return Ok(view::versions(request, options, &self.url)),
            (_, Api::Compute) if request.base.is_some() => ("compute", 2, (1, options.max_compute_version)),
            (_, Api::Volume) if request.base.is_some() => ("volume", 3, (0, options.max_volume_version)),
            _ => return Err(ApiError::no_route()),
        };
        self.keystone.check(request, now)?;
        let asked = CheckedRequest { request, url: &self.url, version: request.microversion(service, major, range)? };
        if self.forbidden {
            return Err(match request.rest()[..] {
                ["volumes", id, ..] if id != "detail" => ApiError::missing("Volume", id),
                _ => ApiError::forbidden(),
            });
        }
        if matches!(request.method.as_str(), "POST" | "PUT") && !request.field("").is_object() {
            return Err(ApiError::new(400, "Malformed request body"));
        }
        let model = if request.elsewhere { &mut self.other_region } else { &mut self.model };
        let reply = if request.api == Api::Compute { nova::serve(model, &asked) } else { cinder::serve(model, &asked) };
        Ok(reply?.header("openstack-api-version", format!("{service} {major}.{}", asked.version)))
    }

    /// What the request asks for, as the journal and the faults see it.
    fn describe(&self, request: &Request) -> Call {
        let named = |id: &str| (id != "detail").then(|| id.to_owned());
        let (server, volume) = match request.rest()[..] {
            ["servers", server, "os-volume_attachments", volume] => (named(server), named(volume)),
            ["servers", server, ..] => (named(server), request.text("/volumeAttachment/volumeId")),
            ["volumes", volume, ..] => (None, named(volume)),
            ["snapshots"] => (None, request.text("/snapshot/volume_id")),
            ["snapshots", id] => (None, self.model.snapshot(id).ok().map(|snapshot| snapshot.volume.clone())),
            ["attachments", id] => {
                self.model.record(id).ok().map(|(volume, record)| (record.server.clone(), volume.id.clone())).unzip()
            }
            _ => (None, None),
        };
        Call {
            at: self.model.now,
            method: request.method.to_string(),
            path: request.path.clone(),
            query: request.query.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("&"),
            microversion: request.header("openstack-api-version").map(str::to_owned),
            op: request.op(),
            server,
            volume,
            status: 0,
        }
    }

    /// The real service knows its caller by its address. Here the path starts with the server's id or name.
    pub fn instance_metadata(&self, path: &str) -> Reply {
        let caller = path.strip_prefix('/').and_then(|path| path.strip_suffix("/openstack/latest/meta_data.json"));
        let server = self.model.servers.iter().rfind(|row| caller == Some(&row.id) || caller == Some(&row.spec.name));
        server.map_or(Reply::empty(404), |server| Reply::json(200, drive::meta_data(server)))
    }
}

fn ok(body: Value) -> Answer<Reply> {
    Ok(Reply::json(200, body))
}

/// The time with microseconds and no zone, though it is UTC.
fn precise(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%S%.6f").to_string()
}
