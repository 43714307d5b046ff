//! kubectl's `-n` and `-A`.

use anyhow::bail;
use diskmoor_types::is_object_name;
use k8s_openapi::api::core::v1::Namespace;

use crate::cluster::{Cluster, Failure};

#[derive(clap::Args)]
pub struct Scope {
    /// Look in this namespace
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    namespace: Option<String>,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
}

impl Scope {
    /// The namespace to look in, or `None` for all. As for kubectl, `-A` overrides `-n`.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }

    /// Fails if the namespace does not exist, since a report on it would show nothing wrong. A caller may lack the right to
    /// find that out.
    pub(crate) async fn require_namespace(&self, cluster: &Cluster) -> anyhow::Result<()> {
        let Some(name) = self.namespace() else { return Ok(()) };
        match cluster.get::<Namespace>(None, name).await {
            Ok(None) => bail!("the cluster has no namespace {name}; `kubectl get namespaces` lists them"),
            Ok(Some(_)) | Err(Failure::Forbidden(_) | Failure::Malformed(_)) => Ok(()),
            Err(failure) => Err(failure.into()),
        }
    }
}

fn namespace(text: &str) -> Result<String, String> {
    let valid = text.len() <= 63 && !text.contains('.') && is_object_name(text);
    valid.then(|| text.into()).ok_or_else(|| "a namespace has up to 63 lower-case letters, digits and hyphens".into())
}
