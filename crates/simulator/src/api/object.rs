//! A stored object, read as plain JSON, so that the models share no decoding with the controller.

use std::{ops::Deref, sync::OnceLock};

use diskmoor_api::State;
use hyper::body::Bytes;
use serde::Deserialize;
use serde_json::Value;

use crate::world::NAMESPACE;

/// Stands for `leases` in `kube-system`, since no kind has objects in two namespaces.
pub(super) const ELECTIONS: &str = "elections";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Record,
    Volume,
    Report,
    Attachment,
    Pv,
    Claim,
    Class,
    Node,
    CsiNode,
    CsiDriver,
    Lease,
    Pod,
    Snapshot,
    Content,
    SnapshotClass,
    /// A Lease of the controllers' election.
    Election,
}

impl Kind {
    pub(crate) const ALL: [(Self, &str); 16] = [
        (Self::Record, "azvolumeattachments"),
        (Self::Volume, "azvolumes"),
        (Self::Report, "azdrivernodes"),
        (Self::Attachment, "volumeattachments"),
        (Self::Pv, "persistentvolumes"),
        (Self::Claim, "persistentvolumeclaims"),
        (Self::Class, "storageclasses"),
        (Self::Node, "nodes"),
        (Self::CsiNode, "csinodes"),
        (Self::CsiDriver, "csidrivers"),
        (Self::Lease, "leases"),
        (Self::Pod, "pods"),
        (Self::Snapshot, "volumesnapshots"),
        (Self::Content, "volumesnapshotcontents"),
        (Self::SnapshotClass, "volumesnapshotclasses"),
        (Self::Election, ELECTIONS),
    ];
    pub(crate) const OURS: [Self; 3] = [Self::Record, Self::Volume, Self::Report];

    pub(super) fn is_ours(self) -> bool {
        Self::OURS.contains(&self)
    }

    pub(super) fn namespace(self) -> Option<&'static str> {
        match self {
            Self::Record | Self::Volume | Self::Report => Some(NAMESPACE),
            Self::Claim | Self::Pod | Self::Snapshot => Some("default"),
            Self::Lease => Some("kube-node-lease"),
            Self::Election => Some("kube-system"),
            _ => None,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Object {
    pub(super) value: Value,
    json: OnceLock<Bytes>,
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.value
    }
}

impl Object {
    pub(super) fn new(value: Value) -> Self {
        Self { value, json: OnceLock::new() }
    }

    pub(super) fn json(&self) -> &Bytes {
        self.json.get_or_init(|| serde_json::to_vec(&self.value).unwrap_or_default().into())
    }

    /// The value at a path with dots, which is null if there is none.
    pub(crate) fn at(&self, path: &str) -> &Value {
        path.split('.').fold(&self.value, |value, key| &value[key])
    }

    pub(crate) fn has(&self, path: &str) -> bool {
        !self.at(path).is_null()
    }

    pub(crate) fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    pub(crate) fn list(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    pub(crate) fn name(&self) -> &str {
        self.text("metadata.name")
    }

    pub(crate) fn uid(&self) -> &str {
        self.text("metadata.uid")
    }

    pub(crate) fn node(&self) -> &str {
        self.text("spec.nodeName")
    }

    pub(crate) fn note(&self, key: &str) -> Option<&str> {
        self.at("metadata.annotations")[key].as_str()
    }

    pub(crate) fn is_deleting(&self) -> bool {
        self.has("metadata.deletionTimestamp")
    }

    pub(crate) fn finalizers(&self) -> impl Iterator<Item = &str> {
        self.list("metadata.finalizers").iter().filter_map(Value::as_str)
    }

    pub(crate) fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers().any(|finalizer| finalizer == name)
    }

    pub(crate) fn condition(&self, type_: &str) -> Option<&Value> {
        self.list("status.conditions").iter().find(|condition| condition["type"] == type_)
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready["status"] == "True")
    }

    /// The state, if the object is a record.
    pub(crate) fn state(&self) -> Option<State> {
        self.at("status.state").as_str().and_then(|_| State::deserialize(self.at("status.state")).ok())
    }

    /// A record's, or a PersistentVolume's.
    pub(crate) fn disk(&self) -> &str {
        self.at("spec.volume_id").as_str().unwrap_or_else(|| self.text("spec.csi.volumeHandle"))
    }

    /// Whether a node plugin would stage the disk going by this record.
    pub(crate) fn allows_staging(&self) -> bool {
        let sticky = self.has("status.detach") || self.has("status.fence") || self.has("status.contendedBy");
        self.text("status.state") == "Attached" && self.text("status.detail.role") == "Primary" && !sticky
    }

    /// What has changed, for the trace.
    pub(super) fn describe(&self, old: Option<&Self>, gone: bool) -> String {
        let mut changes = Vec::new();
        match old {
            _ if gone => return "is gone".into(),
            Some(old) => differences("", old, self, &mut changes),
            None => changes.push(format!("is created as {}: {}", self.uid(), self["spec"])),
        }
        changes.join(", ")
    }
}

fn differences(path: &str, old: &Value, new: &Value, found: &mut Vec<String>) {
    const NOISE: [&str; 4] = ["resourceVersion", "deletionGracePeriodSeconds", "labels", "annotation"];
    match new {
        _ if old == new || NOISE.contains(&path) => {}
        Value::Object(fields) if ["", "metadata", "spec", "status"].contains(&path) => {
            let removed = old.as_object().into_iter().flatten().filter(|(key, _)| !fields.contains_key(*key));
            for (key, _) in fields.iter().chain(removed) {
                differences(key, &old[key], &new[key], found);
            }
        }
        Value::Array(conditions) if path == "conditions" => {
            let news = conditions.iter().filter(|it| old.as_array().is_none_or(|old| !old.contains(it)));
            found.extend(news.map(|it| format!("{}={} {} {}", it["type"], it["status"], it["reason"], it["message"])));
        }
        _ => found.push(format!("{path}={new}")),
    }
}
