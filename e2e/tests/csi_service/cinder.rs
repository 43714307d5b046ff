//! The same service over a back end that names its own volumes and has no LUNs.

use diskmoor_csi::v1::{volume_capability::access_mode::Mode::SingleNodeWriter, *};
use diskmoor_emulator::{
    Vm, VmSpec,
    openstack::{OpenStack, ServerSpec},
};
use tonic::Code::{AlreadyExists, FailedPrecondition};

use crate::rig::{Disk, Rig, service::*};

#[tokio::test]
async fn a_cinder_volume_goes_through_its_whole_life() {
    let (mut rig, service) = (Rig::idle(Default::default()).await, Service::new());
    let cloud = OpenStack::start(Default::default()).await.unwrap();
    let config = cloud.write_config(rig.dir.join("openstack")).unwrap().cloud_conf;
    let server = cloud.add_server(ServerSpec::new(rig.name("a")));
    let stand_in = rig.azure.add_vm(VmSpec::standalone(server.name));
    let node = rig.join(Vm { id: server.id, provider_id: server.provider_id, ..stand_in }).await;
    rig.restart(&[&service.flag(), "--cloud=cinder", &format!("--cloud-config={}", config.display())]).await;

    let volume = service.create(creation("data", 1)).await.unwrap();
    assert_eq!(service.create(creation("data", 1)).await.unwrap(), volume);
    assert_refused(service.create(creation("data", 2)).await, AlreadyExists, "");
    let (mut client, disk) = (service.client(), Disk { name: "data".into(), handle: volume.volume_id });
    client.controller_publish_volume(publication(&disk.handle, &node.name, files(SingleNodeWriter))).await.unwrap();
    assert!(cloud.is_attached(&node.vm.id, &disk.handle));
    assert_refused(service.delete(&disk.handle).await, FailedPrecondition, &node.name);
    service.unpublish(&disk, &node.name).await.unwrap();

    let growth =
        ControllerExpandVolumeRequest { volume_id: disk.handle.clone(), capacity_range: gib(2), ..Default::default() };
    assert_eq!(client.controller_expand_volume(growth).await.unwrap().get_ref().capacity_bytes, 2 << 30);
    let request =
        CreateSnapshotRequest { name: "one".into(), source_volume_id: disk.handle.clone(), ..Default::default() };
    let ready = async || {
        let snapshot = service.client().create_snapshot(request.clone()).await.unwrap().into_inner().snapshot.unwrap();
        snapshot.ready_to_use.then_some(snapshot.snapshot_id).ok_or("not ready")
    };
    let snapshot_id = rig.until("the snapshot", ready).await;
    client.delete_snapshot(DeleteSnapshotRequest { snapshot_id, secrets: secrets() }).await.unwrap();
    service.delete(&disk.handle).await.unwrap();
    assert!(cloud.volume(&disk.handle).is_none());
}
