//! Runs the operator's commands, with a kubeconfig and nothing else.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokio::process::Command;

use super::Rig;

#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Run {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }
}

/// `words` are split at spaces.
pub async fn run(kubeconfig: &Path, words: &str) -> Run {
    run_with(kubeconfig, words, Vec::new()).await
}

pub async fn run_with(kubeconfig: &Path, words: &str, env: Vec<(&str, PathBuf)>) -> Run {
    let mut command = Command::new(env!("CARGO_BIN_EXE_diskmoor"));
    command.args(words.split(' ')).env_clear().envs(env).env("KUBECONFIG", kubeconfig).kill_on_drop(true);
    let output = tokio::time::timeout(super::waits::WAIT_TIMEOUT, command.output()).await.expect(words).unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { code: output.status.code().unwrap(), out, err }
}

impl Rig {
    /// Runs a command as an administrator, for this test's driver.
    pub async fn operate(&self, words: &str) -> Run {
        run(self.plane().kubeconfig(), &format!("{words} --driver-name {}", self.driver)).await
    }
}
