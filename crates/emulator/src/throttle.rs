//! The token buckets of ARM and of the Compute provider behind it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use crate::ArmError;

/// Call limits. By default none is enforced, and the headers always show full buckets.
#[derive(Clone, Debug, Default)]
pub struct Throttling {
    pub enforced: bool,
    /// A refused call also takes a token, so a client that ignores `Retry-After` prolongs its own wait.
    /// The debt is at most the bucket's capacity.
    pub refused_calls_count: bool,
    /// Sizes that differ from [`Bucket::documented_size`].
    pub sizes: BTreeMap<Bucket, BucketSize>,
}

impl Throttling {
    /// Azure's documented limits.
    pub fn enforced() -> Self {
        Self { enforced: true, ..Self::default() }
    }

    pub fn counting_refused_calls(self) -> Self {
        Self { refused_calls_count: true, ..self }
    }

    /// Gives the bucket `capacity` tokens, and `refill` more at the end of each `period`.
    pub fn with_size(mut self, bucket: Bucket, capacity: u32, refill: u32, period: Duration) -> Self {
        self.sizes.insert(bucket, BucketSize { capacity, refill, period });
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BucketSize {
    pub capacity: u32,
    pub refill: u32,
    pub period: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bucket {
    ArmReads,
    ArmWrites,
    ArmDeletes,
    /// A bucket for each VM, scale set or operation.
    Resource(Policy),
    /// A bucket for the subscription. For disk calls, this is the 3-minute window.
    Subscription(Policy),
    /// The 30-minute window of disk calls.
    HalfHour(Policy),
}

/// A class of calls that Compute counts together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Policy {
    UpdateVm,
    /// A write of any kind to the disks of a uniform instance.
    UpdateInstance,
    /// A deletion or a `powerOff` of a uniform instance.
    DeleteInstance,
    /// The POST on a plain VM.
    AttachDetach,
    GetVm,
    GetInstance,
    ListVms,
    GetScaleSet,
    GetOperation,
    WriteDisk,
    DeleteDisk,
    GetDisk,
    ListDisks,
}

impl Policy {
    fn name(self) -> &'static str {
        match self {
            Self::UpdateVm => "UpdateVM",
            Self::UpdateInstance => "UpdateVMScaleSetVM",
            Self::DeleteInstance => "DeleteVMScaleSetVM",
            Self::AttachDetach => "AttachDetachVMDisks",
            Self::GetVm | Self::GetDisk => "LowCostGet",
            Self::GetInstance => "GetVMScaleSetVM",
            Self::ListVms | Self::ListDisks => "HighCostGet",
            Self::GetScaleSet => "HighCostGetVMScaleSet",
            Self::GetOperation => "GetOperation",
            Self::WriteDisk => "CreateUpdateDisks",
            Self::DeleteDisk => "DeleteDisks",
        }
    }
}

impl Bucket {
    /// The bucket's size in Azure's documents, or `None` for one that Azure does not have.
    pub fn documented_size(self) -> Option<BucketSize> {
        use Policy::*;
        let (capacity, refill, seconds) = match self {
            Self::ArmReads => (250, 25, 1),
            Self::ArmWrites | Self::ArmDeletes => (200, 10, 1),
            Self::Resource(UpdateVm | UpdateInstance | DeleteInstance | AttachDetach) => (12, 4, 60),
            Self::Resource(GetVm | GetInstance) => (36, 12, 60),
            Self::Resource(GetScaleSet) => (30, 10, 60),
            Self::Resource(GetOperation) => (45, 15, 60),
            Self::Subscription(UpdateVm | UpdateInstance | DeleteInstance | AttachDetach) => (1500, 500, 60),
            Self::Subscription(GetVm) => (24_000, 8000, 60),
            Self::Subscription(GetInstance) => (6000, 2000, 60),
            Self::Subscription(ListVms) => (900, 300, 60),
            Self::Subscription(GetScaleSet) => (1080, 360, 60),
            Self::Subscription(GetOperation) => (15_000, 5000, 60),
            Self::Subscription(WriteDisk) => (1000, 1000, 180),
            Self::Subscription(DeleteDisk) => (3000, 3000, 180),
            Self::Subscription(GetDisk) => (15_000, 15_000, 180),
            Self::Subscription(ListDisks) => (240, 240, 180),
            Self::HalfHour(WriteDisk) => (8000, 8000, 1800),
            Self::HalfHour(DeleteDisk) => (24_000, 24_000, 1800),
            Self::HalfHour(GetDisk) => (120_000, 120_000, 1800),
            Self::HalfHour(ListDisks) => (1920, 1920, 1800),
            Self::Resource(_) | Self::HalfHour(_) => return None,
        };
        Some(BucketSize { capacity, refill, period: Duration::from_secs(seconds) })
    }

    /// The name in headers and in 429 bodies.
    fn name(self) -> String {
        use Policy::*;
        match self {
            Self::ArmReads => "reads".into(),
            Self::ArmWrites => "writes".into(),
            Self::ArmDeletes => "deletes".into(),
            Self::Resource(policy) => format!("{}Resource", policy.name()),
            Self::Subscription(policy @ (WriteDisk | DeleteDisk | GetDisk | ListDisks)) => {
                format!("{}3Min", policy.name())
            }
            Self::Subscription(policy) => format!("{}SubscriptionMaximum", policy.name()),
            Self::HalfHour(policy) => format!("{}30Min", policy.name()),
        }
    }
}

struct Level {
    size: BucketSize,
    tokens: i64,
    refilled: Instant,
}

impl Level {
    fn full(size: BucketSize, now: Instant) -> Self {
        Self { size, tokens: size.capacity.into(), refilled: now }
    }

    fn refill(&mut self, now: Instant) {
        let periods = now.duration_since(self.refilled).as_nanos() / self.size.period.as_nanos().max(1);
        let periods = u32::try_from(periods).unwrap_or(u32::MAX);
        let gained = i64::from(periods).saturating_mul(self.size.refill.into());
        self.tokens = self.tokens.saturating_add(gained).min(self.size.capacity.into());
        self.refilled += self.size.period * periods;
    }

    fn seconds_until_a_token(&self, now: Instant) -> u64 {
        let missing = u32::try_from(1 - self.tokens).unwrap_or(0);
        let ready = self.refilled + self.size.period * missing.div_ceil(self.size.refill.max(1));
        ready.saturating_duration_since(now).as_secs_f64().ceil() as u64
    }
}

pub(crate) type Headers = Vec<(String, String)>;

/// The buckets that have been used, by kind and resource.
#[derive(Default)]
pub(crate) struct Buckets {
    levels: BTreeMap<(Bucket, String), Level>,
    sweep_above: usize,
}

/// What one call costs.
pub(crate) struct Charge {
    pub arm: Bucket,
    /// The policy, and the resource whose own bucket pays.
    pub compute: Option<(Policy, String)>,
}

impl Buckets {
    /// Takes the call's tokens, or refuses it. Either way, `headers` learns what is left.
    pub fn charge(
        &mut self,
        charge: Charge,
        rules: &Throttling,
        now: Instant,
        headers: &mut Headers,
    ) -> Result<(), ArmError> {
        self.forget_full_buckets(now);
        let (left, refusal) = self.take(&[(charge.arm, "")], rules, now);
        for (bucket, tokens) in left {
            let header = |scope| format!("x-ms-ratelimit-remaining-subscription-{scope}{}", bucket.name());
            headers.push((header(""), tokens.to_string()));
            // All principals together get 15 times as much, and the other 14 shares are unused.
            let others = bucket.documented_size().map_or(0, |size| 14 * i64::from(size.capacity));
            headers.push((header("global-"), (tokens + others).to_string()));
        }
        if let Some((_, seconds)) = refusal {
            return Err(ArmError::subscription_throttled(seconds));
        }

        let Some((policy, resource)) = charge.compute else { return Ok(()) };
        let buckets =
            [(Bucket::Subscription(policy), ""), (Bucket::HalfHour(policy), ""), (Bucket::Resource(policy), &resource)];
        let (left, refusal) = self.take(&buckets, rules, now);
        let left: Vec<_> = left.iter().map(|(bucket, n)| format!("Microsoft.Compute/{};{n}", bucket.name())).collect();
        headers.push(("x-ms-ratelimit-remaining-resource".into(), left.join(",")));
        headers.push(("x-ms-request-charge".into(), "1".into()));
        refusal.map_or(Ok(()), |(bucket, seconds)| Err(ArmError::throttled(&bucket.name(), seconds)))
    }

    /// Takes a token from all of the buckets or from none. Returns what each has left and, for a refusal,
    /// the bucket with the longest wait.
    fn take(&mut self, buckets: &[(Bucket, &str)], rules: &Throttling, now: Instant) -> (Left, Option<(Bucket, u64)>) {
        let mut drawn = Vec::new();
        for (bucket, resource) in buckets {
            let Some(size) = rules.sizes.get(bucket).copied().or(bucket.documented_size()) else { continue };
            let key = (*bucket, (*resource).to_owned());
            let known = self.levels.remove(&key).filter(|level| rules.enforced && level.size == size);
            let mut level = known.unwrap_or_else(|| Level::full(size, now));
            level.refill(now);
            drawn.push((key, level));
        }
        let refused = rules.enforced && drawn.iter().any(|(_, level)| level.tokens < 1);
        if !refused || rules.refused_calls_count {
            for (_, level) in &mut drawn {
                level.tokens = (level.tokens - 1).max(-i64::from(level.size.capacity));
            }
        }
        let empty = drawn.iter().filter(|(_, level)| refused && level.tokens < 1);
        let refusal = empty.map(|(key, level)| (key.0, level.seconds_until_a_token(now))).max_by_key(|wait| wait.1);
        let left = drawn.iter().map(|(key, level)| (key.0, level.tokens.max(0))).collect();
        if rules.enforced {
            self.levels.extend(drawn);
        }
        (left, refusal)
    }

    /// Every operation has a bucket of its own, so they would pile up.
    fn forget_full_buckets(&mut self, now: Instant) {
        if self.levels.len() > self.sweep_above.max(1024) {
            self.levels.retain(|_, level| {
                level.refill(now);
                level.tokens < level.size.capacity.into()
            });
            self.sweep_above = self.levels.len() * 2;
        }
    }
}

type Left = Vec<(Bucket, i64)>;
