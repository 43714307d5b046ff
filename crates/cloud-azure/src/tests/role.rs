//! The roles in `deploy/` against the calls that the client makes. The contract suite checks its calls too.

use std::collections::BTreeSet;

use diskmoor_cloud::Secrets;
use diskmoor_types::SnapshotRequest;

use super::{provisioning::volume_request, *};

const DEFAULT: &str = include_str!("../../../../deploy/azure-role.json");
const POWER_OFF: &str = include_str!("../../../../deploy/azure-role-power-off.json");

pub(super) fn granted() -> BTreeSet<String> {
    &actions(DEFAULT) | &actions(POWER_OFF)
}

fn actions(role: &str) -> BTreeSet<String> {
    let role: Value = serde_json::from_str(role).unwrap();
    role["Actions"].as_array().unwrap().iter().map(|action| action.as_str().unwrap().to_lowercase()).collect()
}

/// ARM's rule: the provider, the path without its names, and a word for the method.
pub(super) fn needed_by(calls: &[emulator::Call]) -> BTreeSet<String> {
    let action = |call: &emulator::Call| {
        let path = call.path.to_lowercase();
        let (provider, rest) = path.split_once("/providers/").and_then(|(_, rest)| rest.split_once('/')).unwrap();
        let verb = match call.method.as_str() {
            "GET" => "read",
            "PUT" | "PATCH" => "write",
            "DELETE" => "delete",
            _ => "action",
        };
        format!("{provider}/{}/{verb}", rest.split('/').step_by(2).collect::<Vec<_>>().join("/"))
    };
    calls.iter().filter(|call| !matches!(call.kind, CallKind::Token | CallKind::Discovery)).map(action).collect()
}

#[tokio::test]
async fn the_shipped_roles_grant_exactly_the_clients_calls_and_the_default_one_stops_no_vm() {
    let (rig, request) = (AttachFixture::new().await, volume_request("pv", &[]));
    let handle = rig.cloud.resolve_volume(&request).unwrap().handle;
    rig.cloud.create_disk(&request, &handle, Secrets::NONE, Primary).await.unwrap();
    for vm in [rig.vm.clone(), rig.add_vm(VmSpec::uniform("pool", 0))] {
        rig.cloud.find_vm(&vm.computer_name, Primary).await.unwrap().unwrap();
        rig.cloud.list_vms(&[VmId::new(&vm.id)]).await;
        rig.slots(&rig.read(&vm).await).await.unwrap();
        // A repeated attach is sent as a list.
        for update in [rig.attaching(&handle, 0).await, rig.attaching(&handle, 0).await, detaching(&handle, false)] {
            rig.cloud.update(&rig.read(&vm).await, &update, Primary).await.unwrap();
        }
        rig.cloud.power_off(&VmId::new(&vm.id), None, Primary).await.unwrap();
    }
    let request = SnapshotRequest { name: "snapshot".into(), source: handle.clone(), ..SnapshotRequest::default() };
    let snapshot = rig.cloud.create_snapshot(&request, Secrets::NONE, Primary).await.unwrap();
    rig.cloud.delete_snapshot(&snapshot.handle, Secrets::NONE, Primary).await.unwrap();
    rig.cloud.delete_disk(&DiskId::new(&handle), None, Secrets::NONE, Primary).await.unwrap();
    let mut needed = needed_by(&rig.journal());
    // No call has this action. Azure asks for it on the disk that a snapshot or a clone is made from.
    needed.insert("microsoft.compute/disks/begingetaccess/action".into());
    // Azure asks for this one on the encryption set that an attach names. `doctor` lists the deny assignments.
    needed.extend(
        ["microsoft.compute/diskencryptionsets/read", "microsoft.authorization/denyassignments/read"].map(Into::into),
    );
    let (power_off, others): (BTreeSet<_>, BTreeSet<_>) =
        needed.into_iter().partition(|action| action.contains("/poweroff/"));
    assert_eq!([others, power_off], [DEFAULT, POWER_OFF].map(actions));
}
