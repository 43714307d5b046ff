//! `explain` and `status`, on situations that Kubernetes, the controller and the emulator really get into.
//!
//! Every explanation is checked for unsafe advice. Where it gives commands, the test runs them and sees the pod start.

mod clouds;
mod failovers;
mod habits;
mod holders;
mod kinds;
mod partial_sight;
mod requests;
mod status;
mod wait_ages;

use std::{fs, path::PathBuf, process::Stdio, time::Duration};

use diskmoor_emulator::Options;
use diskmoor_sandbox::{Binaries, Signal, SimulatedNode, objects};
use serde_json::{Value, json};
use tokio::{process::Command, sync::OnceCell};

use crate::rig::{Disk, Node, Rig, create};

const ELECTED: [&str; 2] = ["--leader-election=true", "--leader-election-lease-duration=8s"];

/// A controller that takes its Leases, and one node with a kubelet.
struct ExplainRig {
    rig: Rig,
    a: Node,
    kubelet: Option<SimulatedNode>,
    /// A kubeconfig whose context has the rig's namespace.
    kubeconfig: PathBuf,
}

impl ExplainRig {
    async fn set() -> Self {
        Self::with(&[]).await
    }

    /// `flags` are the controller's, beside those of its election.
    async fn with(flags: &[&str]) -> Self {
        let rig = Rig::with(Options::default(), &[&ELECTED, flags].concat()).await;
        let (kubelet, a) = rig.live_node("a", None).await;
        let admin = fs::read_to_string(rig.plane().kubeconfig()).unwrap();
        let kubeconfig = rig.dir.join("kubeconfig");
        fs::write(&kubeconfig, admin.replace("context: {", &format!("context: {{namespace: {}, ", rig.id))).unwrap();
        Self { rig, a, kubelet: Some(kubelet), kubeconfig }
    }

    async fn stop_controller(&mut self) {
        let controller = self.rig.controller.take().unwrap();
        controller.signal(Signal::TERM).unwrap();
        controller.wait().await.unwrap();
    }

    async fn disk(&self, short: &str) -> Disk {
        self.rig.claimed_disk(short, 1, json!({})).await
    }

    async fn pod(&self, name: &str, disk: &Disk, node: &Node) {
        create(&self.rig.pods(), objects::pod(&self.rig.id, name, &[&disk.name], Some(&node.name))).await;
    }

    /// Pod `holder` runs on node a, and pod `stuck` wants its disk on node b.
    async fn contest(&self) -> (Disk, SimulatedNode, Node) {
        let (disk, (kubelet, b)) = tokio::join!(self.disk("d"), self.rig.live_node("b", None));
        self.pod("holder", &disk, &self.a).await;
        self.rig.running("holder").await;
        self.pod("stuck", &disk, &b).await;
        (disk, kubelet, b)
    }

    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("HOME", &self.rig.dir).env("KUBECONFIG", &self.kubeconfig);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    fn diskmoor(&self, words: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_diskmoor"));
        command.args(words.split(' '));
        command
    }

    /// A shell command, with a folder of the test's own first on `PATH`, and then only the sandbox's kubectl.
    async fn shell(&self, line: &str) -> Command {
        static KUBECTL: OnceCell<PathBuf> = OnceCell::const_new();
        let find = async || Binaries::find(|_| {}).await.unwrap().kubectl.expect("these tests need kubectl");
        let kubectl = KUBECTL.get_or_init(find).await;
        let mut command = self.command("/bin/sh");
        let path = std::env::join_paths([&self.rig.dir, kubectl.parent().unwrap()]).unwrap();
        command.args(["-ec", line]).env("PATH", path);
        command
    }

    async fn text(&self, words: &str) -> String {
        succeeds(self.diskmoor(words)).await
    }

    async fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{words} -o json")).await).unwrap()
    }

    /// Repeats the command until its output `fits`, with pauses, as each run is a process and a dozen requests.
    async fn text_where(&self, words: &str, fits: impl Fn(&str) -> bool) -> String {
        let probe = async || {
            let text = self.text(words).await;
            if fits(&text) {
                return Ok(text);
            }
            tokio::time::sleep(Duration::from_millis(300)).await;
            Err(text)
        };
        self.rig.until(&format!("`{words}` to say what is expected"), probe).await
    }

    async fn status_saying(&self, words: &str) -> String {
        self.text_where(&format!("status -n {}", self.rig.id), |screen| screen.contains(words)).await
    }

    async fn explained_where(&self, object: &str, fits: impl Fn(&Value) -> bool) -> Explanation {
        let parse = |text: &str| {
            let said = serde_json::from_str(text).unwrap();
            assert_safe(&said);
            said
        };
        Explanation(parse(&self.text_where(&format!("explain {object} -o json"), |text| fits(&parse(text))).await))
    }

    /// Waits until the first finding has this verdict and reason.
    async fn explained(&self, object: &str, verdict: &str, reason: &str) -> Explanation {
        self.explained_where(object, |said| said["verdict"] == verdict && said["findings"][0]["reason"] == reason).await
    }

    /// Runs `explain` once, and checks that its first finding has this verdict and reason.
    async fn explained_at_once(&self, object: &str, verdict: &str, reason: &str) -> Explanation {
        let said = self.explained_where(object, |_| true).await;
        assert!(said.0["verdict"] == verdict && said.0["findings"][0]["reason"] == reason, "{object}: {}", said.0);
        said
    }

    async fn status(&self) -> Value {
        self.json(&format!("status -n {}", self.rig.id)).await
    }

    /// Pastes the commands of the first step that has any.
    async fn follow(&self, explanation: &Explanation) {
        let steps = list(&explanation.0["findings"][0]["next"]);
        let commands = steps.iter().map(|step| list(&step["commands"])).find(|commands| !commands.is_empty());
        for line in commands.expect("no command was suggested") {
            succeeds(self.shell(line.as_str().unwrap()).await).await;
        }
    }

    async fn recovers(&self, pod: &str) {
        self.rig.running(pod).await;
        self.explained(&format!("pod/{pod}"), "Healthy", "Healthy").await;
    }

    /// Waits for a pod that has not started, and returns its name.
    async fn pending_pod(&self) -> String {
        let pending = kube::api::ListParams::default().fields("status.phase=Pending");
        let probe = async || self.rig.pods().list(&pending).await.unwrap().items.pop().ok_or(());
        self.rig.until("a pending pod", probe).await.metadata.name.unwrap()
    }
}

struct Explanation(Value);

impl Explanation {
    /// Checks that the first finding has all of these words in its cause or its steps.
    #[track_caller]
    fn says(&self, words: &[&str]) -> &Self {
        let finding = &self.0["findings"][0];
        let said = format!("{} {}", finding["message"], finding["next"]);
        assert!(words.iter().all(|words| said.contains(words)), "not all of {words:?} are in {said}");
        self
    }

    #[track_caller]
    fn blames(&self, kind: &str, name: &str) -> &Self {
        let object = &self.0["findings"][0]["object"];
        assert_eq!((&object["kind"], &object["name"]), (&json!(kind), &json!(name)));
        self
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

/// The problem with this reason in the JSON of `status`.
#[track_caller]
fn problem<'a>(status: &'a Value, reason: &str) -> &'a Value {
    let found = list(&status["problems"]).iter().find(|problem| problem["reason"] == reason);
    found.unwrap_or_else(|| panic!("no {reason} in {status}"))
}

async fn succeeds(mut command: Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn fails(mut command: Command) -> String {
    let output = command.output().await.unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{command:?}: {output:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// Checks that nothing in the explanation leads to a second writer, and that each command is one of a few that are
/// known to be safe.
fn assert_safe(explanation: &Value) {
    let said = explanation.to_string().replace("Do not force-delete", "");
    for words in ["force-detach", "force-delete", "--force", "grace-period", "finalizer"] {
        assert!(!said.contains(words), "{words:?} is in {said}");
    }
    for finding in list(&explanation["findings"]) {
        let reason = format!("`{}`", finding["reason"].as_str().unwrap());
        assert!(include_str!("../../../docs/reference/reasons.md").contains(&reason), "{reason} is not in the docs");
        let is_fine = finding["verdict"] == "Healthy" || finding["verdict"] == "NotManaged";
        assert!(is_fine || !list(&finding["next"]).is_empty(), "no next step in {finding}");
        for step in list(&finding["next"]) {
            let advice = step["advice"].as_str().unwrap();
            let before_taint = advice.split_once("out-of-service").map(|(before, _)| before);
            assert!(before_taint.is_none_or(|it| it.contains("Only once the cloud shows it stopped")), "{advice}");
            for line in list(&step["commands"]).iter().map(|line| line.as_str().unwrap()) {
                let words: Vec<_> = line.split(' ').take_while(|word| !word.starts_with("--kubeconfig")).collect();
                let safe = match words[..] {
                    ["diskmoor", "status" | "doctor" | "protection", ..]
                    | ["kubectl", "get" | "describe" | "cordon", ..] => true,
                    ["kubectl", "delete", pod, "-n", _] => pod.starts_with("pod/"),
                    ["kubectl", "patch" | "scale", target, ..] => target.starts_with("deployment/"),
                    ["kubectl", "annotate", _, "-n", _, option, "--overwrite"] => option == "diskmoor.io/failover=true",
                    _ => false,
                };
                assert!(safe, "{line} is not known to be safe");
            }
        }
    }
}
