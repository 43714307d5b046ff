//! Records and AzVolumes that an operator removes together with their finalizers.

use std::time::Duration;

use diskmoor_api::keys;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    api::Kind,
    run::run_script,
    world::{Actor::Operator, Shared, World},
};

fn remove(world: &mut World, kind: Kind, name: &str) {
    world.delete(Operator, kind, name);
    world.patch(Operator, kind, name, &json!({"metadata": {"finalizers": null}}));
}

/// Cuts off the node of a Primary, removes its record and all AzVolumes, and moves its pod to the replica's node.
/// With `deletes_node`, its Node and its AzDriverNode go too.
fn assert_no_promotion_beside_the_mount(deletes_node: bool) {
    let script = async |shared: &Shared| {
        sleep(Duration::from_secs(60)).await;
        let (records, claims) = {
            let world = shared.lock();
            (world.api.all(Kind::Record), world.api.all(Kind::Claim))
        };
        let replica = records.iter().find(|it| it.text("spec.role") == "Replica").unwrap();
        let primary = records.iter().find(|it| it.disk() == replica.disk() && it.node() != replica.node()).unwrap();
        for claim in claims {
            let no_failover = json!({"metadata": {"annotations": {keys::FAILOVER: "false"}}});
            shared.lock().patch(Operator, Kind::Claim, claim.name(), &no_failover);
        }
        sleep(Duration::from_secs(30)).await;
        shared.lock().note_trouble(primary.node());
        shared.lock().kubelets.get_mut(primary.node()).unwrap().cut_off = true;
        sleep(Duration::from_secs(60)).await;
        {
            let world = &mut *shared.lock();
            if deletes_node {
                world.delete_node(primary.node());
                remove(world, Kind::Report, primary.node());
            }
            let pods = world.api.all(Kind::Pod);
            let pod = pods.iter().find(|pod| world.pvs_of(pod).any(|pv| pv.disk() == primary.disk())).unwrap();
            world.patch(Operator, Kind::Pod, pod.name(), &json!({"spec": {"nodeName": replica.node()}}));
            remove(world, Kind::Record, primary.name());
            world.api.all(Kind::Volume).iter().for_each(|volume| remove(world, Kind::Volume, volume.name()));
        }
        sleep(Duration::from_secs(60)).await;
        let replica = shared.lock().api.get(Kind::Record, replica.name()).unwrap();
        assert_eq!((replica.text("spec.role"), replica.text("status.detail.role")), ("Primary", "Replica"));
    };
    let outcome = run_script(0, true, |world| (world.candidates, world.starts_direct) = (0, true), script);
    assert!(outcome.violation.is_none(), "{}", outcome.trace);
}

#[test]
fn no_replica_is_promoted_beside_a_mount_that_only_the_report_of_a_node_that_is_not_ready_shows() {
    assert_no_promotion_beside_the_mount(false);
}

#[test]
fn no_replica_is_promoted_beside_a_mount_that_only_the_cloud_shows() {
    assert_no_promotion_beside_the_mount(true);
}
