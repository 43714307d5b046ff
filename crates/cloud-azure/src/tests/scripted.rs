//! Against a scripted ARM: the exact bodies that we send, and replies that the emulator is too faithful to give.

use std::sync::Arc;

use diskmoor_types::Priority::Fence;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt as _, AsyncReadExt as _, AsyncWriteExt as _, BufReader},
    net::TcpListener,
    time::Instant,
};

use super::*;
use crate::{config::endpoints::Endpoints, http};

const COMPUTE: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute";

struct ReceivedRequest {
    /// The request line and the headers.
    head: String,
    body: Value,
    at: Instant,
}

/// A server that gives its answers in order. Tokens still come from an emulator.
struct Script {
    cloud: AzureCloud,
    heard: Arc<Mutex<Vec<ReceivedRequest>>>,
    test_cloud: TestCloud,
}

fn answer(status: u16, headers: &str, body: impl ToString) -> String {
    let body = body.to_string();
    format!("HTTP/1.1 {status} X\r\n{headers}connection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

impl Script {
    async fn new(answers: impl FnOnce(&TestCloud) -> Vec<String>) -> Self {
        Self::configured(json!({}), answers).await
    }

    async fn configured(changes: Value, answers: impl FnOnce(&TestCloud) -> Vec<String>) -> Self {
        let (test_cloud, listener) =
            (TestCloud::new(Options::default()).await, TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (config, http) =
            (test_cloud.config(changes), http::client(test_cloud.env.ssl_cert_file.as_deref()).unwrap());
        let mut endpoints = Endpoints::resolve(&config, &test_cloud.env, &http).await.unwrap();
        endpoints.arm = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let direct = |transport| Arc::new(transport) as _;
        let cloud =
            AzureCloud::assemble(&config, &test_cloud.env, &endpoints, http, Authority::unlimited(), direct).unwrap();
        let heard = Arc::default();
        tokio::spawn(serve(listener, answers(&test_cloud), Arc::clone(&heard)));
        Self { cloud, heard, test_cloud }
    }

    async fn vm(&self) -> Vm {
        self.cloud.vm(&VmId::new(&vm_id()), Primary).await.unwrap().unwrap()
    }

    /// Reads the VM and the disk, and attaches it at LUN 1.
    async fn attach(&self, detach: Vec<Detach>) -> Result<(), CloudError> {
        let vm = self.vm().await;
        let disk = self.cloud.disk(&DiskId::new(&disk_id("New")), Primary).await.unwrap().unwrap();
        let attach = vec![Attach { disk, lun: Lun::new(1), context: [].into() }];
        self.cloud.update(&vm, &Update { attach, detach, deleted: Vec::new() }, Primary).await
    }
}

async fn serve(listener: TcpListener, answers: Vec<String>, heard: Arc<Mutex<Vec<ReceivedRequest>>>) {
    for answer in answers {
        let mut stream = BufReader::new(listener.accept().await.unwrap().0);
        let mut head = String::new();
        while stream.read_line(&mut head).await.unwrap() > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        stream.read_exact(&mut body).await.unwrap();
        heard.lock().push(ReceivedRequest {
            head,
            body: serde_json::from_slice(&body).unwrap_or_default(),
            at: Instant::now(),
        });
        stream.write_all(answer.as_bytes()).await.unwrap();
    }
}

fn vm_id() -> String {
    format!("{COMPUTE}/virtualMachines/a")
}

fn disk_id(name: &str) -> String {
    format!("/subscriptions/other/resourceGroups/Disks/providers/Microsoft.Compute/disks/{name}")
}

fn vm(state: &str, disks: Value) -> String {
    let properties = json!({"vmId": "1", "provisioningState": state, "storageProfile": {"dataDisks": disks}});
    answer(200, "", json!({"id": vm_id(), "etag": "\"7\"", "properties": properties}))
}

fn entry(name: &str, lun: u8) -> Value {
    json!({"lun": lun, "managedDisk": {"id": disk_id(name)}})
}

fn new_disk() -> String {
    answer(200, "", json!({"id": disk_id("New"), "properties": {"encryption": {"diskEncryptionSetId": "/set"}}}))
}

fn accepted(headers: &str) -> String {
    answer(202, &format!("azure-asyncoperation: /operations/1?sig=a%2Bb\r\n{headers}"), "")
}

fn status(status: &str, headers: &str) -> String {
    answer(200, headers, json!({"status": status}))
}

#[tokio::test]
async fn a_post_names_only_our_disks_even_in_another_subscription_and_never_ties_them_to_the_vm() {
    let listed = json!([entry("old", 0), entry("foreign", 9)]);
    let script =
        Script::new(|_| vec![vm("Succeeded", listed), new_disk(), accepted(""), status("Succeeded", "")]).await;
    script.attach(detaching(&disk_id("old"), true).detach).await.unwrap();
    let heard = script.heard.lock();
    assert!(heard[1].head.starts_with("GET /subscriptions/other/resourceGroups/disks/"), "{}", heard[1].head);
    let attach = json!({
        "diskId": disk_id("New"), "lun": 1, "caching": "ReadOnly", "deleteOption": "Detach",
        "diskEncryptionSet": {"id": "/set"},
    });
    let detach = json!({"diskId": disk_id("old").replace("Disks", "disks"), "detachOption": "ForceDetach"});
    assert_eq!(heard[2].body, json!({"dataDisksToAttach": [attach], "dataDisksToDetach": [detach]}));
    assert!(heard[3].head.starts_with("GET /operations/1?sig=a%2Bb "));
}

#[tokio::test]
async fn a_list_keeps_every_other_entry_exactly_as_azure_gave_it() {
    let unmanaged = json!({"lun": 5, "vhd": {"uri": "x"}, "caching": "New", "deleteOption": "Delete", "future": [1]});
    let leaving = json!({"lun": 6, "managedDisk": {"id": disk_id("leaving")}, "toBeDetached": true});
    let (before, now) = (json!([entry("old", 0)]), json!([unmanaged, entry("old", 0), leaving]));
    let no_such_call = answer(404, "", "<html>");
    let answers = [vm("Succeeded", before), new_disk(), no_such_call, vm("Failed", now), accepted("")];
    let script = Script::new(|_| answers.into_iter().chain([status("Succeeded", "")]).collect()).await;
    script.attach(detaching(&disk_id("old"), false).detach).await.unwrap();

    let old = json!({"lun": 0, "managedDisk": {"id": disk_id("old")}, "toBeDetached": true});
    let new = json!({
        "lun": 1, "name": "New", "createOption": "Attach", "caching": "ReadOnly", "deleteOption": "Detach",
        "managedDisk": {"id": disk_id("New"), "diskEncryptionSet": {"id": "/set"}},
    });
    let write = &script.heard.lock()[4];
    assert!(write.head.starts_with("PATCH ") && write.head.contains("if-match: \"7\""), "{}", write.head);
    assert_eq!(write.body, json!({"properties": {"storageProfile": {"dataDisks": [unmanaged, old, leaving, new]}}}));
}

#[tokio::test]
async fn no_poll_comes_sooner_than_retry_after() {
    let wait = "retry-after: 1\r\n";
    let answers =
        vec![vm("Succeeded", json!([])), new_disk(), accepted(wait), status("New", wait), status("succeeded", "")];
    let script = Script::new(|_| answers).await;
    script.attach(Vec::new()).await.unwrap();
    assert!(script.heard.lock()[2..].windows(2).all(|pair| pair[1].at - pair[0].at >= Duration::from_secs(1)));
}

#[tokio::test]
async fn a_forced_detach_is_polled_as_soon_as_retry_after_allows() {
    let wait = "retry-after: 2\r\n";
    let listed = vm("Succeeded", json!([entry("old", 0)]));
    let script =
        Script::new(|_| vec![listed, accepted(wait), status("InProgress", wait), status("Succeeded", "")]).await;
    script.cloud.update(&script.vm().await, &detaching(&disk_id("old"), true), Fence).await.unwrap();
    let gaps: Vec<_> = script.heard.lock()[1..].windows(2).map(|pair| (pair[1].at - pair[0].at).as_secs()).collect();
    assert!(matches!(gaps[..], [2..4, 2..4]), "{gaps:?}");
}

#[tokio::test]
async fn a_power_off_skips_the_shutdown_and_states_that_it_has_no_body() {
    let script = Script::new(|_| vec![vm("Succeeded", json!([])), accepted(""), status("Succeeded", "")]).await;
    script.cloud.power_off(&VmId::new(&vm_id()), Some("1"), Fence).await.unwrap();
    let heard = script.heard.lock();
    assert!(heard[0].head.contains("&$expand=instanceView "), "{}", heard[0].head);
    let line = format!("POST {}/powerOff?api-version=2024-07-01&skipShutdown=true ", vm_id());
    assert!(heard[1].head.starts_with(&line) && heard[1].head.contains("content-length: 0\r\n"));
}

#[tokio::test]
async fn without_an_operation_on_arms_origin_the_vm_is_watched_and_must_show_our_change() {
    for (link, ending, expected) in [
        ("azure-asyncoperation", vm("Succeeded", json!([entry("new", 1)])), None),
        ("location", vm("Succeeded", json!([])), Some(ErrorKind::Uncertain)),
        ("x-nothing", vm("Failed", json!([entry("new", 1)])), Some(ErrorKind::Uncertain)),
    ] {
        let script = Script::new(|test_cloud| {
            let accepted = answer(202, &format!("{link}: {}/operations/1\r\n", test_cloud.url()), "");
            vec![vm("Succeeded", json!([])), new_disk(), accepted, vm("Updating", json!([entry("new", 1)])), ending]
        })
        .await;
        assert_eq!(kind(script.attach(Vec::new()).await), expected);
        assert_eq!(script.heard.lock().len(), 5);
        assert!(
            script.test_cloud.journal().iter().all(|call| call.kind == CallKind::Token),
            "the token left ARM's origin"
        );
    }
}

#[tokio::test]
async fn a_next_link_or_a_redirect_to_another_origin_is_not_followed() {
    let script = Script::new(|test_cloud| {
        let page = json!({"value": [], "nextLink": format!("{}/next", test_cloud.url())});
        vec![answer(200, "", page), answer(307, &format!("location: {}/moved\r\n", test_cloud.url()), "")]
    })
    .await;
    assert!(script.cloud.find_vm("a", Primary).await.is_err());
    assert!(script.cloud.vm(&VmId::new(&vm_id()), Primary).await.is_err());
    assert!(script.test_cloud.journal().iter().all(|call| call.kind == CallKind::Token), "the token left ARM's origin");
}

#[tokio::test]
async fn an_answer_that_is_not_azures_is_an_error() {
    let stranger = json!({"id": format!("{}b", vm_id()), "properties": {"storageProfile": {}}});
    let answers =
        vec![answer(404, "", "<html>"), answer(200, "", "{}"), answer(204, "", ""), answer(200, "", stranger)];
    let script = Script::new(|_| answers).await;
    for _ in 0..4 {
        assert_eq!(kind(script.cloud.vm(&VmId::new(&vm_id()), Primary).await), Some(ErrorKind::Retryable));
    }
}

#[tokio::test]
async fn a_vm_that_a_list_lacks_is_read_on_its_own_before_it_counts_as_absent() {
    let absent = answer(404, "", json!({"error": {"code": "ResourceNotFound"}}));
    let script = Script::new(|_| vec![answer(200, "", json!({"value": []})), vm("Succeeded", json!([])), absent]).await;
    let list_vms = script.cloud.list_vms(&[VmId::new(&vm_id()), VmId::new(&format!("{}b", vm_id()))]).await;
    assert!(matches!(list_vms[..], [(_, Ok(Some(_))), (_, Ok(None))]), "{list_vms:?}");
}

#[tokio::test]
async fn a_write_that_could_not_connect_has_had_no_effect() {
    let script = Script::new(|_| vec![vm("Succeeded", json!([])), new_disk()]).await;
    let error = script.attach(Vec::new()).await.unwrap_err();
    assert!(error.kind == ErrorKind::Retryable && error.message.contains("cannot connect"), "{error:?}");
}

#[tokio::test]
async fn a_listed_premium_v2_disk_with_a_host_cache_does_not_block_the_list() {
    let mut invalid = json!({"lun": 0, "caching": "ReadOnly"});
    invalid["managedDisk"] = json!({"id": disk_id("old"), "storageAccountType": "PremiumV2_LRS"});
    let listed = vm("Failed", json!([invalid]));
    let answers = vec![listed.clone(), answer(405, "", ""), listed, accepted(""), status("Succeeded", "")];
    let script = Script::new(|_| answers).await;
    script.cloud.update(&script.vm().await, &detaching(&disk_id("old"), false), Primary).await.unwrap();
    assert_eq!(script.heard.lock()[3].body["properties"]["storageProfile"]["dataDisks"][0]["caching"], "None");
}

#[tokio::test]
async fn copies_are_made_in_the_edge_zone_and_keep_every_byte_of_an_imported_source() {
    let source = format!("{COMPUTE}/disks/imported");
    let properties =
        json!({"provisioningState": "Succeeded", "diskSizeGB": 30, "diskSizeBytes": (30_i64 << 30) + (1 << 20)});
    let imported = answer(200, "", json!({"id": source, "location": "westus", "properties": properties}));
    let round = [answer(404, "", json!({"error": {"code": "ResourceNotFound"}})), imported, answer(400, "", "")];
    let edge_zone = json!({"extendedLocationName": "losangeles", "extendedLocationType": "EdgeZone"});
    let script = Script::configured(edge_zone, |_| round.iter().cycle().take(9).cloned().collect()).await;
    for gib in [30, 31] {
        let source = Some(diskmoor_types::ContentSource::Disk(source.clone()));
        let request = diskmoor_types::VolumeRequest {
            source,
            required_bytes: gib << 30,
            ..provisioning::volume_request("pv", &[])
        };
        script
            .cloud
            .create_disk(&request, &format!("{COMPUTE}/disks/pv"), diskmoor_cloud::Secrets::NONE, Primary)
            .await
            .unwrap_err();
    }
    let request = diskmoor_types::SnapshotRequest { name: "snapshot".into(), source, ..Default::default() };
    script.cloud.create_snapshot(&request, diskmoor_cloud::Secrets::NONE, Primary).await.unwrap_err();

    let heard = script.heard.lock();
    let bodies = [2, 5, 8].map(|index| &heard[index].body);
    assert_eq!(bodies.map(|body| &body["extendedLocation"]), [&json!({"name": "losangeles", "type": "EdgeZone"}); 3]);
    assert_eq!(bodies.map(|body| body["properties"]["diskSizeGB"].as_u64()), [None, Some(31), None]);
}

#[tokio::test]
async fn a_missing_write_and_a_lockdown_are_found_by_reads() {
    let role = json!({"actions": ["*/read", "microsoft.compute/*"], "notActions": ["Microsoft.Compute/snapshots/*"]});
    let denial = |name: &str, principal: &str| {
        let permissions = json!([{"actions": ["*"], "notActions": ["*/read", "*/write", "*/action"]}]);
        json!({"properties": {"denyAssignmentName": name, "permissions": permissions, "principals": [{"id": principal}]}})
    };
    let lists = [
        json!([role, {"actions": ["Microsoft.Compute/snapshots/read"]}]),
        json!([denial("lockdown", "00000000-0000-0000-0000-000000000000"), denial("another's", "1234")]),
    ];
    let script = Script::new(|_| lists.map(|list| answer(200, "", json!({"value": list}))).into()).await;
    let access = script.cloud.group_access().await.unwrap();
    assert_eq!(access.missing, ["Microsoft.Compute/snapshots/write", "Microsoft.Compute/snapshots/delete"]);
    assert_eq!(
        access.denied.unwrap(),
        ["lockdown denies Microsoft.Compute/disks/delete, Microsoft.Compute/snapshots/delete"]
    );
    assert!(script.heard.lock().iter().all(|request| request.head.starts_with("GET ")));
}
