//! Cloud work. Each operation and read runs in a task of its own, and reports to its key's state, which brings a reconcile.
//!
//! The executor makes no choice about what to do, and writes no Kubernetes object but events.

mod adoption;
mod bursts;
mod deadline;
mod deleted_disks;
mod disk;
mod observe;
mod power;
mod publish;
mod snapshot;
mod vm_queue;
mod vm_reads;

use std::{sync::Arc, time::Duration};

use diskmoor_cloud::{Cloud, Secrets};
use diskmoor_core::{ops::Operation, state::Input, view::Key};
use diskmoor_types::{Capabilities, CloudError, SecretRef, Uid};
use tokio::sync::Semaphore;
use tracing::{Instrument, Span};

use self::{bursts::Bursts, publish::PublishPermits, vm_queue::VmQueues, vm_reads::VmReads};
use crate::{api_server::secrets, clock::Clock, cluster::Cluster};

pub(crate) use self::{deadline::Deadline, snapshot::SNAPSHOT_PRIORITY};

pub(crate) struct Executor {
    pub(crate) cloud: Arc<dyn Cloud>,
    pub(crate) deadline: Deadline,
    capabilities: Capabilities,
    cluster: Arc<Cluster>,
    clock: Clock,
    vm_queues: VmQueues,
    vm_reads: VmReads,
    primary_bursts: Arc<Bursts>,
    background_bursts: Arc<Bursts>,
    publish_permits: PublishPermits,
    snapshot_permits: Semaphore,
    adoption_permits: Semaphore,
}

impl Executor {
    pub(crate) fn new(cloud: Arc<dyn Cloud>, cloud_timeout: Duration, cluster: Arc<Cluster>, clock: Clock) -> Self {
        Self {
            deadline: Deadline(cloud_timeout),
            capabilities: cloud.capabilities(),
            vm_queues: VmQueues::default(),
            vm_reads: VmReads::new(cloud.clone()),
            primary_bursts: Arc::default(),
            background_bursts: Arc::default(),
            publish_permits: PublishPermits::default(),
            snapshot_permits: Semaphore::new(snapshot::OPEN_CALLS),
            adoption_permits: Semaphore::new(adoption::OPEN_READS),
            cloud,
            cluster,
            clock,
        }
    }

    /// Starts `operation`, whose intent has just been stored in the object with this uid.
    pub(crate) fn start(self: &Arc<Self>, key: &Key, uid: &Uid, operation: Operation) {
        self.cluster.states.note(key, Input::started(uid, &operation));
        match operation {
            Operation::Attachment(op) if self.capabilities.attaches_by_publish() => {
                self.start_publish(uid.clone(), *op)
            }
            Operation::Attachment(op) => self.submit_to_vm(uid.clone(), *op),
            Operation::Disk(op) => self.start_disk_op(key, uid.clone(), *op),
            Operation::Snapshot(op) => self.start_snapshot_op(key, uid.clone(), *op),
        }
    }

    /// Drops the reads of VMs that are too old to be shared.
    pub(crate) fn forget_old_reads(&self) {
        self.vm_reads.forget_old();
    }

    /// Runs `work` in a task of its own, and hands its result to the state of `key`.
    fn spawn<F>(self: &Arc<Self>, key: Key, span: Span, work: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = Input> + Send + 'static,
    {
        let (states, work) = (self.cluster.states.clone(), work(self.clone()));
        tokio::spawn(async move { states.send(key, work.await) }.instrument(span));
    }

    /// The contents of the Secret that a call needs, if the back end takes any.
    async fn secrets(&self, reference: Option<&SecretRef>) -> Result<Secrets, CloudError> {
        secrets::read(&self.cluster.client, reference.filter(|_| self.capabilities.secrets)).await
    }
}
