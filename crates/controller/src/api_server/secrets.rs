//! Reads the Secret that a call to the back end needs. None is cached.

use diskmoor_cloud::Secrets;
use diskmoor_types::{CloudError, Code, ErrorKind, SecretRef, is_object_name};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use super::error::{ApiError, call};

pub(crate) async fn read(client: &Client, reference: Option<&SecretRef>) -> Result<Secrets, CloudError> {
    let Some(SecretRef { namespace, name }) = reference else {
        return Ok(Secrets::default());
    };
    // Not final: the call was never sent, so this says nothing about what earlier ones did.
    let failure = |cause: &str| {
        CloudError::new(ErrorKind::Retryable, Code::PermissionDenied, format!("Secret {namespace}/{name} {cause}"))
    };
    if !is_object_name(namespace) || !is_object_name(name) {
        return Err(failure("has a name that no Secret can have; correct the reference"));
    }
    let secret = match call(Api::<Secret>::namespaced(client.clone(), namespace).get_opt(name)).await {
        Ok(secret) => secret.ok_or_else(|| failure("does not exist; create it"))?,
        Err(ApiError::Kube(kube::Error::SerdeError(_))) => return Err(failure("cannot be parsed; create it again")),
        Err(error) => return Err(failure(&format!("cannot be read: {error}; check the controller's RBAC"))),
    };
    let entries = secret.data.into_iter().flatten().map(|(key, value)| match String::from_utf8(value.0) {
        Ok(text) => Ok((key, text)),
        Err(_) => Err(failure(&format!("has a value under {key} that is not text, which CSI cannot carry; encode it"))),
    });
    entries.collect()
}
