//! Gives the cloud its recorded speed for the length of a failover, and prints where the time went.

use std::{
    io::{Write, stderr},
    time::{Instant, SystemTime},
};

use diskmoor_emulator::{MomentKind, Profile};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;

use crate::cluster::{Node, TestNamespace};

pub struct Stopwatch<'a> {
    scene: &'a TestNamespace,
    began: Instant,
    marks: Vec<(&'static str, f64)>,
}

impl<'a> Stopwatch<'a> {
    pub fn start(scene: &'a TestNamespace) -> Self {
        scene.azure.set_profile(Profile::Recorded);
        Self { scene, began: Instant::now(), marks: Vec::new() }
    }

    pub fn mark(&mut self, what: &'static str) {
        self.mark_at(what, wall_time(Instant::now()));
    }

    pub fn mark_at(&mut self, what: &'static str, time: f64) {
        self.marks.push((what, time));
    }

    /// Call it while the node is still silent.
    pub async fn print(mut self, node: &Node) {
        let azure = &self.scene.azure;
        let asked = azure.journal().into_iter().find(|call| call.at > self.began && !call.forced.is_empty());
        let done = azure.history().into_iter().find(|it| it.at > self.began && it.kind == MomentKind::ForceDetached);
        self.marks.extend(asked.map(|call| ("fence requested", wall_time(call.at))));
        self.marks.extend(done.map(|moment| ("disk detached", wall_time(moment.at))));
        self.marks.sort_by(|one, other| one.1.total_cmp(&other.1));

        let leases = Api::<Lease>::namespaced(self.scene.client.clone(), "kube-node-lease");
        let renewed = leases.get(node.name()).await.unwrap().spec.unwrap().renew_time.unwrap();
        let renewed = renewed.0.as_duration().as_secs_f64();
        let marks: Vec<_> = self.marks.iter().map(|(what, time)| format!("{what} {:.1} s", time - renewed)).collect();
        let line = format!("{}, from the last heartbeat: {}\n", self.scene.namespace, marks.join(", "));
        // Unlike `eprintln!`, this is shown when the test passes.
        stderr().write_all(line.as_bytes()).unwrap();
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        self.scene.azure.set_profile(Profile::Instant);
    }
}

pub fn wall_time(at: Instant) -> f64 {
    (SystemTime::now() - at.elapsed()).duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64()
}
