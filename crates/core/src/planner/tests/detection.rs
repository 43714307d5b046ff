//! When probes bring a failover forward, and when a failover would be of no use. The tests' `--fence-after` is 20 s.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{EventType, ScheduledEvent, keys};
use serde_json::json;

use super::failover::{node_view, plan, writes, writing};
use crate::{
    objects::{DriverNode, Kind, NodeScheduling},
    plan::Plan,
    testing::{
        cluster::{self, HOST},
        config,
    },
    view::{NodeCounts, NodeInfo, NodeView, OutageStats, Reachability, Round},
};

fn unanswered(seconds: u64) -> Reachability {
    Reachability::Unanswered(Duration::from_secs(seconds))
}

/// Node a, in zone 1, after this silence. `others` are the names and zones of the nodes that could take its pod.
pub(super) fn view(silence: u64, reachability: Reachability, others: &[(&str, &str)]) -> NodeView {
    let mut view = node_view(&writing(), silence, None);
    view.objects.liveness.reachability = reachability;
    view.objects.driver_node = Some(DriverNode { knows_scheduled_events: true, ..DriverNode::default() }.into());
    let info = |&(name, zone): &(&str, &str)| {
        let labels = [("hostname".into(), name.into())].into();
        let scheduling = Arc::new(NodeScheduling { ready: true, labels, ..NodeScheduling::default() });
        (name.into(), Arc::new(NodeInfo { scheduling, zone: zone.into(), registered: true, ..NodeInfo::default() }))
    };
    view.objects.disks[0].node_infos = Arc::new([("a", "1")].iter().chain(others).map(info).collect());
    view
}

pub(super) fn plan_of(view: &NodeView) -> Plan {
    plan(view, &config(), writing().now)
}

/// "fenced", or else the reason of the pod's event.
fn outcome(view: &NodeView) -> String {
    let plan = plan_of(view);
    let reason = plan.events.iter().find(|it| it.kind == Kind::Pod).map(|it| it.event.reason.to_string());
    if writes(&plan, Kind::Node) { "fenced".into() } else { reason.unwrap_or_default() }
}

#[test]
fn unanswered_probes_end_the_wait_only_together_with_a_silent_lease() {
    let at = |silence, reachability| outcome(&view(silence, reachability, &[("b", "1")]));
    assert_eq!([at(12, unanswered(12)), at(11, unanswered(30)), at(19, unanswered(11))], ["fenced", "", ""]);
    assert_eq!(
        [at(19, Reachability::Unknown), at(19, Reachability::Answers), at(20, Reachability::Answers)],
        ["", "", "fenced"]
    );
    let waiting = plan_of(&view(12, unanswered(10), &[]));
    assert_eq!(waiting.requeue_at, Some(writing().now + Duration::from_secs(2)));
}

#[test]
fn an_announced_freeze_leaves_only_the_whole_wait_and_an_announced_reboot_does_not() {
    let at = |silence, event_type| {
        let (mut view, scheduled_events) =
            (view(silence, unanswered(silence), &[]), vec![ScheduledEvent { event_type, not_before: None }]);
        Arc::make_mut(view.objects.driver_node.as_mut().unwrap()).scheduled_events = scheduled_events;
        outcome(&view)
    };
    assert_eq!(
        [at(19, EventType::Freeze), at(20, EventType::Freeze), at(12, EventType::Reboot)],
        ["", "fenced", "fenced"]
    );
}

#[test]
fn probes_do_not_count_for_a_node_whose_plugin_cannot_rule_a_freeze_out() {
    let mut view = view(19, unanswered(19), &[]);
    view.objects.driver_node = Some(DriverNode::default().into());
    assert_eq!(outcome(&view), "");
}

#[test]
fn observe_writes_nothing_and_says_when_true_would_have_fenced() {
    let at = |silence, reachability, late| {
        let mut view = view(silence, reachability, &[]);
        view.objects.disks[0].pvc_options.insert(keys::FAILOVER.into(), " Observe".into());
        view.objects.liveness.outage_stats.others = NodeCounts { nodes: 4, late, suspect: late };
        assert_eq!(plan_of(&view).writes, []);
        outcome(&view)
    };
    assert_eq!([at(12, unanswered(12), 1), at(20, Reachability::Unknown, 1)], ["FailoverObserved"; 2]);
    assert_eq!([at(19, Reachability::Unknown, 1), at(20, unanswered(20), 4)], [""; 2]);
}

#[test]
fn before_the_whole_wait_an_event_needs_a_fresh_read_and_a_mass_outage_has_none() {
    let mut observed = view(12, unanswered(12), &[]);
    observed.objects.disks[0].pvc_options.insert(keys::FAILOVER.into(), "observe".into());
    observed.round = Round::default();
    assert!(outcome(&observed).is_empty() && plan_of(&observed).api_read().is_some());

    let in_mass_outage = |silence| {
        let mut view = view(silence, unanswered(silence), &[]);
        view.objects.liveness.outage_stats.others = NodeCounts { nodes: 4, late: 4, suspect: 4 };
        outcome(&view)
    };
    assert_eq!([19, 20].map(in_mass_outage), ["", "FailoverSuspended"]);
}

#[test]
fn a_pod_on_a_node_that_answers_is_fenced_only_if_another_node_could_run_it() {
    assert_eq!(outcome(&view(20, Reachability::Answers, &[])), "FailoverBlocked");
    assert_eq!([11, 12].map(|lost| outcome(&view(20, unanswered(lost), &[]))), ["FailoverBlocked", "fenced"]);

    let with = |kind, peers_on: &[&str]| {
        let (mut view, mut nodes) = (view(20, Reachability::Answers, &[]), cluster::nodes(&["a", "b", "c"]));
        let mut pod = cluster::run(&mut nodes, "data", "a", &cluster::term(kind, "peer", HOST));
        pod.meta = view.objects.pods[0].meta.clone();
        peers_on.iter().for_each(|node| drop(cluster::run(&mut nodes, &format!("peer-{node}"), node, &json!({}))));
        cluster::node(&mut nodes, "c").registered = kind == "podAntiAffinity";
        (view.objects.pods, view.objects.disks[0].node_infos) = (vec![pod.into()], nodes);
        outcome(&view)
    };
    assert_eq!([with("podAntiAffinity", &["b"]), with("podAntiAffinity", &["b", "c"])], ["fenced", "FailoverBlocked"]);
    // The pod that it has to be beside may be failed over with it.
    assert_eq!([with("podAffinity", &["a"]), with("podAffinity", &["c"])], ["fenced", "FailoverBlocked"]);
}

#[test]
fn half_of_the_nodes_are_failed_over_if_they_are_one_whole_zone_and_probes_confirm_it() {
    let counts = |nodes, silent| NodeCounts { nodes, late: silent, suspect: silent };
    let with = |change: &dyn Fn(&mut NodeView)| {
        let mut view = view(20, unanswered(20), &[("b", "1"), ("c", "2")]);
        view.objects.liveness.outage_stats =
            OutageStats { zone: counts(3, 3), others: counts(3, 0), ..OutageStats::default() };
        view.objects.liveness.since_mass_outage = Some(Duration::ZERO);
        change(&mut view);
        outcome(&view)
    };
    assert_eq!(with(&|_| {}), "fenced");
    let suspended = [
        with(&|view| view.objects.liveness.reachability = Reachability::Unknown),
        with(&|view| view.objects.liveness.outage_stats.zone_answers = true),
        with(&|view| view.objects.liveness.outage_stats.zone = counts(4, 3)),
        with(&|view| view.objects.liveness.outage_stats.others = counts(3, 2)),
        with(&|view| view.objects.liveness.since_wider_outage = Some(Duration::from_secs(19))),
    ];
    assert_eq!(suspended, ["FailoverSuspended"; 5]);
    let never_probed = |is_confirmed| {
        with(&|view| {
            let liveness = &mut view.objects.liveness;
            (liveness.reachability, liveness.silence) = (Reachability::Unknown, Some(Duration::from_secs(35)));
            liveness.outage_stats.zone_is_unreachable = is_confirmed;
        })
    };
    assert_eq!([never_probed(true), never_probed(false)], ["fenced", "FailoverSuspended"]);
    assert_eq!(with(&|view| drop(Arc::make_mut(&mut view.objects.disks[0].node_infos).remove("c"))), "FailoverBlocked");
}
