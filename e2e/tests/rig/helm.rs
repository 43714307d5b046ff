//! Helm, run in the repository's root, with none of the user's settings.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tokio::process::Command;

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

pub struct Helm {
    pub program: PathBuf,
    kubeconfig: PathBuf,
    home: PathBuf,
}

impl Helm {
    pub async fn on(kubeconfig: &Path, home: &Path) -> Self {
        let program = diskmoor_sandbox::find_helm(|step| eprintln!("{step}")).await.unwrap();
        Self { program, kubeconfig: kubeconfig.into(), home: home.into() }
    }

    /// `args` are split at spaces. Gives the standard output, or on failure all that was said.
    pub async fn run(&self, args: &str) -> Result<String, String> {
        self.output(self.command().args(args.split(' '))).await
    }

    /// The objects of the chart with these values.
    pub async fn render(&self, release: &str, namespace: &str, values: Value) -> Result<Vec<Value>, String> {
        let file = self.home.join("values.json");
        std::fs::write(&file, values.to_string()).unwrap();
        let args = ["template", release, "deploy/chart", "--no-hooks", "--namespace", namespace, "--values"];
        Ok(documents(&self.output(self.command().args(args).arg(file)).await?))
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.current_dir(REPOSITORY).env_clear().env("HOME", &self.home).env("KUBECONFIG", &self.kubeconfig);
        command
    }

    async fn output(&self, command: &mut Command) -> Result<String, String> {
        let output = command.output().await.unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        if output.status.success() { Ok(stdout) } else { Err(stdout + &stderr) }
    }
}

/// The objects in a YAML stream.
pub fn documents(text: &str) -> Vec<Value> {
    let documents = text.split("\n---\n").map(|document| serde_saphyr::from_str::<Value>(document).unwrap());
    documents.filter(|document| !document.is_null()).collect()
}
