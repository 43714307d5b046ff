//! What the emulator has that the real services on their fake drivers cannot show: its faults, options and guests.

use std::{fs, os::unix::fs::FileExt, time::Duration};

use diskmoor_emulator::openstack::{
    ApiError, Fault, OTHER_REGION, Op, OpenStack, Options, PROJECT_ID, ServerSpec, USER, VolumeSpec,
};
use serde_json::{Value, json};

use crate::client::{Answer, Client, password_login, text};

struct EmulatedCloud {
    cloud: OpenStack,
    client: Client,
    server: String,
    volume: String,
}

impl EmulatedCloud {
    /// A cloud with no latency, so what is not held is done by the next look.
    async fn new(options: Options) -> Self {
        let cloud = OpenStack::start(Options { latency: Duration::ZERO, ..options }).await.unwrap();
        let client = Client::log_in(&cloud.auth_url(), Some(cloud.ca_pem()), USER, &cloud.password()).await;
        let server = cloud.add_server(ServerSpec::new("a").config_drive(true)).id;
        Self { volume: cloud.add_volume(VolumeSpec::new("data")), cloud, client, server }
    }

    fn attach(&self, volume: &str) -> impl Future<Output = reqwest::Result<Answer>> + use<> {
        let (client, call) = (self.client.clone(), format!("POST nova /servers/{}/os-volume_attachments", self.server));
        let body = json!({"volumeAttachment": {"volumeId": volume}});
        async move { client.try_send(&call, body).await }
    }

    async fn detach(&self) -> u16 {
        let call = format!("DELETE nova /servers/{}/os-volume_attachments/{}", self.server, self.volume);
        self.client.send(&call, Value::Null).await.status
    }

    async fn get(&self, what: &str) -> Answer {
        self.client.send(&format!("GET {what}"), Value::Null).await
    }

    fn attached(&self) -> bool {
        self.cloud.is_attached(&self.server, &self.volume)
    }
}

#[tokio::test]
async fn a_fault_before_a_call_prevents_it_and_one_after_it_does_not() {
    let faults = [
        (Fault::reject(ApiError::throttled(3)), 429, false),
        (Fault::drop_request(), 0, false),
        (Fault::error_after_effect(), 500, true),
        (Fault::drop_after_effect(), 0, true),
    ];
    for (fault, status, happens) in faults {
        let rig = EmulatedCloud::new(Options::default()).await;
        let other = rig.cloud.add_volume(VolumeSpec::new("other"));
        rig.cloud.inject(fault.volume(&rig.volume).once());
        assert_eq!(rig.attach(&other).await.unwrap().status, 200);
        let answer = rig.attach(&rig.volume).await.ok();
        assert_eq!((answer.as_ref().map_or(0, |it| it.status), rig.attached()), (status, happens));
        assert_eq!(answer.is_some_and(|it| it.headers.get("retry-after").is_some_and(|it| it == "3")), status == 429);
        let call = rig.cloud.journal().pop().unwrap();
        assert_eq!((call.op, call.status, call.volume), (Op::Attach, status, Some(rig.volume.clone())));
        assert_eq!(rig.attach(&rig.volume).await.unwrap().status, if happens { 400 } else { 200 });
    }
}

#[tokio::test]
async fn a_held_request_lands_after_its_client_has_gone() {
    let rig = EmulatedCloud::new(Options::default()).await;
    let held = rig.cloud.inject(Fault::hold_request());
    let request = tokio::spawn(rig.attach(&rig.volume));
    held.reached().await;
    request.abort();
    assert!(!rig.attached());
    held.release();
    assert!(rig.attached());
}

#[tokio::test]
async fn a_dead_host_finishes_nothing_and_answers_no_attach_until_it_is_back() {
    let rig = EmulatedCloud::new(Options::default()).await;
    rig.cloud.attach(&rig.server, &rig.volume).unwrap();
    let held = rig.cloud.inject(Fault::hold_operation());
    assert_eq!(rig.detach().await, 202);
    rig.cloud.set_host_down(&rig.server, true).unwrap();
    held.release();

    let other = rig.cloud.add_volume(VolumeSpec::new("other"));
    let arrival = rig.cloud.inject(Fault::hold_request());
    let request = tokio::spawn(rig.attach(&other));
    arrival.reached().await;
    arrival.release();
    let statuses = || rig.cloud.volumes().into_iter().map(|volume| volume.status).collect::<Vec<_>>();
    assert_eq!(statuses(), ["detaching", "available"]);
    assert!(rig.attached());

    rig.cloud.set_host_down(&rig.server, false).unwrap();
    assert_eq!(request.await.unwrap().unwrap().status, 200);
    assert_eq!(statuses(), ["available", "in-use"]);
}

#[tokio::test]
async fn a_volume_left_reserved_is_freed_by_deleting_its_record() {
    let rig = EmulatedCloud::new(Options::default()).await;
    rig.cloud.attach(&rig.server, &rig.volume).unwrap();
    rig.cloud.inject(Fault::leave_reserved());
    assert_eq!(rig.detach().await, 202);
    let left = rig.cloud.volume(&rig.volume).unwrap();
    assert_eq!((left.status.as_str(), rig.attached(), rig.detach().await), ("reserved", false, 404));
    rig.client.expect(&format!("DELETE cinder /attachments/{}", left.records[0]), Value::Null).await;
    assert_eq!(rig.cloud.volume(&rig.volume).unwrap().status, "available");
}

#[tokio::test]
async fn a_server_takes_no_disk_too_many_and_none_from_another_zone() {
    let rig = EmulatedCloud::new(Options { disks_per_server: 2, cross_zone_attach: false, ..Options::default() }).await;
    let far = rig.cloud.add_volume(VolumeSpec::new("far").zone("moon"));
    for (volume, status) in [(&far, 400), (&rig.volume, 200), (&rig.cloud.add_volume(VolumeSpec::new("more")), 403)] {
        assert_eq!(rig.attach(volume).await.unwrap().status, status);
    }
    assert_eq!(rig.cloud.volumes_on(&rig.server), [rig.volume.as_str()]);
}

#[tokio::test]
async fn a_token_ends_with_its_lifetime_or_when_it_is_revoked() {
    let rig = EmulatedCloud::new(Options { token_lifetime: Duration::ZERO, ..Options::default() }).await;
    assert_eq!(rig.get("nova /servers").await.status, 401);
    let rig = EmulatedCloud::new(Options::default()).await;
    assert_eq!(rig.get("nova /servers").await.status, 200);
    rig.cloud.expire_tokens();
    assert_eq!(rig.get("nova /servers").await.status, 401);
}

#[tokio::test]
async fn the_first_region_in_the_catalog_is_another_cloud() {
    let mut rig = EmulatedCloud::new(Options { project_in_url: true, ..Options::default() }).await;
    let volume = format!("cinder /volumes/{}", rig.volume);
    assert!(rig.client.endpoints[2].1.ends_with(PROJECT_ID));
    assert_eq!(rig.get(&volume).await.status, 200);
    let login = rig.client.expect("POST keystone /auth/tokens", password_login(USER, &rig.cloud.password())).await;
    let first = &login.body["token"]["catalog"][2]["endpoints"][0];
    assert_eq!(first["region_id"], OTHER_REGION);
    rig.client.endpoints[2].1 = text(&first["url"]);
    assert_eq!(rig.get(&volume).await.status, 404);
    assert_eq!(rig.get("cinder /volumes").await.body, json!({"volumes": []}));
}

#[tokio::test]
async fn a_server_learns_its_id_from_the_metadata_service_and_from_its_config_drive() {
    let dir = tempfile::tempdir().unwrap();
    let metadata_address = Some(([127, 0, 0, 1], 0).into());
    let rig =
        EmulatedCloud::new(Options { metadata_address, backing: Some(dir.path().into()), ..Options::default() }).await;
    let read = |server: &str| {
        let url = rig.cloud.metadata_url(server).unwrap() + "/openstack/latest/meta_data.json";
        rig.client.http.get(url).send()
    };
    let served = read("a").await.unwrap().text().await.unwrap();
    assert_eq!(serde_json::from_str::<Value>(&served).unwrap()["uuid"], rig.server);
    assert_eq!(read("b").await.unwrap().status(), 404);
    let drive = fs::read(rig.cloud.dev_root(&rig.server).unwrap().join("disk/by-label/config-2")).unwrap();
    assert!(drive[16 * 2048..].starts_with(b"\x01CD001") && String::from_utf8_lossy(&drive).contains(&served));
}

#[tokio::test]
async fn a_restore_has_the_data_of_its_snapshot_and_a_clone_that_of_now() {
    let dir = tempfile::tempdir().unwrap();
    let rig = EmulatedCloud::new(Options { backing: Some(dir.path().into()), ..Options::default() }).await;
    let open = |id: &str| fs::File::options().read(true).write(true).open(rig.cloud.volume_file(id).unwrap()).unwrap();
    let create = async |kind: &str, fields: Value| {
        text(&rig.client.expect(&format!("POST cinder /{kind}s"), json!({kind: fields})).await.body[kind]["id"])
    };
    open(&rig.volume).write_all_at(b"old", 1 << 29).unwrap();
    let snapshot = create("snapshot", json!({"volume_id": rig.volume})).await;
    open(&rig.volume).write_all_at(b"new", 1 << 29).unwrap();
    for (source, content) in [(json!({"snapshot_id": snapshot}), b"old"), (json!({"source_volid": rig.volume}), b"new")]
    {
        let copy = create("volume", source).await;
        rig.client.expect(&format!("POST cinder /volumes/{copy}/action"), json!({"os-extend": {"new_size": 2}})).await;
        let mut read = [0; 3];
        open(&copy).read_exact_at(&mut read, 1 << 29).unwrap();
        assert_eq!((&read, open(&copy).metadata().unwrap().len()), (content, 2 << 30));
    }
    assert_eq!(rig.cloud.backing_failures(), [""; 0]);
}
