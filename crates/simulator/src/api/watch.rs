//! Watches, which can lag, and which can break so that the events in between are never seen.

use std::{sync::Arc, time::Duration};

use futures::{Stream, stream};
use hyper::body::Bytes;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{Kind, Object, Store};
use crate::world::World;

const EXPIRED: &str = concat!(
    r#"{"type":"ERROR","object":{"status":"Failure","message":"too old","reason":"Expired","code":410}}"#,
    "\n"
);

pub(super) struct Event {
    pub(super) version: u64,
    pub(super) kind: Kind,
    pub(super) gone: bool,
    pub(super) object: Arc<Object>,
}

impl Event {
    fn line(&self) -> Bytes {
        let start = if self.gone { r#"{"type":"DELETED","object":"# } else { r#"{"type":"MODIFIED","object":"# };
        [start.as_bytes(), self.object.json(), b"}\n"].concat().into()
    }
}

pub(super) struct Watch {
    process: usize,
    kind: Kind,
    /// The watch's lines, each with the time before which it does not arrive.
    lines: mpsc::UnboundedSender<(Instant, Bytes)>,
    stalled_until: Instant,
    /// The watch has been told that it has expired, or its connection is dead, and gets no more events.
    expired: bool,
}

impl Watch {
    fn send(&self, line: Bytes, lag: Duration) -> bool {
        self.expired || self.lines.send((self.stalled_until.max(Instant::now() + lag), line)).is_ok()
    }

    fn expire(&mut self) {
        self.send(EXPIRED.into(), Duration::ZERO);
        self.expired = true;
    }
}

impl Store {
    pub(super) fn watch(&mut self, process: usize, kind: Kind, after: u64) -> impl Stream<Item = Bytes> + use<> {
        let (lines, receiver) = mpsc::unbounded_channel();
        let mut watch = Watch { process, kind, lines, stalled_until: Instant::now(), expired: false };
        if after < self.compacted {
            watch.expire();
        }
        for event in self.events.iter().filter(|event| event.kind == kind && event.version > after) {
            watch.send(event.line(), Duration::ZERO);
        }
        self.watches.retain(|old| (old.process, old.kind) != (process, kind));
        self.watches.push(watch);
        stream::unfold(receiver, async |mut receiver| {
            let (due, line) = receiver.recv().await?;
            if due > Instant::now() {
                sleep_until(due).await;
            }
            Some((line, receiver))
        })
    }

    pub(super) fn announce(&mut self, event: Event) {
        self.watches
            .retain(|watch| watch.kind != event.kind || watch.send(event.line(), self.lags[event.kind as usize]));
        self.events.push(event);
    }

    pub(crate) fn forget_watches_of(&mut self, process: usize) {
        self.watches.retain(|watch| watch.process != process);
    }

    /// Silences every watch, as when the API server's machine is lost: no client is told, and no event arrives any
    /// more.
    pub(crate) fn silence_watches(&mut self) {
        self.watches.iter_mut().for_each(|watch| watch.expired = true);
    }

    /// Ends every watch, as when the API server restarts.
    pub(crate) fn break_watches(&mut self) {
        self.watches.clear();
        self.events.clear();
        self.compacted = self.version;
    }
}

impl World {
    /// Holds some watches back. With `skip` they then have to list again.
    pub(crate) fn stall_watches(&mut self, time: Duration, skip: bool) {
        for watch in self.api.watches.iter_mut().filter(|_| self.rng.u8(..3) == 0) {
            watch.stalled_until = watch.stalled_until.max(Instant::now() + time);
            if skip {
                watch.expire();
            }
        }
    }
}
