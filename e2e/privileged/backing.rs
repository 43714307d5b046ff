//! The emulator's loop devices, on which the other tests' claims about data rest.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use diskmoor_emulator::{DiskSpec, Emulator, Options, Power, Vm, VmSpec};
use tempfile::TempDir;

use crate::program::Program;

async fn cloud_with_a_disk(dir: &TempDir) -> (Emulator, String, [Vm; 2]) {
    let azure = Emulator::start(Options { backing: Some(dir.path().into()), ..Options::default() }).await.unwrap();
    let disk = azure.add_disk(DiskSpec::new("data").size_gib(1));
    let vms = ["old", "new"].map(|name| azure.add_vm(VmSpec::standalone(name)));
    (azure, disk, vms)
}

fn attach(azure: &Emulator, vm: &Vm, disk: &str) -> PathBuf {
    azure.attach_at(vm, disk, 3).unwrap();
    assert_eq!(azure.backing_failures(), [""; 0]);
    azure.dev_root(vm).unwrap().join("disk/azure/data/by-lun/3")
}

fn mount(device: &Path, folder: PathBuf) -> PathBuf {
    Program::new("mount --mkdir").arg(device).arg(&folder).run().unwrap();
    folder
}

#[tokio::test]
async fn a_device_that_was_made_read_only_is_writable_again_for_its_next_user() {
    let dir = tempfile::tempdir().unwrap();
    let (azure, disk, [vm, _]) = cloud_with_a_disk(&dir).await;
    let device = fs::canonicalize(attach(&azure, &vm, &disk)).unwrap();
    let _keeps_its_number = File::open(&device).unwrap();
    Program::new("blockdev --setro").arg(&device).run().unwrap();
    azure.detach(&vm, &disk).unwrap();
    assert_eq!(Program::new("blockdev --getro").arg(&device).run().unwrap(), "0");
}

#[tokio::test]
async fn a_detach_cuts_off_a_mounted_writer_and_the_next_vm_finds_what_was_synced() {
    let dir = tempfile::tempdir().unwrap();
    let (azure, disk, [old, new]) = cloud_with_a_disk(&dir).await;
    let link = attach(&azure, &old, &disk);
    Program::new("mkfs.ext4 -q").arg(&link).run().unwrap();
    let stale = mount(&link, dir.path().join("old"));
    let mut file = File::create(stale.join("log")).unwrap();
    let mut append = |text: &str| file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    append("before").unwrap();

    azure.detach(&old, &disk).unwrap();
    assert!(!link.is_symlink());
    append(", after").expect_err("the disk is detached");

    let current = mount(&attach(&azure, &new, &disk), dir.path().join("new"));
    assert_eq!(fs::read_to_string(current.join("log")).unwrap(), "before");
    Program::new("umount --lazy").arg(stale).arg(current).run().unwrap();
}

#[tokio::test]
async fn a_detach_cuts_off_a_writer_that_has_the_raw_device_open() {
    let dir = tempfile::tempdir().unwrap();
    let (azure, disk, [old, _]) = cloud_with_a_disk(&dir).await;
    let device = File::options().write(true).open(attach(&azure, &old, &disk)).unwrap();
    let write = |text: &[u8]| device.write_all_at(text, 0).and_then(|()| device.sync_all());
    write(b"before").unwrap();

    azure.detach(&old, &disk).unwrap();
    write(b"after!").expect_err("the disk is detached");
    drop(device);
    let mut head = [0; 6];
    File::open(azure.disk_file(&disk).unwrap()).unwrap().read_exact(&mut head).unwrap();
    assert_eq!(&head, b"before");
}

#[tokio::test]
async fn a_vm_that_is_off_is_cut_off_from_its_disk_and_finds_it_again_when_it_runs() {
    let dir = tempfile::tempdir().unwrap();
    let (azure, disk, [vm, _]) = cloud_with_a_disk(&dir).await;
    let link = attach(&azure, &vm, &disk);
    let device = File::options().write(true).open(&link).unwrap();
    let write = |text: &[u8]| device.write_all_at(text, 0).and_then(|()| device.sync_all());
    write(b"before").unwrap();

    azure.set_power(&vm, Power::Stopped).unwrap();
    write(b"after!").expect_err("the VM is off");
    assert!(azure.is_attached(&vm, &disk));
    azure.detach(&vm, &disk).unwrap();
    assert!(!attach(&azure, &vm, &disk).is_symlink());

    azure.set_power(&vm, Power::Running).unwrap();
    let mut head = [0; 6];
    File::open(link).unwrap().read_exact(&mut head).unwrap();
    assert_eq!(&head, b"before");
}
