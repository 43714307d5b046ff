//! A VolumeSnapshot: the cluster's snapshot-controller binds it to a content, and then our controller takes it.

use diskmoor_core::objects::SnapshotContent;

use super::{Diagnosis, claim::BINDING_TIME, conclude, sentence};
use crate::{
    facts::{Claim, Snapshot},
    finding::{Finding, Kind, Verdict},
};

impl Diagnosis<'_> {
    pub fn snapshot(&self, snapshot: &Snapshot) -> Vec<Finding> {
        let (object, blocker) = (&snapshot.object, self.snapshot_blocker(snapshot));
        let ready = Finding::new(Verdict::Healthy, "Healthy", object.clone(), "It is ready to be restored.");
        match snapshot.content.as_ref().and_then(|name| self.facts.snapshot_contents.get(name)) {
            Some((driver, _)) => {
                conclude(self.under(driver, object, blocker), self.facts.is_ours(driver).then_some(ready))
            }
            None => conclude(Vec::from_iter(blocker), Some(ready)),
        }
    }

    /// What keeps the claim's VolumeSnapshot from being restored. That is no fault of a claim that names it rightly.
    pub(super) fn snapshot_to_restore(&self, claim: &Claim) -> Option<Finding> {
        let key = claim.snapshot.as_ref()?;
        let Some(snapshot) = self.facts.snapshots.get(key) else {
            let object = Kind::VolumeSnapshot.keyed(key);
            let message = format!("{} is restored from {object}, which does not exist in its namespace.", claim.object);
            let finding = Finding::new(Verdict::Stuck, "SnapshotMissing", object, message).since(claim.meta.created);
            let finding =
                finding.advise("Create that VolumeSnapshot, or create the claim again with another dataSource.");
            return self.facts.saw(Kind::VolumeSnapshot).then_some(finding);
        };
        let blocker =
            self.snapshot_blocker(snapshot).filter(|it| it.verdict != Verdict::Unknown && !snapshot.meta.deleting)?;
        Some(Finding { message: format!("{} waits for its snapshot. {}", claim.object, blocker.message), ..blocker })
    }

    fn snapshot_blocker(&self, snapshot: &Snapshot) -> Option<Finding> {
        let Some(name) = &snapshot.content else { return Some(self.unbound(snapshot)) };
        let object = Kind::VolumeSnapshotContent.named(name);
        match self.facts.snapshot_contents.get(name) {
            Some((_, content)) => self.content_blocker(snapshot, content),
            None if !self.facts.saw(object.kind) => (!snapshot.ready).then(|| self.unreadable(object)),
            None => {
                let message = format!("{} is bound to {object}, which does not exist.", snapshot.object);
                let finding = Finding::new(Verdict::Stuck, "SnapshotMissing", object, message);
                Some(finding.advise("Create that content again with the snapshot's handle, or take another snapshot."))
            }
        }
    }

    fn unbound(&self, snapshot: &Snapshot) -> Finding {
        let (object, since) = (&snapshot.object, snapshot.meta.created);
        if let Some(error) = &snapshot.error {
            let message = format!("The snapshot-controller cannot bind {object}: {}", sentence(error));
            let finding = Finding::new(Verdict::Stuck, "SnapshotFailed", object.clone(), message).since(since);
            return finding
                .advise("Remove that cause. To name another claim or class, create the VolumeSnapshot again.");
        }
        let message = format!(
            "{object} is bound to no VolumeSnapshotContent. The cluster's snapshot-controller does that, within seconds, and \
             is not part of diskmoor."
        );
        let verdict = if self.has_lasted(since, BINDING_TIME) { Verdict::Stuck } else { Verdict::Waiting };
        Finding::new(verdict, "SnapshotUnbound", object.clone(), message).since(since).suggest(
            "If this lasts, install the snapshot-controller, or read its log. To see whether one runs:",
            [self.own_command(&["doctor"])],
        )
    }

    fn content_blocker(&self, snapshot: &Snapshot, content: &SnapshotContent) -> Option<Finding> {
        let deleting = snapshot.meta.deleting;
        if content.is_ready() && !deleting {
            return None;
        }
        let (name, object) = (&snapshot.object, Kind::VolumeSnapshotContent.named(&content.meta.name));
        let (work, since) = match deleting {
            true => ("Deleting", self.facts.deleted.get(&snapshot.meta.uid).copied()),
            false => ("Taking", Some(content.meta.created)),
        };
        let finding =
            |verdict, reason, message: String| Finding::new(verdict, reason, object.clone(), message).since(since);
        if content.in_group {
            let message = format!("{name} is a member of a group snapshot, and diskmoor does not support those.");
            return Some(
                finding(Verdict::Stuck, "SnapshotFailed", message).advise("Take a VolumeSnapshot of each claim."),
            );
        }
        // A snapshot that has its handle is past the failures of the requests to take it.
        let mut events = self
            .facts
            .events
            .get(&object)
            .into_iter()
            .flatten()
            .filter(|_| deleting || content.status.handle.is_none());
        let failure = events.rfind(|event| event.warning && since.is_none_or(|since| event.at >= since));
        let error = content.status.error.as_ref().filter(|_| !deleting).or(failure.map(|event| &event.message));
        Some(match error {
            Some(error) => {
                finding(Verdict::Stuck, "SnapshotFailed", format!("{work} {name} has failed: {}", sentence(error)))
                    .advise("Remove that cause. It is tried again by itself.")
            }
            None if deleting => {
                let message = format!("{name} is being deleted. It stays while a claim is restored from it.");
                self.waiting("SnapshotDeleting", name.clone(), message, since)
            }
            None if content.status.handle.is_some() => {
                finding(Verdict::Waiting, "Creating", format!("The cloud is still copying the data of {name}."))
                    .advise("Wait. That can take hours for a large disk.")
            }
            None => self.waiting("Creating", object.clone(), format!("The controller is taking {name}."), since),
        })
    }
}
