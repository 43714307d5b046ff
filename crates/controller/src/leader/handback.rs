//! The leader's term, and its part in a handback: it releases the replicas, pauses, and leaves.

use diskmoor_core::objects::HandbackStage;
use tracing::info;

use super::{Election, error::LeadershipError};
use crate::{leadership::Leadership, states::States};

/// Works until the volumes have been handed back. The error says why leadership was lost before that.
pub(crate) async fn lead(
    states: &States,
    leadership: &Leadership,
    election: &mut Election,
) -> Result<(), LeadershipError> {
    loop {
        match election.stage() {
            Some(HandbackStage::Released) => {
                info!("the volumes have been handed back, so this controller frees its Leases and stops");
                return Ok(());
            }
            Some(HandbackStage::Pausing | HandbackStage::Paused) => pause(states, leadership, election).await?,
            stage => {
                if stage.is_some() {
                    info!("releasing every replica for a handback; `diskmoor handback --undo` calls it off");
                }
                election.set_idle(false);
                leadership.set_handing_back(stage.is_some());
                leadership.set_started(true);
                states.enqueue_all();
                election.hold(&leadership.authority).await?;
                if !leadership.authority.is_held() {
                    // No reconcile may start before the handback's stage has been looked at again.
                    leadership.set_started(false);
                    election.regain(&leadership.authority).await?;
                }
            }
        }
    }
}

/// Stops all reconciles until the pause ends. A reconcile stores all cloud work before it starts it, so with none running,
/// the objects show all that may still be under way.
async fn pause(states: &States, leadership: &Leadership, election: &mut Election) -> Result<(), LeadershipError> {
    let _paused = tokio::select! {
        biased;
        paused = states.queue.pause() => paused,
        end = hold(leadership, election) => return end,
    };
    info!("paused for a handback");
    election.set_idle(true);
    let mut end = Ok(());
    while end.is_ok() && matches!(election.stage(), Some(HandbackStage::Pausing | HandbackStage::Paused)) {
        end = hold(leadership, election).await;
    }
    // This comes before the reconciles that have queued up can start.
    match (&end, election.stage()) {
        (Err(_), _) | (_, Some(HandbackStage::Released)) => leadership.authority.revoke(),
        (_, stage) => leadership.set_handing_back(stage.is_some()),
    }
    end
}

/// Holds the Leases during a pause, which must not outlast their term: the command takes a Lease that has run out.
async fn hold(leadership: &Leadership, election: &mut Election) -> Result<(), LeadershipError> {
    election.hold(&leadership.authority).await?;
    leadership.authority.check().map_err(|_| LeadershipError::Expired)
}
