//! Writes: each starts an operation, lets the faults at it, and gives the first reply.

use super::{Reply, Request, Service, body, disk_body, poll::Monitor, route::VmPath, view};
use crate::{
    ArmError, Call, Effect, FirstReply,
    fault::{Hit, Stage},
    id::Id,
    model::{OperationId, Work},
};

impl Service {
    pub(super) fn update_vm(&mut self, path: &VmPath, request: &Request, call: &Call) -> Result<Reply, ArmError> {
        let operation = self.model.update_vm(&path.id, &body::list_update(request, path)?)?;
        self.disturb(operation, call);
        let style = if path.uniform { self.model.options.switches.first_reply } else { FirstReply::Ok };
        let mut reply = self.vm_reply(self.model.vm(&path.id)?, request);
        if style != FirstReply::Ok {
            reply.status = 202;
        }
        Ok(self.announce(reply, operation, style, Monitor::Vm, request))
    }

    pub(super) fn attach_detach(&mut self, path: &VmPath, request: &Request, call: &Call) -> Result<Reply, ArmError> {
        let operation = self.model.update_vm(&path.id, &body::attach_detach(request)?)?;
        self.disturb(operation, call);
        let style = self.model.options.switches.first_reply;
        let reply = match style {
            FirstReply::Ok => {
                let vm = self.model.vm(&path.id)?;
                Reply::json(200, view::storage_profile(&self.model, vm)).header("etag", self.model.etag(vm))
            }
            FirstReply::Accepted | FirstReply::LocationOnly => Reply::empty(202),
        };
        Ok(self.announce(reply, operation, style, Monitor::StorageProfile, request))
    }

    pub(super) fn power_off(&mut self, path: &VmPath, request: &Request, call: &Call) -> Result<Reply, ArmError> {
        let operation = self.model.power_off(&path.id)?;
        self.disturb(operation, call);
        let style = match self.model.options.switches.first_reply {
            FirstReply::Ok => FirstReply::Accepted,
            style => style,
        };
        Ok(self.announce(Reply::empty(202), operation, style, Monitor::Vm, request))
    }

    pub(super) fn put_disk(&mut self, id: &Id, request: &Request, call: &Call) -> Result<Reply, ArmError> {
        let (spec, tags) = disk_body::put(request, id, &self.model)?;
        let operation = self.model.put_disk(id, spec, tags)?;
        self.written(id, operation, request, call)
    }

    pub(super) fn patch_disk(&mut self, id: &Id, request: &Request, call: &Call) -> Result<Reply, ArmError> {
        let (spec, tags) = disk_body::patch(request, &self.model.disk(id)?.spec)?;
        let operation = self.model.change_disk(id, spec)?;
        if let Some((disk, tags)) = self.model.disks.get_mut(id).zip(tags) {
            disk.tags = tags;
        }
        self.written(id, operation, request, call)
    }

    pub(super) fn put_snapshot(&mut self, id: &Id, request: &Request, call: &Call) -> Result<Reply, ArmError> {
        let operation = self.model.put_snapshot(id, disk_body::snapshot(request)?)?;
        self.written(id, operation, request, call)
    }

    /// The first reply to a write of a disk or a snapshot.
    fn written(
        &mut self,
        id: &Id,
        operation: Option<OperationId>,
        request: &Request,
        call: &Call,
    ) -> Result<Reply, ArmError> {
        let body = self.disk_or_snapshot(id)?;
        let Some(operation) = operation else { return Ok(Reply::json(200, body)) };
        self.disturb(operation, call);
        let body = if request.method == "PUT" { view::accepted(body, id.is_snapshot()) } else { body };
        Ok(self.announce(Reply::json(202, body), operation, FirstReply::Accepted, Monitor::Disk, request))
    }

    pub(super) fn delete(&mut self, id: &Id, request: &Request, call: &Call) -> Result<Reply, ArmError> {
        let operation = if id.is_snapshot() { self.model.delete_snapshot(id) } else { self.model.delete_disk(id) };
        let Some(operation) = operation? else { return Ok(Reply::empty(204)) };
        self.disturb(operation, call);
        Ok(self.announce(Reply::empty(202), operation, FirstReply::Accepted, Monitor::Disk, request))
    }

    /// Faults match the operation's work, which includes whatever earlier updates left undone.
    fn disturb(&mut self, id: OperationId, call: &Call) {
        let mut work = call.clone();
        if let Some(Work::Vm { attach, detach }) = self.model.operation(id).map(|operation| &operation.work) {
            work.attached = attach.iter().map(Id::to_string).collect();
            work.detached = detach.iter().map(|leaving| leaving.disk.to_string()).collect();
            work.forced = detach.iter().filter(|l| l.forced).map(|leaving| leaving.disk.to_string()).collect();
        }
        if let Some(Hit { effect: Effect::FailOperation(error), disk, .. }) = self.faults.strike(Stage::Outcome, &work)
        {
            self.model.make_fail(id, error, disk.as_deref().map(Id::new));
        }
        let [held_work, held_end] = [Stage::Work, Stage::Completion].map(|stage| self.faults.strike(stage, &work));
        self.model.hold(id, held_work.map(|hit| hit.id), held_end.map(|hit| hit.id));
    }
}
