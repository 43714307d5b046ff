//! Claims and PersistentVolumes: why one is not bound, or does not go.

use diskmoor_api::Role;
use diskmoor_core::{objects::AzVolume, view::options};
use jiff::{SignedDuration, Timestamp};

use super::{Diagnosis, conclude, sentence};
use crate::{
    facts::{Claim, Disk, ManagedBy, Pv},
    finding::{Finding, Kind, Object, Verdict},
};

/// Kubernetes looks at an unbound claim every 15 s.
pub(super) const BINDING_TIME: SignedDuration = SignedDuration::from_secs(30);

impl Diagnosis<'_> {
    pub fn claim(&self, claim: &Claim) -> Vec<Finding> {
        let mut findings = self.claim_itself(claim);
        let disk = self.facts.disk_of(claim).filter(|_| !claim.is_pending());
        if findings.is_empty() {
            for pod in self.facts.users(&claim.object.key()) {
                let blocker = || self.disk_for(pod, disk?);
                findings.extend(disk.into_iter().flat_map(|disk| self.under(&disk.driver, &claim.object, blocker())));
            }
            let idle = self.facts.users(&claim.object.key()).filter(|pod| pod.is_starting());
            let blind = self.facts.pv_of(claim).is_none() && !claim.is_pending();
            findings.extend(idle.filter(|_| blind).filter_map(|pod| self.blindly(pod, claim)));
        }
        if findings.is_empty() {
            let starting = self.facts.users(&claim.object.key()).filter(|pod| pod.is_starting());
            let blockers = starting.filter_map(|pod| self.last_stretch(pod));
            findings.extend(blockers.filter(|blocker| blocker.verdict == Verdict::Stuck));
        }
        match self.facts.pv_of(claim).filter(|_| !claim.is_pending()) {
            Some(pv) => self.with_volume(findings, pv, &claim.object),
            None if claim.is_pending() => {
                let message = "Nothing is wrong. Its StorageClass makes the disk once a pod that uses it is scheduled.";
                conclude(findings, Some(Finding::new(Verdict::Healthy, "AwaitingPod", claim.object.clone(), message)))
            }
            None => {
                conclude(findings, claim.volume.as_ref().map(|pv| self.unreadable(Kind::PersistentVolume.named(pv))))
            }
        }
    }

    pub fn pv(&self, pv: &Pv) -> Vec<Finding> {
        let object = Kind::PersistentVolume.named(&pv.meta.name);
        let claim = pv.claim.as_ref().and_then(|claim| self.facts.claims.get(&claim.key()));
        let Some(claim) = claim.filter(|claim| claim.volume.as_ref() == Some(&pv.meta.name) && pv.phase == "Bound")
        else {
            return self.with_volume(Vec::new(), pv, &object);
        };
        let mut findings = self.claim(claim);
        if pv.meta.deleting {
            let message = format!("It is marked for deletion, and stays for as long as {} exists.", claim.object);
            let finding = Finding::new(Verdict::Degraded, "VolumeDeleting", object, message);
            findings.push(finding.advise("No new node gets its disk. Copy the data to another claim while you can."));
        }
        conclude(findings, None)
    }

    fn with_volume(&self, mut findings: Vec<Finding>, pv: &Pv, object: &Object) -> Vec<Finding> {
        let Some(disk) = pv.disk.as_ref().and_then(|key| self.facts.disks.get(key)) else {
            findings.push(no_disk(object));
            return conclude(findings, None);
        };
        self.with_disk(findings, disk, object)
    }

    /// Adds what is the matter with the disk of `object`, unless `findings` already hold that object up.
    pub(super) fn with_disk(&self, mut findings: Vec<Finding>, disk: &Disk, object: &Object) -> Vec<Finding> {
        let of_nodes = self.trouble_of_users(disk).into_iter().filter(|_| self.facts.is_ours(&disk.driver));
        let mut own = of_nodes.chain(self.disk(disk));
        if findings.iter().all(|finding| !finding.verdict.holds_up()) {
            findings.extend(self.under(&disk.driver, object, own.next()));
            findings.extend(own);
        }
        let ours = self.facts.is_ours(&disk.driver);
        let all_clear = match self.facts.saw(Kind::AzVolumeAttachment) {
            true => Finding::new(Verdict::Healthy, "Healthy", object.clone(), attachment_summary(disk)),
            false => self.unreadable(Kind::Disk.named(disk.handle())),
        };
        conclude(findings, ours.then_some(all_clear))
    }

    /// What keeps every pod from using the claim. Nothing, if it only waits for a pod to be scheduled.
    pub fn claim_itself(&self, claim: &Claim) -> Vec<Finding> {
        let object = &claim.object;
        let stuck = |reason, message: String| Finding::new(Verdict::Stuck, reason, object.clone(), message);
        if claim.meta.deleting {
            let users: Vec<_> = self.facts.users(&object.key()).filter(|pod| pod.node.is_some()).collect();
            let since = self.facts.deleted.get(&claim.meta.uid).copied();
            let message = format!("{object} is being deleted, so no new pod can use it.");
            return vec![match users.first() {
                None => self.waiting("ClaimDeleting", object.clone(), message, since),
                Some(pod) => stuck("ClaimDeleting", format!("{message} It stays while {} does.", pod.object))
                    .since(since)
                    .advise("Stop that pod. To keep the data, first set the volume's reclaim policy to Retain."),
            }];
        }
        let missing = self.facts.saw(Kind::PersistentVolume) && self.facts.pv_of(claim).is_none();
        match (&claim.volume, &claim.class) {
            (Some(pv), _) if missing || claim.phase == "Lost" => {
                let finding =
                    stuck("VolumeMissing", format!("{object} names PersistentVolume {pv}, which is not there for it."));
                vec![finding.advise("Create that PersistentVolume, with the handle of the disk that has the data.")]
            }
            _ if !claim.is_pending() => Vec::new(),
            (None, Some(class)) => self.unprovisioned(claim, class),
            (wanted, _) => {
                let cause = self.facts.event(object, &["VolumeMismatch", "FailedBinding"]);
                let message = match wanted {
                    Some(pv) => format!("{object} is not bound to PersistentVolume {pv}."),
                    None => format!("{object} has no StorageClass, and no PersistentVolume has been bound to it."),
                };
                if cause.is_none() && !self.has_lasted(claim.meta.created, BINDING_TIME) && wanted.is_some() {
                    return vec![self.waiting("Unbound", object.clone(), message, Some(claim.meta.created))];
                }
                let cause = cause.map(|event| format!(" Kubernetes says: {}", sentence(&event.message)));
                vec![stuck("Unbound", message + &cause.unwrap_or_default()).since(claim.meta.created).advise(
                    "Create the claim again with a StorageClass, or offer a PersistentVolume of its class, size and \
                     access mode.",
                )]
            }
        }
    }

    fn unprovisioned(&self, claim: &Claim, name: &str) -> Vec<Finding> {
        let (object, since) = (&claim.object, claim.meta.created);
        let refusal =
            self.facts.event(object, &["ProvisioningFailed"]).map(|event| self.refusal(claim, &event.message));
        let Some(class) = self.facts.classes.get(name) else {
            if !self.facts.saw(Kind::StorageClass) {
                return vec![refusal.unwrap_or_else(|| self.unreadable(Kind::StorageClass.named(name)))];
            }
            let message = format!("{object} asks for StorageClass {name}, which does not exist.");
            let list = self.line(["kubectl", "get", "storageclasses"]);
            let finding = Finding::new(Verdict::Stuck, "ClassMissing", object.clone(), message).since(since);
            return vec![finding.suggest("Create that class, or create the claim again with one of these:", [list])];
        };
        if class.waits_for_pod
            && claim.selected_node.is_none()
            && !self.facts.provisionings.contains_key(&claim.pv_name())
        {
            let pinned = self.facts.users(&object.key()).find(|pod| pod.node.is_some());
            return Vec::from_iter(pinned.map(|pod| {
                let message = format!(
                    "{object} gets its disk when the scheduler places its pod, but {} names its node itself.",
                    pod.object
                );
                let finding = Finding::new(Verdict::Stuck, "SchedulerBypassed", pod.object.clone(), message);
                finding.advise("Create the pod with a nodeSelector for kubernetes.io/hostname in place of nodeName.")
            }));
        }
        let blocker = match self.facts.provisionings.get(&claim.pv_name()) {
            Some((namespace, volume)) => {
                let finding = self.provisioning(namespace, volume, object);
                // A claim that the scheduler sends to another zone gets a new AzVolume, which knows of no earlier failure.
                let earlier = self.first_refusal(claim).filter(|_| finding.verdict == Verdict::Stuck);
                let since = finding.since.into_iter().chain(earlier).min();
                finding.since(since)
            }
            None => self.snapshot_to_restore(claim).or(refusal).unwrap_or_else(|| {
                let message = format!("{object} waits for provisioner {} to make its disk.", class.provisioner);
                // The claim may have waited a long time for its pod.
                let elected = matches!(self.facts.managed_by(&class.provisioner), ManagedBy::Running(_));
                self.waiting("Creating", object.clone(), message, (!elected || !class.waits_for_pod).then_some(since))
            }),
        };
        self.under(&class.provisioner, object, Some(blocker))
    }

    /// How the making of a disk for `owner` stands.
    pub(super) fn provisioning(&self, namespace: &str, volume: &AzVolume, owner: &Object) -> Finding {
        self.volume_blocker(namespace, volume).unwrap_or_else(|| {
            let (object, since) =
                (Kind::AzVolume.within(namespace, &volume.meta.name), self.last_write(&volume.meta.uid));
            self.waiting("Creating", object, format!("The cloud is creating the disk for {owner}."), since)
        })
    }

    /// The finding for a provisioner's refusal, whose cause need not lie in the claim.
    fn refusal(&self, claim: &Claim, message: &str) -> Finding {
        let finding = Finding::new(Verdict::Stuck, "ProvisioningFailed", claim.object.clone(), sentence(message))
            .since(self.first_refusal(claim));
        let says = |words| message.contains(words);
        if says("node plugin") {
            finding.suggest("See why the node plugin does not run:", [self.own_command(&["doctor"])])
        } else if says("the scheduler will choose another") {
            self.waiting(&finding.reason, finding.object, finding.message, finding.since)
        } else if says("its data source") {
            finding.advise("Remove that cause, and the disk is made. To name another source, create the claim again.")
        } else {
            finding.advise(
                "Remove that cause, and the disk is made. Most fields of a claim or a class are changed by creating it anew.",
            )
        }
    }

    fn first_refusal(&self, claim: &Claim) -> Option<Timestamp> {
        self.facts.events.get(&claim.object)?.iter().find(|event| event.reason == "ProvisioningFailed").map(|it| it.at)
    }
}

pub(super) fn no_disk(volume: &Object) -> Finding {
    let message = format!("{volume} is not a CSI volume, so diskmoor has nothing to do with it.");
    Finding::new(Verdict::NotManaged, "OtherDriver", volume.clone(), message)
}

fn attachment_summary(disk: &Disk) -> String {
    let nodes = |role| disk.nodes_as(role).join(", ");
    let (primaries, replicas) = (nodes(Role::Primary), nodes(Role::Replica));
    let place =
        if primaries.is_empty() { "No node is using it".into() } else { format!("It is attached to {primaries}") };
    let spares = if replicas.is_empty() { replicas } else { format!(", with a replica on {replicas}") };
    let failover = match options::failover_mode(&disk.view) {
        Ok(mode) if mode.fences() => " Failover is on.",
        _ if disk.view.is_multi_node() => "",
        _ => " Failover is off.",
    };
    format!("Nothing is wrong with the disk. {place}{spares}.{failover}")
}
