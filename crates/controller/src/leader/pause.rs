//! The leader's side of the pause in a handback.

use std::time::Duration;

use diskmoor_core::objects::HandbackStage;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use tokio::time::Instant;
use tracing::warn;

/// The leader's answer to a handback's request for a pause. It keeps the command's last heartbeat, and when that was first seen.
#[derive(Default)]
pub(super) struct PauseAnswer(Option<(Option<String>, Instant)>);

impl PauseAnswer {
    /// Edits the renewal of a controller that reconciles nothing. It confirms a pause, and ends one whose command has been
    /// silent for `limit`: a lost terminal must not keep every disk from moving.
    pub(super) fn answer(&mut self, lease: &mut Lease, limit: Duration) {
        let (stage, heartbeat) = (HandbackStage::of(lease), lease.annotations().get(HandbackStage::HEARTBEAT).cloned());
        self.0.take_if(|(seen, _)| stage != Some(HandbackStage::Paused) || *seen != heartbeat);
        match stage {
            Some(HandbackStage::Pausing) => HandbackStage::store(Some(HandbackStage::Paused), lease),
            Some(HandbackStage::Paused) if self.0.get_or_insert((heartbeat, Instant::now())).1.elapsed() > limit => {
                warn!("going on, since `diskmoor handback` has gone silent; run it again, with --undo to call it off");
                HandbackStage::store(Some(HandbackStage::Draining), lease);
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_lasts_as_long_as_the_heartbeat_changes() {
        let (mut pause, mut lease, limit) = (PauseAnswer::default(), Lease::default(), Duration::from_secs(15));
        HandbackStage::store(Some(HandbackStage::Pausing), &mut lease);
        pause.answer(&mut lease, limit);
        for (heartbeat, expected) in
            [("1", HandbackStage::Paused), ("2", HandbackStage::Paused), ("2", HandbackStage::Draining)]
        {
            pause.0.iter_mut().for_each(|(_, since)| *since -= limit * 2);
            lease.annotations_mut().insert(HandbackStage::HEARTBEAT.into(), heartbeat.into());
            pause.answer(&mut lease, limit);
            assert_eq!(HandbackStage::of(&lease), Some(expected));
        }
    }
}
