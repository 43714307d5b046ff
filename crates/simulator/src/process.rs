//! Controller processes: starting them, and killing them between any two of their steps.

use std::{sync::Arc, time::Duration};

use diskmoor_cloud::Authority;
use diskmoor_controller::{Clock, Dependencies, ElectionSettings, Error, Settings};
use diskmoor_core::config::FailoverConfig;
use jiff::SignedDuration;
use tokio::sync::oneshot;

use crate::{
    api,
    checks::Promise,
    cloud::Client,
    cluster::Network,
    world::{AUDIT_INTERVAL, CLOUD_TIMEOUT, DRIVER, NAMESPACE, Shared, World, trace},
};

pub(crate) struct Process {
    authority: Authority,
    /// What ends the process when it is dropped, or `None` once it is dead. Its tasks may go on for a while, but
    /// nothing that they send arrives.
    life: Option<oneshot::Sender<()>>,
    /// How many more times it may send a write or hear how one ended.
    pub(crate) fuse: Option<u32>,
    pub(crate) ends_at: Option<Duration>,
}

impl World {
    pub(crate) fn is_alive(&self, process: usize) -> bool {
        self.processes[process].life.is_some()
    }

    /// Whether it may act. Without an election, that is every process that is alive.
    pub(crate) fn leads(&self, process: usize) -> bool {
        self.processes[process].authority.is_held()
    }

    pub(crate) fn leaders(&self) -> Vec<usize> {
        (0..self.processes.len()).filter(|process| self.leads(*process)).collect()
    }

    pub(crate) fn living(&self) -> Vec<usize> {
        (0..self.processes.len()).filter(|process| self.is_alive(*process)).collect()
    }

    pub(crate) fn kill(&mut self, process: usize) {
        if self.processes[process].life.take().is_some() {
            self.processes[process].authority.revoke();
            self.api.forget_watches_of(process);
            trace!(self, "controller {process} dies");
        }
    }

    /// Whether the process is still alive. It is asked before and after each write.
    pub(crate) fn survives(&mut self, process: usize) -> bool {
        match &mut self.processes[process].fuse {
            Some(0) => self.kill(process),
            Some(left) => *left -= 1,
            None => {}
        }
        self.is_alive(process)
    }

    /// Ends the processes whose time is up, and sooner or later starts those that are missing.
    pub(crate) fn supervise(&mut self, shared: &Shared) {
        for process in self.leaders() {
            if self.processes[process].ends_at.is_some_and(|end| self.faults_stopped || end <= self.now()) {
                self.kill(process);
            }
        }
        if self.living().len() < self.candidates.max(1) && self.now() >= self.no_restart_until && self.chance(0.3) {
            self.start_controller(shared);
        }
        if let ([one, other, ..], true) = (&self.leaders()[..], self.candidates > 0) {
            self.violate(Promise::AnyCrashIsSafe, format!("controllers {one} and {other} are both elected"));
        }
    }

    pub(crate) fn start_controller(&mut self, shared: &Shared) {
        let (process, elected) = (self.processes.len(), self.candidates > 0);
        let authority = if elected { Authority::default() } else { Authority::unlimited() };
        let (life, death) = oneshot::channel();
        self.processes.push(Process { authority: authority.clone(), life: Some(life), fuse: None, ends_at: None });
        trace!(self, "controller {process} starts");
        let skew = SignedDuration::from_millis(self.rng.i64(-500..500));
        let dependencies = Dependencies {
            client: api::client(shared, process),
            plain_client: api::client(shared, process),
            prober: Some(Arc::new(Network(shared.clone()))),
            cloud: Arc::new(Client::new(shared, process, &self.cloud)),
            identity: format!("controller-{process}"),
            clock: Clock::starting_at(self.timestamp() + skew),
            authority,
        };
        let (fence_after, method) = (self.fence_after, self.cloud.fence_method);
        let settings = Settings {
            driver: DRIVER.into(),
            namespace: NAMESPACE.into(),
            election: elected.then(|| ElectionSettings {
                namespace: "kube-system".into(),
                lease_duration: ElectionSettings::DEFAULT_LEASE_DURATION,
            }),
            webhook: None,
            csi_endpoint: None,
            csi_lists: Default::default(),
            cloud_timeout: CLOUD_TIMEOUT,
            audit_interval: AUDIT_INTERVAL,
            allow_inline_volumes: false,
            failover: FailoverConfig {
                fence_after,
                method,
                at_once: 3,
                own_node: None,
                probe_port: std::num::NonZeroU16::new(9),
            },
        };
        let shared = shared.clone();
        tokio::spawn(async move {
            let end = diskmoor_controller::run_with(dependencies, settings, async { drop(death.await) }).await;
            let mut world = shared.lock();
            match end {
                Ok(()) => {}
                Err(Error::LostLeadership(cause)) if elected => {
                    trace!(world, "controller {process} exits: {cause}");
                    world.kill(process);
                }
                Err(error) => world.violate(Promise::AnyCrashIsSafe, format!("the controller ended: {error}")),
            }
        });
    }
}
