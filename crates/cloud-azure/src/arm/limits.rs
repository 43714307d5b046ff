//! Azure's rate limits: which buckets a call draws on, how big they are, and what a reply says about them.

use std::{sync::Arc, time::Duration};

use diskmoor_cloud::budget::{BucketKey, Charge, Limit};

use super::fault::Fault;
use crate::http::Reply;

/// A little longer than Azure's, whose steps need not be punctual.
const SECOND: Duration = Duration::from_millis(1100);
const MINUTE: Duration = Duration::from_secs(61);

const COMPUTE_COUNTS: &str = "x-ms-ratelimit-remaining-resource";

/// A class of calls that the Compute provider counts together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Policy {
    UpdateVm,
    /// A write of any kind to the disks of a uniform instance.
    UpdateInstance,
    /// Compute counts this with the deletions of instances.
    StopInstance,
    AttachDetach,
    GetVm,
    GetInstance,
    ListVms,
    ListScaleSets,
    ListInstances,
    GetOperation,
    /// A read of a disk or a snapshot.
    GetDisk,
    /// A PUT or a PATCH of a disk.
    PutDisk,
    PutSnapshot,
    ListDisks,
    ListSnapshots,
    /// A deletion of a disk or a snapshot.
    DeleteDisk,
    ListSkus,
    /// A list of permissions or of deny assignments.
    ListAccess,
}

impl Policy {
    pub(crate) fn is_about_disks(self) -> bool {
        matches!(
            self,
            Self::GetDisk
                | Self::PutDisk
                | Self::PutSnapshot
                | Self::ListDisks
                | Self::ListSnapshots
                | Self::DeleteDisk
        )
    }

    const fn per_resource(self) -> Option<Limit> {
        match self {
            Self::UpdateVm | Self::UpdateInstance | Self::StopInstance | Self::AttachDetach => {
                Some(Limit::new(12, 4, MINUTE).keeping_for_fences(1))
            }
            // A fence reads the VM before and after its update, and its power state about five times on the way.
            Self::GetVm | Self::GetInstance => {
                Some(Limit::new(36, 12, MINUTE).keeping_from_background(13).keeping_for_fences(8))
            }
            Self::ListInstances => Some(Limit::new(30, 10, MINUTE)),
            Self::GetOperation => Some(Limit::new(45, 15, MINUTE).keeping_from_background(0)),
            // The resource is the source. Azure keeps its pace, and this bucket lets a 429 pause one disk alone.
            Self::PutSnapshot => Some(Limit::new(500, 500, MINUTE).keeping_from_background(0)),
            Self::ListVms | Self::ListScaleSets | Self::ListSkus | Self::ListAccess => None,
            Self::GetDisk | Self::PutDisk | Self::ListDisks | Self::ListSnapshots | Self::DeleteDisk => None,
        }
    }

    const fn per_subscription(self) -> Limit {
        match self {
            Self::UpdateVm | Self::UpdateInstance | Self::StopInstance | Self::AttachDetach => {
                Limit::new(1500, 500, MINUTE)
            }
            Self::GetVm => Limit::new(24_000, 8000, MINUTE),
            Self::GetInstance => Limit::new(6000, 2000, MINUTE),
            // The SKU list has no published limit. It gets a bucket so that a 429 has one to pause.
            Self::ListVms | Self::ListSkus | Self::ListAccess => Limit::new(900, 300, MINUTE),
            Self::ListScaleSets | Self::ListInstances => Limit::new(1080, 360, MINUTE),
            Self::GetOperation => Limit::new(15_000, 5000, MINUTE),
            // Disk calls are limited in 3 minutes, and to eight times as many in 30.
            Self::GetDisk => Limit::new(15_000, 12_000, Duration::from_secs(181)),
            Self::PutDisk | Self::PutSnapshot => Limit::new(1000, 800, Duration::from_secs(181)),
            Self::ListDisks => Limit::new(240, 192, Duration::from_secs(181)).keeping_from_background(0),
            Self::ListSnapshots => Limit::new(240, 192, Duration::from_secs(181)),
            Self::DeleteDisk => Limit::new(3000, 2400, Duration::from_secs(181)),
        }
    }

    /// The pace at which one resource can be asked for ever.
    pub(crate) fn sustainable_interval(self) -> Duration {
        self.per_resource().unwrap_or(self.per_subscription()).interval()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Bucket {
    ArmReads { subscription: Arc<str> },
    ArmWrites { subscription: Arc<str> },
    ArmDeletes { subscription: Arc<str> },
    Subscription { policy: Policy, subscription: Arc<str> },
    Resource { policy: Policy, path: Arc<str> },
}

impl BucketKey for Bucket {
    fn limit(&self) -> Limit {
        match self {
            Self::ArmReads { .. } => Limit::new(250, 25, SECOND),
            Self::ArmWrites { .. } | Self::ArmDeletes { .. } => Limit::new(200, 10, SECOND),
            Self::Subscription { policy, .. } => policy.per_subscription(),
            Self::Resource { policy, .. } => policy.per_resource().unwrap_or(policy.per_subscription()),
        }
    }
}

impl Bucket {
    /// The kinds of bucket, as metrics and the leader's status name them.
    pub(super) const KINDS: [&str; 5] = ["reads", "writes", "deletes", "compute", "resource"];

    /// The bucket's place in [`Self::KINDS`].
    pub(super) fn kind(&self) -> usize {
        match self {
            Self::ArmReads { .. } => 0,
            Self::ArmWrites { .. } => 1,
            Self::ArmDeletes { .. } => 2,
            Self::Subscription { .. } => 3,
            Self::Resource { .. } => 4,
        }
    }

    /// Whether a Compute limit of this name, in the reply to a call that drew on this bucket, is this bucket.
    /// Only the ending is relied on: the names before it are not documented.
    fn answers_to(&self, name: &str) -> bool {
        let per_resource = name.trim().to_ascii_lowercase().ends_with("resource");
        match self {
            Self::ArmReads { .. } | Self::ArmWrites { .. } | Self::ArmDeletes { .. } => false,
            Self::Subscription { .. } => !per_resource,
            Self::Resource { .. } => per_resource,
        }
    }

    pub(super) fn charge(&self, reply: &Reply) -> Charge {
        // Compute reports on the calls that it counts. A refusal without its report came from ARM, in front of it.
        let stopped_at_arm = reply.status.is_client_error() && !reply.headers.contains_key(COMPUTE_COUNTS);
        match (self.remaining(reply), self) {
            (Some(left), _) => Charge::Leaving(left),
            (None, Self::Subscription { .. } | Self::Resource { .. }) if stopped_at_arm => Charge::Nothing,
            (None, _) => Charge::Assumed,
        }
    }

    /// The tokens that `reply` says are left. Of several windows, the tightest counts.
    fn remaining(&self, reply: &Reply) -> Option<u32> {
        let count = |text: &str| text.trim().parse::<i64>().ok().map(|n| u32::try_from(n.max(0)).unwrap_or(u32::MAX));
        let class = match self {
            Self::ArmReads { .. } => "reads",
            Self::ArmWrites { .. } => "writes",
            Self::ArmDeletes { .. } => "deletes",
            Self::Subscription { .. } | Self::Resource { .. } => {
                let headers = reply.headers.get_all(COMPUTE_COUNTS);
                let items = headers.iter().filter_map(|value| value.to_str().ok()).flat_map(|value| value.split(','));
                let ours = items.filter_map(|item| item.split_once(';')).filter(|(name, _)| self.answers_to(name));
                return ours.filter_map(|(_, left)| count(left)).min();
            }
        };
        let header = |scope| reply.header(&format!("x-ms-ratelimit-remaining-subscription-{scope}{class}"));
        ["", "global-"].into_iter().filter_map(header).filter_map(count).min()
    }
}

/// The buckets that one call draws on.
#[derive(Clone, Debug)]
pub(crate) struct Cost {
    pub(crate) policy: Policy,
    /// The buckets that a call is charged to, from the widest to the narrowest.
    pub(super) buckets: Vec<Bucket>,
}

impl Cost {
    pub(crate) fn new(policy: Policy, subscription: &str, path: &str) -> Self {
        let subscription: Arc<str> = subscription.into();
        let subscription_buckets = match policy {
            Policy::UpdateVm
            | Policy::UpdateInstance
            | Policy::StopInstance
            | Policy::AttachDetach
            | Policy::PutDisk
            | Policy::PutSnapshot => Bucket::ArmWrites { subscription: subscription.clone() },
            Policy::DeleteDisk => Bucket::ArmDeletes { subscription: subscription.clone() },
            _ => Bucket::ArmReads { subscription: subscription.clone() },
        };
        let mut buckets = vec![subscription_buckets, Bucket::Subscription { policy, subscription }];
        buckets.extend(policy.per_resource().map(|_| Bucket::Resource { policy, path: path.into() }));
        Self { policy, buckets }
    }

    /// The bucket that a 429 is about: the one it names, else one shown empty, else the narrowest.
    pub(super) fn exhausted(&self, fault: &Fault, reply: &Reply) -> Option<&Bucket> {
        if fault.code().ends_with("RequestsThrottled") {
            return self.buckets.first();
        }
        let named = fault.throttled_bucket().and_then(|name| self.buckets.iter().find(|it| it.answers_to(name)));
        named.or_else(|| self.buckets.iter().find(|bucket| bucket.remaining(reply) == Some(0))).or(self.buckets.last())
    }
}

#[cfg(test)]
mod tests {
    use reqwest::{StatusCode, header::HeaderName};
    use serde_json::{Value, json};

    use super::*;

    fn reply(headers: &[(&str, &str)], error: Value) -> Reply {
        let name = |suffix| HeaderName::try_from(format!("x-ms-ratelimit-remaining-{suffix}")).unwrap();
        let headers = headers.iter().map(|(suffix, value)| (name(suffix), value.parse().unwrap())).collect();
        Reply { status: StatusCode::TOO_MANY_REQUESTS, headers, body: json!({"error": error}).to_string().into() }
    }

    #[test]
    fn counts_are_read_from_repeated_and_joined_headers() {
        let headers = [
            ("subscription-writes", "199"),
            ("subscription-global-writes", "150"),
            ("subscription-reads", "1"),
            ("resource", "Microsoft.Compute/Update3Min;700, Microsoft.Compute/Update30Min;40,nonsense"),
            ("resource", "Microsoft.Compute/AttachDetachVMDisksResource;11"),
        ];
        let reply = reply(&headers, Value::Null);
        let cost = Cost::new(Policy::AttachDetach, "s", "/vm");
        let left: Vec<_> = cost.buckets.iter().map(|bucket| bucket.remaining(&reply)).collect();
        assert_eq!(left, [Some(150), Some(40), Some(11)]);
    }

    #[test]
    fn a_429_pauses_the_bucket_that_it_is_about() {
        let cost = Cost::new(Policy::UpdateVm, "s", "/vm");
        let paused = |headers, error| {
            let reply = reply(headers, error);
            let bucket = cost.exhausted(&Fault::of_reply(&reply), &reply);
            cost.buckets.iter().position(|it| Some(it) == bucket).unwrap()
        };
        let naming =
            |name| json!({"code": "OperationNotAllowed", "details": [{"code": "TooManyRequests", "target": name}]});
        assert_eq!(paused(&[], json!({"code": "SubscriptionRequestsThrottled"})), 0);
        assert_eq!(paused(&[], naming("UpdateVMSubscriptionMaximum")), 1);
        assert_eq!(paused(&[], naming("UpdateVMResource")), 2);
        assert_eq!(paused(&[("resource", "Microsoft.Compute/UpdateVM3Min;0")], Value::Null), 1);
        assert_eq!(paused(&[], Value::Null), 2);
    }
}
