//! Loop devices on top of a disk. The kubelet puts one on each raw block volume, which keeps its bind mount busy.

use std::path::Path;

use crate::{
    error::{Error, Result},
    tool::Tool,
};

/// The loop devices whose backing file is the device node at `path`.
pub async fn on(path: &Path) -> Result<Vec<String>> {
    let list = Tool::new("losetup", &["--noheadings", "--output", "NAME", "--associated"]).arg(path).output().await?;
    match list.status.success() {
        true => Ok(list.stdout.split_whitespace().map(String::from).collect()),
        false => Err(Error::Tool { program: "losetup".into(), output: list.summary_line() }),
    }
}

/// The kernel keeps one that is in use until its last user has gone.
pub async fn detach_all_on(path: &Path) -> Result<()> {
    for device in on(path).await? {
        Tool::new("losetup", &["--detach", &device]).run().await?;
    }
    Ok(())
}
