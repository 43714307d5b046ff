//! Runs the system's tools, with no shell, and other work that blocks.

use std::{
    env,
    ffi::OsStr,
    panic::resume_unwind,
    process::{ExitStatus, Stdio},
};

use tokio::process::Command;

use crate::error::{Error, Result};

const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// An event holds about a thousand characters, and the remedy has to fit as well.
const SHOWN_CHARS: usize = 500;

pub struct Tool {
    program: String,
    command: Command,
    hidden: Vec<String>,
}

pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Tool {
    pub fn new(program: &str, flags: &[&str]) -> Self {
        let path = env::var("PATH").ok().filter(|path| !path.is_empty());
        let path = path.map_or(SYSTEM_PATH.into(), |path| format!("{path}:{SYSTEM_PATH}"));
        let mut command = Command::new(program);
        command.args(flags).env("PATH", path).env("LC_ALL", "C").stdin(Stdio::null());
        Self { program: program.into(), command, hidden: Vec::new() }
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    /// Keeps these texts out of the error, should the tool repeat them.
    pub fn hiding<'a>(mut self, texts: impl Iterator<Item = &'a str>) -> Self {
        self.hidden.extend(texts.map(String::from));
        self
    }

    /// Runs the tool. There is no time limit: to kill a format or a repair does more harm than to wait for it.
    pub async fn output(&mut self) -> Result<Output> {
        let output = self.command.output().await;
        let output = output.map_err(|cause| Error::NoTool { program: self.program.clone(), cause })?;
        let text = |bytes: &[u8]| {
            let text = String::from_utf8_lossy(bytes).into_owned();
            self.hidden.iter().fold(text, |text, hidden| text.replace(hidden, "***"))
        };
        Ok(Output { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) })
    }

    pub async fn run(mut self) -> Result<()> {
        let output = self.output().await?;
        if output.status.success() {
            Ok(())
        } else {
            Err(Error::Tool { program: self.program, output: output.summary_line() })
        }
    }
}

impl Output {
    /// The status and the last words, on one line.
    pub fn summary_line(&self) -> String {
        let text = self.stdout.split_whitespace().chain(self.stderr.split_whitespace()).collect::<Vec<_>>().join(" ");
        let end: String = text.chars().skip(text.chars().count().saturating_sub(SHOWN_CHARS)).collect();
        format!("{}: {end}", self.status)
    }
}

/// A sick disk can hold a system call for minutes, which must not stop the calls on other volumes.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(value) => value,
        Err(Ok(panic)) => resume_unwind(panic),
        // The runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_carries_the_tools_words_but_not_the_hidden_ones() {
        let tool = Tool::new("ls", &["/no-such/key=hunter2"]).hiding(["hunter2"].into_iter());
        let message = tool.run().await.unwrap_err().to_string();
        assert!(message.contains("/no-such/key=***") && !message.contains("hunter2"), "{message}");
    }
}
