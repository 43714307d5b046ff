//! A Linux loop device that can be pulled out from under its users.
//!
//! The kernel frees it when its last user has gone, so not even a killed emulator leaves one behind.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    ptr,
};

// From `linux/loop.h`.
const LOOP_SET_STATUS64: u32 = 0x4C04;
const LOOP_SET_CAPACITY: u32 = 0x4C07;
const LOOP_CONFIGURE: u32 = 0x4C0A;
const LOOP_CTL_GET_FREE: u32 = 0x4C82;
const LO_FLAGS_AUTOCLEAR: u32 = 4;
// From `linux/fs.h`.
const BLKROSET: u32 = 0x125D;

const PAST_ANY_DISK: u64 = 1 << 62;
const ATTEMPTS: u32 = 100;

/// The kernel's `struct loop_info64`.
#[repr(C)]
#[derive(Default)]
struct Status {
    backing_file: [u64; 3],
    offset: u64,
    size_limit: u64,
    number_and_encryption: [u32; 3],
    flags: u32,
    names_and_keys: [u64; 22],
}

/// The kernel's `struct loop_config`.
#[repr(C)]
#[derive(Default)]
struct Config {
    file: u32,
    block_size: u32,
    status: Status,
    reserved: [u64; 8],
}

const _: () = assert!(size_of::<Status>() == 232 && size_of::<Config>() == 304);

enum Request<'a> {
    FindFree,
    SetCapacity,
    /// Clears the read-only flag. One that a user sets outlasts the device, and passes to the next one with its number.
    SetWritable,
    Configure(&'a Config),
    SetStatus(&'a Status),
}

pub(crate) struct LoopDevice {
    path: PathBuf,
    /// Keeps the device in being while nothing else uses it.
    handle: File,
}

impl LoopDevice {
    pub fn on(file: &Path) -> io::Result<Self> {
        let (file, control) = (open(file)?, open(Path::new("/dev/loop-control"))?);
        let status = Status { flags: LO_FLAGS_AUTOCLEAR, ..Status::default() };
        let config = Config { file: file.as_raw_fd().cast_unsigned(), status, ..Config::default() };
        let mut attempt = 1;
        loop {
            let path = PathBuf::from(format!("/dev/loop{}", ioctl(&control, Request::FindFree)?));
            let handle = open(&path)?;
            match ioctl(&handle, Request::Configure(&config)) {
                // Another program took the free device first.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && attempt < ATTEMPTS => attempt += 1,
                Err(error) => return Err(error),
                Ok(_) => return ioctl(&handle, Request::SetWritable).map(|_| Self { path, handle }),
            }
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes on the present size of its file.
    pub fn grow(&self) -> io::Result<()> {
        ioctl(&self.handle, Request::SetCapacity).map(drop)
    }

    /// From here on the device has no sectors, and no write reaches the file.
    ///
    /// Detaching the device or making it read-only would not do: both let a mounted filesystem go on writing.
    pub fn cut_off(self) -> io::Result<()> {
        let status = Status { offset: PAST_ANY_DISK, flags: LO_FLAGS_AUTOCLEAR, ..Status::default() };
        ioctl(&self.handle, Request::SetStatus(&status)).map(drop)
    }
}

impl Drop for LoopDevice {
    fn drop(&mut self) {
        let _ = ioctl(&self.handle, Request::SetWritable);
    }
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

#[allow(unsafe_code, reason = "losetup refuses to move the offset of a device in use, so it takes an ioctl")]
fn ioctl(device: &File, request: Request<'_>) -> io::Result<i32> {
    let (code, argument): (u32, *const libc::c_void) = match request {
        Request::FindFree => (LOOP_CTL_GET_FREE, ptr::null()),
        Request::SetCapacity => (LOOP_SET_CAPACITY, ptr::null()),
        Request::SetWritable => (BLKROSET, ptr::from_ref::<libc::c_int>(&0).cast()),
        Request::Configure(config) => (LOOP_CONFIGURE, ptr::from_ref(config).cast()),
        Request::SetStatus(status) => (LOOP_SET_STATUS64, ptr::from_ref(status).cast()),
    };
    // SAFETY: each code comes with the structure that the kernel expects of it, which the kernel only reads.
    let answer = unsafe { libc::ioctl(device.as_raw_fd(), code as _, argument) };
    if answer < 0 { Err(io::Error::last_os_error()) } else { Ok(answer) }
}
