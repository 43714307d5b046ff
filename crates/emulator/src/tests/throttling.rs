//! Buckets, their headers and their refusals.

use super::*;

const REMAINING: &str = "x-ms-ratelimit-remaining-resource";

fn throttled(throttling: Throttling) -> TestService {
    let rig = TestService::new();
    rig.configure(|options| (options.profile, options.throttling) = (Profile::Instant, throttling));
    rig
}

#[test]
fn a_vm_takes_twelve_updates_and_then_four_in_one_step_each_minute() {
    let rig = throttled(Throttling::enforced());
    let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
    let accepted = || (0..20).filter(|_| rig.put_list(&vm, &[]).status == 200).count();
    assert_eq!(accepted(), 12);
    rig.wait(45.0);
    let refusal = rig.put_list(&vm, &[entry(&disk, 0)]);
    refusal.assert_error(429, "OperationNotAllowed", "TooManyRequests");
    assert_eq!(
        (refusal.at("/error/details/0/target"), refusal.get("retry-after")),
        (json!("UpdateVMResource"), Some("15"))
    );
    assert!(rig.listed(&vm).is_empty());
    rig.wait(15.0);
    assert_eq!(accepted(), 4);

    assert_eq!(rig.put_list(&rig.plain_vm("b"), &[]).status, 200);
    assert_eq!(rig.post_attach(&vm, &[&disk]).status, 200);
}

#[test]
fn headers_show_what_is_left_and_stay_full_when_nothing_is_enforced() {
    for (throttling, left) in [(Throttling::enforced(), [1498, 10, 198]), (Throttling::default(), [1499, 11, 199])] {
        let rig = throttled(throttling);
        let (vm, [disk]) = (rig.plain_vm("a"), rig.disks());
        rig.post_attach(&vm, &[&disk]);
        let reply = rig.post_detach(&vm, &disk);
        let name = "Microsoft.Compute/AttachDetachVMDisks";
        assert_eq!(
            reply.get(REMAINING).unwrap(),
            format!("{name}SubscriptionMaximum;{},{name}Resource;{}", left[0], left[1])
        );
        assert_eq!(reply.get("x-ms-ratelimit-remaining-subscription-writes").unwrap(), left[2].to_string());
    }
}

#[test]
fn arm_refuses_before_compute_is_asked_and_refills_each_second() {
    let rig = throttled(Throttling::enforced());
    let [disk] = rig.disks();
    let accepted = || (0..300).filter(|_| rig.get(&disk).status == 200).count();
    assert_eq!(accepted(), 250);
    let refusal = rig.get(&disk);
    refusal.assert_error(429, "SubscriptionRequestsThrottled", "try again after");
    assert_eq!((refusal.get("retry-after"), refusal.get(REMAINING)), (Some("1"), None));
    rig.wait(1.0);
    assert_eq!(accepted(), 25);
}

#[test]
fn where_refused_calls_count_ignoring_retry_after_prolongs_the_wait() {
    let bucket = Bucket::Subscription(Policy::UpdateVm);
    let rig =
        throttled(Throttling::enforced().counting_refused_calls().with_size(bucket, 2, 1, Duration::from_secs(10)));
    let vm = rig.plain_vm("a");
    let waits = [(); 5].map(|()| rig.put_list(&vm, &[]).get("retry-after").unwrap_or("-").to_owned());
    assert_eq!(waits, ["-", "-", "20", "30", "30"]);
    rig.wait(30.0);
    assert_eq!(rig.put_list(&vm, &[]).status, 200);
}

#[test]
fn polling_every_two_seconds_is_throttled_and_every_four_is_not() {
    let rig = throttled(Throttling::enforced());
    rig.inject(Fault::hold_operation());
    let refusals = |name, interval| {
        let first = rig.put_list(&rig.plain_vm(name), &[]);
        let refused = |_: &u32| {
            rig.wait(interval);
            rig.get(first.get("azure-asyncoperation").unwrap()).status == 429
        };
        (0..100).filter(refused).count()
    };
    assert_ne!(refusals("a", 2.0), 0);
    assert_eq!(refusals("b", 4.0), 0);
}
