//! Nova, and Cinder as Nova leaves it.

use serde_json::{Value, json};

use super::{
    NOTHING,
    volumes::{extend, snapshot_becomes},
};
use crate::{
    client::{Answer, text},
    transcript::Transcript,
};

pub async fn make(t: &mut Transcript) {
    t.note("Servers");
    let a = t.name("node-a", t.stage.add_server("node-a", false).await);
    let b = t.name("node-ab", t.stage.add_server("node-ab", false).await);
    let reads = [&format!("/{a}"), &format!("/{a} 2.1"), &format!("/{NOTHING}"), "?name=node-a", "?name=%5Enode-a$"];
    for what in reads.into_iter().chain(["?name=(", "/detail?limit=1", &format!("?marker={NOTHING}")]) {
        t.get(&format!("nova /servers{what}")).await;
    }
    let disk = add_volume(t, "disk", "__DEFAULT__").await;
    policy(t, &a, &disk).await;
    attaching(t, &a, &b, &disk).await;
    in_use(t, &a, &disk).await;
    detaching(t, &a, &b, &disk).await;
    leftovers(t, &a, &b, &disk).await;
    sharing(t, &a, &b).await;
    power(t, &a, &disk).await;
    ends(t, &a, &disk).await;
}

async fn add_volume(t: &mut Transcript, name: &str, kind: &str) -> String {
    let id = t.create(name, "volume", json!({"size": 1, "volume_type": kind})).await;
    t.volume_becomes(&id, "available").await;
    id
}

async fn attach(t: &mut Transcript, server: &str, volume: &str, version: &str) -> Answer {
    let call = format!("POST nova /servers/{server}/os-volume_attachments {version}");
    t.call(&call, json!({"volumeAttachment": {"volumeId": volume}})).await
}

async fn detach(t: &mut Transcript, server: &str, volume: &str) -> Answer {
    t.call(&format!("DELETE nova /servers/{server}/os-volume_attachments/{volume}"), Value::Null).await
}

async fn act(t: &mut Transcript, server: &str, action: &str) -> Answer {
    t.call(&format!("POST nova /servers/{server}/action"), json!({action: null})).await
}

/// Waits until the action that `answer` began has this result, and returns where to read it.
async fn ended(t: &Transcript, server: &str, answer: Answer, result: &str) -> String {
    let request = answer.headers["x-openstack-request-id"].to_str().unwrap();
    let action = format!("nova /servers/{server}/os-instance-actions/{request}");
    t.until(&action, "/instanceAction/events/0/result", result).await;
    action
}

async fn attach_fully(t: &mut Transcript, server: &str, volume: &str) {
    let answer = attach(t, server, volume, "2.60").await;
    ended(t, server, answer, "Success").await;
}

async fn detach_fully(t: &mut Transcript, server: &str, volume: &str) {
    let answer = detach(t, server, volume).await;
    ended(t, server, answer, "Success").await;
}

/// What each of the services says of the two, and what is so.
async fn look(t: &mut Transcript, server: &str, volume: &str) {
    t.glance(&format!("cinder /volumes/{volume}"), &["/volume/status", "/volume/attachments"]).await;
    t.get(&format!("cinder /attachments?volume_id={volume}&instance_id={server}")).await;
    t.get(&format!("nova /servers/{server}/os-volume_attachments")).await;
    t.note(t.stage.truth(server, volume));
}

async fn state(t: &mut Transcript, server: &str) {
    let pointers = [
        "/server/status",
        "/server/OS-EXT-STS:vm_state",
        "/server/OS-EXT-STS:task_state",
        "/server/OS-EXT-STS:power_state",
        "/server/os-extended-volumes:volumes_attached",
    ];
    t.glance(&format!("nova /servers/{server}"), &pointers).await;
}

/// Records the server's status, without the power state, which the fake hypervisor does not change for a pause or a
/// suspend.
async fn status(t: &mut Transcript, server: &str) {
    let pointers = ["/server/status", "/server/OS-EXT-STS:vm_state", "/server/locked"];
    t.glance(&format!("nova /servers/{server}"), &pointers).await;
}

async fn policy(t: &mut Transcript, a: &str, disk: &str) {
    t.note("What policy refuses");
    t.stage.forbid(true);
    for what in [&format!("nova /servers/{a}"), "nova /servers", &format!("cinder /volumes/{disk}"), "cinder /volumes"]
    {
        let status = t.send(&format!("GET {what}"), Value::Null).await.status;
        t.note(format!("{what}: {status}"));
    }
    t.delete(&format!("cinder /volumes/{disk}")).await;
    t.stage.forbid(false);
}

async fn attaching(t: &mut Transcript, a: &str, b: &str, disk: &str) {
    t.note("An attach that fails");
    for (server, volume) in [(NOTHING, disk), (a, NOTHING), (a, "disk")] {
        attach(t, server, volume, "2.60").await;
    }
    t.stage.fail_next("update");
    let answer = attach(t, a, disk, "2.60").await;
    let action = ended(t, a, answer, "Error").await;
    t.get(&action).await;
    t.get(&format!("nova /servers/{a}/os-instance-actions/req-{NOTHING}")).await;
    look(t, a, disk).await;

    t.note("An attach under way");
    let release = t.stage.hold("update");
    let answer = attach(t, a, disk, "2.60").await;
    look(t, a, disk).await;
    state(t, a).await;
    attach(t, a, disk, "2.60").await;
    attach(t, b, disk, "2.60").await;
    detach(t, a, disk).await;
    t.delete(&format!("cinder /volumes/{disk}")).await;
    release();
    let action = ended(t, a, answer, "Success").await;
    t.get(&action).await;
    look(t, a, disk).await;
    attach(t, b, disk, "2.60").await;
    for version in ["2.60", "2.79", "2.89"] {
        t.get(&format!("nova /servers/{a}/os-volume_attachments/{disk} {version}")).await;
    }
    t.get(&format!("nova /servers/{b}/os-volume_attachments/{disk}")).await;
}

async fn in_use(t: &mut Transcript, a: &str, disk: &str) {
    t.note("A volume in use");
    let record = t.get("cinder /attachments/detail").await["attachments"][0]["id"].clone();
    t.delete(&format!("cinder /attachments/{}", text(&record))).await;
    t.delete(&format!("cinder /volumes/{disk}")).await;
    for action in [json!({"os-force_detach": {}}), json!({"os-reset_status": {"status": "available"}})] {
        t.call(&format!("POST cinder /volumes/{disk}/action"), action).await;
    }
    extend(t, disk, 2, "3.41").await;
    extend(t, disk, 2, "3.42").await;
    t.until(&format!("cinder /volumes/{disk}"), "/volume/size", 2).await;
    t.volume_becomes(disk, "in-use").await;
    look(t, a, disk).await;
    t.call("POST cinder /snapshots", json!({"snapshot": {"volume_id": disk}})).await;
    t.call("POST cinder /snapshots 3.66", json!({"snapshot": {"volume_id": disk, "force": false}})).await;
    let snapshot = t.create("forced", "snapshot", json!({"volume_id": disk, "force": true})).await;
    snapshot_becomes(t, &snapshot, "available").await;
    let clone = t.create("live-clone", "volume", json!({"source_volid": disk})).await;
    t.volume_becomes(&clone, "available").await;
}

async fn detaching(t: &mut Transcript, a: &str, b: &str, disk: &str) {
    t.note("Detaches that are refused, and one that fails");
    for (server, volume) in [(NOTHING, disk), (a, NOTHING), (b, disk)] {
        detach(t, server, volume).await;
    }
    t.stage.set_host_down(a, true).await;
    detach(t, a, disk).await;
    state(t, a).await;
    t.stage.set_host_down(a, false).await;
    t.stage.fail_next("update");
    let answer = detach(t, a, disk).await;
    ended(t, a, answer, "Error").await;
    look(t, a, disk).await;

    t.note("A detach under way");
    let (release, forget) = (t.stage.hold("update"), t.stage.hold("forget"));
    let answer = detach(t, a, disk).await;
    look(t, a, disk).await;
    detach(t, a, disk).await;
    release();
    t.note("Cinder is free before Nova");
    t.volume_becomes(disk, "available").await;
    look(t, a, disk).await;
    attach(t, b, disk, "2.60").await;
    detach(t, a, disk).await;
    forget();
    ended(t, a, answer, "Success").await;
    look(t, a, disk).await;
}

async fn leftovers(t: &mut Transcript, a: &str, b: &str, disk: &str) {
    t.note("A record that Nova does not know");
    let record = t.name("leftover", t.stage.reserve(a, disk).await);
    look(t, a, disk).await;
    t.get(&format!("cinder /attachments/{record}")).await;
    t.get("cinder /attachments?limit=1").await;
    t.get(&format!("cinder /attachments?marker={record}")).await;
    t.get(&format!("cinder /attachments?marker={NOTHING}")).await;
    attach(t, b, disk, "2.60").await;
    detach(t, a, disk).await;
    t.note("Its own server can attach, and it outlasts that");
    attach_fully(t, a, disk).await;
    detach_fully(t, a, disk).await;
    look(t, a, disk).await;
    for _ in 0..2 {
        t.delete(&format!("cinder /attachments/{record}")).await;
    }
    look(t, a, disk).await;

    for server in [a, NOTHING] {
        t.note("A complete record that Nova does not know");
        let record = t.stage.strand(server, disk).await;
        look(t, server, disk).await;
        attach(t, b, disk, "2.60").await;
        t.delete(&format!("cinder /attachments/{record}")).await;
        t.glance(&format!("cinder /volumes/{disk}"), &["/volume/status"]).await;
    }
}

async fn sharing(t: &mut Transcript, a: &str, b: &str) {
    t.note("Multiattach");
    let shared = add_volume(t, "shared", "multiattach").await;
    attach(t, a, &shared, "2.59").await;
    let release = t.stage.hold("update");
    let answer = attach(t, a, &shared, "2.60").await;
    attach(t, b, &shared, "2.60").await;
    release();
    ended(t, a, answer, "Success").await;
    attach(t, a, &shared, "2.60").await;

    let release = t.stage.hold("update");
    let answer = attach(t, b, &shared, "2.60").await;
    look(t, b, &shared).await;
    detach(t, a, &shared).await;
    release();
    ended(t, b, answer, "Success").await;
    t.glance(&format!("cinder /volumes/{shared}"), &["/volume/status", "/volume/attachments/1/volume_id"]).await;

    let release = t.stage.hold("update");
    let answer = detach(t, a, &shared).await;
    detach(t, b, &shared).await;
    release();
    ended(t, a, answer, "Success").await;
    look(t, b, &shared).await;
    detach_fully(t, b, &shared).await;
    attach(t, b, &shared, "2.101").await;
    t.volume_becomes(&shared, "in-use").await;
}

async fn power(t: &mut Transcript, a: &str, disk: &str) {
    t.note("A stop that fails, and one that does not");
    attach_fully(t, a, disk).await;
    t.stage.fail_next("stop");
    let answer = act(t, a, "os-stop").await;
    let action = ended(t, a, answer, "Error").await;
    t.get(&action).await;
    t.server_becomes(a, "ACTIVE").await;
    let release = t.stage.hold("stop");
    act(t, a, "os-stop").await;
    state(t, a).await;
    act(t, a, "os-stop").await;
    detach(t, a, disk).await;
    release();
    t.server_becomes(a, "SHUTOFF").await;
    state(t, a).await;
    look(t, a, disk).await;
    act(t, a, "os-stop").await;
    detach_fully(t, a, disk).await;
    attach_fully(t, a, disk).await;
    act(t, a, "os-start").await;
    t.server_becomes(a, "ACTIVE").await;
    act(t, a, "os-start").await;

    for (action, undo) in [("lock", "unlock"), ("suspend", "resume")] {
        t.note(action);
        t.stage.act(a, action).await;
        status(t, a).await;
        act(t, a, "os-stop").await;
        attach(t, a, disk, "2.60").await;
        detach(t, a, disk).await;
        t.stage.act(a, undo).await;
    }
    t.note("pause");
    t.stage.act(a, "pause").await;
    status(t, a).await;
    act(t, a, "os-stop").await;
    detach_fully(t, a, disk).await;
    attach_fully(t, a, disk).await;
    t.stage.act(a, "unpause").await;
}

async fn ends(t: &mut Transcript, a: &str, disk: &str) {
    t.note("A server that is deleted");
    t.stage.delete_server(a).await;
    t.volume_becomes(disk, "available").await;
    look(t, a, disk).await;
    act(t, a, "os-stop").await;

    t.note("A server on a volume");
    let c = t.name("node-c", t.stage.add_server("node-c", true).await);
    let root = t.get(&format!("nova /servers/{c}/os-volume_attachments")).await["volumeAttachments"][0]["id"].clone();
    t.glance(&format!("cinder /volumes/{}", text(&root)), &["/volume/status", "/volume/bootable"]).await;
    t.glance(&format!("nova /servers/{c}"), &["/server/image"]).await;
    detach(t, &c, &text(&root)).await;

    t.note("shelve");
    attach_fully(t, &c, disk).await;
    t.stage.act(&c, "shelve").await;
    state(t, &c).await;
    look(t, &c, disk).await;
    act(t, &c, "os-stop").await;
    detach(t, &c, disk).await;
    look(t, &c, disk).await;
    attach(t, &c, disk, "2.60").await;
    look(t, &c, disk).await;
}
