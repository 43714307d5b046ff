//! The plugin's reports of Scheduled Events, which it reads from the emulator's instance metadata.

use std::time::Duration;

use diskmoor_emulator::{Emulator, EventType, Options, VmSpec};
use kube::api::Patch;
use serde_json::json;

use super::rig::{NODE, PluginRig, until};

#[tokio::test]
async fn a_protected_node_reports_its_own_vms_events_until_they_end() {
    let options = Options { metadata_address: Some("127.0.0.1:0".parse().unwrap()), ..Options::default() };
    let azure = Emulator::start(options).await.unwrap();
    let [own, neighbour] = [0, 1].map(|instance| azure.add_vm(VmSpec::uniform("pool", instance)));
    azure.schedule_event(&neighbour, EventType::Reboot, Duration::ZERO).unwrap();
    azure.schedule_event(&own, EventType::Freeze, Duration::from_secs(900)).unwrap();
    let mut rig = PluginRig::start().await;
    rig.metadata_endpoint = azure.metadata_url(&own.computer_name).unwrap();
    rig.restart().await;

    let protect = async |protected: bool| {
        let patch = Patch::Merge(json!({"spec": {"protected": protected}}));
        until("the AzDriverNode", async || rig.reports.patch(NODE, &Default::default(), &patch).await).await;
    };
    let reports = async |expected: &[&str]| {
        let probe = async || {
            let events = rig.report().await.scheduled_events;
            let shown =
                Vec::from_iter(events.iter().map(|it| format!("{:?} {}", it.event_type, it.not_before.is_some())));
            if shown == expected { Ok(()) } else { Err(shown) }
        };
        until("the events", probe).await;
    };
    protect(true).await;
    reports(&["Freeze true"]).await;
    azure.end_events(&own);
    azure.schedule_event(&own, EventType::Preempt, Duration::ZERO).unwrap();
    reports(&["Preempt false"]).await;
    assert_eq!(rig.report().await.knows_scheduled_events, Some(true));
    protect(false).await;
    reports(&[]).await;
    assert_eq!(rig.report().await.knows_scheduled_events, Some(false));
}
