//! A child process that cannot outlive its owner: it is killed on drop, and by the kernel if the owner dies first.

use std::{
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

const TAIL_LINES: usize = 15;
const TAIL_LINE_CHARS: usize = 400;

#[derive(Debug)]
pub struct Process {
    name: String,
    log: PathBuf,
    child: Mutex<Child>,
}

impl Process {
    /// Starts `command`, appending its output to `log`.
    pub fn spawn(name: &str, command: Command, log: &Path) -> Result<Self> {
        Ok(Self { name: name.to_owned(), log: log.to_owned(), child: Mutex::new(start(command, log)?) })
    }

    /// Returns once it has ended.
    pub fn kill(&self) -> Result<()> {
        let mut child = self.child();
        child.kill().and_then(|()| child.wait()).map(drop).with_context(|| format!("cannot end {}", self.name))
    }

    /// Kills it, and starts `command` in its place.
    pub fn replace(&self, command: Command) -> Result<()> {
        self.kill()?;
        *self.child() = start(command, &self.log)?;
        Ok(())
    }

    pub fn id(&self) -> u32 {
        self.child().id()
    }

    pub fn log_path(&self) -> &Path {
        &self.log
    }

    pub fn try_wait(&self) -> Result<Option<ExitStatus>> {
        self.child().try_wait().with_context(|| format!("cannot wait for {}", self.name))
    }

    /// Polls, because tokio's child handles belong to the runtime that made them.
    pub async fn wait(&self) -> Result<ExitStatus> {
        loop {
            if let Some(status) = self.try_wait()? {
                return Ok(status);
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        let mut child = self.child();
        // Until we reap the child, its pid cannot be given to another process.
        if let Some(status) = child.try_wait()? {
            bail!("{} has already ended ({status}). {}", self.name, log_tail(&self.log));
        }
        kill_process(Pid::from_child(&child), signal).with_context(|| format!("cannot signal {}", self.name))
    }

    /// Fails, with the end of the log, if the process has ended.
    pub fn check(&self) -> Result<()> {
        match self.try_wait()? {
            Some(status) => bail!("{} ended ({status}). {}", self.name, log_tail(&self.log)),
            None => Ok(()),
        }
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut child = self.child();
        if child.kill().is_ok() {
            let _ = child.wait();
        }
    }
}

fn start(mut command: Command, log: &Path) -> Result<Child> {
    let output = File::options().create(true).append(true).open(log);
    let output = output.with_context(|| format!("cannot write {}", log.display()))?;
    // The child inherits this lock and so holds it exactly as long as it lives. That lets another
    // program wait for it to be gone without knowing a pid.
    output.lock_shared().with_context(|| format!("cannot lock {}", log.display()))?;
    // Its own process group keeps a terminal's Ctrl-C away: the owner decides in which order things stop.
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
    die_with_parent(&mut command);
    let program = PathBuf::from(command.get_program());
    spawn_from_lasting_thread(command).with_context(|| format!("cannot run {}", program.display()))
}

/// The last lines of a log, as a paragraph for an error message.
pub fn log_tail(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    if lines.is_empty() {
        return "Its log is empty.".to_owned();
    }
    let mut tail = String::from("Its log ends:");
    for line in &lines[lines.len().saturating_sub(TAIL_LINES)..] {
        tail.push_str("\n    ");
        tail.extend(line.chars().take(TAIL_LINE_CHARS));
    }
    tail
}

/// The kernel sends the parent-death signal when the *thread* that forked ends, so every child is forked by
/// one thread that lasts as long as the process.
fn spawn_from_lasting_thread(command: Command) -> io::Result<Child> {
    type Request = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(move || {
            for (mut command, reply) in requests {
                let child = command.spawn();
                // The command holds our copy of the locked log.
                drop(command);
                let _ = reply.send(child);
            }
        });
        sender
    });
    let (reply, answer) = mpsc::channel();
    SPAWNER.send((command, reply)).map_err(|_| io::Error::other("the thread that starts processes has ended"))?;
    answer.recv().map_err(io::Error::other)?
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "only pre_exec can set the parent-death signal between fork and exec")]
fn die_with_parent(command: &mut Command) {
    use rustix::process::{getpid, getppid, set_parent_process_death_signal};

    let owner = getpid();
    let arm = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // An owner that died before the line above sends no signal.
        if getppid() == Some(owner) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes two system calls. It neither allocates nor takes a lock.
    unsafe { command.pre_exec(arm) };
}

/// Lets the rest of the program build elsewhere; `Binaries::find` says that the sandbox needs Linux.
#[cfg(not(target_os = "linux"))]
fn die_with_parent(_: &mut Command) {}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    fn shell(script: &str, log: &Path) -> Process {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", script]);
        Process::spawn("the script", command, log).unwrap()
    }

    #[tokio::test]
    async fn a_child_outlives_the_thread_that_asked_for_it() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let (process, thread_entry) =
            thread::spawn(move || (shell("exec sleep 600", &log), fs::canonicalize("/proc/thread-self").unwrap()))
                .join()
                .unwrap();
        // `join` can return before the kernel has sent the thread's parent-death signals.
        while thread_entry.exists() {
            tokio::task::yield_now().await;
        }
        process.signal(Signal::TERM).unwrap();
        assert_eq!(process.wait().await.unwrap().signal(), Some(Signal::TERM.as_raw()));
    }

    #[test]
    fn a_child_holds_its_log_until_it_is_dropped() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("log");
        let process = shell("exec sleep 600", &log);
        let entry = PathBuf::from(format!("/proc/{}", process.id()));
        assert!(File::open(&log).unwrap().try_lock().is_err());
        drop(process);
        assert!(!entry.exists());
        File::open(&log).unwrap().lock().unwrap();
    }

    #[tokio::test]
    async fn a_child_that_ended_is_reported_with_its_last_words_and_is_not_signalled() {
        let dir = tempfile::tempdir().unwrap();
        let process = shell("seq 100; echo no such flag >&2; exit 3", &dir.path().join("log"));
        assert_eq!(process.wait().await.unwrap().code(), Some(3));
        let message = process.check().unwrap_err().to_string();
        assert!(message.starts_with("the script ended (exit status: 3)"), "{message}");
        assert!(message.ends_with("100\n    no such flag") && !message.contains("50"), "{message}");
        assert!(process.signal(Signal::KILL).unwrap_err().to_string().contains("already ended"));
    }
}
