use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use crate::{
    config::{DEFAULT_FENCE_AFTER, FailoverConfig, FenceMethod},
    view::{Heartbeats, Member},
};

const NODES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// Six kubelets that renew every 10 s, and a controller that reads one Lease a second.
struct Cluster {
    heartbeats: Heartbeats,
    second: i64,
    /// What the API server has.
    leases: BTreeMap<&'static str, Timestamp>,
    /// How many seconds fast the clock of node a is.
    skew: i64,
    silent: Vec<&'static str>,
    fenced: Vec<&'static str>,
    watch_works: bool,
    server_answers: bool,
}

fn controller() -> Heartbeats {
    let (fence_after, method) = (DEFAULT_FENCE_AFTER, FenceMethod::Detach);
    Heartbeats::new(FailoverConfig { fence_after, method, at_once: 3, own_node: None, probe_port: None })
}

impl Cluster {
    fn with_skew(skew: i64) -> Self {
        let (leases, silent, fenced) = Default::default();
        let heartbeats = controller();
        let mut cluster =
            Self { heartbeats, second: 0, leases, skew, silent, fenced, watch_works: true, server_answers: true };
        cluster.run(30);
        cluster
    }

    fn now(&self) -> Duration {
        Duration::from_secs(self.second.unsigned_abs())
    }

    fn run(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.second += 1;
            let now = self.now();
            let due = NODES.into_iter().zip(0..).filter(|(_, phase)| self.second % 10 == *phase);
            for (node, _) in due.filter(|(node, _)| !self.silent.contains(node)) {
                let time = 1_800_000_000 + self.second + if node == "a" { self.skew } else { 0 };
                self.leases.insert(node, Timestamp::from_second(time).unwrap());
            }
            for (node, time) in self.leases.iter().filter(|_| self.watch_works) {
                self.heartbeats.note_lease(node, *time, now);
            }
            if self.server_answers {
                let node = self.heartbeats.lease_to_read(now).unwrap_or("none").to_owned();
                self.heartbeats.note_read(&node, self.leases.get(node.as_str()).copied(), now);
            }
        }
    }

    fn silence(&self, node: &str) -> u64 {
        self.heartbeats.silence(node, self.now()).unwrap().as_secs()
    }

    fn is_in_mass_outage(&self, node: &str) -> bool {
        self.heartbeats.outage_stats(node, self.members().into_iter(), self.now()).is_mass_outage()
    }

    /// Nodes a to c are in one zone, and the others in a second.
    fn members(&self) -> [Member<'static>; 6] {
        NODES.map(|name| Member {
            name,
            zone: if name <= "c" { "1" } else { "2" },
            fenced: self.fenced.contains(&name),
        })
    }
}

#[test]
fn nodes_that_fall_silent_together_are_a_mass_outage_whatever_their_clocks_say() {
    for skew in [0, 180, -180, 86_400] {
        let mut cluster = Cluster::with_skew(skew);
        cluster.silent = NODES.into();
        cluster.run(600);
        assert!(NODES.iter().all(|node| cluster.is_in_mass_outage(node)), "{skew}");
    }
}

#[test]
fn nodes_that_fell_silent_minutes_earlier_do_not_count_whatever_their_clocks_say() {
    for (skew, apart, together) in [(0, 100, true), (180, 100, true), (0, 140, false), (-180, 140, false)] {
        let mut cluster = Cluster::with_skew(skew);
        cluster.silent = vec!["b", "c"];
        cluster.run(apart);
        cluster.silent.push("a");
        cluster.run(40);
        assert_eq!(cluster.is_in_mass_outage("a"), together, "{skew}, {apart}");
    }
}

#[test]
fn a_new_controller_counts_the_nodes_that_it_finds_silent_together_unless_it_finds_them_fenced() {
    let mut cluster = Cluster::with_skew(180);
    cluster.silent = vec!["a", "b", "c"];
    cluster.run(600);
    cluster.heartbeats = controller();
    cluster.run(40);
    assert!(cluster.is_in_mass_outage("a"));
    // A detach that overrides a use gives the taint too, in the middle of an outage.
    cluster.heartbeats.suspects(cluster.members().into_iter(), cluster.now());
    cluster.fenced = vec!["b", "c"];
    assert!(cluster.is_in_mass_outage("a"));

    cluster.heartbeats = controller();
    cluster.run(40);
    cluster.heartbeats.suspects(cluster.members().into_iter(), cluster.now());
    assert!(!cluster.is_in_mass_outage("a"));
    cluster.fenced = vec!["a"];
    assert!(cluster.is_in_mass_outage("a"));
}

#[test]
fn a_renewal_that_arrives_after_a_long_gap_does_not_set_its_node_apart() {
    let mut cluster = Cluster::with_skew(0);
    (cluster.silent, cluster.watch_works, cluster.server_answers) = (NODES[1..].into(), false, false);
    cluster.run(10);
    cluster.silent = NODES.into();
    cluster.run(600);
    (cluster.watch_works, cluster.server_answers) = (true, true);
    cluster.run(40);
    assert!(cluster.silence("a") >= 35 && cluster.is_in_mass_outage("a"));
}

#[test]
fn nobody_is_silent_while_the_server_or_the_watch_is_out_and_then_each_gets_the_whole_time() {
    for server_answers in [false, true] {
        let mut cluster = Cluster::with_skew(0);
        cluster.silent = vec!["a", "b"];
        cluster.run(20);
        (cluster.watch_works, cluster.server_answers) = (false, server_answers);
        cluster.run(6);
        for _ in 0..60 {
            cluster.run(1);
            assert_eq!(NODES.map(|node| cluster.silence(node)), [0; 6]);
        }
        (cluster.watch_works, cluster.server_answers) = (true, true);
        cluster.run(20);
        assert!((19..=20).contains(&cluster.silence("a")) && cluster.silence("c") <= 10);
    }
}

#[test]
fn a_node_that_is_made_again_gets_the_whole_time() {
    let mut cluster = Cluster::with_skew(0);
    cluster.silent = vec!["a"];
    cluster.run(60);
    cluster.heartbeats.note_new_node("a", cluster.now());
    cluster.run(5);
    assert_eq!(cluster.silence("a"), 5);
}

#[test]
fn a_zone_is_lost_while_all_of_it_is_silent_and_none_of_it_answers_and_that_is_no_wider_outage() {
    let mut cluster = Cluster::with_skew(0);
    let mut after = |silent: &[&'static str], answering: Option<&str>| {
        cluster.silent = silent.into();
        cluster.run(25);
        let (members, now) = (cluster.members(), cluster.now());
        if let Some(node) = answering {
            cluster.heartbeats.note_probe(node, true, now);
        }
        cluster.heartbeats.suspects(members.into_iter(), now);
        let stats = cluster.heartbeats.outage_stats("a", members.into_iter(), now);
        (stats.is_zone_lost(), cluster.heartbeats.since_wider_outage(now).is_some())
    };
    assert_eq!(after(&["a", "b"], None), (false, false));
    assert_eq!(after(&["a", "b", "c"], Some("b")), (false, false));
    assert_eq!(after(&["a", "b", "c"], Some("d")), (true, false));
    assert_eq!(after(&["a", "b", "c", "d", "e"], None), (false, true));
}

#[test]
fn a_silent_node_without_the_plugin_neither_widens_an_outage_nor_ends_one() {
    for (silent, delay, is_wider) in [(&NODES[..3], 10, false), (&NODES[..], 130, true)] {
        let mut cluster = Cluster::with_skew(0);
        cluster.silent = silent.into();
        cluster.run(delay);
        cluster.heartbeats.note_lease("windows", Timestamp::UNIX_EPOCH, cluster.now());
        cluster.run(25);
        let (members, now) = (cluster.members(), cluster.now());
        assert!(cluster.heartbeats.suspects(members.into_iter(), now).contains("windows"));
        assert_eq!(cluster.heartbeats.since_mass_outage(now), Some(Duration::ZERO));
        assert_eq!(cluster.heartbeats.since_wider_outage(now) == Some(Duration::ZERO), is_wider);
    }
}
