//! The kubelets and node plugins: mounts, their epochs, and the plugins' reports that an epoch is released.

use diskmoor_api::{ReservationAction, ReservationRequest, Role};

use super::{
    reservation::Series,
    state::{ATTACHMENTS, Id, NODE_SLOTS, NONE, RECORDS, State, VOLUME, node_bits},
    system::System,
};

impl System {
    /// A kubelet lists the disk in `volumesInUse` before it mounts it. The mount outlasts the entry only if the kubelet
    /// restarts.
    pub fn kubelet(&mut self, state: &State, node: usize) {
        let (slot, mut next) = (NODE_SLOTS.start + node, *state);
        let (id, wanted, staged) = (state.objects[slot], state.pod == Some(node as u8), state.staged[node]);
        let known = staged.is_some() && state.forgotten >> node & 1 == 0;
        if id == NONE {
            let released_bits = node_bits::released_bits(state.released[node]);
            self.store(&mut next, slot, node_bits::SECOND | node_bits::READY | released_bits);
            self.offer("a Node is made again, with an empty status", state, next, None);
            return;
        }
        if state.left.direct && staged.is_some() {
            let mut next = *state;
            self.store(&mut next, slot, id | node_bits::IN_USE);
            self.offer("a plugin reports its mount", state, next, None);
        }
        if id & node_bits::IN_USE == 0 && !state.left.direct {
            if wanted || known {
                self.store(&mut next, slot, id | node_bits::IN_USE);
                self.offer("a kubelet lists the disk", state, next, None);
            }
        } else if !wanted {
            if known && state.left.restarts > 0 {
                let mut next = State { forgotten: state.forgotten | 1 << node, ..*state };
                next.left.restarts -= 1;
                self.store(&mut next, slot, if state.left.direct { id } else { id & !node_bits::IN_USE });
                self.offer("a kubelet restarts, and forgets its mount", state, next, None);
            }
            if known {
                next.release(node, 0);
            }
            let unlisted = if state.left.direct { id } else { id & !node_bits::IN_USE };
            self.report(&mut next, node, unlisted & !node_bits::NEEDS_EPOCH);
            self.offer("a kubelet unmounts", state, next, None);
        } else if let Some(epoch) = self.granted_epoch(state, node).filter(|_| !known) {
            if staged.is_some_and(|staged| staged != epoch) {
                next.release(node, 0);
            }
            if next.released[node] >= epoch {
                self.report(&mut next, node, id | node_bits::NEEDS_EPOCH);
                return self.offer("a plugin asks for a new epoch", state, next, None);
            }
            next.forgotten &= !(1 << node);
            next.staged[node] = Some(epoch);
            self.report(&mut next, node, id & !node_bits::NEEDS_EPOCH);
            if state.left.armed {
                let asked =
                    self.catalogue.record(state.objects[RECORDS.start + node]).unwrap().status.reservation.clone();
                let unasked = ReservationRequest::new(ReservationAction::Observe, epoch.into());
                let before_mount = Some(asked.as_ref().map(|request| request.action));
                let request = asked.filter(|request| request.epoch == unasked.epoch).unwrap_or(unasked);
                return self.send_commands(state, next, node, Series { request, before_mount, replies: Vec::new() });
            }
            next.mounts |= 1 << node;
            self.offer("a kubelet mounts", state, next, None);
        }
    }

    /// A request may stand whenever the controller has cause for one, so the plugin may answer at any such moment.
    pub fn plugin(&mut self, state: &State, node: usize) {
        let (id, mut next) = (state.objects[NODE_SLOTS.start + node], *state);
        let Some(record) = self.catalogue.record(state.objects[RECORDS.start + node]).filter(|_| id != NONE) else {
            return;
        };
        let is_published = state.staged[node].is_some() && state.forgotten >> node & 1 == 0;
        let is_wanted = self.catalogue.attachment(state.objects[ATTACHMENTS.start + node]);
        let has_cause = match record.effective_role() {
            Some(Role::Primary) => {
                is_wanted.is_none_or(|it| it.meta.deleting) && (state.left.direct || id & node_bits::IN_USE == 0)
            }
            Some(Role::Replica) => id & node_bits::IN_USE != 0 && is_wanted.is_none(),
            None => false,
        };
        if has_cause && !is_published {
            next.release(node, self.catalogue.epoch(state.objects[VOLUME]));
            self.report(&mut next, node, id);
            self.offer("a plugin releases the disk on request", state, next, None);
        }
    }

    /// Stores the node's objects as `id` has them, with the epoch that the plugin has now released.
    pub fn report(&self, state: &mut State, node: usize, id: Id) {
        let id = if state.left.direct && state.staged[node].is_none() { id & !node_bits::IN_USE } else { id };
        self.store(
            state,
            NODE_SLOTS.start + node,
            id & !node_bits::RELEASED_EPOCH | node_bits::released_bits(state.released[node]),
        );
    }

    /// The kubelet checks the VolumeAttachment, and the node plugin the record.
    fn granted_epoch(&self, state: &State, node: usize) -> Option<u8> {
        let attachment = self.catalogue.attachment(state.objects[ATTACHMENTS.start + node]);
        let record = self.catalogue.record(state.objects[RECORDS.start + node])?;
        let may_stage = state.holders >> state.vm_of(node) & 1 == 1
            && (state.left.direct || attachment.is_some_and(|it| it.attached && !it.meta.deleting))
            && record.status.usable_as() == Some(Role::Primary);
        may_stage.then(|| record.epoch() as u8)
    }
}
