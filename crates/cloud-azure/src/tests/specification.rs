//! Our requests and the emulator's replies against `azure_mgmt_compute`'s models, which are generated from Azure's
//! specification. Nothing else checks either side against a source that we did not write.

use std::collections::BTreeSet;

use azure_mgmt_compute::package_2024_07_01::models;
use diskmoor_cloud::Secrets;
use diskmoor_types::{Attributes, ContentSource, Resize, SnapshotRequest, VolumeRequest};
use serde::{Serialize, de::DeserializeOwned};

use super::{provisioning::volume_request, *};

/// Parses a body with one model, and gives the fields that the model does not have.
type Check = fn(&Value) -> Vec<String>;

fn unknown_to<M: DeserializeOwned + Serialize>(body: &Value) -> Vec<String> {
    let name = std::any::type_name::<M>().rsplit("::").next().unwrap();
    let model: M = serde_json::from_value(body.clone()).unwrap_or_else(|error| panic!("{body} is no {name}: {error}"));
    lost_fields(name, body, &serde_json::to_value(model).unwrap())
}

/// The specification requires a `location` of every resource. The upstream driver leaves it out of this update, as we do.
fn unknown_to_instance_update(body: &Value) -> Vec<String> {
    let mut body = body.clone();
    body["location"] = "".into();
    unknown_to::<models::VirtualMachineScaleSetVm>(&body)
}

fn lost_fields(path: &str, sent: &Value, kept: &Value) -> Vec<String> {
    match sent {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, value)| lost_fields(&format!("{path}.{key}"), value, &kept[key])).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().flat_map(|(index, item)| lost_fields(path, item, &kept[index])).collect()
        }
        _ => Vec::from_iter((kept.is_null() && !sent.is_null()).then(|| path.to_owned())),
    }
}

/// The models of a call's request and of its reply, by its method and the types in its path.
fn models_of(method: &str, types: &str, is_list: bool) -> Option<(Option<Check>, Check)> {
    use models::*;
    Some(match (method, types, is_list) {
        ("GET", "disks", true) => (None, unknown_to::<DiskList>),
        ("GET", "snapshots", true) => (None, unknown_to::<SnapshotList>),
        ("GET", "skus", _) => (None, unknown_to::<ResourceSkusResult>),
        ("GET", "virtualmachines", true) => (None, unknown_to::<VirtualMachineListResult>),
        ("GET", "virtualmachinescalesets", true) => (None, unknown_to::<VirtualMachineScaleSetListResult>),
        ("GET", "virtualmachinescalesets/virtualmachines", true) => {
            (None, unknown_to::<VirtualMachineScaleSetVmListResult>)
        }
        ("PATCH", "disks", _) => (Some(unknown_to::<DiskUpdate>), unknown_to::<Disk>),
        (_, "disks", _) => (Some(unknown_to::<Disk>), unknown_to::<Disk>),
        (_, "snapshots", _) => (Some(unknown_to::<Snapshot>), unknown_to::<Snapshot>),
        (_, "virtualmachines", _) => (Some(unknown_to::<VirtualMachineUpdate>), unknown_to::<VirtualMachine>),
        (_, "virtualmachinescalesets/virtualmachines", _) => {
            (Some(unknown_to_instance_update), unknown_to::<VirtualMachineScaleSetVm>)
        }
        ("POST", ..) if types.ends_with("attachdetachdatadisks") => {
            (Some(unknown_to::<AttachDetachDataDisksRequest>), unknown_to::<StorageProfile>)
        }
        // The specification of Compute has no model for the status of an operation.
        _ if types.contains("operations") || types.ends_with("poweroff") => return None,
        _ => panic!("no model is named for {method} of {types}"),
    })
}

/// Makes every kind of call that the back end has.
async fn make_every_call(fixture: &AttachFixture) {
    let (cloud, none) = (&fixture.cloud, Secrets::NONE);
    let create = async |request: VolumeRequest| {
        let handle = cloud.resolve_volume(&request).unwrap().handle;
        cloud.create_disk(&request, &handle, none, Primary).await.unwrap().handle
    };
    let class = [
        ("skuName", "Premium_LRS"),
        ("maxShares", "2"),
        ("cachingMode", "None"),
        ("networkAccessPolicy", "DenyAll"),
        ("tags", "a=b"),
    ];
    let handle = create(volume_request("pv", &class)).await;
    let disk = DiskId::new(&handle);
    cloud
        .resize_disk(&disk, &Resize { required_bytes: 64 << 30, limit_bytes: None, capability: None }, none, Primary)
        .await
        .unwrap();
    cloud
        .modify_disk(&disk, &Attributes::from([("skuName".into(), "StandardSSD_LRS".into())]), none, Primary)
        .await
        .unwrap();
    for vm in [fixture.vm.clone(), fixture.add_vm(VmSpec::uniform("pool", 0))] {
        cloud.find_vm(&vm.computer_name, Primary).await.unwrap().unwrap();
        fixture.slots(&fixture.read(&vm).await).await.unwrap();
        // A repeated attach is sent as a list.
        for update in
            [fixture.attaching(&handle, 0).await, fixture.attaching(&handle, 0).await, detaching(&handle, true)]
        {
            cloud.update(&fixture.read(&vm).await, &update, Primary).await.unwrap();
            cloud.disk(&disk, Primary).await.unwrap();
            cloud.list_vms(&[VmId::new(&vm.id)]).await;
        }
        cloud.power_off(&VmId::new(&vm.id), None, Primary).await.unwrap();
        cloud.power(&VmId::new(&vm.id), Primary).await.unwrap();
    }
    let request = SnapshotRequest { name: "snapshot".into(), source: handle, ..SnapshotRequest::default() };
    let source = Some(ContentSource::Snapshot(cloud.create_snapshot(&request, none, Primary).await.unwrap().handle));
    create(VolumeRequest { source, required_bytes: 64 << 30, ..volume_request("copy", &[]) }).await;
}

#[tokio::test]
async fn every_request_and_every_reply_has_only_what_azures_specification_has() {
    let fixture =
        AttachFixture::on(TestCloud::new(Options { keep_bodies: true, ..Options::default() }).await, json!({})).await;
    make_every_call(&fixture).await;

    let (mut unknown, mut writes) = (BTreeSet::new(), BTreeSet::new());
    for call in fixture.journal() {
        let (Some(bodies), path) = (call.bodies, call.path.to_lowercase()) else { continue };
        let segments = Vec::from_iter(path.split_once("/microsoft.compute/").unwrap().1.split('/'));
        let types = Vec::from_iter(segments.iter().copied().step_by(2)).join("/");
        let Some((of_request, of_reply)) = models_of(&call.method, &types, segments.len() % 2 == 1) else { continue };
        if let Some(request) = &bodies.request {
            unknown.extend(of_request.unwrap()(request));
            writes.insert((call.method, types));
        }
        unknown.extend(bodies.reply.iter().flat_map(if call.status < 400 {
            of_reply
        } else {
            unknown_to::<models::CloudError>
        }));
    }
    assert_eq!(unknown, BTreeSet::new());
    assert_eq!(writes.len(), 7, "{writes:?}");
}
