//! The mutating webhook that steers new pods to their disks. Every replica serves it, leader or not.
//!
//! [`server`] takes the API server's requests and [`review`] answers them. [`keeper`] carries out what [`rotation`]
//! decides about the certificates, which [`certificate`] makes. Each has a [`token`], which a caller has to show.

mod certificate;
mod keeper;
mod review;
mod rotation;
mod server;
mod token;

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::context::Context;

/// The webhook runs, if it is asked for, until the result is dropped. Its failures stop nothing else.
pub(crate) fn start(context: &Arc<Context>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    if let Some(address) = context.settings.webhook {
        let presented = Arc::new(certificate::Presented::default());
        let accepted = Arc::new(token::Accepted::default());
        tasks.spawn(keeper::run(context.clone(), presented.clone(), accepted.clone()));
        tasks.spawn(server::run(context.clone(), address, presented, accepted));
    }
    tasks
}
