//! Pastes the commands of the README and of each guide into one terminal, in front of one sandbox.
//!
//! Every `sh` block is run, unless a comment before it says why the sandbox cannot serve it. If the next block is a
//! `text` block, the last command is repeated until its output has the lines that are shown there.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::symlink,
    process::{Command, Output, Stdio},
    time::{Duration, Instant},
};

use diskmoor_sandbox::{Binaries, find_helm};

use crate::{
    commands::{WorkDir, text},
    docs::{self, Block},
    rig::helm::REPOSITORY,
};

/// In the order in which they are run. A guide may use the workloads of those before it.
const GUIDES: &[&str] = &[
    "sandbox",
    "stuck-pod",
    "trial",
    "install",
    "protect",
    "costs",
    "existing-disks",
    "rehearse",
    "node-upgrades",
    "grow",
    "snapshots",
    "zones",
    "alerts",
    "ports-and-permissions",
];
/// These install the chart, so they come last: its webhook is behind a Service, which the sandbox cannot reach.
const CHART_GUIDES: &[&str] = &["swap", "direct-attach", "upgrade"];
const PATIENCE: Duration = Duration::from_secs(180);

/// A shell in a folder that stands for the checkout and for the user's home. Its variables outlast each command.
struct Terminal(WorkDir);

impl Terminal {
    async fn open() -> Self {
        let (work_dir, binaries) = (WorkDir::new(), Binaries::find(|_| {}).await.unwrap());
        let servers = vec![binaries.etcd, binaries.api_server, binaries.controller_manager, binaries.scheduler];
        let tools = vec![binaries.kubectl.expect("kubectl is not on PATH"), find_helm(|_| {}).await.unwrap()];
        let built = vec![env!("CARGO_BIN_EXE_diskmoor").into()];
        for (folder, programs) in [("assets", servers), ("tools", tools), ("bin", built)] {
            let folder = work_dir.path().join(folder);
            fs::create_dir(&folder).unwrap();
            for program in programs {
                symlink(&program, folder.join(program.file_name().unwrap())).unwrap();
            }
        }
        symlink(format!("{REPOSITORY}/deploy"), work_dir.path().join("deploy")).unwrap();
        fs::write(work_dir.path().join("variables"), "").unwrap();
        Self(work_dir)
    }

    fn paste(&self, lines: &str) -> Output {
        // Commands that name neither of these have to work on a machine without them.
        let tools = if lines.contains("kubectl ") || lines.contains("helm ") { ":$HOME/tools" } else { "" };
        let cargo = r#"cargo() { shift 2; diskmoor "$@"; }"#;
        let script = format!(". ./variables\nPATH=\"$HOME/bin{tools}\"\n{cargo}\n{lines}\nexport -p >variables");
        let (mut shell, home) = (Command::new("/bin/sh"), self.0.path());
        shell.args(["-aec", &script]).current_dir(home).stdin(Stdio::null());
        shell.env_clear().env("HOME", home).env("KUBEBUILDER_ASSETS", home.join("assets")).output().unwrap()
    }

    fn succeeds(&self, page: &str, lines: &str) {
        let output = self.paste(lines);
        assert!(output.status.success(), "{page}:\n{lines}\n\nfailed with:\n{}", text(&output));
    }

    async fn comes_to_show(&self, page: &str, command: &str, shown: &str) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let output = self.paste(command);
            let said = text(&output);
            let missing = shown.lines().find(|shown| !said.lines().any(|line| is_like(shown, line)));
            if output.status.success() && missing.is_none() {
                return;
            }
            assert!(Instant::now() < deadline, "{page}: `{command}` ({}) lacks {missing:?}:\n{said}", output.status);
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn follow(&self, page: &str) {
        let (blocks, started) = (docs::blocks(&docs::read(page)), Instant::now());
        let scripts = blocks.iter().enumerate().filter(|(_, block)| block.language == "sh" && !block.is_exempt);
        for (place, Block { text: script, .. }) in scripts {
            let Some(shown) = blocks.get(place + 1).filter(|next| next.language == "text") else {
                self.succeeds(page, script);
                continue;
            };
            let (first, last) = script.rsplit_once('\n').unwrap_or(("", script));
            self.succeeds(page, first);
            self.comes_to_show(page, last, &shown.text).await;
        }
        eprintln!("{page} took {:.1?}", started.elapsed());
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.paste("diskmoor sandbox down");
    }
}

/// Whether a line of output is the one that a page shows, but for the nodes, the durations and what follows a `…`.
fn is_like(shown: &str, line: &str) -> bool {
    let words = |line: &str| -> Vec<String> {
        let is_duration = |word: &str| word.strip_suffix('s').is_some_and(|number| number.parse::<f64>().is_ok());
        let general = |word: &str| match word {
            _ if word.starts_with("node-") => "NODE".into(),
            _ if is_duration(word) => "DURATION".into(),
            _ => word.into(),
        };
        line.split_whitespace().map(general).collect()
    };
    match shown.split_once('…') {
        Some((start, _)) => words(line).starts_with(&words(start)),
        None => shown.is_empty() || words(line) == words(shown),
    }
}

#[tokio::test]
async fn the_commands_of_the_readme_and_of_every_guide_work_and_print_what_is_shown() {
    let path = |name: &&str| format!("docs/guides/{name}.md");
    let listed = BTreeSet::from_iter(GUIDES.iter().chain(CHART_GUIDES).map(path));
    assert_eq!(listed, docs::pages_in("docs/guides"), "GUIDES has to list each guide");

    let terminal = Terminal::open().await;
    terminal.follow("README.md").await;
    for guide in GUIDES {
        terminal.follow(&path(guide)).await;
    }
    // The sandbox's own webhook has the name of the chart's.
    terminal.succeeds("the sandbox", "kubectl delete mutatingwebhookconfigurations --all");
    for guide in CHART_GUIDES {
        terminal.follow(&path(guide)).await;
    }
    terminal.succeeds("the end", "diskmoor sandbox down");
    assert_eq!(terminal.0.processes(), []);
}
