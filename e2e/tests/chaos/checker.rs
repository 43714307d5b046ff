//! Judges a run by the emulator's records, without a word from the controller. The rig checks the watch history.

use std::time::Instant;

use diskmoor_emulator::{Call, Moment, MomentKind};

/// The time from when a node was allowed to mount a disk until it had unmounted it.
#[derive(Debug)]
pub struct Mount {
    pub disk: String,
    pub vm: String,
    pub from: Instant,
    pub until: Instant,
}

pub fn violations(mounts: &[Mount], history: &[Moment], journal: &[Call], foreign: &str) -> Vec<String> {
    let mut found = Vec::new();
    for (index, mount) in mounts.iter().enumerate() {
        let overlaps =
            |other: &&Mount| other.disk == mount.disk && other.from <= mount.until && mount.from <= other.until;
        found.extend(mounts[..index].iter().filter(overlaps).map(|other| format!("two writers: {mount:?}, {other:?}")));

        let last = history.iter().rfind(|it| (&it.disk, &it.vm) == (&mount.disk, &mount.vm) && it.at <= mount.until);
        if !last.is_some_and(|last| last.kind == MomentKind::Attached && last.at <= mount.from) {
            found.push(format!("not attached throughout {mount:?}: {last:?}"));
        }
        let during = journal.iter().filter(|call| (mount.from..mount.until).contains(&call.at));
        let pulls = during.filter(|call| call.vm.as_ref() == Some(&mount.vm) && call.detached.contains(&mount.disk));
        found.extend(pulls.map(|call| format!("a detach was sent during {mount:?}: {call:?}")));
    }
    let foreign_detaches = journal.iter().filter(|call| call.detached.iter().any(|disk| disk == foreign));
    found.extend(foreign_detaches.map(|call| format!("the foreign disk was touched: {call:?}")));
    found
}

#[test]
fn the_checker_finds_two_writers_and_a_mount_without_its_disk() {
    let start = Instant::now();
    let at = |seconds| start + std::time::Duration::from_secs(seconds);
    let mount = |vm: &str, from, until| Mount { disk: "d".into(), vm: vm.into(), from: at(from), until: at(until) };
    let moment = |vm: &str, kind, time| Moment { at: at(time), kind, disk: "d".into(), vm: vm.into(), lun: 0 };
    let history = [
        moment("a", MomentKind::Attached, 0),
        moment("b", MomentKind::Attached, 0),
        moment("a", MomentKind::Detached, 5),
    ];
    let count = |mounts: &[Mount]| violations(mounts, &history, &[], "foreign").len();
    assert_eq!(count(&[mount("a", 1, 2), mount("b", 3, 9)]), 0);
    assert_eq!(
        [count(&[mount("a", 1, 4), mount("b", 3, 9)]), count(&[mount("a", 1, 6)]), count(&[mount("c", 1, 2)])],
        [1; 3]
    );
}
