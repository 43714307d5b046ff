//! The folder of a background sandbox: whose it is, whether its processes live, and how to be rid of both.
//!
//! Every process of a sandbox holds a lock on its own log, so liveness is told by the kernel and not by a pid file.
//! Commands that change the folder hold a lock on the folder itself.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    process::{Child, Command},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::cache_dir;

const MARKER: &str = ".diskmoor-sandbox";
/// The marker's text if the folder was there before the sandbox, and so stays after it.
const BORROWED: &str = "borrowed\n";
const RUN: &str = "run";
const SUPERVISOR_LOG: &str = "run/supervisor.log";
const SUPERVISOR_ID: &str = "run/supervisor.pid";
const GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

pub enum Launch {
    Started { supervisor: Child, replaced_dead_one: bool },
    AlreadyRunning,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Removal {
    NothingThere,
    Removed,
    /// The sandbox is gone, but its folder also holds files that it did not make.
    KeptOtherFiles,
}

impl Home {
    /// The files that a sandbox may put beside its `run` folder. Nothing else is ever deleted.
    pub const FILES: [&str; 7] = [
        Self::GUIDE,
        Self::KUBECONFIG,
        Self::ATTACHMENT_EXAMPLE,
        Self::POD_EXAMPLE,
        Self::SET_EXAMPLE,
        Self::FAILOVER_EXAMPLE,
        Self::SNAPSHOT_EXAMPLE,
    ];
    pub const GUIDE: &str = "README.txt";
    pub const KUBECONFIG: &str = "kubeconfig";
    pub const ATTACHMENT_EXAMPLE: &str = "attachment.yaml";
    pub const POD_EXAMPLE: &str = "pod.yaml";
    pub const SET_EXAMPLE: &str = "statefulset.yaml";
    pub const FAILOVER_EXAMPLE: &str = "failover.yaml";
    pub const SNAPSHOT_EXAMPLE: &str = "snapshot.yaml";

    /// The sandbox's folder, which by default is `sandbox` in the [`cache_dir`].
    pub fn new(dir: Option<PathBuf>) -> Result<Self> {
        match dir {
            // Collecting drops a trailing slash or dot.
            Some(dir) => Ok(Self(std::path::absolute(dir)?.components().collect())),
            None => Ok(Self(cache_dir()?.join("sandbox"))),
        }
    }

    pub fn is_default(&self) -> bool {
        Self::new(None).is_ok_and(|default| default.0 == self.0)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The folder for state and logs.
    pub fn run_dir(&self) -> PathBuf {
        self.0.join(RUN)
    }

    pub fn supervisor_log(&self) -> PathBuf {
        self.0.join(SUPERVISOR_LOG)
    }

    /// Takes the folder, which must be missing, empty or a dead sandbox's, and starts `supervisor` in the
    /// background with its standard error going to the log.
    pub async fn launch(&self, mut supervisor: Command) -> Result<Launch> {
        let (_lock, created) = loop {
            let created = self.create()?;
            if let Some(lock) = self.lock().await? {
                break (lock, created);
            }
        };
        let replaced_dead_one = self.is_marked();
        if self.is_running() {
            return Ok(Launch::AlreadyRunning);
        } else if replaced_dead_one {
            self.await_processes().await?;
            self.remove_contents()?;
        } else {
            ensure!(self.is_empty()?, "{} is not empty and is not a sandbox's; give --dir a new folder", self.show());
            let marked = fs::write(self.0.join(MARKER), if created { "" } else { BORROWED });
            marked.with_context(|| format!("cannot write in {}; give --dir a folder of yours", self.show()))?;
        }
        let mut start = || -> io::Result<Child> {
            DirBuilder::new().mode(0o700).create(self.run_dir())?;
            let log = File::create(self.supervisor_log())?;
            log.lock_shared()?;
            let mut child = supervisor.stderr(log).spawn()?;
            let identity = format!("{} {}\n", child.id(), start_time(child.id()).unwrap_or_default());
            fs::write(self.0.join(SUPERVISOR_ID), identity).inspect_err(|_| drop(child.kill()))?;
            Ok(child)
        };
        match start() {
            Ok(supervisor) => Ok(Launch::Started { supervisor, replaced_dead_one }),
            Err(error) => {
                let _ = self.remove_files();
                Err(error).with_context(|| format!("cannot start a sandbox in {}", self.show()))
            }
        }
    }

    /// Stops the sandbox, however alive it is, and removes its files.
    pub async fn tear_down(&self) -> Result<Removal> {
        let Some(_lock) = self.lock().await? else { return Ok(Removal::NothingThere) };
        if !self.is_marked() {
            ensure!(self.is_empty()?, "{} is not a sandbox's folder, so it was left alone; check --dir", self.show());
            return Ok(Removal::NothingThere);
        }
        for signal in [Signal::TERM, Signal::KILL] {
            let Some(pid) = self.supervisor() else { break };
            match kill_process(pid, signal) {
                Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                Err(error) => bail!("cannot stop the supervisor ({error}); run this as the user who started it"),
            }
            released(&self.supervisor_log(), Instant::now() + GRACE).await;
        }
        self.await_processes().await?;
        self.remove_files()
    }

    /// Removes the files of a start that failed, unless another sandbox has taken the folder since.
    pub async fn abandon(&self) -> Result<()> {
        let Some(_lock) = self.lock().await? else { return Ok(()) };
        if self.is_supervised_by_this_process() {
            self.remove_files()?;
        } else if self.is_marked() && !self.is_running() {
            self.await_processes().await?;
            self.remove_files()?;
        }
        Ok(())
    }

    /// Whether this process is still the supervisor. It is not once its folder has been deleted, after which no `down`
    /// could find it.
    pub fn is_supervised_by_this_process(&self) -> bool {
        self.supervisor() == Some(rustix::process::getpid())
    }

    /// Has the supervisor leave the terminal's session, so that closing the terminal does not end it.
    pub fn detach_from_terminal() -> Result<()> {
        rustix::process::setsid().map(drop).context("cannot start a new session")
    }

    fn is_running(&self) -> bool {
        self.is_marked() && is_held(&self.supervisor_log())
    }

    /// The supervisor's pid, if it still is the supervisor's.
    fn supervisor(&self) -> Option<Pid> {
        let identity = fs::read_to_string(self.0.join(SUPERVISOR_ID)).ok()?;
        let (pid, started) = identity.trim().split_once(' ')?;
        let pid: u32 = pid.parse().ok()?;
        Pid::from_raw(pid.try_into().ok()?).filter(|_| self.is_running() && start_time(pid).as_deref() == Some(started))
    }

    /// The kernel kills a dead supervisor's children, but they may write for a moment longer.
    async fn await_processes(&self) -> Result<()> {
        let deadline = Instant::now() + GRACE;
        for file in fs::read_dir(self.run_dir()).into_iter().flatten().flatten().map(|entry| entry.path()) {
            if file.extension().is_some_and(|extension| extension == "log") && !released(&file, deadline).await {
                bail!("the process that writes {} is still running; end it and try again", file.display());
            }
        }
        Ok(())
    }

    /// Returns whether the folder is new. Its parents are not made, because `down` would have to leave them.
    fn create(&self) -> Result<bool> {
        if let Some(cache) = self.0.parent().filter(|_| self.is_default()) {
            let _ = fs::create_dir_all(cache);
        }
        match DirBuilder::new().mode(0o700).create(&self.0) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::AlreadyExists && self.0.is_dir() => Ok(false),
            Err(error) => bail!("cannot create {}: {error}; give --dir a new name in a folder of yours", self.show()),
        }
    }

    /// Locks the folder. Gives `None` if there is none, or if it went while we waited.
    async fn lock(&self) -> Result<Option<File>> {
        let dir = match File::open(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            result => result.with_context(|| format!("cannot open {}", self.show()))?,
        };
        loop {
            match dir.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
                Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}; use a local folder", self.show()),
            }
        }
        let locked = dir.metadata()?.ino();
        Ok(self.0.metadata().is_ok_and(|now| now.ino() == locked).then_some(dir))
    }

    fn remove_contents(&self) -> Result<()> {
        let files = Self::FILES.map(|name| fs::remove_file(self.0.join(name)));
        for result in files.into_iter().chain([fs::remove_dir_all(self.run_dir())]) {
            match result {
                Err(error) if error.kind() != ErrorKind::NotFound => bail!("cannot empty {}: {error}", self.show()),
                _ => {}
            }
        }
        Ok(())
    }

    /// The marker goes last, so that a removal that is interrupted can be repeated.
    fn remove_files(&self) -> Result<Removal> {
        let marker = self.0.join(MARKER);
        let borrowed = fs::read_to_string(&marker).is_ok_and(|text| text == BORROWED);
        self.remove_contents()?;
        fs::remove_file(&marker).with_context(|| format!("cannot remove {}", marker.display()))?;
        if !self.is_empty()? {
            return Ok(Removal::KeptOtherFiles);
        }
        if !borrowed {
            fs::remove_dir(&self.0).with_context(|| format!("cannot remove {}", self.show()))?;
        }
        if let Some(cache) = self.0.parent().filter(|_| self.is_default()) {
            // It succeeds only if no programs are cached there.
            let _ = fs::remove_dir(cache);
        }
        Ok(Removal::Removed)
    }

    fn is_marked(&self) -> bool {
        self.0.join(MARKER).is_file()
    }

    fn is_empty(&self) -> Result<bool> {
        Ok(fs::read_dir(&self.0).with_context(|| format!("cannot list {}", self.show()))?.next().is_none())
    }

    fn show(&self) -> std::path::Display<'_> {
        self.0.display()
    }
}

fn is_held(log: &Path) -> bool {
    let Ok(file) = File::open(log) else { return false };
    let is_held = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    // Closing the file would leave our lock with any child that another thread has just forked.
    let _ = file.unlock();
    is_held
}

async fn released(log: &Path, deadline: Instant) -> bool {
    while is_held(log) {
        if Instant::now() > deadline {
            return false;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    true
}

/// Field 22 of `/proc/PID/stat`, which tells a process from a later one with the same pid.
fn start_time(pid: u32) -> Option<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // Field 2 is the program's name, which can hold spaces and brackets.
    stat.rsplit_once(')')?.1.split_whitespace().nth(19).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn sleeper() -> Command {
        let mut command = Command::new("sleep");
        command.arg("60");
        command
    }

    async fn launch(home: &Home) -> Child {
        match home.launch(sleeper()).await.unwrap() {
            Launch::Started { supervisor, .. } => supervisor,
            Launch::AlreadyRunning => panic!("already running"),
        }
    }

    #[tokio::test]
    async fn a_folder_that_is_not_a_sandboxs_is_neither_used_nor_emptied() {
        let dir = tempfile::tempdir().unwrap();
        let precious = dir.path().join(Home::KUBECONFIG);
        fs::write(&precious, "production").unwrap();
        let home = Home(dir.path().to_owned());
        assert!(home.launch(sleeper()).await.is_err_and(|error| error.to_string().contains("is not empty")));
        assert!(home.tear_down().await.unwrap_err().to_string().contains("left alone"));
        home.abandon().await.unwrap();
        assert_eq!(fs::read_to_string(precious).unwrap(), "production");
    }

    #[tokio::test]
    async fn a_borrowed_folder_and_the_users_own_files_outlast_the_sandbox() {
        let dir = tempfile::tempdir().unwrap();
        let borrowed = Home(dir.path().to_owned());
        let mut supervisor = launch(&borrowed).await;
        assert_eq!(borrowed.tear_down().await.unwrap(), Removal::Removed);
        assert_eq!(supervisor.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
        assert!(borrowed.is_empty().unwrap());

        let own = Home(dir.path().join("new"));
        let mut supervisor = launch(&own).await;
        fs::write(own.path().join("notes"), "").unwrap();
        assert_eq!(own.tear_down().await.unwrap(), Removal::KeptOtherFiles);
        supervisor.wait().unwrap();
        let left: Vec<_> = fs::read_dir(own.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(left, ["notes"]);
    }

    #[tokio::test]
    async fn a_pid_that_now_belongs_to_another_process_is_not_signalled() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home(dir.path().join("sandbox"));
        let mut supervisor = launch(&home).await;
        let mut bystander = sleeper().spawn().unwrap();
        let (pid, record) = (bystander.id(), home.path().join(SUPERVISOR_ID));

        // Each of the two guards alone: a start time that differs, and then a log that nobody holds.
        fs::write(&record, format!("{pid} 1")).unwrap();
        assert_eq!(home.supervisor(), None);
        supervisor.kill().unwrap();
        supervisor.wait().unwrap();
        assert!(released(&home.supervisor_log(), Instant::now() + GRACE).await);
        fs::write(&record, format!("{pid} {}", start_time(pid).unwrap())).unwrap();
        assert_eq!(home.tear_down().await.unwrap(), Removal::Removed);

        assert!(!home.path().exists());
        kill_process(Pid::from_child(&bystander), Signal::USR1).unwrap();
        assert_eq!(bystander.wait().unwrap().signal(), Some(Signal::USR1.as_raw()));
    }

    #[tokio::test]
    async fn a_live_sandbox_is_neither_started_twice_nor_abandoned_and_a_dead_one_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let home = Home(dir.path().join("sandbox"));
        let mut first = launch(&home).await;
        let stale = home.path().join(Home::GUIDE);
        fs::write(&stale, "").unwrap();
        assert!(matches!(home.launch(sleeper()).await.unwrap(), Launch::AlreadyRunning));
        home.abandon().await.unwrap();
        assert!(stale.exists());

        first.kill().unwrap();
        first.wait().unwrap();
        assert!(released(&home.supervisor_log(), Instant::now() + GRACE).await);
        let mut second = launch(&home).await;
        assert!(!stale.exists());
        assert_eq!(home.tear_down().await.unwrap(), Removal::Removed);
        second.wait().unwrap();
        assert_eq!(home.tear_down().await.unwrap(), Removal::NothingThere);
    }
}
