//! A Blocked condition that changes many times a second explains nothing.

use std::time::Duration;

use diskmoor_api::keys;
use serde_json::Value;

use super::Promise;
use crate::{
    api::Object,
    world::{Actor, World},
};

/// Twice what a controller allows itself, since its writes can land late and together.
const MOST: usize = 16;
const WINDOW: Duration = Duration::from_secs(10);

impl World {
    pub(super) fn check_rewording(&mut self, actor: Actor, old: &Object, new: &Object) {
        let Actor::Controller(process) = actor else { return };
        if old["status"] == new["status"] || unexplained(old) != unexplained(new) {
            return;
        }
        let now = self.now();
        let times = self.history.rewordings.entry((new.uid().into(), process)).or_default();
        times.retain(|time| *time + WINDOW > now);
        times.push(now);
        if times.len() > MOST {
            self.violate(Promise::WaitsExplainThemselves, format!("record {} keeps changing its words", new.name()));
        }
    }
}

fn unexplained(record: &Object) -> Value {
    let mut status = record["status"].clone();
    if let Some(conditions) = status.get_mut("conditions").and_then(Value::as_array_mut) {
        conditions.retain(|condition| condition["type"] != keys::BLOCKED_CONDITION);
    }
    status
}
