//! Power, beyond what the shared contract asks: the calls that it costs, and its races.

use diskmoor_emulator::Power;
use diskmoor_types::Priority::Fence;

use super::*;

async fn power_off(rig: &AttachFixture) -> Result<(), CloudError> {
    rig.cloud.power_off(&VmId::new(&rig.vm.id), None, Fence).await
}

#[tokio::test]
async fn a_power_read_is_one_call_and_a_vm_that_is_down_is_sent_nothing() {
    let rig = AttachFixture::new().await;
    for (power, off) in [(Power::Stopped, true), (Power::Deallocated, true), (Power::Hibernated, false)] {
        rig.set_power(&rig.vm, power).unwrap();
        rig.drain_journal();
        assert_eq!(rig.cloud.power(&VmId::new(&rig.vm.id), Fence).await.unwrap().unwrap().off, off);
        assert_eq!(rig.statuses(CallKind::Read), [200]);
        assert_eq!(kind(power_off(&rig).await), (!off).then_some(ErrorKind::Final));
        assert_eq!(rig.writes(), [""; 0]);
    }
}

#[tokio::test]
async fn a_vm_that_is_deleted_while_it_stops_counts_as_stopped() {
    let rig = AttachFixture::new().await;
    let held = rig.inject(Fault::hold_operation().on(CallKind::PowerOff));
    let (outcome, ()) = tokio::join!(power_off(&rig), async {
        until(|| held.hits() > 0).await;
        rig.delete_vm(&rig.vm).unwrap();
    });
    assert_eq!(outcome, Ok(()));
}

#[tokio::test]
async fn a_power_off_that_waited_for_the_budget_spares_a_replacement_vm() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::reject(ArmError::subscription_throttled(6)).on(CallKind::PowerOff).once());
    assert!(matches!(kind(power_off(&rig).await), Some(ErrorKind::Throttled { .. })));
    rig.drain_journal();
    let (outcome, ()) = tokio::join!(power_off(&rig), async {
        until(|| !rig.statuses(CallKind::Read).is_empty()).await;
        rig.replace_vm(&rig.vm).unwrap();
    });
    assert_eq!((outcome, rig.writes().len(), rig.power(&rig.vm)), (Ok(()), 0, Some(Power::Running)));
}

#[tokio::test]
async fn host_caching_and_the_write_accelerator_stand_in_the_way_of_replicas_in_any_case() {
    let rig = AttachFixture::new().await;
    let obstacle = |key: &str, value: &str| rig.cloud.sharing_obstacle(&[(key.into(), value.into())].into());
    for (key, value) in [("cachingMode", " none "), ("cachingMode", ""), ("writeAcceleratorEnabled", "false")] {
        assert_eq!(obstacle(key, value), None);
    }
    assert!(obstacle("CACHINGMODE", "readonly").unwrap().contains("cachingMode \"readonly\""));
    assert!(obstacle("writeacceleratorenabled", " True").unwrap().contains("writeAcceleratorEnabled"));
}
