//! Lists the staged disks that cannot be read in the AzDriverNode's `status.faults`.

mod reader;

use std::{collections::HashMap, time::Duration};

use diskmoor_api::IoFault;
use diskmoor_types::DiskId;
use tokio::time::sleep;
use tracing::warn;

use self::reader::{Reading, Verdict};
use crate::{
    device::Number,
    error::{Error, Result},
    staged_volume::StagedVolume,
    volumes::Volumes,
};

const INTERVAL: Duration = Duration::from_secs(5);
/// A disk that is only throttled answers well within this.
const DEADLINE: Duration = Duration::from_secs(30);

/// Runs for ever. While every disk is well, it asks the API server nothing.
pub async fn follow(volumes: &Volumes) {
    let mut readings = HashMap::new();
    let objects = volumes.report.objects();
    let none_listed = || objects.borrow().iter().flat_map(|object| &object.status).all(|it| it.faults.is_empty());
    loop {
        let holdings = start(volumes, &mut readings);
        sleep(INTERVAL).await;
        let outcome = match holdings.and_then(|holdings| not_known_readable(volumes, holdings, &readings)) {
            Ok(not_known_readable) if not_known_readable.is_empty() && none_listed() => continue,
            Ok(not_known_readable) => report(volumes, &not_known_readable).await,
            Err(error) => Err(error),
        };
        outcome.unwrap_or_else(|error| warn!("{error}"));
    }
}

fn start(volumes: &Volumes, readings: &mut HashMap<Number, Reading>) -> Result<Vec<StagedVolume>> {
    let holdings = volumes.staged_volumes.all()?;
    // A read that hangs is kept, so that its device is not given a second thread.
    readings.retain(|_, reading| reading.is_running());
    for staged_volume in holdings.iter().filter(|staged_volume| staged_volume.is_present()) {
        readings.entry(staged_volume.device.number).or_insert_with(|| Reading::start(&staged_volume.device.path));
    }
    Ok(holdings)
}

/// The volumes in `read` that are still staged, and not known to be readable.
fn not_known_readable(
    volumes: &Volumes,
    read: Vec<StagedVolume>,
    readings: &HashMap<Number, Reading>,
) -> Result<Vec<(Verdict, StagedVolume)>> {
    let verdict = |staged_volume: &StagedVolume| match readings.get(&staged_volume.device.number) {
        _ if !staged_volume.is_present() => Verdict::Fault("the disk's device is gone".into()),
        Some(reading) => reading.verdict(DEADLINE),
        None => Verdict::Unknown,
    };
    let staged = volumes.staged_volumes.all()?;
    let verdicts =
        read.into_iter().filter(|it| staged.contains(it)).map(|staged_volume| (verdict(&staged_volume), staged_volume));
    Ok(verdicts.filter(|(verdict, _)| *verdict != Verdict::Readable).collect())
}

async fn report(volumes: &Volumes, not_known_readable: &[(Verdict, StagedVolume)]) -> Result<()> {
    let mut verdicts = Vec::new();
    for (verdict, staged_volume) in not_known_readable {
        let uid = match &staged_volume.uid {
            Some(uid) => uid.clone(),
            None => match volumes.records.grant(&DiskId::new(&staged_volume.disk)).await {
                Ok(grant) => grant.uid,
                Err(Error::NoRecord { .. } | Error::NotPrimary { .. } | Error::Contended { .. }) => continue,
                Err(error) => return Err(error),
            },
        };
        verdicts.push((uid, verdict));
    }
    verdicts.sort_by(|one, other| one.0.cmp(&other.0));
    let list = |before: &[IoFault]| {
        let fault = |(uid, verdict): &(String, &Verdict)| match verdict {
            Verdict::Fault(message) => Some(IoFault { uid: uid.clone(), message: message.clone() }),
            // A read that has yet to end changes nothing.
            _ => before.iter().find(|fault| fault.uid == *uid).cloned(),
        };
        verdicts.iter().filter_map(fault).collect()
    };
    volumes.report.update(|status| status.faults = list(&status.faults)).await
}
