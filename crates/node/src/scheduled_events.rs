//! Reports what the cloud has announced for this VM, while the controller marks the node as protected.
//!
//! Other nodes do not ask, because asking turns Azure's notices on, and a restart of the VM then waits for its notice.

use std::time::Duration;

use diskmoor_api::{AzDriverNodeStatus, ScheduledEvent};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::{platform::Platform, report::Report};

/// The interval that Azure recommends.
const INTERVAL: Duration = Duration::from_secs(1);
/// How long events stay in the report while they cannot be read. It outlasts the longest freeze.
const KEPT_UNREAD: Duration = Duration::from_secs(120);

/// Runs for ever.
pub async fn follow(report: &Report, platform: &dyn Platform) {
    let mut objects = report.objects();
    let mut failing_since: Option<Instant> = None;
    loop {
        let (protected, stored) = objects.borrow_and_update().as_ref().map_or((false, None), |object| {
            let status = object.status.as_ref().filter(|status| status.knows_scheduled_events == Some(true));
            (object.spec.protected, status.map(|status| status.scheduled_events.clone()))
        });
        if !protected && stored.is_none() {
            // Waiting cannot fail while `report` lives.
            let _ = objects.changed().await;
            continue;
        }
        let events = match protected {
            true => read(platform, &mut failing_since, stored.clone()).await,
            false => None,
        };
        if events != stored {
            info!("the cloud's notices are now {events:?}");
            let store = |status: &mut AzDriverNodeStatus| {
                status.knows_scheduled_events = Some(events.is_some());
                status.scheduled_events = events.clone().unwrap_or_default();
            };
            if let Err(error) = report.update(store).await {
                warn!("{error}");
            }
        }
        sleep(INTERVAL).await;
    }
}

/// The events to report, or `None` if they are unknown. `stored` is what the report has.
async fn read(
    platform: &dyn Platform,
    failing_since: &mut Option<Instant>,
    stored: Option<Vec<ScheduledEvent>>,
) -> Option<Vec<ScheduledEvent>> {
    match platform.scheduled_events().await {
        Ok(events) => {
            *failing_since = None;
            Some(events)
        }
        Err(error) => {
            let since = failing_since.get_or_insert_with(|| {
                warn!("the cloud's notices of maintenance are unknown, so probes will not shorten a failover: {error}");
                Instant::now()
            });
            stored.filter(|_| since.elapsed() < KEPT_UNREAD)
        }
    }
}
