//! Puts a call before its disk's planner, and waits for the reply.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use diskmoor_core::{
    ops::{CallId, CsiCall, CsiOutput, CsiReply, CsiRequest},
    view::Key,
};
use diskmoor_types::{Code, DiskId};
use tokio::{sync::watch, time::timeout};

use crate::states::States;

/// Makes one call. If `limit` runs out, the error says what the call was waiting for.
pub(super) async fn make(
    states: &States,
    disk: &DiskId,
    handle: &str,
    request: CsiRequest,
    limit: Duration,
) -> Result<CsiOutput, (Code, String)> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let (id, key) = (CallId(NEXT.fetch_add(1, Ordering::Relaxed)), Key::Disk(disk.clone()));
    let (sender, mut replies) = watch::channel(CsiReply::Waiting("The controller waits for the API server.".into()));
    if !states.begin_call(&key, CsiCall { id, handle: handle.into(), request }, sender) {
        return Err((Code::Aborted, "Another call about this volume is under way. Try again.".into()));
    }
    let _open = OpenCall { states, key: &key, id };
    states.enqueue(key.clone());
    // Whether the wait runs out or not, the last reply is the one to give.
    let _ = timeout(limit, replies.wait_for(CsiReply::is_final)).await;
    let reply = replies.borrow().clone();
    match reply {
        CsiReply::Done(output) => Ok(output),
        CsiReply::Refused(code, message) => Err((code, message)),
        CsiReply::Waiting(cause) => Err((Code::DeadlineExceeded, format!("Not done in time; call again. {cause}"))),
    }
}

/// Withdraws a call when it is dropped, however the call ends.
struct OpenCall<'a> {
    states: &'a States,
    key: &'a Key,
    id: CallId,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.states.end_call(self.key.clone(), self.id);
    }
}
