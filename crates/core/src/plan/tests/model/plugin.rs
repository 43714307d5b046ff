//! The kubelets and node plugins: mounts, their epochs, and the plugins' word that an epoch is released.

use diskmoor_api::Role;

use super::{
    state::{ATTACHMENTS, HOSTS, Id, NONE, RECORDS, State, VOLUME, host},
    system::System,
};

impl System {
    /// It lists the disk in `volumesInUse` before it mounts it. The mount outlasts the entry only if it restarts.
    pub fn kubelet(&mut self, state: &State, node: usize) {
        let (slot, mut next) = (HOSTS.start + node, *state);
        let (id, wanted, staged) = (state.objects[slot], state.pod == Some(node as u8), state.staged[node]);
        let known = staged.is_some() && state.forgotten >> node & 1 == 0;
        if id == NONE {
            let word = host::word(state.released[node]);
            self.store(&mut next, slot, host::SECOND | host::READY | word);
            self.offer("a Node is made again, with an empty status", state, next, None);
        } else if id & host::IN_USE == 0 {
            if wanted || known {
                self.store(&mut next, slot, id | host::IN_USE);
                self.offer("a kubelet lists the disk", state, next, None);
            }
        } else if !wanted {
            if known && state.left.restarts > 0 {
                let mut next = State { forgotten: state.forgotten | 1 << node, ..*state };
                next.left.restarts -= 1;
                self.store(&mut next, slot, id & !host::IN_USE);
                self.offer("a kubelet restarts, and forgets its mount", state, next, None);
            }
            if known {
                next.release(node, 0);
            }
            self.report(&mut next, node, id & !host::IN_USE & !host::NEEDS_EPOCH);
            self.offer("a kubelet unmounts", state, next, None);
        } else if let Some(epoch) = self.granted_epoch(state, node).filter(|_| !known) {
            if staged.is_some_and(|staged| staged != epoch) {
                next.release(node, 0);
            }
            if next.released[node] >= epoch {
                self.report(&mut next, node, id | host::NEEDS_EPOCH);
                return self.offer("a plugin asks for a new epoch", state, next, None);
            }
            next.mounts |= 1 << node;
            next.forgotten &= !(1 << node);
            next.staged[node] = Some(epoch);
            self.report(&mut next, node, id & !host::NEEDS_EPOCH);
            self.offer("a kubelet mounts", state, next, None);
        }
    }

    /// A request may stand whenever the controller has cause for one, so the plugin may answer at any such moment.
    pub fn plugin(&mut self, state: &State, node: usize) {
        let (id, mut next) = (state.objects[HOSTS.start + node], *state);
        let Some(record) = self.catalogue.record(state.objects[RECORDS.start + node]).filter(|_| id != NONE) else {
            return;
        };
        let is_published = state.staged[node].is_some() && state.forgotten >> node & 1 == 0;
        let is_wanted = self.catalogue.attachment(state.objects[ATTACHMENTS.start + node]);
        let has_cause = match record.acting() {
            Some(Role::Primary) => is_wanted.is_none_or(|it| it.meta.deleting) && id & host::IN_USE == 0,
            Some(Role::Replica) => id & host::IN_USE != 0 && is_wanted.is_none(),
            None => false,
        };
        if has_cause && !is_published {
            next.release(node, self.catalogue.epoch(state.objects[VOLUME]));
            self.report(&mut next, node, id);
            self.offer("a plugin releases the disk on request", state, next, None);
        }
    }

    /// Stores the node's objects as `id` has them, with the plugin's present word.
    pub fn report(&self, state: &mut State, node: usize, id: Id) {
        self.store(state, HOSTS.start + node, id & !host::WORD | host::word(state.released[node]));
    }

    /// The kubelet checks the VolumeAttachment, and the node plugin the record.
    fn granted_epoch(&self, state: &State, node: usize) -> Option<u8> {
        let attachment = self.catalogue.attachment(state.objects[ATTACHMENTS.start + node])?;
        let record = self.catalogue.record(state.objects[RECORDS.start + node])?;
        let may_stage = state.holders >> state.vm_of(node) & 1 == 1
            && attachment.attached
            && !attachment.meta.deleting
            && record.status.usable_as() == Some(Role::Primary);
        may_stage.then(|| record.epoch() as u8)
    }
}
