//! Tests of the emulator as a client sees it. All but `socket` run on a [`TestService`], in virtual time.

mod changes;
mod concurrency;
mod disks;
mod faults;
mod lifecycle;
mod login;
mod metadata;
mod power;
mod reads;
mod rules;
mod snapshots;
mod socket;
mod throttling;
mod updates;

use std::{
    ops::Deref,
    time::{Duration, Instant},
};

use axum::http::HeaderMap;
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::{
    rest::{Reply, Request, Service},
    *,
};

const URL: &str = "https://127.0.0.1:1";
const VERSION: &str = "2025-04-01";

/// The service with no socket, on the `recorded` profile.
struct TestService {
    world: World,
    bearer: String,
}

impl Deref for TestService {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl TestService {
    fn new() -> Self {
        // The model's clock starts a day ahead of the real one, so only `wait` moves it.
        let epoch = (Instant::now() + Duration::from_secs(86_400), jiff::Timestamp::now());
        let options = Options { profile: Profile::Recorded, ..Options::default() };
        let mut service = Service::new(options, URL.into(), epoch);
        let token = service.identity.issue_token(epoch.0, Duration::from_secs(86_400));
        Self { world: World::new(service), bearer: format!("Bearer {token}") }
    }

    fn switch(&self, change: impl FnOnce(&mut Switches)) {
        self.configure(|options| change(&mut options.switches));
    }

    fn plain_vm(&self, name: &str) -> Vm {
        self.add_vm(VmSpec::standalone(name))
    }

    fn disks<const N: usize>(&self) -> [String; N] {
        std::array::from_fn(|n| self.add_disk(DiskSpec::new(format!("disk-{n}"))))
    }

    fn wait(&self, seconds: f64) {
        let model = &mut self.now().model;
        model.advance(model.now + Duration::from_secs_f64(seconds));
    }

    /// Sends exactly this, and does not wait for the reply.
    fn submit(
        &self,
        method: &str,
        url: &str,
        headers: &[(&'static str, &str)],
        body: &str,
    ) -> oneshot::Receiver<Reply> {
        let headers: HeaderMap = headers.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap())).collect();
        self.now().receive(Request::new(method.parse().unwrap(), &url.parse().unwrap(), headers, body.into()))
    }

    fn raw(&self, method: &str, url: &str, headers: &[(&'static str, &str)], body: &str) -> Reply {
        self.submit(method, url, headers, body).try_recv().expect("the request is held")
    }

    fn headers(&self) -> Vec<(&'static str, &str)> {
        vec![("authorization", &self.bearer), ("content-type", "application/json")]
    }

    fn send(&self, method: &str, url: &str, body: Value) -> Reply {
        self.raw(method, &versioned(url), &self.headers(), &body.to_string())
    }

    fn get(&self, url: impl AsRef<str>) -> Reply {
        self.send("GET", url.as_ref(), Value::Null)
    }

    fn put_list(&self, vm: &Vm, entries: &[Value]) -> Reply {
        self.send("PUT", &vm.id, list(entries))
    }

    fn post(&self, vm: &Vm, body: Value) -> Reply {
        self.send("POST", &format!("{}/attachDetachDataDisks", vm.id), body)
    }

    fn post_attach(&self, vm: &Vm, disks: &[&str]) -> Reply {
        let disks: Vec<_> = disks.iter().map(|disk| json!({"diskId": disk, "caching": "None"})).collect();
        self.post(vm, json!({"dataDisksToAttach": disks}))
    }

    fn post_detach(&self, vm: &Vm, disk: &str) -> Reply {
        self.post(vm, json!({"dataDisksToDetach": [{"diskId": disk}]}))
    }

    fn post_force(&self, vm: &Vm, disk: &str) -> Reply {
        self.post(vm, json!({"dataDisksToDetach": [{"diskId": disk, "detachOption": "ForceDetach"}]}))
    }

    /// The operation's status, followed by its error code if it has one.
    #[track_caller]
    fn status(&self, first: &Reply) -> String {
        let poll = self.get(first.get("azure-asyncoperation").unwrap_or_else(|| panic!("not accepted: {first:?}")));
        let status = poll.at("/status").as_str().unwrap().to_owned();
        poll.error_code().map_or(status.clone(), |code| format!("{status} {code}"))
    }

    /// The status after ample time.
    #[track_caller]
    fn outcome(&self, first: &Reply) -> String {
        self.wait(200.0);
        self.status(first)
    }

    fn listed(&self, vm: &Vm) -> Vec<String> {
        self.vm_model(vm).unwrap().disks.into_iter().map(|listed| listed.disk).collect()
    }

    fn real(&self, vm: &Vm) -> Vec<String> {
        self.disks_on(vm).into_iter().map(|attachment| attachment.disk).collect()
    }
}

impl Reply {
    fn get(&self, header: &str) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == header).map(|(_, value)| value.as_str())
    }

    fn at(&self, pointer: &str) -> Value {
        self.body.as_ref().and_then(|body| body.pointer(pointer)).cloned().unwrap_or_default()
    }

    #[track_caller]
    fn assert_error(&self, status: u16, code: &str, phrase: &str) {
        assert_eq!((self.status, self.error_code().as_deref()), (status, Some(code)), "{self:?}");
        assert!(self.at("").to_string().contains(phrase), "no {phrase:?} in {self:?}");
    }
}

fn versioned(url: &str) -> String {
    let joint = if url.contains('?') { '&' } else { '?' };
    if url.contains("api-version") { url.to_owned() } else { format!("{url}{joint}api-version={VERSION}") }
}

fn list(entries: &[Value]) -> Value {
    json!({"location": LOCATION, "properties": {"storageProfile": {"dataDisks": entries}}})
}

fn entry(disk: &str, lun: u32) -> Value {
    json!({"lun": lun, "createOption": "Attach", "caching": "None", "managedDisk": {"id": disk}})
}

fn leaving(disk: &str, lun: u32) -> Value {
    with(entry(disk, lun), "toBeDetached", true)
}

fn with(mut object: Value, member: &str, value: impl Into<Value>) -> Value {
    object[member] = value.into();
    object
}

fn in_group(rest: &str) -> String {
    id::Id::compute(RESOURCE_GROUP, rest).to_string()
}
