//! Which pods are evicted before the cloud stops their VM, and when a node is marked as protected.

use std::{sync::Arc, time::Duration};

use diskmoor_api::{EventType, ScheduledEvent, keys};
use k8s_openapi::api::core::v1::{Taint, Toleration};

use super::{
    detection::{plan_of, view},
    failover::writing,
};
use crate::{
    objects::{DriverNode, Meta, NodeScheduling, Pod},
    plan::{Change, Edit, Request},
    view::{NodeView, Reachability, Round},
};

/// A live node whose VM has this event in so many minutes.
fn announced(event_type: EventType, minutes: u64) -> NodeView {
    let mut view = view(0, Reachability::Answers, &[("b", "1")]);
    let not_before = Some((writing().now + Duration::from_secs(minutes * 60)).into());
    let scheduled_events = vec![ScheduledEvent { event_type, not_before }];
    view.objects.driver_node = Some(DriverNode { protected: true, scheduled_events, ..DriverNode::default() }.into());
    view.objects.liveness.heard_ago = Some(Duration::ZERO);
    Arc::make_mut(&mut view.objects.pods[0]).owner = Some("set".into());
    view
}

fn edit(view: &NodeView) -> Option<Edit> {
    plan_of(view)
        .writes
        .pop()
        .and_then(|write| if let Change::Edit(_, edit) = write.change { Some(edit) } else { None })
}

fn evicts(view: &NodeView) -> bool {
    plan_of(view).requests.iter().any(|request| matches!(request, Request::Evict(_)))
}

fn set_taints(view: &mut NodeView, taints: Vec<Taint>) {
    view.objects.node.as_mut().unwrap().scheduling = Arc::new(NodeScheduling { taints, ..NodeScheduling::default() });
}

#[test]
fn the_node_is_tainted_before_a_fresh_read_evicts_its_pod_and_untainted_when_the_event_has_gone() {
    let mut view = announced(EventType::Reboot, 15);
    let Some(Edit::NodeTaints(taints)) = edit(&view) else { panic!("no taint") };
    assert!(taints[0].key == keys::MAINTENANCE_TAINT && !evicts(&view));
    set_taints(&mut view, taints);
    assert!(evicts(&view) && !evicts(&NodeView { round: Round::default(), ..view.clone() }));

    let mut pinned = view.clone();
    Arc::make_mut(&mut pinned.objects.pods[0]).meta.created = writing().now + Duration::from_secs(1);
    assert!(!evicts(&pinned));

    let handing_back = NodeView { round: Round { handing_back: true, ..Round::default() }, ..view.clone() };
    Arc::make_mut(view.objects.driver_node.as_mut().unwrap()).scheduled_events.clear();
    for view in [view, handing_back] {
        assert_eq!((edit(&view), evicts(&view)), (Some(Edit::NodeTaints(Vec::new())), false));
    }
}

#[test]
fn nothing_is_done_for_a_freeze_a_distant_event_or_a_pod_that_would_not_run_elsewhere() {
    let with = |change: &dyn Fn(&mut NodeView)| {
        let mut view = announced(EventType::Preempt, 0);
        change(&mut view);
        edit(&view).is_some()
    };
    let tolerates_all = vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }];
    assert!(with(&|_| {}));
    let acted = [
        with(&|view| *view = announced(EventType::Freeze, 0)),
        with(&|view| *view = announced(EventType::Redeploy, 17)),
        with(&|view| Arc::make_mut(&mut view.objects.pods[0]).owner = None),
        with(&|view| {
            let sharer =
                Pod { meta: Meta::named("ns/bare", "bare".into()), owner: None, ..(*view.objects.pods[0]).clone() };
            view.objects.pods.push(sharer.into());
        }),
        with(&|view| Arc::make_mut(&mut view.objects.pods[0]).inline_disk = Some("local".into())),
        with(&|view| Arc::make_mut(&mut view.objects.pods[0]).tolerations = tolerates_all.clone()),
        with(&|view| drop(view.objects.disks[0].pvc_options.insert(keys::FAILOVER.into(), "observe".into()))),
        with(&|view| drop(Arc::make_mut(&mut view.objects.disks[0].node_infos).remove("b"))),
    ];
    assert_eq!(acted, [false; 8]);
    assert_eq!(plan_of(&announced(EventType::Redeploy, 17)).requeue_at, Some(writing().now + Duration::from_secs(60)));
}

#[test]
fn a_node_stays_protected_for_as_long_as_it_has_a_watched_disk_or_an_event_or_is_silent() {
    let mut view = announced(EventType::Freeze, 0);
    let disk = view.objects.disks.pop().unwrap();
    assert_eq!(edit(&view), None);
    Arc::make_mut(view.objects.driver_node.as_mut().unwrap()).scheduled_events.clear();
    assert_eq!(edit(&view), Some(Edit::Protected(false)));
    let heard = view.objects.liveness.silence.replace(Duration::from_secs(12));
    assert_eq!(edit(&view), None);
    view.objects.liveness.silence = heard;
    view.objects.disks.push(disk);
    assert_eq!(edit(&view), None);
}
