//! `deploy/release`, given the binary that the tests were built with.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    commands::{WorkDir, text},
    rig::helm::{Helm, REPOSITORY},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// A folder outside the checkout, with Helm and with a `docker` that only writes down what it is asked.
struct Desk {
    dir: TempDir,
    helm: PathBuf,
}

impl Desk {
    async fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("my desk").tempdir().unwrap();
        let docker = dir.path().join("docker");
        fs::write(&docker, "#!/bin/sh\necho \"$@\" >>docker.log\n").unwrap();
        fs::set_permissions(docker, fs::Permissions::from_mode(0o755)).unwrap();
        Self { helm: Helm::on(&dir.path().join("no-cluster"), dir.path()).await.program, dir }
    }

    fn release(&self, args: &str) -> Command {
        let (desk, helm) = (self.dir.path().display(), self.helm.parent().unwrap().display());
        let mut command = Command::new(format!("{REPOSITORY}/deploy/release"));
        command.args(["--output", "out"]).args(args.split(' ')).current_dir(self.dir.path());
        command.env("PATH", format!("{desk}:{helm}:{}", env::var("PATH").unwrap()));
        command
    }

    fn makes(&self, args: &str) -> String {
        run(&mut self.release(args), self.dir.path()).trim_end().to_owned()
    }

    fn read(&self, path: &str) -> String {
        fs::read_to_string(self.dir.path().join(path)).unwrap()
    }

    fn render(&self, chart: &str) -> String {
        run(Command::new(&self.helm).args(["template", chart]), self.dir.path())
    }
}

fn run(command: &mut Command, dir: &Path) -> String {
    let output = command.current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", text(&output));
    String::from_utf8(output.stdout).unwrap()
}

fn assert_demo_passes_and_leaves_nothing(diskmoor: &Path) {
    let work_dir = WorkDir::new();
    let said = run(&mut work_dir.command(diskmoor, "demo"), work_dir.path());
    for news in ["Attaching → Attached", "Running, scheduled to", "Detaching → Detached", "Blocked:", "SIGKILL"] {
        assert!(said.contains(news), "no {news:?} in:\n{said}");
    }
    let (_, failover) = said.split_once("7/7  ").expect(&said);
    for news in ["--fence-after=6s", "tainted", "revoked", "detached by force", "no longer in volumesInUse"] {
        assert!(failover.contains(news), "no {news:?} in:\n{failover}");
    }
    assert!(said.contains(&format!("All {} checks passed", said.matches('✓').count())), "{said}");
    assert!(!said.contains('\x1b'), "colour in a pipe:\n{said}");
    work_dir.assert_bare();
}

#[tokio::test]
async fn the_unpacked_archive_passes_its_demo_has_a_chart_that_stands_alone_and_fits_the_krew_manifest() {
    let desk = Desk::new().await;
    let (dir, name) = (desk.dir.path(), format!("diskmoor-{VERSION}-linux-{}", env::consts::ARCH));
    let made = run(desk.release("archive --binary").arg(env!("CARGO_BIN_EXE_diskmoor")), dir);
    assert_eq!(made, format!("out/{name}.tar.gz\n"));
    run(Command::new("sha256sum").args(["--check", &format!("{name}.tar.gz.sha256")]), &dir.join("out"));
    run(Command::new("tar").args(["-xf", made.trim_end()]), dir);
    for chart in [format!("{name}/diskmoor-{VERSION}.tgz"), format!("{name}/deploy/chart")] {
        let crds = desk.render(&chart).matches("\nkind: CustomResourceDefinition\n").count();
        assert_eq!(crds, diskmoor_api::crds().len());
    }

    let manifest = desk.read(&desk.makes("krew --project https://example.com/diskmoor"));
    let manifest: Value = serde_saphyr::from_str(&manifest).unwrap();
    let (sum, files) = (desk.read(&format!("out/{name}.tar.gz.sha256")), ["diskmoor", "LICENSE"]);
    let platform = json!({
        "selector": {"matchLabels": {"os": "linux", "arch": ARCHITECTURE}},
        "uri": format!("https://example.com/diskmoor/releases/download/v{VERSION}/{name}.tar.gz"),
        "sha256": sum.split(' ').next(),
        "files": files.map(|file| json!({"from": format!("{name}/{file}"), "to": "."})),
        "bin": "diskmoor",
    });
    assert_eq!(manifest["spec"]["platforms"], json!([platform]));
    assert!(files.iter().all(|file| dir.join(&name).join(file).is_file()));
    // krew refuses an archive that has a link, or two dots in a name.
    let listing = run(Command::new("tar").args(["-tvf", made.trim_end()]), dir);
    let refused = listing.lines().filter(|entry| !entry.starts_with(['-', 'd']) || entry.contains(".."));
    assert_eq!(Vec::from_iter(refused), [""; 0]);

    assert_demo_passes_and_leaves_nothing(&dir.join(name).join("diskmoor"));
}

#[tokio::test]
async fn the_released_chart_names_the_image_that_joins_both_architectures() {
    let (desk, repository) = (Desk::new().await, "--image registry.example.com/Team/diskmoor");
    let image = format!("registry.example.com/team/diskmoor:{VERSION}");
    assert_eq!(desk.makes(&format!("image {repository} --push")), format!("{image}-{ARCHITECTURE}"));
    assert_eq!(desk.makes(&format!("index {repository}")), image);
    let checkout = fs::canonicalize(REPOSITORY).unwrap();
    let expected = [
        format!("build --tag {image}-{ARCHITECTURE} {}", checkout.display()),
        format!("push {image}-{ARCHITECTURE}"),
        format!("buildx imagetools create --tag {image} {image}-amd64 {image}-arm64"),
    ];
    assert_eq!(Vec::from_iter(desk.read("docker.log").lines()), expected);
    let objects = desk.render(&desk.makes(&format!("chart {repository}")));
    assert_eq!(objects.matches(&format!("image: \"{image}\"")).count(), 2, "{objects}");
}

#[tokio::test]
async fn a_release_needs_the_tag_of_its_version_and_takes_its_notes_from_the_changelog() {
    let desk = Desk::new().await;
    let refusal = desk.release("notes --tag v0.0.1").output().unwrap();
    assert!(!refusal.status.success() && text(&refusal).contains(&format!("tag it v{VERSION}")), "{}", text(&refusal));
    let notes = desk.read(&desk.makes(&format!("notes --tag v{VERSION}")));
    assert!(crate::docs::read("CHANGELOG.md").contains(&format!("\n## {VERSION}\n{notes}## ")), "{notes}");
}
