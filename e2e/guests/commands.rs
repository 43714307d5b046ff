//! The core's sequences of reservation commands, and `diskmoor reservation`, against real targets. No cluster takes part.

use diskmoor_api::{ReservationAction as Action, ReservationRequest};
use diskmoor_core::reservation::{Finding, Verdict, before_mount, carry_out};
use diskmoor_types::reservation::{Command, Error, Key, Status, Target};

use crate::rig::{
    self,
    node::Node,
    storage::{Server, Storage},
    until,
};

/// A `BlockTarget` in a guest.
struct Disk<'a> {
    node: &'a Node,
    device: String,
}

impl<'a> Disk<'a> {
    async fn plugged(node: &'a Node, storage: &Storage) -> Self {
        node.plug(storage, 0, 0);
        let device = if storage.server == Server::Nvmet { "/dev/nvme0n2" } else { "/dev/sda" };
        until(device, async || node.shell(&format!("blockdev --getsize64 {device}"))).await;
        Self { node, device: device.into() }
    }

    fn call(&self, words: &str) -> Result<String, Error> {
        let answer = self.node.shell(&format!("agent target {} {words}", self.device)).unwrap();
        match answer.split_once(' ').unwrap_or((&answer, "")) {
            ("ok", keys) => Ok(keys.into()),
            ("conflict", _) => Err(Error::Conflict),
            ("unsupported", cause) => Err(Error::Unsupported(cause.into())),
            _ => Err(Error::Failed(answer)),
        }
    }

    fn ask(&mut self, action: Action, epoch: i64) -> Finding {
        carry_out(self, &ReservationRequest::new(action, epoch))
    }

    fn preempt(&mut self, epoch: i64, victim: i64) -> Finding {
        carry_out(self, &ReservationRequest { victim: Some(victim), ..ReservationRequest::new(Action::Preempt, epoch) })
    }

    fn can_write(&self) -> bool {
        self.node.shell(&format!("dd if=/dev/zero of={} bs=4k count=1 oflag=direct", self.device)).is_ok()
    }

    fn diskmoor(&self, words: &str) -> Result<String, String> {
        self.node.shell(&format!("diskmoor reservation {words} {}", self.device)).map_err(|why| format!("{why:#}"))
    }
}

impl Target for Disk<'_> {
    fn read(&mut self) -> Result<Status, Error> {
        let answer = self.call("read")?;
        let mut words = answer.split(' ');
        let holder = words.next().unwrap().parse().ok();
        Ok(Status { holder, keys: words.map(|key| key.parse().unwrap()).collect() })
    }

    fn send(&mut self, command: Command) -> Result<(), Error> {
        let words = match command {
            Command::Register { key } => format!("register {key}"),
            Command::Reserve { key } => format!("reserve {key}"),
            Command::PreemptAndAbort { key, victim } => format!("preempt-and-abort {key} {victim}"),
            Command::Clear { key } => format!("clear {key}"),
        };
        self.call(&words).map(drop)
    }
}

fn key(epoch: i64) -> Key {
    Key::of_epoch(epoch)
}

/// A disk with no key but the holder's.
fn held_by(epoch: i64) -> Result<Status, Error> {
    Ok(Status { holder: Some(key(epoch)), keys: vec![key(epoch)] })
}

#[tokio::test]
async fn scsi_answers_each_sequence_of_commands_as_the_core_expects() {
    every_sequence("commands-scsi", Server::Lio).await;
}

#[tokio::test]
async fn nvme_answers_each_sequence_of_commands_as_the_core_expects() {
    every_sequence("commands-nvme", Server::Nvmet).await;
}

async fn every_sequence(test: &str, server: Server) {
    let dir = rig::folder(test);
    let storage = Storage::start(&dir, server, 1);
    let [a, b] = &Node::pair(&dir, &storage, None).await;
    let (a, b) = (&mut Disk::plugged(a, &storage).await, &mut Disk::plugged(b, &storage).await);

    // Arming: the Primary reserves only once it has removed a replica's test key.
    assert_eq!(a.ask(Action::Hold, 1), Finding::Free);
    assert_eq!(b.ask(Action::Observe, 1), Finding::Free);
    assert_eq!(a.read(), Ok(Status { holder: None, keys: vec![Key::TEST] }));
    assert_eq!(a.ask(Action::Hold, 1), Finding::Held(key(1)));
    assert_eq!((b.read(), a.can_write(), b.can_write()), (held_by(1), true, false));

    // The holder goes on in the same epoch, and in a later one. Another node cannot share an epoch.
    assert_eq!(a.ask(Action::Hold, 1), Finding::Held(key(1)));
    assert_eq!(before_mount(a, 2, Some(Action::Hold)), (Finding::Held(key(2)), Verdict::Mount));
    assert_eq!((b.read(), a.can_write()), (held_by(2), true));
    assert_eq!(before_mount(b, 2, Some(Action::Hold)), (Finding::Found(key(2)), Verdict::NeedsEpoch));
    assert!(!b.can_write());

    // A failover, with writes queued in the target. The old node cannot take the disk back.
    storage.throttle(0, 2);
    let write = format!("dd if=/dev/zero of={} bs=4k count=1 seek=$((block * 100)) oflag=direct", a.device);
    a.node.shell(&format!("for block in $(seq 16); do {write} >/dev/null 2>&1 & done")).unwrap();
    until("a deep queue", async || Some(storage.queued_writes()).filter(|count| *count >= 8).ok_or(())).await;
    assert_eq!(b.preempt(3, 2), Finding::Preempted(key(3)));
    let writes = storage.writes(0);
    storage.throttle(0, 0);
    until("the old node's writes to end", async || a.node.shell("! pidof dd")).await;
    assert_eq!(storage.writes(0), writes, "a write of the old node landed after the preempt");
    assert_eq!((a.read(), a.can_write(), b.can_write()), (held_by(3), false, true));
    assert_eq!(before_mount(a, 2, Some(Action::Require)), (Finding::Found(key(3)), Verdict::NeedsEpoch));
    assert_eq!(a.send(Command::PreemptAndAbort { key: key(2), victim: key(3) }), Err(Error::Conflict));

    // A node that has registered the holder's key, to release it, loses that right when the holder goes on.
    a.send(Command::Register { key: key(3) }).unwrap();
    assert_eq!(before_mount(b, 4, Some(Action::Require)), (Finding::Held(key(4)), Verdict::Mount));
    assert_eq!(b.read(), held_by(4), "an earlier key is still registered");
    assert_eq!(a.send(Command::Clear { key: key(3) }), Err(Error::Conflict));

    // Preempting a key that has gone is refused. A move hands the reservation over.
    a.send(Command::Register { key: key(5) }).unwrap();
    assert_eq!(a.send(Command::PreemptAndAbort { key: key(5), victim: key(3) }), Err(Error::Conflict));
    assert_eq!(before_mount(a, 5, Some(Action::Hold)), (Finding::Held(key(5)), Verdict::Mount));
    assert_eq!((b.read(), a.can_write(), b.can_write()), (held_by(5), true, false));

    // Any node can release, but not with an earlier epoch.
    assert_eq!(b.ask(Action::Release, 4), Finding::Found(key(5)));
    assert_eq!(b.ask(Action::Release, 5), Finding::Free);
    assert_eq!((a.read(), a.can_write(), b.can_write()), (Ok(Status::default()), true, true));

    // An earlier key on a disk with no reservation is removed too.
    b.send(Command::Register { key: key(5) }).unwrap();
    assert_eq!(a.ask(Action::Require, 6), Finding::Held(key(6)));
    assert_eq!(b.read(), held_by(6));

    emergency_command(a, b);

    // A key that has outlived its attachment does not lock out a volume without failover.
    assert_eq!(a.ask(Action::Require, 7), Finding::Held(key(7)));
    a.node.unplug(&storage, 0);
    assert_eq!((b.read(), b.can_write()), (held_by(7), false));
    assert_eq!(before_mount(b, 8, None), (Finding::Free, Verdict::Mount));
    assert!(b.can_write());
}

/// `a` holds the disk in epoch 6. It is left free.
fn emergency_command(a: &mut Disk, b: &mut Disk) {
    let shown = b.diskmoor("show").unwrap();
    assert!(shown.contains("is reserved by 0x646d720000000006 (diskmoor, epoch 6)"), "{shown}");
    let cleared = b.diskmoor("clear").unwrap();
    assert!(cleared.starts_with(&shown) && cleared.contains("unfences every VM"), "{cleared}");
    assert_eq!((a.read(), b.can_write()), (Ok(Status::default()), true));
    assert!(b.diskmoor("clear").unwrap().contains("nothing to clear"));

    let foreign = Key(0xabc);
    a.send(Command::Register { key: foreign }).and_then(|()| a.send(Command::Reserve { key: foreign })).unwrap();
    assert_eq!(before_mount(b, 7, Some(Action::Hold)), (Finding::Found(foreign), Verdict::Refuse));
    let refusal = b.diskmoor("clear").unwrap_err();
    assert!(refusal.contains("(another program)") && refusal.contains("--include-foreign-keys"), "{refusal}");
    assert_eq!(b.read(), Ok(Status { holder: Some(foreign), keys: vec![foreign] }));
    b.diskmoor("clear --include-foreign-keys").unwrap();
    assert_eq!(a.read(), Ok(Status::default()));

    for node in [a.node, b.node] {
        let virtio = Disk { node, device: "/dev/vda".into() }.read();
        assert!(matches!(&virtio, Err(Error::Unsupported(why)) if why.contains("neither a SCSI")), "{virtio:?}");
    }
}
