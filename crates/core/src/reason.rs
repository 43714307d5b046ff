//! The reasons for which a request waits, each with its cause and the next safe step in words.

use std::fmt::Debug;

use diskmoor_api::keys;
use diskmoor_types::{CloudError, Code, VmId};

macro_rules! reasons {
    ($($name:ident => $code:expr,)*) => {
        /// The reason of a Blocked condition and of its event.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Reason { $($name,)* }

        impl Reason {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }

            /// The code under which a VolumeAttachment reports this wait as an error. Waits that end by
            /// themselves have none, because Kubernetes backs off from an attachment that shows an error.
            pub fn code(self) -> Option<Code> {
                match self { $(Self::$name => $code,)* }
            }
        }
    };
}

/// Why a back end without roles has no replicas, no demotion in place and no failover.
pub(crate) const NO_ROLES: &str = "the driver's node plugin cannot be kept from using a volume that is attached";

/// How to free the disks of a silent node that is not failed over. The event and `explain` both give it.
pub const SILENT_NODE_REMEDY: &str = "bring the node back. If it is lost, stop its VM in the cloud. Only once the cloud \
    shows it stopped, give the Node the taint node.kubernetes.io/out-of-service=nodeshutdown:NoExecute, which frees its \
    pods and disks.";

const PRECONDITION: Option<Code> = Some(Code::FailedPrecondition);

reasons! {
    AttachNotRequested => PRECONDITION,
    InvalidVolumeHandle => Some(Code::InvalidArgument),
    Duplicate => PRECONDITION,
    ReplicasUnsupported => PRECONDITION,
    NodeNotFound => Some(Code::NotFound),
    VmNotFound => Some(Code::NotFound),
    VmReplaced => PRECONDITION,
    Unproven => PRECONDITION,
    VolumeUnavailable => PRECONDITION,
    AttachmentsRemain => PRECONDITION,
    NamedElsewhere => PRECONDITION,
    OtherPrimary => PRECONDITION,
    HeldByNode => PRECONDITION,
    HeldOutsideCluster => PRECONDITION,
    NoFreeShare => Some(Code::ResourceExhausted),
    NoFreeSlot => Some(Code::ResourceExhausted),
    StillMounted => PRECONDITION,
    HeldOpen => PRECONDITION,
    Contended => PRECONDITION,
    DuplicateNode => PRECONDITION,
    Fenced => PRECONDITION,
    Claimed => PRECONDITION,
    DanglingRecurs => PRECONDITION,
    CloudUnreadable => Some(Code::Unavailable),
    AttachFailed => None,
    DetachFailed => None,
    CreateFailed => None,
    DeleteFailed => None,
    ChangeFailed => None,
    NeedsDetach => None,
    HeldForChange => None,
    CreateMayLand => None,
    DetachMayLand => None,
    Fencing => None,
    AwaitingPlugin => None,
    ClearingDangling => None,
    DiskBusy => None,
    VmBusy => None,
    Throttled => None,
}

impl Reason {
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|reason| reason.name() == name)
    }

    /// Whether the end of this wait would cause no watch event, so that we have to look again.
    pub(crate) fn needs_polling(self) -> bool {
        use Reason::*;
        matches!(
            self,
            VmNotFound
                | VmReplaced
                | Unproven
                | HeldByNode
                | Contended
                | HeldOutsideCluster
                | NoFreeShare
                | DanglingRecurs
                | CloudUnreadable
                | VmBusy
        )
    }

    /// Whether someone may have to act.
    pub(crate) fn is_warning(self) -> bool {
        use Reason::*;
        self.code().is_some()
            || matches!(
                self,
                AttachFailed | DetachFailed | CreateFailed | DeleteFailed | ChangeFailed | NeedsDetach | Throttled
            )
    }
}

/// Why a request waits, as its Blocked condition says it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blocked {
    pub reason: Reason,
    pub message: String,
}

impl Blocked {
    pub(crate) fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub(crate) fn disk_changing() -> Self {
        Self::new(
            Reason::DiskBusy,
            "The disk is being changed or deleted, and has one operation at a time. No action is needed.",
        )
    }

    pub(crate) fn held_for_change(until: jiff::Timestamp) -> Self {
        let message = format!(
            "The disk is being detached for a change that cannot be made while it is attached. The pod goes on once that \
             change is made or has failed, and at {until} at the latest. No action is needed."
        );
        Self::new(Reason::HeldForChange, message)
    }

    pub(crate) fn not_requested() -> Self {
        let message =
            format!("Nothing has asked for this attach. Add the annotation {} to start it.", keys::ATTACH_REQUEST);
        Self::new(Reason::AttachNotRequested, message)
    }

    pub(crate) fn duplicate(of: &str) -> Self {
        let message = format!(
            "AzVolumeAttachment {of} already exists for this disk on this node. Use that one and delete this one."
        );
        Self::new(Reason::Duplicate, message)
    }

    pub(crate) fn no_node(node: &str) -> Self {
        let message = format!(
            "The cluster has no Node {node}. The attach starts if it joins; if the name is wrong, delete the request."
        );
        Self::new(Reason::NodeNotFound, message)
    }

    pub(crate) fn unregistered(node: &str, driver: &str) -> Self {
        let message = format!("CSINode {node} does not list driver {driver}. Check that its node plugin runs there.");
        Self::new(Reason::NodeNotFound, message)
    }

    /// The wait for a PersistentVolume that is invalid, for this `cause`, or is being deleted. `None` if it is neither.
    pub(crate) fn unusable_pv(name: &str, cause: Option<&str>, is_deleted: bool) -> Option<Self> {
        let invalid = cause.map(|cause| format!("PersistentVolume {name} cannot be attached: {cause}."));
        let deleted =
            is_deleted.then(|| format!("PersistentVolume {name} is marked for deletion. Use another volume."));
        Some(Self::new(Reason::VolumeUnavailable, invalid.or(deleted)?))
    }

    pub(crate) fn no_slot(node: &str) -> Self {
        let message = format!(
            "Node {node} has as many volumes as its CSINode allows. Stop another pod with a disk there, or run this one \
             on another node."
        );
        Self::new(Reason::NoFreeSlot, message)
    }

    pub(crate) fn no_roles() -> Self {
        let message =
            format!("This AzVolumeAttachment cannot be a Replica: {NO_ROLES}. Set spec.role to Primary, or delete it.");
        Self::new(Reason::ReplicasUnsupported, message)
    }

    pub(crate) fn deletion_unconfirmed(vm: &VmId) -> Self {
        Self::new(Reason::VmNotFound, format!("The disk stays where it is: {}.", CloudError::deletion_unconfirmed(vm)))
    }

    pub(crate) fn no_vm(node: &str, vm: Option<&VmId>) -> Self {
        let cause = match vm {
            Some(vm) => format!("VM {vm} of node {node} does not exist or is being deleted."),
            None => format!("No VM was found for node {node}, which has no usable spec.providerID."),
        };
        Self::new(
            Reason::VmNotFound,
            format!("{cause} Use another node, and delete this Node if its VM is gone for good."),
        )
    }

    pub(crate) fn vm_replaced(node: &str, old: &VmId) -> Self {
        let message = format!(
            "Node {node} now runs on another VM, and the disk is still on the old one, {old}. Once that VM has stopped \
             using it, set the annotation {}=true on this AzVolumeAttachment.",
            keys::FORCE_DETACH
        );
        Self::new(Reason::VmReplaced, message)
    }

    pub(crate) fn other_primary(node: &str) -> Self {
        let message = format!(
            "The disk allows one writer, and that is node {node}. Stop the pod that uses it there; or unmount it \
             there, and only then demote or delete that node's AzVolumeAttachment. Only a ReadWriteMany or \
             ReadOnlyMany block volume can have several."
        );
        Self::new(Reason::OtherPrimary, message)
    }

    pub(crate) fn held_by_node(node: &str) -> Self {
        let message =
            format!("The disk is attached to node {node}, which may be using it. Stop the pod that uses it there.");
        Self::new(Reason::HeldByNode, message)
    }

    pub(crate) fn held_by_failing_detach(node: &str, record: &str) -> Self {
        let message = format!(
            "The disk has to leave node {node} first, and that keeps failing. See AzVolumeAttachment {record}."
        );
        Self::new(Reason::HeldByNode, message)
    }

    pub(crate) fn unproven(node: &str) -> Self {
        let message = format!(
            "The disk names the VM of node {node}, but that VM has failed, is being deleted, or does not list it. \
             If this lasts, reapply the VM in the cloud."
        );
        Self::new(Reason::Unproven, message)
    }

    pub(crate) fn held_outside(vm: &VmId) -> Self {
        let message = format!(
            "The disk is attached to VM {vm}, which is not a node of this cluster. diskmoor does not take it from \
             there: detach it in the cloud once that VM has stopped using it."
        );
        Self::new(Reason::HeldOutsideCluster, message)
    }

    pub(crate) fn no_share(max_shares: u32, holders: &[String], more_shares: &str) -> Self {
        let message = format!(
            "The disk has maxShares {max_shares}, taken or reserved by {}. Detach it from one of them, or {more_shares}.",
            holders.join(", ")
        );
        Self::new(Reason::NoFreeShare, message)
    }

    pub(crate) fn still_mounted(node: &str) -> Self {
        let message = format!(
            "Node {node} has the disk and lists it in status.volumesInUse, and nothing shows that it stopped writing. \
             Stop the pod there; if the node is dead, set the annotation {}=true on its AzVolumeAttachment.",
            keys::FORCE_DETACH
        );
        Self::new(Reason::StillMounted, message)
    }

    pub(crate) fn awaiting_plugin(node: &str) -> Self {
        let message = format!("The plugin on node {node} is asked to release the disk. No action is needed.");
        Self::new(Reason::AwaitingPlugin, message)
    }

    /// A plugin has found the disk in use. `cause` is the plugin's text.
    pub(crate) fn held_open(node: &str, cause: &str) -> Self {
        let cause = cause[..cause.floor_char_boundary(300)].escape_debug();
        let message = format!(
            "The disk stays attached to node {node}, whose plugin finds it in use: {cause}. Unmount or close it there."
        );
        Self::new(Reason::HeldOpen, message)
    }

    pub(crate) fn plugin_silent(node: &str) -> Self {
        let message = format!(
            "The disk stays attached to node {node}, whose plugin does not say whether it is in use. Check that the \
             plugin runs there."
        );
        Self::new(Reason::HeldOpen, message)
    }

    pub(crate) fn replica_silent(node: &str) -> Self {
        let message = format!(
            "The disk is not mounted again until the plugin on node {node} says that its replica is unused, or that \
             replica is detached. Check that the plugin runs there, or delete that AzVolumeAttachment."
        );
        Self::new(Reason::AwaitingPlugin, message)
    }

    pub(crate) fn contended(node: &str, sign: &str) -> Self {
        let message = format!(
            "Node {node} has the disk attached and may have it mounted: {sign}. No other node may mount it meanwhile. \
             Stop the pod that uses it there; if the node is dead, set the annotation {}=true on its AzVolumeAttachment.",
            keys::FORCE_DETACH
        );
        Self::new(Reason::Contended, message)
    }

    pub(crate) fn same_vm(node: &str, other: &str, vm: &VmId) -> Self {
        let message = format!(
            "Nodes {node} and {other} both name VM {vm}, so the disk is left as it is while {other} has it. Delete the \
             Node that is stale, with its pods and its AzVolumeAttachments."
        );
        Self::new(Reason::DuplicateNode, message)
    }

    pub(crate) fn attached_by_others(node: &str) -> Self {
        let message = format!(
            "The disk is attached to node {node} already, and no PersistentVolume names it, so it is left alone. Give it \
             a PersistentVolume, or detach it in the cloud once nothing there uses it."
        );
        Self::new(Reason::HeldByNode, message)
    }

    pub(crate) fn required_on_node(request: &str, node: &str, attachment: Option<&str>) -> Self {
        let cause = match attachment {
            Some(name) => {
                format!("VolumeAttachment {name} still needs the disk on node {node}. Stop the pod that uses it.")
            }
            None => format!(
                "node {node} still lists the disk in status.volumesInUse. Stop the pod that uses it and let the kubelet unmount it."
            ),
        };
        Self::held(request, &cause)
    }

    pub(crate) fn required_by_pod(request: &str, node: &str, pod: &str) -> Self {
        Self::held(request, &format!("pod {pod} still needs the disk on node {node}. Stop that pod."))
    }

    pub(crate) fn unreleased_on_down_node(node: &str) -> Self {
        let message = format!(
            "Node {node} is not Ready, and may still have the disk mounted. The disk is detached 6 minutes after its last \
             pod there was deleted. To have it sooner, {SILENT_NODE_REMEDY}"
        );
        Self::new(Reason::StillMounted, message)
    }

    pub(crate) fn published(request: &str, node: &str) -> Self {
        let cause =
            format!("the CSI Controller service has published the disk to node {node}. Have its caller unpublish it.");
        Self::held(request, &cause)
    }

    fn held(request: &str, cause: &str) -> Self {
        let escape = format!(
            "The annotation {}=true on the AzVolumeAttachment detaches it regardless, and can lose data.",
            keys::FORCE_DETACH
        );
        Self::new(Reason::Claimed, format!("The {request} waits: {cause} {escape}"))
    }

    pub(crate) fn fencing(node: &str) -> Self {
        let message = format!("A failover is taking the disk from node {node}. If this lasts, see the Node's events.");
        Self::new(Reason::Fencing, message)
    }

    pub(crate) fn fenced(node: &str) -> Self {
        let message = format!(
            "A failover took the disk from node {node}. It is not attached there again until that node has lost the \
             taint {}. Run the pod elsewhere.",
            keys::FENCED_TAINT
        );
        Self::new(Reason::Fenced, message)
    }

    pub(crate) fn clearing(node: &str) -> Self {
        let message = format!(
            "The disk was left attached to node {node}, where nothing uses it. It is being detached; no action is needed."
        );
        Self::new(Reason::ClearingDangling, message)
    }

    pub(crate) fn dangling_recurs(node: &str) -> Self {
        let message = format!(
            "The disk keeps coming back to node {node} after being detached, so diskmoor pauses for some minutes. \
             Find and stop whatever else attaches it, such as a second driver."
        );
        Self::new(Reason::DanglingRecurs, message)
    }

    pub(crate) fn unreadable(error: &CloudError) -> Self {
        Self::new(Reason::CloudUnreadable, format!("The cloud could not be read, and will be asked again: {error}"))
    }

    pub(crate) fn disk_busy(node: &str) -> Self {
        Self::new(
            Reason::DiskBusy,
            format!("An operation on this disk at node {node} goes first. No action is needed."),
        )
    }

    pub(crate) fn create_may_land(until: jiff::Timestamp) -> Self {
        let message = format!(
            "An unanswered request to create it could land until {until:.0}, so the deletion ends only after \
             that. No action is needed."
        );
        Self::new(Reason::CreateMayLand, message)
    }

    pub(crate) fn last_search() -> Self {
        let message = "A request to create the disk got no answer. The deletion ends after --cloud-timeout, once the next audit \
                       has looked for a disk that it made. If this lasts, see the controller's log.";
        Self::new(Reason::CreateMayLand, message)
    }

    pub(crate) fn detach_may_land(node: &str, until: jiff::Timestamp) -> Self {
        let message = format!(
            "An unanswered request to detach the disk from node {node} could land until {until:.0}, so the disk is attached \
             there only after that. Wait, or run the pod on another node."
        );
        Self::new(Reason::DetachMayLand, message)
    }

    pub(crate) fn deletion_awaits_detach(vm: &str, until: jiff::Timestamp) -> Self {
        let message = format!(
            "An unanswered request to detach the disk from VM {vm} could land until {until:.0}, and the deletion waits for \
             that time. No action is needed."
        );
        Self::new(Reason::DetachMayLand, message)
    }

    pub(crate) fn vm_busy() -> Self {
        let message =
            "The VM is in the middle of an update, which has to end first. If this lasts, see the VM's activity log.";
        Self::new(Reason::VmBusy, message)
    }

    pub fn queued() -> Self {
        Self::new(
            Reason::DiskBusy,
            "The call waits for the driver to finish others. If this lasts, see the driver's log.",
        )
    }

    pub fn throttled() -> Self {
        let message = "The cloud's limit on calls has been reached. The request goes out when the limit allows; no action is needed.";
        Self::new(Reason::Throttled, message)
    }
}
