//! Finding devices on made-up sysfs and /dev trees, with a metadata service on loopback.

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{Json, Router, extract::Query, http::HeaderMap, routing::get};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{net::TcpListener, sync::watch};

use super::*;

const OURS: &str = "/subscriptions/s/resourceGroups/RG/providers/Microsoft.Compute/disks/Ours";
const THEIRS: &str = "/subscriptions/s/resourceGroups/other/providers/Microsoft.Compute/disks/Ours";
const OS_CONTROLLER: &str = "f8b3781a";
const DATA_CONTROLLER: &str = "f8b3781b";
const REMOTE: &str = "MSFT NVMe Accelerator v1.0";

struct Tree {
    host: HostPaths,
    _dir: TempDir,
}

impl Tree {
    /// A VM with an OS disk and a temporary disk at LUNs 0 and 1 of their own SCSI controller.
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        let tree = Self { host: HostPaths { dev: root.join("dev"), sys: root.join("sys") }, _dir: dir };
        tree.scsi(OS_CONTROLLER, "0:0:0:0", "sda");
        tree.scsi(OS_CONTROLLER, "0:0:0:1", "sdb");
        tree
    }

    fn scsi(&self, controller: &str, address: &str, name: &str) -> PathBuf {
        let controller_dir = self.host.sys.join("devices/vmbus").join(controller);
        put(&controller_dir.join("device_id"), &format!("{{{controller}-1e82-4818-a1c3-63d806ec15bb}}\n"));
        let disk = controller_dir.join("host/target").join(address);
        put(&disk.join("model"), "Virtual Disk    \n");
        put(&disk.join("state"), "running\n");
        put(&disk.join("block").join(name).join("size"), "1\n");
        put(&self.host.dev.join(name), "");
        link(&disk, &self.host.sys.join("bus/scsi/devices").join(address));
        disk
    }

    fn nvme(&self, model: &str, namespace: u32, name: &str) -> PathBuf {
        let disk = self.host.sys.join("block").join(name);
        put(&disk.join("nsid"), &format!("{namespace}\n"));
        put(&disk.join("device/model"), &format!("{model:40}\n"));
        put(&self.host.dev.join(name), "");
        disk
    }

    fn udev(&self, path: &str, name: &str) {
        put(&self.host.dev.join(name), "");
        link(
            &Path::new("../".repeat(path.matches('/').count() + 2).as_str()).join(name),
            &self.host.dev.join("disk/azure").join(path),
        );
    }

    fn at(&self, lun: u8) -> Option<String> {
        let device = bus::find(&self.host, Lun::new(lun)).ok()?;
        Some(device.strip_prefix(&self.host.dev).unwrap().display().to_string())
    }
}

fn put(file: &Path, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, text).unwrap();
}

fn link(target: &Path, at: &Path) {
    fs::create_dir_all(at.parent().unwrap()).unwrap();
    symlink(target, at).unwrap();
}

struct Vm {
    tree: Tree,
    azure: Azure,
    compute: watch::Sender<Value>,
    requests: Arc<AtomicUsize>,
}

impl Vm {
    async fn new(wait_timeout: Duration) -> Self {
        #[expect(deprecated, reason = "the binary uses ring too")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let compute = watch::Sender::new(json!({"location": "WestEurope", "zone": "", "vmSize": "Standard_D4s_v5"}));
        let requests = Arc::new(AtomicUsize::new(0));
        let (document, count) = (compute.subscribe(), requests.clone());
        let answer = async move |headers: HeaderMap, Query(query): Query<BTreeMap<String, String>>| {
            assert!(headers["metadata"] == "true" && query.contains_key("api-version"));
            let answer = Json(json!({"compute": *document.borrow()}));
            count.fetch_add(1, Ordering::Relaxed);
            answer
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}/vm", listener.local_addr().unwrap()).parse().unwrap();
        tokio::spawn(axum::serve(listener, Router::new().route("/vm/metadata/instance", get(answer))).into_future());
        let tree = Tree::new();
        let azure = Azure { wait_timeout, ..Azure::new(tree.host.clone(), &endpoint).unwrap() };
        Self { tree, azure, compute, requests }
    }

    fn list(&self, lun: u8, handle: &str) {
        let disks = json!({"dataDisks": [{"lun": lun.to_string(), "managedDisk": {"id": handle}}]});
        self.compute.send_modify(|compute| compute["storageProfile"] = disks);
    }

    async fn device(&self, lun: &str) -> Result<PathBuf> {
        let disk = self.azure.disk_id(&format!(" {}/", OURS.to_uppercase()));
        self.azure.device(&disk, &[(keys::LUN.into(), lun.into())].into()).await
    }

    fn requests(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}

async fn until(holds: impl Fn() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting");
        sleep(Duration::from_millis(10)).await;
    }
}

#[test]
fn a_scsi_disk_is_found_without_links_and_the_os_and_temporary_disks_never_are() {
    let tree = Tree::new();
    tree.scsi(DATA_CONTROLLER, "3:0:0:1", "sdc");
    tree.scsi(DATA_CONTROLLER, "3:0:0:11", "sdd");
    assert_eq!([tree.at(0), tree.at(1), tree.at(11)], [None, Some("sdc".into()), Some("sdd".into())]);
}

#[test]
fn a_scsi_disk_that_is_offline_is_not_used() {
    let tree = Tree::new();
    put(&tree.scsi(DATA_CONTROLLER, "1:0:0:0", "sdc").join("state"), "offline\n");
    assert_eq!(tree.at(0), None);
}

#[test]
fn an_nvme_disk_is_two_namespaces_above_its_lun_and_local_or_hidden_ones_are_passed_over() {
    let tree = Tree::new();
    tree.nvme(REMOTE, 1, "nvme0n1");
    tree.nvme(REMOTE, 5, "nvme0n2");
    put(&tree.nvme(REMOTE, 5, "nvme0c0n2").join("hidden"), "1\n");
    tree.nvme("Microsoft NVMe Direct Disk v2", 2, "nvme1n1");
    assert_eq!([tree.at(0), tree.at(3), tree.at(5)], [None, Some("nvme0n2".into()), None]);
}

#[test]
fn either_kind_of_link_serves_where_the_kernel_shows_nothing() {
    let tree = Tree::new();
    tree.udev("data/by-lun/4", "nvme0n9");
    tree.udev("scsi1/lun5", "sdx");
    assert_eq!([tree.at(4), tree.at(5), tree.at(6)], [Some("nvme0n9".into()), Some("sdx".into()), None]);
}

#[test]
fn a_link_that_the_kernel_contradicts_is_not_followed() {
    let tree = Tree::new();
    tree.scsi(DATA_CONTROLLER, "1:0:0:2", "sdc");
    tree.udev("data/by-lun/0", "sdc");
    tree.udev("data/by-lun/1", "sda");
    tree.udev("data/by-lun/2", "sdz");
    assert_eq!([tree.at(0), tree.at(1), tree.at(2)], [None, None, Some("sdc".into())]);
}

#[test]
fn of_two_devices_at_one_lun_neither_is_chosen() {
    let tree = Tree::new();
    tree.scsi(DATA_CONTROLLER, "1:0:0:2", "sdc");
    tree.scsi("f8b3781c", "2:0:0:2", "sdd");
    tree.udev("data/by-lun/2", "sdc");
    assert!(matches!(bus::find(&tree.host, Lun::new(2)), Err(Error::SeveralDevices { .. })));
}

#[tokio::test]
async fn both_buses_are_rescanned_until_the_device_appears() {
    let vm = Vm::new(WAIT_TIMEOUT).await;
    vm.list(2, OURS);
    let [scsi, nvme] =
        ["class/scsi_host/host1/scan", "class/nvme/nvme0/rescan_controller"].map(|file| vm.tree.host.sys.join(file));
    put(&scsi, "");
    put(&nvme, "");
    let kernel = async {
        until(|| fs::read(&scsi).unwrap() == b"- - -" && fs::read(&nvme).unwrap() == b"1").await;
        put(&scsi, "");
        until(|| fs::read(&scsi).unwrap() == b"- - -").await;
        vm.tree.scsi(DATA_CONTROLLER, "1:0:0:2", "sdc");
    };
    assert_eq!(tokio::join!(vm.device("2"), kernel).0.unwrap(), vm.tree.host.dev.join("sdc"));
}

#[tokio::test]
async fn metadata_that_lags_behind_the_attach_is_waited_for() {
    let vm = Vm::new(WAIT_TIMEOUT * 8).await;
    vm.tree.scsi(DATA_CONTROLLER, "1:0:0:2", "sdc");
    vm.list(2, THEIRS);
    let azure = async {
        until(|| vm.requests() >= 2).await;
        vm.list(2, OURS);
    };
    assert_eq!(tokio::join!(vm.device("2"), azure).0.unwrap(), vm.tree.host.dev.join("sdc"));
}

#[tokio::test]
async fn a_device_is_not_returned_at_once_without_the_metadata_naming_this_disk_at_its_lun() {
    let vm = Vm::new(Duration::ZERO).await;
    vm.tree.scsi(DATA_CONTROLLER, "1:0:0:2", "sdc");
    vm.list(3, OURS);
    assert!(matches!(vm.device("2").await, Err(Error::NotListed(_))));
    assert!(matches!(vm.device("3").await, Err(Error::NoDevice(_))));
    assert!(matches!(vm.device("-1").await, Err(Error::NoLun)));
    vm.list(2, THEIRS);
    assert!(matches!(vm.device("2").await, Err(Error::OtherDisk { .. })));
    vm.compute.send_replace(json!("no VM"));
    assert!(matches!(vm.device("2").await, Err(Error::Metadata(_))));
    assert!(matches!(vm.azure.node_info().await, Err(Error::Metadata(_))));
}

#[tokio::test]
async fn sixteen_calls_at_once_share_their_reads_of_the_metadata() {
    let vm = Vm::new(WAIT_TIMEOUT).await;
    futures::future::try_join_all((0..16).map(|_| vm.azure.node_info())).await.unwrap();
    assert!(vm.requests() <= 2, "{}", vm.requests());
}

#[tokio::test]
async fn the_topology_has_an_empty_zone_outside_zones_and_both_keys_in_one() {
    let vm = Vm::new(WAIT_TIMEOUT).await;
    let topology = [(DRIVER_ZONE_KEY.into(), String::new())].into();
    assert_eq!(
        vm.azure.node_info().await.unwrap(),
        NodeInfo { id: None, topology, slots: 8, vm_size: Some("Standard_D4s_v5".into()) }
    );
    vm.compute.send_modify(|compute| compute["zone"] = json!("2"));
    assert_eq!(
        json!(vm.azure.node_info().await.unwrap().topology),
        json!({"topology.disk.csi.azure.com/zone": "westeurope-2", "topology.kubernetes.io/zone": "westeurope-2"})
    );
}

#[tokio::test]
async fn metadata_that_is_behind_holds_up_only_a_device_that_can_be_an_earlier_disks() {
    let vm = Vm::new(WAIT_TIMEOUT).await;
    let (ours, theirs, lun) = (vm.azure.disk_id(OURS), vm.azure.disk_id(THEIRS), Lun::new(2));
    vm.tree.scsi(DATA_CONTROLLER, "1:0:0:2", "sdc");
    vm.list(2, THEIRS);
    assert!(matches!(vm.azure.look(&ours, lun, true).await, Err(Error::OtherDisk { .. })));
    vm.azure.look(&theirs, lun, false).await.unwrap();
    assert!(matches!(vm.azure.look(&ours, lun, true).await, Err(Error::OtherDisk { .. })));
    vm.list(9, THEIRS);
    assert!(matches!(vm.azure.look(&ours, lun, true).await, Err(Error::NotListed(_))));

    let (device, new) = (vm.tree.host.dev.join("sdc"), vm.tree.host.dev.join("new"));
    put(&new, "");
    fs::rename(new, &device).unwrap();
    vm.list(2, THEIRS);
    assert_eq!(vm.azure.look(&ours, lun, true).await.unwrap(), device);
    vm.compute.send_replace(json!("no VM"));
    assert_eq!(vm.device("2").await.unwrap(), device);
}

#[tokio::test]
async fn the_nodes_labels_give_its_zone_and_size_once_they_have_the_size() {
    let vm = Vm::new(WAIT_TIMEOUT).await;
    let info = |zone: &str, size: Option<&str>| {
        let labels = [(WELL_KNOWN_ZONE_KEY, zone)].into_iter().chain(size.map(|size| (INSTANCE_TYPE_KEY, size)));
        let info = vm.azure.node_info_of_labels(&labels.map(|(key, value)| (key.into(), value.into())).collect())?;
        Some((info.topology[DRIVER_ZONE_KEY].clone(), info.slots))
    };
    assert_eq!(info("eastus-2", Some("Standard_D4s_v5")), Some(("eastus-2".into(), 8)));
    assert_eq!(info("0", Some("Standard_D2s_v5")), Some((String::new(), 4)));
    assert_eq!(info("eastus-2", None), None);
}
