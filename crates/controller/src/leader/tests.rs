//! Candidates in paused time, against an API server that has only Leases.

use std::{collections::BTreeMap, convert::Infallible};

use diskmoor_api::keys;
use hyper::{Method, Request, Response};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::JoinHandle;

use super::*;
use crate::{clock::Clock, settings::ElectionSettings};

const TERM: Duration = ElectionSettings::DEFAULT_LEASE_DURATION;
const ATTACHERS: &str = "external-attacher-leader-a-b";
const ALL_JOBS: Sidecars = Sidecars { attacher: true, provisioner: true, resizer: true, snapshotter: true };
const STEP: Duration = Duration::from_millis(10);

#[derive(Clone, Default)]
struct ApiServer(Arc<Mutex<Leases>>);

#[derive(Default)]
struct Leases {
    stored: BTreeMap<String, Lease>,
    writes: u32,
    outage: Option<(Outage, Instant)>,
    latency: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Outage {
    Refuses,
    Hangs,
}

struct Candidate {
    authority: Authority,
    task: JoinHandle<Result<(), LeadershipError>>,
}

impl ApiServer {
    async fn answer(self, request: Request<Body>) -> Result<Response<Body>, Infallible> {
        let outage = self.0.lock().outage.filter(|(_, end)| Instant::now() < *end);
        let (head, body) = request.into_parts();
        let sent = serde_json::from_slice::<Lease>(&body.collect_bytes().await.unwrap());
        if let Some((Outage::Hangs, end)) = outage {
            sleep_until(end).await;
        }
        let latency = self.0.lock().latency;
        sleep(latency.max(STEP)).await;
        let mut leases = self.0.lock();
        let result = match (outage, head.method) {
            (Some((Outage::Refuses, _)), _) => Err((503, "ServiceUnavailable")),
            (_, Method::GET) => {
                leases.stored.get(head.uri.path().rsplit('/').next().unwrap()).cloned().ok_or((404, "NotFound"))
            }
            _ => leases.compare_and_swap(sent.unwrap()),
        };
        let (code, body) = match result {
            Ok(lease) => (200, json!(lease)),
            Err((code, reason)) => (code, json!({"status": "Failure", "code": code, "reason": reason})),
        };
        Ok(Response::builder().status(code).body(body.to_string().into_bytes().into()).unwrap())
    }

    /// A candidate whose own Lease has this term.
    fn election(&self, identity: &str, duration: Duration) -> Election {
        let server = self.clone();
        let client = Client::new(tower::service_fn(move |request| server.clone().answer(request)), "default");
        let (clock, relist, identity) = (Clock::default(), Arc::default(), identity.into());
        Election {
            config: ElectionConfig { clock, relist, identity, duration, predecessor: None, idle: false },
            locks: locks(&client, "leases", "a.b", "records", ALL_JOBS),
            sidecars: SidecarLeases::new(Vec::new(), "a.b"),
            last_outage: None,
        }
    }

    fn start(&self, identity: &str, duration: Duration) -> Candidate {
        let mut election = self.election(identity, duration);
        let authority = Authority::default();
        let held = authority.clone();
        let task = tokio::spawn(async move {
            election.win(&held, |_| {}).await;
            loop {
                election.hold(&held).await?;
                election.regain(&held).await?;
            }
        });
        Candidate { authority, task }
    }

    /// A leader whose own Lease has this term, and a standby with the default one.
    async fn leader_and_standby(&self, duration: Duration) -> (Candidate, Candidate) {
        let leader = self.start("leader", duration);
        leader.time_to_lead().await;
        let standby = self.start("standby", TERM);
        sleep(TERM).await;
        (leader, standby)
    }

    fn attachers_lease(&self) -> LeaseSpec {
        self.0.lock().stored[ATTACHERS].spec.clone().unwrap()
    }

    fn fail(&self, outage: Outage, length: Duration) {
        self.0.lock().outage = Some((outage, Instant::now() + length));
    }
}

impl Leases {
    fn compare_and_swap(&mut self, mut lease: Lease) -> Result<Lease, (u16, &'static str)> {
        let name = lease.metadata.name.clone().unwrap();
        if self.stored.get(&name).and_then(|it| it.metadata.resource_version.clone()) != lease.metadata.resource_version
        {
            return Err((409, "Conflict"));
        }
        self.writes += 1;
        lease.metadata.resource_version = Some(self.writes.to_string());
        self.stored.insert(name, lease.clone());
        Ok(lease)
    }
}

impl Candidate {
    async fn time_to_lead(&self) -> Duration {
        let began = Instant::now();
        while !self.authority.is_held() {
            assert!(began.elapsed() < TERM * 10, "the candidate never led");
            sleep(STEP).await;
        }
        began.elapsed()
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_waits_out_the_term_that_a_dead_leader_gave_our_own_lease_and_no_other() {
    for seconds in [6, 15] {
        let (server, term) = (ApiServer::default(), Duration::from_secs(seconds));
        let (leader, standby) = server.leader_and_standby(term).await;
        leader.task.abort();
        let waited = standby.time_to_lead().await;
        assert!((term * 13 / 15..term + STANDBY_POLL * 2).contains(&waited), "{waited:?} for a term of {term:?}");
        assert!(!leader.authority.is_held());
        let lease = server.attachers_lease();
        assert_eq!((lease.holder_identity.as_deref(), lease.lease_duration_seconds), (Some("standby"), Some(15)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_upstream_has_taken_from_a_dead_leader_is_waited_out() {
    let server = ApiServer::default();
    let (leader, standby) = server.leader_and_standby(TERM).await;
    leader.task.abort();
    let mut lease = server.0.lock().stored[ATTACHERS].clone();
    lease.spec.as_mut().unwrap().holder_identity = Some("upstream".into());
    server.0.lock().compare_and_swap(lease).unwrap();
    assert!(standby.time_to_lead().await >= Duration::from_secs(15));
}

#[tokio::test(start_paused = true)]
async fn authority_outlasts_an_outage_of_three_seconds_whenever_it_begins() {
    for (outage, tenths) in [Outage::Refuses, Outage::Hangs].into_iter().flat_map(|it| (0..8).map(move |n| (it, n))) {
        let server = ApiServer::default();
        let leader = server.start("leader", TERM);
        leader.time_to_lead().await;
        sleep(Duration::from_millis(100) * tenths).await;
        server.fail(outage, Duration::from_secs(3));
        for _ in 0..500 {
            sleep(STEP).await;
            assert!(leader.authority.is_held(), "{outage:?} after {tenths} tenths of a second");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn after_an_outage_longer_than_the_term_the_same_leader_goes_on() {
    for (outage, tenths) in [Outage::Refuses, Outage::Hangs].into_iter().flat_map(|it| (0..4).map(move |n| (it, n))) {
        let server = ApiServer::default();
        let (leader, standby) = server.leader_and_standby(TERM).await;
        server.fail(outage, TERM * 2 + Duration::from_millis(100) * tenths);
        sleep(TERM).await;
        assert!(!leader.authority.is_held());
        sleep(TERM * 2).await;
        assert!(leader.authority.is_held() && !standby.authority.is_held(), "{outage:?}, {tenths} tenths longer");
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_takes_over_and_keeps_its_authority_where_each_call_takes_most_of_a_second() {
    let server = ApiServer::default();
    let (leader, standby) = server.leader_and_standby(TERM).await;
    server.0.lock().latency = Duration::from_millis(900);
    leader.task.abort();
    standby.time_to_lead().await;
    for _ in 0..1000 {
        sleep(STEP).await;
        assert!(standby.authority.is_held());
    }
}

#[tokio::test(start_paused = true)]
async fn a_stopping_leader_frees_every_lease_where_each_call_takes_half_a_second() {
    let server = ApiServer::default();
    let mut election = server.election("leader", TERM);
    election.win(&Authority::default(), |_| {}).await;
    server.0.lock().latency = Duration::from_millis(500);
    election.resign().await;
    let holders = Vec::from_iter(server.0.lock().stored.values().map(|it| it.spec.clone().unwrap().holder_identity));
    assert_eq!(holders, vec![None; election.locks.len()]);
}

#[test]
fn the_leases_are_our_own_and_those_of_the_jobs_that_we_do() {
    let upstream = [
        "external-attacher-leader-disk-csi-azure-com",
        "disk-csi-azure-com",
        "external-resizer-disk-csi-azure-com",
        "external-snapshotter-leader-disk-csi-azure-com",
        "csi-azuredisk-controller",
    ];
    assert_eq!(names::leases(keys::AZURE_DRIVER, ALL_JOBS)[1..], upstream);
    let resizer = Sidecars { resizer: true, ..Sidecars::default() };
    assert_eq!(names::leases("a.b", resizer), ["diskmoor-a-b", "external-resizer-a-b"]);
    assert_eq!(names::leases("a.b", Sidecars::default()), ["diskmoor-a-b"]);
}
