//! Finds the object that the command line names, by any of kubectl's spellings.

use anyhow::{Context, bail, ensure};
use diskmoor_types::is_object_name;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};

use crate::{
    cluster::{self, Cluster, Failure, Query},
    facts::trace::Start,
    finding::{Kind, Object},
    scope::Scope,
};

/// How the name of an object begins, for completion.
pub const KINDS: [&str; 4] = ["pod/", "pvc/", "pv/", "node/"];
const FORMS: &str = "write pod/NAME, pvc/NAME, pv/NAME or node/NAME";

pub(super) fn parse<'a>(first: &'a str, second: Option<&'a str>) -> anyhow::Result<(Kind, &'a str)> {
    let (kind, name) = match (first.split_once('/'), second) {
        (Some(both), None) => both,
        (None, Some(name)) => (first, name),
        (None, None) => bail!("{first:?} is not a kind and a name; {FORMS}"),
        (Some(_), Some(_)) => bail!("explain takes one object at a time; {FORMS}"),
    };
    let kind = match kind.to_lowercase().trim_end_matches('s') {
        "po" | "pod" => Kind::Pod,
        "pvc" | "persistentvolumeclaim" => Kind::PersistentVolumeClaim,
        "pv" | "persistentvolume" => Kind::PersistentVolume,
        "no" | "node" => Kind::Node,
        _ => bail!("cannot explain a {kind:?}; {FORMS}"),
    };
    ensure!(is_object_name(name), "no object can be named {name:?}; {FORMS}, and give a namespace with -n");
    Ok((kind, name))
}

/// Finds the object to explain. If it is malformed, there is nothing to start from.
pub(super) async fn find(
    cluster: &Cluster,
    kind: Kind,
    name: &str,
    scope: &Scope,
) -> anyhow::Result<(Object, Option<Start>)> {
    let object = match kind {
        Kind::Pod => kind.within(&namespace::<Pod>(cluster, name, scope).await?, name),
        Kind::PersistentVolumeClaim => {
            kind.within(&namespace::<PersistentVolumeClaim>(cluster, name, scope).await?, name)
        }
        _ => kind.named(name),
    };
    let start = match kind {
        Kind::Pod => get(cluster, &object, Start::Pod).await,
        Kind::PersistentVolumeClaim => get(cluster, &object, Start::Claim).await,
        Kind::PersistentVolume => get(cluster, &object, Start::Pv).await,
        _ => get(cluster, &object, Start::Node).await,
    };
    if let Err(Failure::Malformed(note)) = start {
        cluster.note(note);
        return Ok((object, None));
    }
    let start = start?.with_context(|| match &object.namespace {
        Some(namespace) => {
            format!("there is no {object} in namespace {namespace}; name another with -n, or search with -A")
        }
        None => format!("there is no {object}; `kubectl get {}` lists them", kind.short()),
    })?;
    Ok((object, Some(start)))
}

async fn get<K: cluster::Kind>(
    cluster: &Cluster,
    object: &Object,
    start: fn(Box<K>) -> Start,
) -> Result<Option<Start>, Failure> {
    Ok(cluster.get(object.namespace.as_deref(), &object.name).await?.map(Box::new).map(start))
}

async fn namespace<K: cluster::Kind>(cluster: &Cluster, name: &str, scope: &Scope) -> anyhow::Result<String> {
    if !scope.all_namespaces {
        return Ok(scope.namespace().unwrap_or(cluster.default_namespace()).into());
    }
    let named = Query::default().field("metadata.name", name);
    let mut found = cluster.gather(named, |object: K| object.meta().namespace.clone()).await?;
    ensure!(found.len() < 2, "several namespaces have a {} {name}: {}; choose with -n", K::kind(&()), found.join(", "));
    found.pop().with_context(|| format!("no namespace has a {} {name}", K::kind(&())))
}
