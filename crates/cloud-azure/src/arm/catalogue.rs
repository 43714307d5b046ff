//! What each of Azure's errors means to the controller, and what an operator can do about it.
//!
//! Public reports often give the wording but not the status or code, so a row asks for no more than is known.

use diskmoor_types::{CloudError, Code, DiskId, ErrorKind, FailedDisk};
use diskmoor_types::{Code::*, ErrorKind::*};

use self::{Concerns::*, Trigger::*};
use super::{fault::Fault, prose};

/// The codes with which ARM, or Compute behind it, says that a resource does not exist.
pub(super) const ABSENT: &[&str] = &["ResourceNotFound", "ResourceGroupNotFound", "ParentResourceNotFound", "NotFound"];

enum Trigger {
    Codes(&'static [&'static str]),
    /// The error's message has any of these phrases, which are in lower case.
    Says(&'static [&'static str]),
    Status(&'static [u16]),
}

/// What a row is about, which decides the blame when Azure's text names none of our disks.
#[derive(Clone, Copy, PartialEq)]
enum Concerns {
    ADisk,
    TheCall,
    /// The call, with text that differs at each attempt and so is not quoted.
    TheMoment,
}

/// An error's trigger, its meaning and its remedy. In a remedy, `{disk}` stands for the disk that the error is about.
struct Row(Trigger, ErrorKind, Code, Concerns, &'static str);

impl Row {
    fn matches(&self, fault: &Fault) -> bool {
        match self.0 {
            Codes(codes) => fault.has_code(codes),
            Says(phrases) => phrases.iter().any(|phrase| fault.says(phrase)),
            Status(statuses) => fault.status.is_some_and(|status| statuses.contains(&status)),
        }
    }
}

/// What any call can meet. The first row that matches is used, from this table on.
#[rustfmt::skip]
const ACCESS: &[Row] = &[
    Row(Status(&[401]), Retryable, Unauthenticated, TheMoment,
        "Azure rejects even a new access token; check that tenantId is the subscription's tenant, and this host's clock"),
    Row(Codes(&["LinkedAuthorizationFailed"]), Final, PermissionDenied, ADisk,
        "grant the identity that action on the linked scope that Azure names"),
    Row(Codes(&["AuthorizationFailed"]), Final, PermissionDenied, TheCall,
        "grant the identity that action on that scope"),
    Row(Codes(&["RequestDisallowedByPolicy", "ScopeLocked", "DenyAssignmentAuthorizationFailed"]), Final, PermissionDenied, TheCall,
        "exempt the resource from that policy or lock"),
    Row(Codes(&["SubscriptionNotFound", "InvalidSubscriptionId"]), Final, FailedPrecondition, TheCall,
        "check the subscription id, and that the identity has a role in it"),
    Row(Codes(&["ReadOnlyDisabledSubscription"]), Final, FailedPrecondition, TheCall,
        "enable the subscription again"),
];

#[rustfmt::skip]
const UPDATES: &[Row] = &[
    Row(Codes(&["OperationPreempted"]), Uncertain, Aborted, TheMoment,
        "a newer update of the VM overtook this one; the VM will be read and updated again"),
    Row(Codes(&["DataDisksForceDetached"]), Uncertain, Aborted, TheCall,
        "if the VM stays failed, reapply it (redeploy a uniform scale set instance)"),
    Row(Codes(&["AttachDiskWhileBeingDetached"]), Retryable, Aborted, ADisk,
        "the detach of {disk} has to end first; if it hangs, run `az vm disk detach --force-detach` for that disk"),
    Row(Codes(&["DetachUnattachedDisk"]), Retryable, Aborted, ADisk,
        "the VM will be read again"),
    Row(Says(&["already attached to vm", "already owned by vm"]), Held, FailedPrecondition, ADisk,
        "the other VM has to release {disk} first"),
    Row(Says(&["used by another operation"]), Retryable, Aborted, ADisk,
        "this passes when that operation ends"),
    Row(Says(&["another operation is in progress"]), Retryable, Aborted, TheMoment,
        "another operation is running on the VM; this passes when it ends"),
    Row(Says(&["maximum number of data disks"]), Final, ResourceExhausted, ADisk,
        "free a slot on this VM, or use another node or a larger size"),
    Row(Says(&["marked for deletion", "not an active virtual machine scale set vm"]), VmGone, NotFound, TheCall,
        "its disks come free when Azure has removed it"),
    Row(Says(&["not in the same zone"]), Final, FailedPrecondition, ADisk,
        "use a node in the zone of {disk}, or a ZRS disk"),
    Row(Says(&["ultrassdenabled"]), Final, FailedPrecondition, ADisk,
        "use a node that has Ultra disks enabled"),
    Row(Says(&["only disk cachingtype 'none'", "not supported with caching type"]), Final, InvalidArgument, ADisk,
        "set the cachingMode of {disk} to None"),
    Row(Says(&["write accelerator", "writeaccelerator"]), Final, InvalidArgument, ADisk,
        "turn writeAcceleratorEnabled off, or use an M-series node and caching None or ReadOnly"),
    Row(Says(&["network spine"]), Final, FailedPrecondition, ADisk,
        "use another node, or put all holders of {disk} in one proximity placement group"),
    Row(Says(&["maxshares", "max shares"]), Final, ResourceExhausted, ADisk,
        "detach {disk} from another VM, or raise its maxShares while it is detached everywhere"),
    Row(Says(&["same lun", "at lun"]), Retryable, Aborted, ADisk,
        "another LUN will be chosen"),
    Row(Says(&["cannot resize"]), Final, FailedPrecondition, ADisk,
        "detach {disk} from every VM first"),
    Row(Codes(&["InvalidResizeForLargeDisks"]), Final, FailedPrecondition, ADisk,
        "detach {disk} to grow it past 4 TiB"),
    Row(Codes(&["InvalidResizeWithName"]), Final, InvalidArgument, ADisk,
        "a disk cannot shrink; ask for at least its present size"),
    Row(Says(&["is attached to vm"]), Retryable, FailedPrecondition, ADisk,
        "{disk} has to be detached first"),
    Row(Codes(ABSENT), Final, NotFound, ADisk,
        "check the volume's handle, and that every disk which the VM lists still exists"),
    Row(Codes(&["PreconditionFailed"]), Retryable, Aborted, TheMoment,
        "someone changed the VM since it was read; it will be read again"),
    Row(Codes(&["Conflict"]), Retryable, Aborted, TheMoment,
        "another request is changing the VM; this passes when it ends"),
    Row(Status(&[409, 412]), Retryable, Aborted, ADisk,
        "it will be tried again; if this lasts, see the VM's activity log"),
];

/// The errors of creating or deleting a disk. Only lack of capacity is `ResourceExhausted`, which reschedules the pod.
#[rustfmt::skip]
const DISK_WRITES: &[Row] = &[
    Row(Codes(&["AllocationFailed", "ZonalAllocationFailed", "OverconstrainedAllocationRequest", "OverconstrainedZonalAllocationRequest", "SkuNotAvailable"]),
        Final, ResourceExhausted, TheCall, "Azure has no room for this disk there; use another zone or skuName, or try later"),
    Row(Codes(&["QuotaExceeded", "ResourceQuotaExceeded"]), Final, FailedPrecondition, TheCall,
        "raise that quota, or delete unused disks"),
    Row(Says(&["quota"]), Final, FailedPrecondition, TheCall,
        "raise that quota, or delete unused disks"),
    Row(Says(&["is attached to vm"]), Held, FailedPrecondition, TheCall,
        "the disk has to be detached first"),
    Row(Codes(ABSENT), Final, NotFound, TheCall,
        "check that the resource group exists, and whatever else the StorageClass names"),
    Row(Codes(&["PropertyChangeNotAllowed", "InvalidResourceLocation"]), Final, FailedPrecondition, TheCall,
        "an earlier attempt left a disk with other settings; delete the claim and create it again"),
    Row(Status(&[409, 412]), Retryable, Aborted, TheCall,
        "it will be tried again; if this lasts, see the disk's activity log"),
];

/// The errors of growing or modifying a disk. `FailedPrecondition` means that the disk has to be detached.
#[rustfmt::skip]
const DISK_CHANGES: &[Row] = &[
    Row(Codes(&["ChangeDiskSizeWhileActiveSasNotAllowed"]), Final, Aborted, TheCall,
        "wait for the export or backup that reads the disk, or revoke its access"),
    Row(Says(&["another operation", "background copy"]), Retryable, Aborted, TheCall,
        "this passes when that ends"),
    Row(Codes(&["QuotaExceeded", "ResourceQuotaExceeded"]), Final, OutOfRange, TheCall,
        "raise that quota, or delete unused disks"),
    Row(Says(&["quota"]), Final, OutOfRange, TheCall,
        "raise that quota, or delete unused disks"),
    Row(Codes(&["InvalidResizeForLargeDisks", "LiveResizeSharedDiskNotAllowed", "ChangeDiskSizeWhileAttachedNotAllowed", "ChangeDiskSizeWhileAttachedForSkuNotAllowed", "LiveDiskPropertyChangeOfVMOfSizeNotSupported"]),
        Final, FailedPrecondition, TheCall, "it has to be detached from every VM first"),
    Row(Says(&["only disk cachingtype 'none'"]), Final, FailedPrecondition, TheCall,
        "it has to be detached from every VM first, and is then attached without a host cache"),
    Row(Says(&["cannot resize", "is attached", "while attached", "change in disk property of vm of size"]), Final, FailedPrecondition, TheCall,
        "it has to be detached from every VM first"),
    Row(Codes(ABSENT), Final, NotFound, TheCall,
        "check the volume's handle"),
    Row(Status(&[409, 412]), Final, Aborted, TheCall,
        "Azure limits how often a disk may change; if this lasts, see the disk's activity log"),
];

/// The errors of taking, copying or deleting a snapshot.
#[rustfmt::skip]
const SNAPSHOTS: &[Row] = &[
    Row(Says(&["quota"]), Final, ResourceExhausted, TheCall,
        "raise that quota, or delete older snapshots"),
    Row(Codes(ABSENT), Final, NotFound, TheCall,
        "check that the disk exists, and the resource group that the VolumeSnapshotClass names"),
    Row(Status(&[409, 412]), Retryable, Aborted, TheCall,
        "it will be tried again; if this lasts, see the disk's activity log"),
];

#[rustfmt::skip]
const STRAY: &[Row] = &[
    Row(Status(&[301, 302, 303, 307, 308, 404]), Retryable, Unavailable, TheCall,
        "this is not how Azure answers; check the endpoint and any proxy"),
    Row(Status(&[403]), Final, PermissionDenied, TheCall,
        "check the identity's roles, and any proxy"),
];

/// The rows for one kind of call, and its remedies for a refusal and for a failed operation that no row knows.
struct Table {
    rows: &'static [Row],
    unknown: &'static str,
    failed: &'static str,
}

const OUTAGE: Row = Row(Status(&[]), Uncertain, Unavailable, TheCall, "if this lasts, see Azure Service Health");
const THROTTLED: &str = "Azure's rate limit for such calls is used up; this passes by itself";

/// The meaning of `fault` for a write that names `disks`.
pub(crate) fn classify(fault: &Fault, purpose: &str, disks: &[DiskId]) -> CloudError {
    let (unknown, failed) = ("see the activity log of the VM and the disk", "if this lasts, see the VM's activity log");
    look_up(&Table { rows: UPDATES, unknown, failed }, fault, purpose, disks)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DiskWrite {
    CreateOrDelete,
    Change,
    Snapshot,
}

pub(crate) fn classify_disk_write(fault: &Fault, write: DiskWrite, purpose: &str) -> CloudError {
    let (rows, unknown) = match write {
        DiskWrite::CreateOrDelete => (DISK_WRITES, "check the StorageClass's parameters and the disk's activity log"),
        DiskWrite::Change => (DISK_CHANGES, "check that this kind of disk can have that, and its activity log"),
        DiskWrite::Snapshot => (SNAPSHOTS, "check the VolumeSnapshotClass's parameters and the disk's activity log"),
    };
    let error =
        look_up(&Table { rows, unknown, failed: "if this lasts, see the disk's activity log" }, fault, purpose, &[]);
    // Of a change, `FailedPrecondition` would have the workload stopped, which cures none of these.
    let denied = write == DiskWrite::Change && ACCESS.iter().any(|row| row.matches(fault));
    if denied { as_denial(error) } else { error }
}

pub(crate) fn as_denial(error: CloudError) -> CloudError {
    CloudError { code: if error.code == FailedPrecondition { PermissionDenied } else { error.code }, ..error }
}

fn look_up(table: &Table, fault: &Fault, purpose: &str, disks: &[DiskId]) -> CloudError {
    let label = match (fault.code(), fault.status) {
        ("", Some(status)) => format!("HTTP {status}"),
        ("", None) => "no reason given".to_owned(),
        (code, _) => code.to_owned(),
    };
    if let Some(retry_after) = fault.throttled_for() {
        return CloudError::new(Throttled { retry_after }, ResourceExhausted, format!("cannot {purpose}: {THROTTLED}"));
    }
    let fallback = match fault.status {
        None => &Row(Status(&[]), Uncertain, Internal, ADisk, table.failed),
        Some(408 | 500..) => &OUTAGE,
        Some(_) => &Row(Status(&[]), Final, InvalidArgument, ADisk, table.unknown),
    };
    let &Row(_, kind, code, subject, remedy) =
        ACCESS.iter().chain(table.rows).chain(STRAY).find(|row| row.matches(fault)).unwrap_or(fallback);
    // Whatever it says, only a 4xx promises that nothing was done.
    let kind = if fallback.1 == Uncertain { Uncertain } else { kind };

    let texts = || fault.parts.iter().flat_map(|part| [part.message.as_str(), part.target.as_str()]);
    let named: Vec<_> = disks.iter().filter(|disk| texts().any(|text| prose::names(text, disk))).collect();
    let failed_disk = match (&named[..], subject) {
        ([only], _) => FailedDisk::Named((*only).clone()),
        ([], TheCall | TheMoment) => FailedDisk::None,
        _ if disks.is_empty() => FailedDisk::None,
        _ => FailedDisk::Unnamed,
    };

    let remedy = remedy.replace("{disk}", &disk_at_fault(&failed_disk, texts(), disks));
    let said = fault.parts.iter().filter(|_| subject != TheMoment).take(3).map(|part| part.message.as_str());
    let said = prose::steady(&said.collect::<Vec<_>>().join(" "));
    let cause = if said.is_empty() { label } else { format!("{label}: {said}") };
    CloudError::new(kind, code, format!("cannot {purpose} ({cause}): {remedy}")).with_failed_disk(failed_disk)
}

/// The words for the disk that a remedy means. Azure can name one that the write does not, or name none.
fn disk_at_fault<'a>(failed: &FailedDisk, mut texts: impl Iterator<Item = &'a str>, disks: &[DiskId]) -> String {
    let names = match (failed, texts.find_map(prose::disk_name)) {
        (FailedDisk::Named(disk), _) => vec![disk.name()],
        (_, Some(name)) => vec![name],
        (_, None) => disks.iter().map(DiskId::name).collect(),
    };
    if names.is_empty() { "the disk".into() } else { format!("disk {}", names.join(" or ")) }
}
