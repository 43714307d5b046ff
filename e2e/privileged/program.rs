//! Runs another program to its end.

use std::{
    ffi::OsStr,
    io::{Seek, Write},
    process::Command,
};

use anyhow::{Context, Result, ensure};

const WAIT_TIMEOUT: &str = "240s";

pub struct Program {
    command: Command,
    input: String,
}

impl Program {
    /// The program and those of its arguments that have no spaces in them.
    pub fn new(words: &str) -> Self {
        let mut command = Command::new("timeout");
        command.args(["--verbose", WAIT_TIMEOUT]).args(words.split_whitespace());
        // Everything that these programs talk to is in the test's own network.
        command.env("NO_PROXY", "*").env("no_proxy", "*");
        Self { command, input: String::new() }
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.command.arg(arg);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(self, input: impl ToString) -> Self {
        Self { input: input.to_string(), ..self }
    }

    /// What it printed, trimmed; or an error with its complaint.
    pub fn run(mut self) -> Result<String> {
        let mut input = tempfile::tempfile()?;
        input.write_all(self.input.as_bytes())?;
        input.rewind()?;
        let words: Vec<_> = self.command.get_args().skip(2).map(OsStr::to_string_lossy).collect();
        let line = words.join(" ");
        let output = self.command.stdin(input).output().with_context(|| format!("cannot run `{line}`"))?;
        ensure!(output.status.success(), "`{line}`: {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}
