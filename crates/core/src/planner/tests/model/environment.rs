//! What happens around the controllers: the pod, Kubernetes, kubelets, operators and the cloud.

use diskmoor_api::Role;

use super::{
    state::{ATTACHMENTS, Controller, NODE_SLOTS, NONE, RECORDS, State, node_bits, orphaned_op},
    system::System,
};

impl System {
    pub fn environment(&mut self, state: &State) {
        // A move of an armed disk before its failover would only lead to the first state again, with the nodes swapped.
        if state.pod.is_some() && state.left.stops > 0 && !(state.left.armed && state.left.silences > 0) {
            let mut next = State { pod: None, ..*state };
            next.left.stops -= 1;
            self.offer("the pod is deleted", state, next, None);
        }
        self.restore(state);
        self.keys_vanish(state);
        if state.silent.is_some() && state.left.thaws > 0 {
            let mut next = State { silent: None, ..*state };
            next.left.thaws -= 1;
            self.offer("a silent node is heard from again", state, next, None);
        }
        for node in 0..3 {
            self.attach_detach_controller(state, node);
            self.operator(state, node);
            if state.silent != Some(node as u8) && state.vm_of(node) == node {
                // The plugin works on a disk in one way at a time.
                if state.series[node] == NONE {
                    self.kubelet(state, node);
                    self.plugin(state, node);
                }
                self.outage(state, node);
            }
            if state.left.armed {
                self.reservations(state, node);
            }
            for attach in [false, true] {
                if state.orphaned_ops & orphaned_op(node, attach) != 0 {
                    let mut next = State { orphaned_ops: state.orphaned_ops & !orphaned_op(node, attach), ..*state };
                    next.carry_out(node, attach);
                    self.offer("the cloud ends an operation that nobody waits for", state, next, None);
                }
            }
        }
    }

    /// Kubernetes' attach-detach controller. It waits neither for the old node to unmount nor for the old
    /// VolumeAttachment to go, as after its time-outs.
    fn attach_detach_controller(&mut self, state: &State, node: usize) {
        let (slot, mut next) = (ATTACHMENTS.start + node, *state);
        let may_start = state.pod.is_none() && state.left.starts > 0 && (node < 2 || state.left.anywhere);
        match self.catalogue.attachment(state.objects[slot]) {
            None if may_start && state.objects[NODE_SLOTS.start + node] != NONE => {
                next.pod = Some(node as u8);
                next.left.starts -= 1;
                self.land(&mut next, None, slot, self.publish[node]);
                self.offer("the pod is scheduled", state, next, None);
            }
            Some(attachment) if !attachment.meta.deleting && state.pod != Some(node as u8) => {
                self.land(&mut next, None, slot, self.delete);
                self.offer("a VolumeAttachment is deleted", state, next, None);
            }
            _ => {}
        }
    }

    fn operator(&mut self, state: &State, node: usize) {
        let slot = RECORDS.start + node;
        if state.left.edits > 0
            && let Some(record) = self.catalogue.record(state.objects[slot])
        {
            let mut next = *state;
            next.left.edits -= 1;
            self.land(&mut next, None, slot, if record.role == Role::Primary { self.demote } else { self.promote });
            self.offer("an operator edits a role", state, next, None);
        }
    }

    /// The pod that the objects have is the first again. The kubelets and plugins go on from what they had.
    fn restore(&mut self, state: &State) {
        let is_quiet = state.orphaned_ops == 0 && state.controllers == [Controller::NEW; 2];
        let is_reported = |node: usize| state.objects[NODE_SLOTS.start + node] & node_bits::IN_USE != 0;
        let has_late_report =
            state.left.direct && (0..3).any(|node| state.staged[node].is_some() && !is_reported(node));
        if state.left.restores > 0 && is_quiet && !has_late_report {
            let mut next = State { objects: self.start.objects, pod: self.start.pod, ..*state };
            next.left.restores -= 1;
            // As the manual has it, the nodes report before a controller is started.
            next.objects[NODE_SLOTS].copy_from_slice(&state.objects[NODE_SLOTS]);
            self.offer("etcd is restored", state, next, None);
        }
    }

    fn outage(&mut self, state: &State, node: usize) {
        let slot = NODE_SLOTS.start + node;
        if state.mounts >> node & 1 == 0 || state.objects[slot] & node_bits::FIRST == 0 {
            return;
        }
        if state.left.losses > 0 {
            let mut next = *state;
            next.left.losses -= 1;
            self.store(&mut next, slot, NONE);
            self.offer("a Node is deleted, and keeps its mount", state, next, None);
        }
        if state.left.silences > 0 && state.silent.is_none() {
            let mut next = State { silent: Some(node as u8), ..*state };
            next.left.silences -= 1;
            self.offer("a node falls silent, and keeps its mount", state, next, None);
            // Probes find a node lost long before Kubernetes does.
            if state.left.armed {
                return;
            }
            self.store(&mut next, slot, state.objects[slot] & !node_bits::READY);
            self.offer("a node falls silent and is not Ready, and keeps its mount", state, next, None);
        }
    }
}
