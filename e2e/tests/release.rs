//! `deploy/release`, given the binary that the tests were built with.

use std::{env, path::Path, process::Command};

use crate::rig::helm::{Helm, REPOSITORY};

fn run(command: &mut Command, dir: &Path) -> String {
    let output = command.current_dir(dir).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn the_release_archive_has_a_binary_with_the_demo_and_a_chart_that_stands_alone() {
    let work_dir = tempfile::Builder::new().prefix("my desk").tempdir().unwrap();
    let dir = work_dir.path();
    let helm = Helm::on(&dir.join("no-cluster"), dir).await;
    let path = format!("{}:{}", helm.program.parent().unwrap().display(), env::var("PATH").unwrap());
    let mut release = Command::new(format!("{REPOSITORY}/deploy/release"));
    release.args(["--binary", env!("CARGO_BIN_EXE_diskmoor"), "--output", "out"]).env("PATH", path);
    let version = env!("CARGO_PKG_VERSION");
    let name = format!("diskmoor-{version}-linux-{}", env::consts::ARCH);
    assert_eq!(run(&mut release, dir), format!("out/{name}.tar.gz\n"));

    run(Command::new("sha256sum").args(["--check", &format!("{name}.tar.gz.sha256")]), &dir.join("out"));
    run(Command::new("tar").args(["-xf", &format!("out/{name}.tar.gz")]), dir);
    let unpacked = dir.join(name);
    assert!(run(Command::new(unpacked.join("diskmoor")).args(["demo", "--help"]), dir).contains("diskmoor demo"));
    let objects = run(Command::new(&helm.program).args(["template", &format!("diskmoor-{version}.tgz")]), &unpacked);
    assert_eq!(objects.matches("\nkind: CustomResourceDefinition\n").count(), diskmoor_api::crds().len());
}
