//! Stops and starts the API server and etcd, and takes etcd back to an earlier state.

use std::{fs, io, path::Path, process::Command};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::{API_SERVER, ControlPlane, ETCD};
use crate::process::Process;

const BACKUP: &str = "etcd-backup";

impl ControlPlane {
    /// Kills the API server. [`Self::restart_api_server`] brings it back.
    pub fn stop_api_server(&self) -> Result<()> {
        self.process(API_SERVER)?.kill()
    }

    /// Kills the API server and starts another, after which every watch has to list again.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.restart(API_SERVER)?;
        self.wait_until_served(API_SERVER, "/readyz").await
    }

    /// Copies etcd's files as a crash would leave them.
    pub fn back_up_etcd(&self) -> Result<()> {
        let etcd = self.process(ETCD)?;
        etcd.signal(Signal::STOP)?;
        let copied = replace_folder(&self.dir.join(ETCD), &self.dir.join(BACKUP));
        etcd.signal(Signal::CONT)?;
        copied.context("cannot copy etcd's files")
    }

    /// Starts etcd again from [`Self::back_up_etcd`]'s copy, with the revision that it had then.
    pub fn restore_etcd(&self) -> Result<()> {
        self.process(ETCD)?.kill()?;
        replace_folder(&self.dir.join(BACKUP), &self.dir.join(ETCD)).context("cannot restore etcd's files")?;
        self.restart(ETCD)
    }

    fn process(&self, name: &str) -> Result<&Process> {
        let log = self.log(name);
        self.processes.iter().find(|it| it.log_path() == log).with_context(|| format!("there is no {name}"))
    }

    fn restart(&self, name: &str) -> Result<()> {
        let words = self.commands.get(name).and_then(|words| words.split_first());
        let (program, args) = words.with_context(|| format!("{name} has never run"))?;
        let mut command = Command::new(program);
        command.args(args);
        self.process(name)?.replace(self.isolate(name, command))
    }
}

fn replace_folder(from: &Path, to: &Path) -> io::Result<()> {
    if to.exists() {
        fs::remove_dir_all(to)?;
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() { replace_folder(&from, &to) } else { fs::copy(from, to).map(drop) }
    })
}
