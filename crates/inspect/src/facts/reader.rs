//! Reads objects into [`Facts`], several requests at a time, and keeps track of what could not be read.

use std::{cell::RefCell, collections::BTreeSet};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{core::v1::Pod, storage::v1::CSIDriver};

use super::Facts;
use crate::{
    cluster::{Cluster, Failure, Kind, Query},
    finding, leaders,
};

const AT_ONCE: usize = 8;

pub(super) struct Reader<'a> {
    pub(super) cluster: &'a Cluster,
    /// What has been read so far. It is never borrowed across an await.
    pub(super) facts: RefCell<Facts>,
}

impl<'a> Reader<'a> {
    /// Begins by reading the controllers, on which it depends how the rest is indexed.
    pub(super) async fn start(cluster: &'a Cluster) -> Result<Self, Failure> {
        let is_direct = |it: CSIDriver| it.metadata.name.filter(|_| it.spec.attach_required == Some(false));
        // Records show a direct use too, so this only sharpens the words.
        let direct = async { Ok(cluster.gather(Query::default(), is_direct).await.into_iter().flatten().collect()) };
        let (now, leaders, direct) = futures::try_join!(cluster.now(), leaders::find(cluster), direct)?;
        let unseen = leaders.is_none().then(|| format!("{:?}", finding::Kind::Lease)).into_iter().collect();
        let facts = Facts { now, leaders: leaders.unwrap_or_default(), direct, unseen, ..Facts::default() };
        Ok(Self { cluster, facts: facts.into() })
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&Facts) -> T) -> T {
        look(&self.facts.borrow())
    }

    /// Returns whether all of it could be read.
    pub(super) async fn list<K: Kind>(&self, query: Query, add: impl Fn(&mut Facts, K)) -> Result<bool, Failure> {
        let listed = self.ingest_list(query, &add).await;
        self.settle::<K, _>(listed).map(|whole| whole == Some(true))
    }

    /// Lists a kind in every namespace, or else in those of `fallback`.
    pub(super) async fn list_widely<K: Kind>(
        &self,
        query: Query,
        fallback: impl IntoIterator<Item = String>,
        add: impl Fn(&mut Facts, K),
    ) -> Result<(), Failure> {
        match self.ingest_list(query.clone(), &add).await {
            Err(Failure::Forbidden(action)) if query.is_cluster_wide() => {
                for namespace in fallback {
                    if self.list(query.clone().narrowed(&namespace), &add).await? {
                        self.cluster.note(format!("You may not {action} everywhere, so only {namespace} was read."));
                    }
                }
                Ok(())
            }
            listed => self.settle::<K, _>(listed).map(drop),
        }
    }

    /// Each of `keys` is a name, or `namespace/name`.
    pub(super) async fn get<K: Kind>(
        &self,
        keys: impl IntoIterator<Item = String>,
        add: impl Fn(&mut Facts, K),
    ) -> Result<(), Failure> {
        each(keys, async |key| {
            let (namespace, name) = key.split_once('/').map_or((None, &*key), |(first, name)| (Some(first), name));
            let object = self.cluster.get::<K>(namespace, name).await;
            if let Some(object) = self.settle::<K, _>(object)?.flatten() {
                add(&mut self.facts.borrow_mut(), object);
            }
            Ok(())
        })
        .await
    }

    /// Finds the pods that use the claims already read, in the namespaces where that matters and in `also`.
    pub(super) async fn find_users(&self, also: Vec<String>) -> Result<(), Failure> {
        let mut namespaces = self.look(Facts::contested);
        namespaces.extend(also);
        each(namespaces, async |namespace| {
            if self.list::<Pod>(Query::within(&namespace), Facts::add_pod).await? {
                self.facts.borrow_mut().searched.insert(namespace);
            }
            Ok(())
        })
        .await
    }

    /// Reads the VolumeSnapshots that the pending claims are restored from, and the contents of all that are known.
    pub(super) async fn find_snapshots(&self) -> Result<(), Failure> {
        let sources = self.look(|facts| {
            let pending = facts.claims.values().filter(|claim| claim.is_pending());
            BTreeSet::from_iter(pending.filter_map(|claim| claim.snapshot.clone()))
        });
        self.get(sources, Facts::add_snapshot).await?;
        let contents =
            self.look(|facts| BTreeSet::from_iter(facts.snapshots.values().filter_map(|it| it.content.clone())));
        self.get(contents, Facts::add_snapshot_content).await
    }

    /// Reads which disks have been fenced, if the scheduler refuses a pod. A failover leaves no other trace on a new pod.
    pub(super) async fn find_fenced_disks(&self) -> Result<(), Failure> {
        let is_needed = self.look(|facts| {
            facts.pods.values().any(|pod| pod.unschedulable.is_some() && !facts.disks_of(pod).is_empty())
        });
        if is_needed {
            self.list_widely(Query::default(), self.look(Facts::record_namespaces), Facts::add_driver_node).await?;
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Facts {
        let mut facts = self.facts.into_inner();
        facts.pass_on_options();
        facts
    }

    async fn ingest_list<K: Kind>(&self, query: Query, add: &impl Fn(&mut Facts, K)) -> Result<bool, Failure> {
        let whole = self.cluster.visit(query, |object| add(&mut self.facts.borrow_mut(), object)).await?;
        if !whole {
            self.miss::<K>();
        }
        Ok(whole)
    }

    fn miss<K: Kind>(&self) {
        // The controllers' Leases are another matter than the nodes'.
        if K::kind(&()) != "Lease" {
            self.facts.borrow_mut().unseen.insert(K::kind(&()).into());
        }
    }

    fn settle<K: Kind, T>(&self, result: Result<T, Failure>) -> Result<Option<T>, Failure> {
        match &result {
            Err(Failure::NotFound(_)) => self.cluster.note("diskmoor's CRDs are not installed in this cluster.".into()),
            Err(_) => self.miss::<K>(),
            Ok(_) => {}
        }
        self.cluster.optional(result)
    }
}

pub(super) async fn each<T>(
    items: impl IntoIterator<Item = T>,
    work: impl AsyncFn(T) -> Result<(), Failure>,
) -> Result<(), Failure> {
    stream::iter(items).map(|item| work(item)).buffer_unordered(AT_ONCE).try_collect().await
}
