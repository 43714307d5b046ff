//! Keeps the report for the leader's Lease at hand, so that a renewal never waits for it.

use std::{sync::Arc, time::Duration};

use diskmoor_core::{
    names,
    report::{Access, Allowance, Report, Throttling},
};
use tokio::{sync::watch, time::sleep};

use super::{Monitor, access};
use crate::context::Context;

const REFRESH: Duration = Duration::from_secs(1);

/// The annotation's value as it now stands.
pub(crate) type Latest = watch::Receiver<String>;

pub(crate) fn start(context: &Arc<Context>, monitor: &Monitor) -> Latest {
    let mut report = introduce(context, monitor.backend());
    let (sender, latest) = watch::channel(report.clone().encode());
    let context = context.clone();
    tokio::spawn(async move {
        let refresh = async {
            while !sender.is_closed() {
                update(&context, &mut report);
                sender.send_replace(report.clone().encode());
                sleep(REFRESH).await;
            }
        };
        tokio::join!(refresh, access::keep_probing(&context));
    });
    latest
}

fn introduce(Context { settings, policy, cloud, .. }: &Context, backend: &str) -> Report {
    let jobs = [
        ("attacher", policy.jobs.attacher),
        ("provisioner", policy.jobs.provisioner),
        ("resizer", policy.jobs.resizer),
        ("snapshotter", policy.jobs.snapshotter),
    ];
    Report {
        version: env!("CARGO_PKG_VERSION").into(),
        driver: settings.driver.clone(),
        backend: backend.into(),
        namespace: settings.namespace.clone(),
        webhook: settings.webhook.is_some(),
        node_plugin: policy.can.roles,
        node_identity: cloud.uses_node_identity(),
        jobs: jobs.into_iter().filter(|(_, done)| *done).map(|(name, _)| name.into()).collect(),
        leases: names::leases(&settings.driver, policy.jobs),
        ..Report::default()
    }
}

fn update(context: &Context, report: &mut Report) {
    let (now, traffic) = (context.clock.now(), context.cloud.traffic());
    let (state, cause) = context.telemetry.access.verdict();
    let since = report.access.since.filter(|_| state == report.access.state).or(Some(now));
    report.access = Access { state, cause, since };
    let allowance = |&(name, left): &(&str, f64)| Allowance { name: name.into(), percent_left: (left * 100.0) as u8 };
    report.throttling = Throttling {
        budgets: traffic.budgets.iter().map(allowance).collect(),
        paused_until: now.checked_add(traffic.pause).ok().filter(|until| *until > now),
        waiting: traffic.waiting.try_into().unwrap_or(u32::MAX),
    };
}
