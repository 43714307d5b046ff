//! The API server as a controller's client meets it: HTTP, over a network that delays and loses things.

use std::{convert::Infallible, time::Duration};

use futures::StreamExt;
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response,
    body::{Bytes, Frame},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{CONFLICT, Kind, NOT_FOUND, Namespace, Object, Refusal, object::ELECTIONS};
use crate::{
    fault_rates::Fault,
    world::{Actor, NAMESPACE, Shared, World, land_later},
};

type Body = UnsyncBoxBody<Bytes, Infallible>;
type Answer = Result<Body, Refusal>;

const UNAVAILABLE: Refusal = Refusal(503, "ServiceUnavailable");
const TIMED_OUT: Refusal = Refusal(504, "Timeout");

struct Call {
    process: usize,
    method: Method,
    plural: String,
    name: String,
    of_status: bool,
    query: String,
    body: Bytes,
}

pub(crate) fn client(shared: &Shared, process: usize) -> kube::Client {
    let shared = shared.clone();
    let service = tower::service_fn(move |request| {
        let shared = shared.clone();
        async move { Ok::<_, Infallible>(respond(deliver(&shared, Call::read(process, request).await).await)) }
    });
    kube::Client::new(service, NAMESPACE)
}

fn respond(answer: Answer) -> Response<Body> {
    answer.map(Response::new).unwrap_or_else(|Refusal(code, reason)| {
        let status = format!(r#"{{"status":"Failure","reason":"{reason}","message":"{reason}","code":{code}}}"#);
        let mut response = Response::new(whole(status));
        *response.status_mut() = code.try_into().unwrap_or_default();
        response
    })
}

fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed_unsync()
}

async fn deliver(shared: &Shared, call: Call) -> Answer {
    if shared.lock().hangs() {
        return std::future::pending().await;
    }
    // No promise rests on when these arrive, and timers for them would take a third of a run's time.
    let is_lookup = call.name.starts_with("diskmoor") || call.plural == ELECTIONS;
    if call.plural == "events" || (is_lookup && call.method == Method::GET) {
        let mut world = shared.lock();
        return if world.is_reachable(call.process) { world.serve(&call) } else { Err(UNAVAILABLE) };
    }
    let (process, writes) = (call.process, call.method != Method::GET);
    // A crash is aimed between two steps of the work, and renewals would use up its count.
    let counts = writes && call.plural != ELECTIONS;
    let there = shared.lock().latency();
    sleep(there).await;
    let (answer, back) = {
        let mut world = shared.lock();
        if !world.is_reachable(process) || (counts && !world.survives(process)) || world.strikes(Fault::FailedRequest) {
            return Err(UNAVAILABLE);
        }
        if writes && world.strikes(Fault::LateWrite) {
            let delay = world.millis(1..20_000);
            land_later(shared, &mut world, delay, move |world| drop(world.serve(&call)));
            return Err(TIMED_OUT);
        }
        let answer = world.serve(&call);
        let lost = writes && ((counts && !world.survives(process)) || world.strikes(Fault::LostReply));
        let held = if counts { std::mem::take(&mut world.api.next_write_reply_lag) } else { Duration::ZERO };
        (if lost { Err(TIMED_OUT) } else { answer }, world.latency() + held)
    };
    sleep(back).await;
    answer
}

impl Call {
    async fn read(process: usize, request: Request<kube::client::Body>) -> Self {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let segments: Vec<&str> = path.split('/').skip(if path.starts_with("/api/") { 3 } else { 4 }).collect();
        let rest = if segments.len() > 2 && segments[0] == "namespaces" { &segments[2..] } else { &segments[..] };
        Self {
            process,
            plural: if path.contains("/kube-system/leases") { ELECTIONS } else { rest[0] }.into(),
            name: rest.get(1).copied().unwrap_or_default().into(),
            of_status: rest.len() > 2,
            query: head.uri.query().unwrap_or_default().into(),
            method: head.method,
            body: body.collect_bytes().await.unwrap_or_default(),
        }
    }

    fn parameter(&self, key: &str) -> Option<String> {
        url::form_urlencoded::parse(self.query.as_bytes()).find(|(name, _)| name == key).map(|(_, value)| value.into())
    }

    fn selects(&self, object: &Object) -> bool {
        let meets = |parameter: &str, read: &dyn Fn(&str) -> Value| {
            self.parameter(parameter).unwrap_or_default().split(',').filter_map(|term| term.split_once('=')).all(
                |(key, value)| match key.strip_suffix('!') {
                    Some(key) => read(key).as_str().unwrap_or_default() != value,
                    None => read(key) == value,
                },
            )
        };
        meets("fieldSelector", &|path| object.at(path).clone())
            && meets("labelSelector", &|key| object.at("metadata.labels")[key].clone())
    }
}

impl World {
    fn hangs(&self) -> bool {
        self.api.hangs && self.now() < self.api.down_until
    }

    fn is_reachable(&self, process: usize) -> bool {
        self.is_alive(process) && self.now() >= self.api.down_until
    }

    fn latency(&mut self) -> Duration {
        // Two leaders can undo each other's conditions for as long as a VM is busy, and the server would slow them down.
        let usual = if self.leaders().len() > 1 { 1..60 } else { 1..4 };
        let range = if self.strikes(Fault::SlowRequest) { 10..3_000 } else { usual };
        self.millis(range)
    }

    fn serve(&mut self, call: &Call) -> Answer {
        let Some((kind, _)) = Kind::ALL.into_iter().find(|(_, plural)| *plural == call.plural) else {
            return self.serve_other(call);
        };
        let body: Value = serde_json::from_slice(&call.body).unwrap_or_default();
        let (actor, name) = (Actor::Controller(call.process), &call.name);
        let object = match call.method {
            Method::GET if name.is_empty() => return Ok(self.list_or_watch(call, kind)),
            Method::GET => self.api.get(kind, name).ok_or(NOT_FOUND)?,
            Method::POST => self.create(actor, kind, body)?,
            Method::PUT => self.update(actor, kind, name, |value| *value = body)?,
            Method::PATCH => self.update(actor, kind, name, |value| patch(value, &body, call.of_status))?,
            _ => {
                let found = self.api.get(kind, name).ok_or(NOT_FOUND)?;
                let mut preconditions = body["preconditions"].as_object().into_iter().flatten();
                if preconditions.any(|(key, value)| found["metadata"][key] != *value) {
                    return Err(CONFLICT);
                }
                match body["gracePeriodSeconds"].as_u64() {
                    Some(seconds) => self.delete_within(actor, kind, name, seconds),
                    None => self.delete(actor, kind, name),
                }
                .ok_or(NOT_FOUND)?
            }
        };
        Ok(whole(object.json().clone()))
    }

    fn serve_other(&mut self, call: &Call) -> Answer {
        match call.plural.as_str() {
            "events" => self.check_event(&serde_json::from_slice(&call.body).unwrap_or_default()),
            "namespaces" if call.method == Method::GET => return Err(Refusal(403, "Forbidden")),
            "namespaces" if self.api.namespace == Namespace::Gone => self.api.namespace = Namespace::Active,
            "namespaces" => return Err(CONFLICT),
            _ => return Err(Refusal(403, "Forbidden")),
        }
        Ok(whole(r#"{"metadata":{},"involvedObject":{}}"#))
    }

    fn list_or_watch(&mut self, call: &Call, kind: Kind) -> Body {
        if call.parameter("watch").is_some() {
            let after = call.parameter("resourceVersion").and_then(|text| text.parse().ok()).unwrap_or_default();
            let lines = self.api.watch(call.process, kind, after);
            return StreamBody::new(lines.map(|line| Ok(Frame::data(line)))).boxed_unsync();
        }
        let items = Vec::from_iter(self.api.iter(kind).filter(|it| call.selects(it)).map(|it| &it.json()[..]));
        let start = format!(r#"{{"metadata":{},"items":["#, json!({"resourceVersion": self.api.version.to_string()}));
        whole([start.as_bytes(), &items.join(&b',')[..], b"]}"].concat())
    }
}

/// The status is written through its own path, and nothing else is.
fn patch(value: &mut Value, patch: &Value, of_status: bool) {
    let (metadata, spec, status) = (value["metadata"].clone(), value["spec"].clone(), value["status"].clone());
    match patch.as_array() {
        Some(operations) => operations.iter().for_each(|operation| {
            let path = operation["path"].as_str().unwrap_or_default().split('/').skip(1);
            *path.fold(&mut *value, |value, key| &mut value[key]) = operation["value"].clone();
        }),
        None => json_patch::merge(value, patch),
    }
    if of_status {
        let version = value["metadata"]["resourceVersion"].take();
        (value["metadata"], value["spec"]) = (metadata, spec);
        value["metadata"]["resourceVersion"] = version;
    } else if !status.is_null() {
        value["status"] = status;
    }
    // Empty maps are not stored, so a patch that has only those changes nothing.
    if let Some(metadata) = value["metadata"].as_object_mut() {
        metadata.retain(|_, field| field.as_object().is_none_or(|map| !map.is_empty()));
    }
}
