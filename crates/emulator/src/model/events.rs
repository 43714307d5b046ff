//! Scheduled Events. They are only announced: none pauses, stops or deletes its VM.

use std::time::{Duration, Instant};

use serde::Serialize;
use uuid::Uuid;

use super::Model;
use crate::{ArmError, id::Id};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum EventType {
    Freeze,
    Reboot,
    Redeploy,
    Preempt,
    Terminate,
}

pub(crate) struct ScheduledEvent {
    pub id: Uuid,
    pub vm: Id,
    pub event_type: EventType,
    pub not_before: Instant,
}

#[derive(Default)]
pub(crate) struct ScheduledEvents {
    pub listed: Vec<ScheduledEvent>,
    /// How often an event has been added or removed.
    pub changes: usize,
}

impl Model {
    pub fn schedule_event(&mut self, vm: &Id, event_type: EventType, notice: Duration) -> Result<(), ArmError> {
        let vm = self.vm(vm)?.id.clone();
        self.events.listed.push(ScheduledEvent { id: Uuid::new_v4(), vm, event_type, not_before: self.now + notice });
        self.events.changes += 1;
        Ok(())
    }

    pub fn end_events(&mut self, vm: &Id) {
        // An event that has started has counted as a change too.
        self.events.changes += 2 * self.events.listed.extract_if(.., |event| event.vm == *vm).count();
    }
}
