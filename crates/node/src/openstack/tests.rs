//! Finding devices and the server's identity on made-up sysfs and /dev trees, with a metadata service on loopback.

use std::{fs, os::unix::fs::symlink, path::Path};

use axum::{Router, routing::get};
use serde_json::json;
use tempfile::TempDir;
use tokio::net::TcpListener;

use super::*;

const OURS: &str = "6f1c2a9e-77b0-4c1d-9a53-0d5e8b7c4f21";
const OTHER: &str = "0b9d4e12-3c5f-4a88-b6e7-91a2c3d4e5f6";
const ON_DRIVE: &str = "11111111-2222-4333-8444-555555555555";
const FROM_SERVICE: &str = "99999999-2222-4333-8444-555555555555";

struct Guest {
    _dir: TempDir,
    platform: OpenStack,
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn document(uuid: &str) -> String {
    json!({"uuid": uuid, "availability_zone": "az-1", "admin_pass": "hunter2"}).to_string()
}

impl Guest {
    async fn new() -> Self {
        Self::served(document(FROM_SERVICE)).await
    }

    async fn served(answer: String) -> Self {
        #[expect(deprecated, reason = "the binary uses ring too")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
        let routes = Router::new().route("/openstack/latest/meta_data.json", get(answer));
        tokio::spawn(axum::serve(listener, routes).into_future());
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().canonicalize().unwrap();
        let host = HostPaths { dev: root.join("dev"), sys: root.join("sys") };
        Self {
            _dir: dir,
            platform: OpenStack { wait_timeout: Duration::ZERO, ..OpenStack::new(host, &endpoint).unwrap() },
        }
    }

    /// A device, and one of its files in sysfs.
    fn disk(&self, name: &str, file: &str, text: &str) -> &Self {
        write(&self.platform.host.dev.join(name), "");
        write(&self.platform.host.sys.join("block").join(name).join(file), text);
        self
    }

    fn link(&self, link: &str, name: &str) -> &Self {
        let link = self.platform.host.dev.join("disk").join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(format!("../../{name}"), link).unwrap();
        self
    }

    /// Finds the device, given the name that Nova reported, as the upstream driver leaves it in the publish context.
    async fn find(&self) -> Result<String> {
        let (disk, context) = (self.platform.disk_id(&OURS.to_uppercase()), [("DevicePath".into(), "/dev/vdd".into())]);
        Ok(sysfs::file_name(&self.platform.device(&disk, &context.into()).await?).unwrap())
    }

    async fn id(&self) -> String {
        self.platform.node_info().await.unwrap().id.unwrap()
    }
}

#[tokio::test]
async fn the_device_is_the_one_with_the_serial_whatever_name_nova_reported() {
    let guest = Guest::new().await;
    guest.disk("vde", "serial", &OURS[..20]);
    assert_eq!(guest.find().await.unwrap(), "vde");
    guest.disk("vdd", "serial", &OTHER[..20]);
    assert_eq!(guest.find().await.unwrap(), "vde");
    guest.disk("vde", "serial", &OURS[..19]);
    assert!(matches!(guest.find().await, Err(Error::NoSerial(_))));
}

#[tokio::test]
async fn each_bus_shows_the_serial_in_its_own_way() {
    let wwn = OURS.replace('-', "");
    for (file, text) in [
        ("device/vpd_pg80", format!("\0\0\0${OURS}")),
        ("device/vpd_pg80", format!("\0\0\0\x14{}\0", &OURS[..20])),
        ("device/serial", format!("{}  \n", &OURS[..20])),
        ("device/wwid", format!("naa.{wwn}\n")),
    ] {
        assert_eq!(Guest::new().await.disk("sdb", file, &text).find().await.unwrap(), "sdb", "{text:?}");
    }
    for link in [format!("virtio-{}", &OURS[..20]), format!("scsi-0QEMU_QEMU_HARDDISK_{OURS}"), format!("wwn-0x{wwn}")]
    {
        let guest = Guest::new().await;
        assert_eq!(guest.disk("sdb", "size", "1").link(&format!("by-id/{link}"), "sdb").find().await.unwrap(), "sdb");
    }
}

#[tokio::test]
async fn a_stale_link_a_dead_device_and_twins_are_not_used() {
    let guest = Guest::new().await;
    guest.disk("vdd", "serial", &OTHER[..20]).link(&format!("by-id/virtio-{}", &OURS[..20]), "vdd");
    guest.disk("sdc", "device/wwid", "naa.0b9d").link(&format!("by-id/wwn-0x{}", OURS.replace('-', "")), "sdc");
    // A folder in place of the serial cannot be read.
    guest.disk("vdf", "serial/x", "").link(&format!("by-id/virtio-{OURS}"), "vdf");
    guest.disk("sdb", "device/vpd_pg80", &format!("\0\0\0${OURS}")).disk("sdb", "device/state", "offline");
    assert!(matches!(guest.find().await, Err(Error::NoSerial(_))));
    guest.disk("sdb", "device/state", "running").disk("vde", "serial", &OURS[..20]);
    assert!(guest.find().await.unwrap_err().to_string().contains("(sdb, vde)"));
    assert!(matches!(guest.platform.device(&DiskId::new("../vdd"), &BTreeMap::new()).await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn a_device_that_appears_after_a_rescan_is_found() {
    let mut guest = Guest::new().await;
    guest.platform.wait_timeout = WAIT_TIMEOUT;
    let scan = guest.platform.host.sys.join("class/scsi_host/host0/scan");
    write(&scan, "");
    let plug = async {
        while fs::read(&scan).unwrap().is_empty() {
            sleep(Duration::from_millis(10)).await;
        }
        guest.disk("sdc", "device/vpd_pg80", &format!("\0\0\0${OURS}"));
        std::future::pending().await
    };
    assert_eq!(tokio::select! { found = guest.find() => found.unwrap(), never = plug => never }, "sdc");
}

/// An image with only what a reader of the Joliet tree needs: a descriptor in sector 17, three folders and the file.
fn image(document: &str) -> Vec<u8> {
    let record = |name: &str, sector: u32, length: usize| {
        let name: Vec<u8> = name.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let mut record = [&[0; 33], &name[..], &[0]].concat();
        (record[0], record[32]) = (record.len() as u8, name.len() as u8);
        record[2..6].copy_from_slice(&sector.to_le_bytes());
        record[10..14].copy_from_slice(&(length as u32).to_le_bytes());
        record
    };
    let mut image = vec![0; 24 * 2048];
    let mut put = |at: usize, bytes: &[u8]| image[at..][..bytes.len()].copy_from_slice(bytes);
    put(16 * 2048, b"\x01CD001");
    put(17 * 2048, b"\x02CD001");
    put(17 * 2048 + 88, b"%/E");
    put(17 * 2048 + 156, &record("", 19, 2048));
    put(19 * 2048, &[record("ec2", 18, 2048), record("openstack", 20, 2048)].concat());
    put(20 * 2048, &record("latest", 21, 2048));
    put(21 * 2048, &record("meta_data.json;1", 22, document.len()));
    put(22 * 2048, document.as_bytes());
    image
}

#[tokio::test]
async fn the_identity_is_from_the_config_drive_and_otherwise_from_the_metadata_service() {
    let guest = Guest::new().await;
    let topology = [("topology.cinder.csi.openstack.org/zone".into(), "az-1".into())].into();
    assert_eq!(
        guest.platform.node_info().await.unwrap(),
        NodeInfo { id: Some(FROM_SERVICE.into()), topology, slots: 256, vm_size: None }
    );

    let (drive, image) = (guest.platform.host.dev.join("vdb"), image(&document(ON_DRIVE)));
    guest.disk("vdb", "serial", "").link("by-label/config-2", "vdb");
    write(&drive, &image);
    assert_eq!(guest.id().await, ON_DRIVE);
    for cut in [0, 17 * 2048 + 100, 22 * 2048 + 5] {
        write(&drive, &image[..cut]);
        assert_eq!(guest.id().await, FROM_SERVICE);
    }
    guest.disk("vdb", "serial", &OTHER[..20]);
    write(&drive, &image);
    assert_eq!(guest.id().await, FROM_SERVICE, "a volume passed for the config drive");
}

#[tokio::test]
async fn a_document_that_is_no_servers_is_refused_and_not_quoted() {
    let error = Guest::served(document("hunter2")).await.platform.node_info().await.unwrap_err().to_string();
    assert!(error.contains("does not describe a server") && !error.contains("hunter2"), "{error}");
}

#[test]
fn a_zone_becomes_a_valid_label() {
    assert_eq!(["nova", "Zone (A) 1", " é_east."].map(diskmoor_types::label_value), ["nova", "Zone-A-1", "east"]);
}
