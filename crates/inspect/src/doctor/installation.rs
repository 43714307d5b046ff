//! What several checks go by: the driver, how its controller is set up, and the Leases and workloads that concern it.

use diskmoor_core::objects::{HandbackStage, LeaderStatus};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;

use super::workload::{Flags, Program, Workload};
use crate::{
    cluster::{Cluster, Failure, Query},
    leaders::{self, Leader, live_holder},
    page::{program, shell},
    target::Target,
};

pub(super) struct Installation<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) now: Timestamp,
    /// How the controller is set up: by a running one's status, else the Deployment's flags, else the last status, else
    /// the defaults.
    pub(super) setup: LeaderStatus,
    pub(super) lease_namespace: String,
    leader: Option<Leader>,
    /// The Leases with a name in `setup`, in every namespace.
    leases: Allowed<Lease>,
    workloads: Allowed<Workload>,
    connection: Vec<String>,
}

/// The error is what the caller may not do.
type Allowed<T> = Result<Vec<T>, String>;

fn allowed<T>(result: Result<Vec<T>, Failure>) -> Result<Allowed<T>, Failure> {
    match result {
        Err(Failure::Forbidden(action)) => Ok(Err(action)),
        result => result.map(Ok),
    }
}

fn view<T>(listed: &Allowed<T>) -> Result<&[T], Failure> {
    listed.as_deref().map_err(|action| Failure::Forbidden(action.clone()))
}

impl<'a> Installation<'a> {
    pub(super) async fn prepare(
        cluster: &'a Cluster,
        target: &Target,
        connection: Vec<String>,
    ) -> anyhow::Result<Self> {
        let workloads = async {
            let mut all = cluster.gather(Query::default(), Workload::of_deployment).await?;
            all.extend(cluster.gather(Query::default(), Workload::of_daemon_set).await?);
            Ok(all)
        };
        let workloads = allowed(workloads.await)?;
        let leaders = leaders::find(cluster).await?.unwrap_or_default();
        // The checks that need Leases say so themselves.
        cluster.take_notes();
        let deployed = workloads.iter().flatten().filter_map(|workload| match &workload.program {
            Program::Controller(flags) => flags.driver(),
            _ => None,
        });
        let driver = target.choose(&leaders, &deployed.collect::<Vec<_>>())?;

        let mut installation = Self {
            now: cluster.now().await?,
            setup: Flags::default().expected_status(&driver),
            lease_namespace: String::new(),
            leader: leaders.into_iter().find(|leader| leader.serves(&driver)),
            leases: Ok(Vec::new()),
            cluster,
            workloads,
            connection,
        };
        installation.learn_setup();
        installation.note_nameless();
        let query = Query::default().except("metadata.namespace", "kube-node-lease");
        let named = |lease: Lease| installation.setup.leases.contains(lease.metadata.name.as_ref()?).then_some(lease);
        installation.leases = allowed(cluster.gather(query, named).await)?;
        installation.now = cluster.now().await?;
        Ok(installation)
    }

    fn learn_setup(&mut self) {
        let (leader, flags) = (self.leader.as_ref(), self.controller().ok().flatten().map(|(_, flags)| flags));
        let running = leader.filter(|leader| leader.holder.is_some());
        let told = flags.map(|flags| flags.get("leader-election-namespace").unwrap_or("kube-system"));
        let namespace = running.map(|it| it.namespace.as_str()).or(told).or(leader.map(|it| it.namespace.as_str()));
        let namespace = namespace.unwrap_or("kube-system").to_owned();
        // A CSI driver's jobs cannot be told from flags.
        let expected = flags.filter(|it| it.driver().is_some()).map(|flags| flags.expected_status(&self.setup.driver));
        let setup = running.and_then(|it| it.report.clone()).or(expected).or(leader.and_then(|it| it.report.clone()));
        if let Some(setup) = setup {
            self.setup = setup;
        }
        self.lease_namespace = namespace;
    }

    /// Notes the controllers with `--cloud csi` whose driver is unknown, since only their status tells it.
    fn note_nameless(&self) {
        for workload in self.workloads.iter().flatten().filter(|_| self.leader.is_none()) {
            if matches!(&workload.program, Program::Controller(flags) if flags.driver().is_none()) {
                let advice = "If that is the one you mean, it has never led, and its log says why.";
                self.cluster.note(format!("{workload} runs diskmoor beside a CSI driver. {advice}"));
            }
        }
    }

    pub(super) fn workloads(&self) -> Result<&[Workload], Failure> {
        view(&self.workloads)
    }

    pub(super) fn leases(&self) -> Result<&[Lease], Failure> {
        view(&self.leases)
    }

    pub(super) fn controller(&self) -> Result<Option<(&Workload, &Flags)>, Failure> {
        let leader = self.leader.as_ref();
        let is_its = |workload: &Workload, flags: &Flags| match (flags.driver(), leader) {
            (Some(driver), _) => driver == self.setup.driver,
            (None, Some(Leader { holder: Some(holder), .. })) => workload.has_named(holder),
            (None, _) => leader.and_then(|it| it.report.as_ref()).is_some_and(|it| it.namespace == flags.namespace()),
        };
        Ok(self.workloads()?.iter().find_map(|workload| match &workload.program {
            Program::Controller(flags) if is_its(workload, flags) => Some((workload, flags)),
            _ => None,
        }))
    }

    /// The node plugin's workloads. There is one for each kind of node that needs its own settings.
    pub(super) fn plugins(&self) -> Result<Vec<(&Workload, &Flags)>, Failure> {
        let plugins = self.workloads()?.iter().filter_map(|workload| match &workload.program {
            Program::Plugin(flags) if flags.driver() == Some(&self.setup.driver) => Some((workload, flags)),
            _ => None,
        });
        Ok(plugins.collect())
    }

    /// Where the controller looks for it.
    fn lease(&self, name: &str) -> Result<Option<&Lease>, Failure> {
        let here = |lease: &&Lease| lease.metadata.namespace.as_ref() == Some(&self.lease_namespace);
        Ok(self.leases()?.iter().filter(here).find(|lease| lease.metadata.name.as_deref() == Some(name)))
    }

    pub(super) fn own_lease(&self) -> Result<Option<&Lease>, Failure> {
        self.lease(&diskmoor_core::names::own_lease(&self.setup.driver))
    }

    pub(super) fn stage(&self) -> Result<Option<HandbackStage>, Failure> {
        Ok(self.own_lease()?.and_then(HandbackStage::of))
    }

    /// Who renews diskmoor's own Lease. It leads only once it has the others too.
    pub(super) fn candidate(&self) -> Result<Option<String>, Failure> {
        Ok(self.own_lease()?.and_then(|lease| live_holder(lease, self.now)))
    }

    /// The first Lease that the candidate lacks.
    pub(super) fn awaited(&self) -> Result<Option<&str>, Failure> {
        let candidate = self.candidate()?;
        for name in &self.setup.leases {
            if candidate.is_none() || self.lease(name)?.and_then(|lease| live_holder(lease, self.now)) != candidate {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    pub(super) fn kubectl(&self, words: &[&str]) -> String {
        shell(["kubectl"].into_iter().chain(self.connection.iter().map(String::as_str)).chain(words.iter().copied()))
    }

    pub(super) fn undo_handback(&self) -> String {
        let words = ["handback", "--undo", "--driver-name", &self.setup.driver];
        shell(program().iter().copied().chain(words).chain(self.connection.iter().map(String::as_str)))
    }
}
