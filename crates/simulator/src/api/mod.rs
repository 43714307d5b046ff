//! The API server: versions, finalizers, the status subresource, the state table's rule and watches.

mod http;
mod object;
mod watch;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::{Value, json};

use self::watch::{Event, Watch};
pub(crate) use self::{
    http::client,
    object::{Kind, Object},
};
use crate::{
    checks::Promise,
    world::{Actor, World, trace},
};

#[derive(Default)]
pub(crate) struct Store {
    /// The objects of each kind, by name. No kind has objects in two namespaces.
    objects: [BTreeMap<String, Arc<Object>>; Kind::ALL.len()],
    version: u64,
    /// How many objects have ever been created.
    uids: u64,
    /// What a watch can resume from: everything after `compacted`.
    events: Vec<Event>,
    compacted: u64,
    watches: Vec<Watch>,
    pub(crate) down_until: Duration,
    /// How much longer than usual the reply to a controller's next write takes.
    pub(crate) next_write_reply_lag: Duration,
    /// While the API server is down, requests get no answer rather than a refusal, and old connections stay dead
    /// afterwards.
    pub(crate) hangs: bool,
    /// By kind, how far every watch is behind.
    pub(crate) lags: [Duration; Kind::ALL.len()],
    /// The API server ignores resource versions, as if the controller sent none.
    pub(crate) ignores_versions: bool,
    /// The namespace of diskmoor's own objects.
    pub(crate) namespace: Namespace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Namespace {
    #[default]
    Active,
    Terminating,
    Gone,
}

/// An HTTP status and its reason.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal(u16, &'static str);

const NOT_FOUND: Refusal = Refusal(404, "NotFound");
const CONFLICT: Refusal = Refusal(409, "Conflict");
const INVALID: Refusal = Refusal(422, "Invalid");

/// A snapshot of etcd.
pub(crate) struct Backup {
    objects: [BTreeMap<String, Arc<Object>>; Kind::ALL.len()],
    version: u64,
}

impl Backup {
    pub(crate) fn iter(&self, kind: Kind) -> impl Iterator<Item = &Arc<Object>> {
        self.objects[kind as usize].values()
    }
}

impl Store {
    pub(crate) fn back_up(&self) -> Backup {
        Backup { objects: self.objects.clone(), version: self.version }
    }

    /// Restores etcd. Without `bump_revision`, resource versions go backwards. The API server restarts.
    pub(crate) fn restore(&mut self, backup: Backup, bump_revision: bool) {
        self.objects = backup.objects;
        self.version = if bump_revision { self.version + 1_000_000 } else { backup.version };
        self.break_watches();
    }

    pub(crate) fn get(&self, kind: Kind, name: &str) -> Option<Arc<Object>> {
        self.objects[kind as usize].get(name).cloned()
    }

    pub(crate) fn iter(&self, kind: Kind) -> impl Iterator<Item = &Arc<Object>> {
        self.objects[kind as usize].values()
    }

    pub(crate) fn all(&self, kind: Kind) -> Vec<Arc<Object>> {
        self.iter(kind).cloned().collect()
    }
}

impl World {
    pub(crate) fn create(&mut self, actor: Actor, kind: Kind, mut value: Value) -> Result<Arc<Object>, Refusal> {
        match self.api.namespace {
            Namespace::Terminating if kind.is_ours() => return Err(Refusal(403, "Forbidden")),
            Namespace::Gone if kind.is_ours() => return Err(NOT_FOUND),
            _ => {}
        }
        if self.api.get(kind, value["metadata"]["name"].as_str().unwrap_or_default()).is_some() {
            return Err(Refusal(409, "AlreadyExists"));
        }
        self.api.uids += 1;
        let metadata = &mut value["metadata"];
        (metadata["uid"], metadata["generation"]) = (json!(format!("u{}", self.api.uids)), json!(1));
        metadata["creationTimestamp"] = self.stamp();
        if let Some(namespace) = kind.namespace() {
            metadata["namespace"] = json!(namespace);
        }
        Ok(self.commit(actor, kind, None, value))
    }

    pub(crate) fn update(
        &mut self,
        actor: Actor,
        kind: Kind,
        name: &str,
        change: impl FnOnce(&mut Value),
    ) -> Result<Arc<Object>, Refusal> {
        let old = self.api.get(kind, name).ok_or(NOT_FOUND)?;
        let mut value = old.value.clone();
        change(&mut value);
        let sent =
            std::mem::replace(&mut value["metadata"]["resourceVersion"], old["metadata"]["resourceVersion"].clone());
        if sent != old["metadata"]["resourceVersion"] && !self.api.ignores_versions {
            return Err(CONFLICT);
        }
        if value == old.value {
            return Ok(old);
        }
        let new = Object::new(value);
        if old.is_deleting() && new.finalizers().any(|finalizer| !old.has_finalizer(finalizer)) {
            return Err(INVALID);
        }
        let follows = || new.state().map_or(old.state().is_none(), |state| state.may_follow(old.state()));
        if kind == Kind::Record && !follows() {
            let detail = format!("record {name} was to go from {:?} to {:?}", old.state(), new.state());
            self.violate(Promise::StateTable, detail);
            return Err(INVALID);
        }
        let mut value = new.value;
        if value["spec"] != old["spec"] {
            next_generation(&mut value);
        }
        Ok(self.commit(actor, kind, Some(old), value))
    }

    /// Applies a merge patch, for a model that has no use for the answer.
    pub(crate) fn patch(&mut self, actor: Actor, kind: Kind, name: &str, patch: &Value) {
        let _ = self.update(actor, kind, name, |value| json_patch::merge(value, patch));
    }

    pub(crate) fn remove_finalizer(&mut self, kind: Kind, object: &Object, finalizer: &str) {
        let others = Vec::from_iter(object.finalizers().filter(|other| *other != finalizer));
        self.patch(Actor::Kubernetes, kind, object.name(), &json!({"metadata": {"finalizers": others}}));
    }

    pub(crate) fn delete(&mut self, actor: Actor, kind: Kind, name: &str) -> Option<Arc<Object>> {
        self.delete_within(actor, kind, name, if kind == Kind::Pod { 30 } else { 0 })
    }

    /// Deletes an object. With a grace period, it stays until it is deleted again with none.
    pub(crate) fn delete_within(&mut self, actor: Actor, kind: Kind, name: &str, seconds: u64) -> Option<Arc<Object>> {
        let stamp = self.stamp();
        let mark = |value: &mut Value| {
            if value["metadata"]["deletionTimestamp"].is_null() {
                next_generation(value);
                value["metadata"]["deletionTimestamp"] = stamp;
            }
            value["metadata"]["deletionGracePeriodSeconds"] = json!(seconds);
        };
        self.update(actor, kind, name, mark).ok()
    }

    fn commit(&mut self, actor: Actor, kind: Kind, old: Option<Arc<Object>>, mut value: Value) -> Arc<Object> {
        self.api.version += 1;
        value["metadata"]["resourceVersion"] = json!(self.api.version.to_string());
        let object = Arc::new(Object::new(value));
        let gone = object["metadata"]["deletionGracePeriodSeconds"] == 0 && object.finalizers().next().is_none();
        let (shelf, name) = (&mut self.api.objects[kind as usize], object.name());
        drop(if gone { shelf.remove(name) } else { shelf.insert(name.into(), object.clone()) });
        self.api.announce(Event { version: self.api.version, kind, gone, object: object.clone() });
        if !matches!(kind, Kind::Lease | Kind::Election) {
            trace!(self, "{actor:?}: {kind:?} {name} {}", object.describe(old.as_deref(), gone));
            self.check_write(actor, kind, old.as_deref(), (!gone).then_some(&object));
            self.step((actor, name, &object.value));
        }
        object
    }

    fn stamp(&self) -> Value {
        json!(format!("{:.0}", self.timestamp()))
    }
}

fn next_generation(value: &mut Value) {
    value["metadata"]["generation"] = json!(value["metadata"]["generation"].as_i64().unwrap_or_default() + 1);
}
