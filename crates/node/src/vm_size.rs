//! The limits of this node's VM size. The plugin reports the size in its AzDriverNode, and the controller answers there.

use std::{fs, path::Path, time::Duration};

use diskmoor_api::{AzDriverNode, VmSizeLimits};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::report::Report;

/// The kubelet's call for the node's information does not wait longer for the API server.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct VmSize {
    registered: watch::Sender<Option<Registered>>,
}

/// The size, and the slot count for it that the kubelet has been given.
#[derive(Clone)]
struct Registered {
    size: String,
    /// `None` while the kubelet is about to ask again.
    slots: Option<u32>,
}

impl VmSize {
    /// The slot count to give the kubelet: the cloud's if the controller has passed it on, and else `estimate`.
    pub async fn slots(&self, report: &Report, size: &str, estimate: u32) -> u32 {
        let mut object = report.objects().borrow().clone();
        if object.is_none() {
            object = timeout(READ_TIMEOUT, report.read()).await.ok().and_then(Result::ok).flatten();
        }
        let slots = object.and_then(|it| limits_of(it, size)).map_or(estimate, |limits| limits.max_data_disk_count);
        self.registered.send_replace(Some(Registered { size: size.into(), slots: Some(slots) }));
        slots
    }

    pub fn limits(&self, report: &Report) -> Option<VmSizeLimits> {
        let object = report.objects().borrow().clone()?;
        limits_of(object, &self.registered.borrow().as_ref()?.size)
    }

    /// Keeps the size in the AzDriverNode, for ever. A kubelet asks for the slot count only when the plugin registers, so
    /// `registration_socket`, if there is one, is removed when the count turns out to differ. Its server makes it again.
    pub async fn follow(&self, report: &Report, registration_socket: Option<&Path>) {
        let (mut objects, mut registrations) = (report.objects(), self.registered.subscribe());
        loop {
            tokio::select! {
                _ = objects.changed() => {}
                _ = registrations.changed() => {}
            }
            let (object, registered) = (objects.borrow().clone(), registrations.borrow().clone());
            let Some((object, Registered { size, slots })) = object.zip(registered) else { continue };
            if object.status.as_ref().and_then(|status| status.vm_size.as_ref()) != Some(&size) {
                while let Err(error) = report.update(|status| status.vm_size = Some(size.clone())).await {
                    warn!("{error}");
                    sleep(RETRY_PAUSE).await;
                }
            }
            let stated = limits_of(object, &size).map(|limits| limits.max_data_disk_count);
            if let (Some(stated), Some(slots), Some(socket)) = (stated, slots, registration_socket)
                && stated != slots
            {
                info!("registering again, since the cloud gives size {size} {stated} slots and not {slots}");
                self.registered.send_replace(Some(Registered { size, slots: None }));
                if let Err(error) = fs::remove_file(socket) {
                    warn!("cannot remove {}: {error}; restart the plugin", socket.display());
                }
            }
        }
    }
}

fn limits_of(object: AzDriverNode, size: &str) -> Option<VmSizeLimits> {
    object.spec.vm_size_limits.filter(|limits| limits.vm_size == size)
}
