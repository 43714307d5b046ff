//! Which write is chosen, what it carries, and how it is followed.

use diskmoor_emulator::{Caching, Concurrent, DiskSku, FirstReply, MomentKind};
use diskmoor_types::Priority::Fence;
use diskmoor_types::ProvisioningState;

use super::*;

#[tokio::test]
async fn an_attach_costs_one_write_and_one_poll() {
    let rig = AttachFixture::new().await;
    let (vm, update) = (rig.read(&rig.vm).await, rig.attaching(&rig.disk, 0).await);
    rig.drain_journal();
    rig.cloud.update(&vm, &update, Primary).await.unwrap();
    assert_eq!(rig.journal().iter().map(|call| call.kind).collect::<Vec<_>>(), [CallKind::VmUpdate, CallKind::Poll]);
    assert_eq!(rig.writes(), ["POST"]);
}

#[tokio::test]
async fn a_refused_post_is_not_tried_again_for_a_while() {
    for post in [Post::Forbidden, Post::Unsupported] {
        let rig = AttachFixture::with(Switches { post, ..Switches::default() }).await;
        rig.attach_own().await.unwrap();
        rig.apply(detaching(&rig.disk, false)).await.unwrap();
        assert_eq!(rig.writes(), ["POST", "PATCH", "PATCH"]);

        rig.configure(|options| options.switches.post = Post::Served);
        pass_time(901).await;
        rig.attach_own().await.unwrap();
        assert_eq!(rig.writes()[3..], ["POST"]);
    }
}

#[tokio::test]
async fn a_refusal_of_one_disk_does_not_give_up_the_post() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::reject(ArmError::linked_forbidden(&rig.disk)).once());
    assert_eq!(rig.attach_own().await.unwrap_err().failed_disk, blaming(&rig.disk));
    rig.attach_own().await.unwrap();
    assert_eq!(rig.writes(), ["POST", "POST"]);
}

#[tokio::test]
async fn a_listed_disk_is_not_success_until_the_operation_says_so() {
    for first_reply in [FirstReply::Ok, FirstReply::Accepted, FirstReply::LocationOnly] {
        let rig = AttachFixture::with(Switches { first_reply, ..Switches::default() }).await;
        let held = rig.inject(Fault::hold_operation());
        let polls = rig.inject(Fault::drop_after_effect().on(CallKind::Poll).once());
        tokio::select! {
            early = rig.attach_own() => panic!("returned {early:?} while the operation ran"),
            () = polled(&rig, 3) => {}
        }
        let vm = rig.read(&rig.vm).await;
        assert_eq!(
            (vm.provisioning_state, vm.data_disks.len(), held.hits(), polls.hits()),
            (ProvisioningState::Updating, 1, 1, 1)
        );
    }
}

#[tokio::test]
async fn a_failed_attach_stays_listed_and_an_empty_update_drives_it_again() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::poisoned_disk(&rig.disk).once());
    let error = rig.attach_own().await.unwrap_err();
    assert_eq!((error.kind, error.failed_disk), (ErrorKind::Uncertain, blaming(&rig.disk)));
    assert_eq!(rig.read(&rig.vm).await.provisioning_state, ProvisioningState::Failed);
    assert!(!rig.is_attached(&rig.vm, &rig.disk));
    rig.apply(Update::default()).await.unwrap();
    assert!(rig.is_attached(&rig.vm, &rig.disk));
}

#[tokio::test]
async fn a_list_update_does_not_revive_a_leaving_disk() {
    let rig = AttachFixture::without_post().await;
    let other = rig.add_disk(DiskSpec::new("other"));
    rig.attach_own().await.unwrap();
    let before = rig.read(&rig.vm).await;
    rig.inject(Fault::fail_operation(ArmError::internal()).once());
    rig.apply(detaching(&rig.disk, false)).await.unwrap_err();

    let error = rig.attach_own().await.unwrap_err();
    assert_eq!((error.kind, error.failed_disk), (ErrorKind::Retryable, blaming(&rig.disk)));
    rig.cloud.update(&before, &rig.attaching(&other, 1).await, Primary).await.unwrap();
    assert_eq!(rig.disks_on(&rig.vm).into_iter().map(|it| it.disk).collect::<Vec<_>>(), [other]);
}

#[tokio::test]
async fn a_list_update_is_not_sent_if_the_vm_has_changed_since_the_decision() {
    let rig = AttachFixture::without_post().await;
    rig.attach_own().await.unwrap();
    let (ours, theirs) = (rig.add_disk(DiskSpec::new("ours")), rig.add_disk(DiskSpec::new("theirs")));
    let (stale, attach) = (rig.read(&rig.vm).await, rig.attaching(&ours, 1).await);
    rig.drain_journal();
    let refused = async |update: &Update, why: &str| {
        let error = rig.cloud.update(&stale, update, Primary).await.unwrap_err();
        assert!(error.kind == ErrorKind::Retryable && error.message.contains(why), "{error:?}");
    };

    rig.attach_at(&rig.vm, &theirs, 1).unwrap();
    refused(&attach, "a LUN that another disk has").await;
    rig.attach_at(&rig.vm, &ours, 2).unwrap();
    refused(&attach, "another LUN").await;
    rig.detach(&rig.vm, &rig.disk).unwrap();
    rig.attach_at(&rig.vm, &rig.disk, 5).unwrap();
    refused(&detaching(&rig.disk, false), "attached again").await;
    rig.replace_vm(&rig.vm).unwrap();
    refused(&attach, "replaced").await;
    refused(&detaching(&rig.disk, true), "replaced").await;
    rig.begin_deleting_vm(&rig.vm).unwrap();
    assert_eq!(kind(rig.attach_own().await), Some(ErrorKind::VmGone));
    assert_eq!(rig.writes(), [""; 0]);
}

#[tokio::test]
async fn a_change_between_our_read_and_our_list_is_caught_by_the_etag() {
    let rig = AttachFixture::without_post().await;
    rig.attach_own().await.unwrap();
    let foreign = rig.add_disk(DiskSpec::new("foreign"));
    let held = rig.inject(Fault::hold_request());
    let (outcome, ()) = tokio::join!(rig.apply(detaching(&rig.disk, false)), async {
        until(|| held.hits() > 0).await;
        rig.attach(&rig.vm, &foreign).unwrap();
        held.release();
    });
    assert_eq!(kind(outcome), Some(ErrorKind::Retryable));
    assert!(rig.is_attached(&rig.vm, &foreign));
}

#[tokio::test]
async fn only_a_force_detach_overtakes_a_hanging_detach() {
    for (post, concurrent_update) in [(Post::Served, Concurrent::Conflict), (Post::Forbidden, Concurrent::Preempt)] {
        let rig = AttachFixture::with(Switches { post, concurrent_update, ..Switches::default() }).await;
        rig.attach_own().await.unwrap();
        let other = rig.add_disk(DiskSpec::new("other"));
        let hanging = rig.inject(Fault::hang_detach());
        let (gentle, ()) = tokio::join!(rig.apply(detaching(&rig.disk, false)), async {
            until(|| hanging.hits() > 0).await;
            for update in [rig.attaching(&other, 1).await, detaching(&rig.disk, false), Update::default()] {
                assert_eq!(kind(rig.apply(update).await), Some(ErrorKind::Retryable));
            }
            rig.cloud.update(&rig.read(&rig.vm).await, &detaching(&rig.disk, true), Fence).await.unwrap();
        });
        assert_eq!(kind(gentle), Some(ErrorKind::Uncertain));
        assert_eq!(rig.history().last().unwrap().kind, MomentKind::ForceDetached);
    }
}

#[tokio::test]
async fn azure_stack_is_never_asked_to_force_a_detach() {
    let rig =
        AttachFixture::on(TestCloud::new(Options::default()).await, json!({"disableAzureStackCloud": null})).await;
    rig.attach_own().await.unwrap();
    assert!(!rig.cloud.capabilities().force_detach);
    assert_eq!(kind(rig.apply(detaching(&rig.disk, true)).await), Some(ErrorKind::Final));
    assert_eq!(rig.writes(), ["PATCH"]);
}

#[tokio::test]
async fn a_write_whose_answer_is_lost_is_uncertain_and_is_not_sent_again() {
    for fault in [Fault::drop_request(), Fault::drop_after_effect(), Fault::error_after_effect()] {
        let rig = AttachFixture::new().await;
        rig.inject(fault);
        assert_eq!(kind(rig.attach_own().await), Some(ErrorKind::Uncertain));
        assert_eq!(rig.writes(), ["POST"]);
    }
}

#[tokio::test]
async fn polls_that_fail_for_a_moment_are_tried_again() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::drop_request().on(CallKind::Poll).once());
    rig.inject(Fault::reject(ArmError::internal()).on(CallKind::Poll).once());
    rig.inject(Fault::reject(ArmError::throttled("GetOperationResource", 0)).on(CallKind::Poll).once());
    rig.attach_own().await.unwrap();
    assert_eq!(rig.statuses(CallKind::Poll), [0, 500, 429, 200]);
}

#[tokio::test]
async fn a_role_that_may_not_poll_learns_the_outcome_from_the_vm() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::reject(ArmError::forbidden("locations/operations/read", "/")).on(CallKind::Poll));
    let held = rig.inject(Fault::hold_operation());
    let (outcome, ()) =
        tokio::join!(async { rig.attach_own().await.map(|()| rig.is_attached(&rig.vm, &rig.disk)) }, async {
            until(|| rig.statuses(CallKind::Read).len() >= 4).await;
            held.release();
        });
    assert_eq!(outcome, Ok(true));
    assert_eq!(rig.statuses(CallKind::Poll), [403]);
}

#[tokio::test]
async fn losing_authority_after_acceptance_is_uncertain_and_ends_the_polling() {
    let rig = AttachFixture::new().await;
    rig.inject(Fault::hold_operation());
    let poll = rig.inject(Fault::hold_request().on(CallKind::Poll));
    let (outcome, ()) = tokio::join!(rig.attach_own(), async {
        until(|| poll.hits() > 0).await;
        rig.authority.revoke();
        poll.release();
    });
    assert_eq!(kind(outcome), Some(ErrorKind::Uncertain));
    assert_eq!(rig.statuses(CallKind::Poll).len(), 1);
}

#[tokio::test]
async fn caching_follows_the_volume_where_the_disk_allows_it() {
    let plain = || DiskSpec::new("d");
    let cases = [
        (plain(), None, Caching::ReadOnly),
        (plain(), Some(("cachingMode", "")), Caching::ReadOnly),
        (plain(), Some(("CACHINGMODE", "ReadWrite")), Caching::ReadWrite),
        (plain(), Some(("cachingmode", "none")), Caching::None),
        (plain().size_gib(4095), None, Caching::ReadOnly),
        (plain().size_gib(4096), None, Caching::None),
        (plain().size_gib(4096), Some(("cachingmode", "ReadWrite")), Caching::None),
        (plain().max_shares(2), None, Caching::None),
        (plain().max_shares(2), Some(("cachingMode", "ReadWrite")), Caching::None),
        (plain().sku(DiskSku::UltraSsdLrs), Some(("cachingMode", "ReadOnly")), Caching::None),
        (plain().sku(DiskSku::PremiumV2Lrs), Some(("cachingMode", "ReadOnly")), Caching::None),
    ];
    for rig in [AttachFixture::new().await, AttachFixture::without_post().await] {
        for (spec, stated, expected) in cases.clone() {
            rig.add_vm(VmSpec::standalone("Node-A").ultra_ssd());
            let mut update = rig.attaching(&rig.add_disk(spec), 0).await;
            update.attach[0].context.extend(stated.map(|(key, value)| (key.to_owned(), value.to_owned())));
            rig.apply(update).await.unwrap();
            assert_eq!(rig.vm_model(&rig.vm).unwrap().disks[0].caching, expected, "{stated:?}");
        }
    }
}

#[tokio::test]
async fn the_write_accelerator_is_set_and_survives_later_list_updates() {
    for rig in [AttachFixture::new().await, AttachFixture::without_post().await] {
        rig.add_vm(VmSpec::standalone("Node-A").custom_size("Standard_M8ms", 8));
        let mut update = rig.attaching(&rig.disk, 0).await;
        update.attach[0].context.insert("writeacceleratorenabled".into(), "True".into());
        rig.apply(update).await.unwrap();
        rig.apply(rig.attaching(&rig.add_disk(DiskSpec::new("plain")), 1).await).await.unwrap();
        let listed = rig.vm_model(&rig.vm).unwrap().disks;
        assert_eq!(listed.iter().map(|disk| disk.write_accelerator).collect::<Vec<_>>(), [true, false]);
    }
}

#[tokio::test]
async fn a_shared_disk_attaches_without_the_write_accelerator_that_its_volume_asks_for() {
    let rig = AttachFixture::new().await;
    let mut update = rig.attaching(&rig.add_disk(DiskSpec::new("shared").max_shares(2)), 0).await;
    update.attach[0].context.insert("writeAcceleratorEnabled".into(), "true".into());
    rig.apply(update).await.unwrap();
    assert!(!rig.vm_model(&rig.vm).unwrap().disks[0].write_accelerator);
}

#[tokio::test]
async fn a_bad_caching_mode_blames_its_disk_before_anything_is_sent() {
    let rig = AttachFixture::new().await;
    let bad = rig.add_disk(DiskSpec::new("bad"));
    for context in [&[("cachingMode", "WriteBack")][..], &[("cachingMode", "None"), ("cachingmode", "ReadOnly")]] {
        let mut update = rig.attaching(&rig.disk, 0).await;
        update.attach.extend(rig.attaching(&bad, 1).await.attach);
        update.attach[1].context.extend(context.iter().map(|(key, value)| (key.to_string(), value.to_string())));
        let error = rig.apply(update).await.unwrap_err();
        assert!(error.message.contains("cachingMode"), "{error}");
        assert_eq!(
            (error.kind, error.code, error.failed_disk),
            (ErrorKind::Final, Code::InvalidArgument, blaming(&bad))
        );
    }
    assert_eq!(rig.writes(), [""; 0]);
}

async fn polled(rig: &AttachFixture, times: usize) {
    until(|| rig.statuses(CallKind::Poll).len() >= times).await;
}

#[tokio::test]
async fn a_disk_without_an_encryption_set_is_attached_with_that_of_the_os_disk() {
    for rig in [AttachFixture::new().await, AttachFixture::without_post().await] {
        rig.add_vm(VmSpec { os_disk_encryption_set: Some("/os-set".into()), ..VmSpec::standalone("Node-A") });
        let mut update = rig.attaching(&rig.add_disk(DiskSpec::new("own-key")), 1).await;
        update.attach[0].disk.backend_properties.insert(crate::models::property::ENCRYPTION_SET.into(), "/own".into());
        rig.attach_own().await.unwrap();
        rig.apply(update).await.unwrap();
        let sets = Vec::from_iter(rig.vm_model(&rig.vm).unwrap().disks.into_iter().map(|disk| disk.encryption_set));
        assert_eq!(sets, [Some("/os-set".into()), Some("/own".into())]);
    }
}

#[tokio::test]
async fn azures_words_for_a_call_that_is_not_enabled_lead_to_a_list_under_any_status() {
    let words = "The subscription is not enabled for using the attach detach data disks API.";
    for (status, code) in
        [(400, "BadRequest"), (403, "Forbidden"), (404, "NotFound"), (409, "Conflict"), (500, "Error")]
    {
        let rig = AttachFixture::new().await;
        rig.inject(Fault::reject(ArmError::new(status, code, words)).once());
        rig.attach_own().await.unwrap();
        assert_eq!(rig.writes(), ["POST", "PATCH"], "{status}");
    }
    let rig = AttachFixture::new().await;
    rig.inject(Fault::fail_operation(ArmError::new(400, "BadRequest", words)).once());
    rig.attach_own().await.unwrap_err();
    rig.apply(rig.attaching(&rig.add_disk(DiskSpec::new("next")), 1).await).await.unwrap();
    assert_eq!(rig.writes(), ["POST", "PATCH"]);
}

#[tokio::test]
async fn the_operator_can_choose_lists_and_read_caching_for_in_tree_volumes() {
    let mut rig = AttachFixture::new().await;
    let updates = crate::UpdateOptions { write_disk_lists: true, in_tree_caches_reads_only: true };
    let config = Config { updates, ..rig.config(json!({})) };
    rig.cloud = AzureCloud::connect(config, &rig.env, Authority::unlimited()).await.unwrap();
    for (lun, kind) in [(0, "Managed"), (1, "")] {
        let mut update = rig.attaching(&rig.add_disk(DiskSpec::new(format!("d{lun}"))), lun).await;
        update.attach[0].context = provisioning::attributes(&[("cachingMode", "ReadWrite"), ("kind", kind)]);
        rig.apply(update).await.unwrap();
    }
    let modes = Vec::from_iter(rig.vm_model(&rig.vm).unwrap().disks.into_iter().map(|disk| disk.caching));
    assert_eq!((modes, rig.writes()), (vec![Caching::ReadOnly, Caching::ReadWrite], vec!["PATCH".to_owned(); 2]));
}
