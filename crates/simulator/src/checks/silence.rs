//! Checks that silence is judged rightly: no healthy node is fenced or blamed, and nor is any while all are cut off.

use serde_json::Value;

use super::Promise;
use crate::{actions::vm_of, api::Object, world::World};

impl World {
    /// Notes that from now on the node's silence may be its own.
    pub(crate) fn note_trouble(&mut self, node: &str) {
        self.history.troubled.insert(node.into());
        self.history.cut_off_together.clear();
    }

    pub(crate) fn are_all_healthy(&self) -> bool {
        self.history.troubled.is_empty()
    }

    fn is_healthy(&self, node: &str) -> bool {
        vm_of(node) == node && !self.history.troubled.contains(node)
    }

    pub(super) fn check_new_fence(&mut self, record: &Object) {
        let node = record.node();
        if self.is_healthy(node) {
            self.violate(
                Promise::NothingDestructiveOnACache,
                format!("node {node} is fenced, and was never in trouble"),
            );
        } else if self.history.cut_off_together.contains(vm_of(node)) {
            self.violate(Promise::NothingDestructiveOnACache, format!("node {node} is fenced while all are cut off"));
        }
    }

    pub(crate) fn check_event(&mut self, event: &Value) {
        let (about, reason) = (&event["involvedObject"], event["reason"].as_str().unwrap_or_default());
        let blames = ["FailoverSuspended", "FailoverQueued", "FailoverBlocked"].contains(&reason);
        let node = about["name"].as_str().filter(|_| about["kind"] == "Node" && blames);
        if let Some(node) = node.filter(|node| self.is_healthy(node)) {
            self.violate(
                Promise::WaitsExplainThemselves,
                format!("node {node} gets {reason}, and was never in trouble"),
            );
        }
    }
}
