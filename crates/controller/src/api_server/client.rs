//! A Kubernetes client whose replies can be decoded, and whose errors can be shown.
//!
//! kube's own errors quote the output of a credential plugin that has failed, which can hold a token.

use std::time::Duration;

use hyper::Response;
use kube::client::{AuthError, Client, ClientBuilder, DynBody};
use tower::{
    BoxError,
    util::{MapErrLayer, MapResponseLayer},
};

use super::lines::Lines;

/// How long an attempt to connect may take. The kernel waits ever longer between its own attempts, so a fresh start
/// finds a returned server sooner.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn connect(mut config: kube::Config) -> kube::Result<Client> {
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    let builder = ClientBuilder::try_from(config).map_err(|error| match error {
        kube::Error::Auth(error) => kube::Error::Auth(without_output(error)),
        other => other,
    })?;
    // The plugin is run again whenever its token expires.
    let at_renewal = MapErrLayer::new(|error: BoxError| match error.downcast::<AuthError>() {
        Ok(error) => BoxError::from(without_output(*error)),
        Err(other) => other,
    });
    let sanitized = MapResponseLayer::new(|response: Response<Box<DynBody>>| response.map(Lines::of));
    Ok(builder.with_layer(&at_renewal).with_layer(&sanitized).build())
}

fn without_output(error: AuthError) -> AuthError {
    let cause = match error {
        AuthError::AuthExecRun { out, .. } => format!("ended with {}", out.status),
        AuthError::AuthExecParse(_) | AuthError::AuthExec(_) => "gave no usable credential".into(),
        other => return other,
    };
    AuthError::AuthExec(format!("the kubeconfig's credential plugin {cause}; `kubectl version` shows more"))
}
