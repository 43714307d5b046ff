//! The leader's term, and its part in a handback: it releases the replicas, pauses, and leaves.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use diskmoor_core::handback::{PULSE, Stage};
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::{
    context::{Context, NODE_PASSES},
    leader::Election,
    pass_queue::PASSES,
    reconcile,
};

/// The command's last pulse, and when it was first seen.
#[derive(Default)]
pub(crate) struct Pause(Option<(Option<String>, Instant)>);

impl Pause {
    /// Edits the renewal of a controller that runs no pass. It confirms a pause, and ends one whose command has been
    /// silent for `patience`: a lost terminal must not keep every disk from moving.
    pub(crate) fn answer(&mut self, lease: &mut Lease, patience: Duration) {
        let (stage, pulse) = (Stage::of(lease), lease.annotations().get(PULSE).cloned());
        self.0.take_if(|(seen, _)| stage != Some(Stage::Paused) || *seen != pulse);
        match stage {
            Some(Stage::Pausing) => Stage::store(Some(Stage::Paused), lease),
            Some(Stage::Paused) if self.0.get_or_insert((pulse, Instant::now())).1.elapsed() > patience => {
                warn!("going on, since `diskmoor handback` has gone silent; run it again, with --undo to call it off");
                Stage::store(Some(Stage::Draining), lease);
            }
            _ => {}
        }
    }
}

/// Starts a pass over everything.
pub(crate) fn begin_work(context: &Arc<Context>) {
    context.started.store(true, Ordering::SeqCst);
    reconcile::trigger_all(context);
}

/// Works until the volumes have been handed back. The error says why leadership was lost before that.
pub(crate) async fn lead(context: &Arc<Context>, election: &mut Election) -> Result<(), String> {
    loop {
        match election.stage() {
            Some(Stage::Released) => {
                info!("the volumes have been handed back, so this controller frees its Leases and stops");
                return Ok(());
            }
            Some(Stage::Pausing | Stage::Paused) => pause(context, election).await?,
            stage => {
                if stage.is_some() {
                    info!("releasing every replica for a handback; `diskmoor handback --undo` calls it off");
                }
                election.set_idle(false);
                context.handing_back.store(stage.is_some(), Ordering::SeqCst);
                begin_work(context);
                election.hold(&context.authority).await?;
                if !context.authority.is_held() {
                    // No pass may start before the handback's stage has been looked at again.
                    context.started.store(false, Ordering::SeqCst);
                    election.regain(&context.authority).await?;
                }
            }
        }
    }
}

/// All cloud work is stored by a pass before it starts. So with no pass running, the objects show all that may still
/// be under way.
async fn pause(context: &Arc<Context>, election: &mut Election) -> Result<(), String> {
    let every_turn = async {
        (context.passes.acquire_many(PASSES as u32).await, context.failovers.acquire_many(NODE_PASSES as u32).await)
    };
    let _turns = tokio::select! {
        biased;
        turns = every_turn => turns,
        end = hold(context, election) => return end,
    };
    info!("paused for a handback");
    election.set_idle(true);
    let mut end = Ok(());
    while end.is_ok() && matches!(election.stage(), Some(Stage::Pausing | Stage::Paused)) {
        end = hold(context, election).await;
    }
    // Before the passes that have queued up get their turns.
    match (&end, election.stage()) {
        (Err(_), _) | (_, Some(Stage::Released)) => context.authority.revoke(),
        (_, stage) => context.handing_back.store(stage.is_some(), Ordering::SeqCst),
    }
    end
}

/// The command takes a Lease that has run out for its own, so a pause does not outlast its term.
async fn hold(context: &Context, election: &mut Election) -> Result<(), String> {
    election.hold(&context.authority).await?;
    context.authority.check().map_err(|_| "its Leases could not be renewed in time".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_lasts_as_long_as_the_pulse_changes() {
        let (mut pause, mut lease, patience) = (Pause::default(), Lease::default(), Duration::from_secs(15));
        Stage::store(Some(Stage::Pausing), &mut lease);
        pause.answer(&mut lease, patience);
        for (pulse, expected) in [("1", Stage::Paused), ("2", Stage::Paused), ("2", Stage::Draining)] {
            pause.0.iter_mut().for_each(|(_, since)| *since -= patience * 2);
            lease.annotations_mut().insert(PULSE.into(), pulse.into());
            pause.answer(&mut lease, patience);
            assert_eq!(Stage::of(&lease), Some(expected));
        }
    }
}
