//! Which driver a command is about, where diskmoor serves several.

use std::collections::BTreeSet;

use anyhow::bail;
use diskmoor_api::keys;
use diskmoor_types::is_object_name;

use crate::{leaders::Leader, page::clean};

#[derive(clap::Args)]
pub(crate) struct Target {
    /// The CSI driver, if diskmoor is installed for several [default: the only one]
    #[arg(long, value_name = "NAME", value_parser = driver_name)]
    driver_name: Option<String>,
}

impl Target {
    /// `deployed` are the drivers of controllers that may never have led.
    pub(crate) fn choose(&self, leaders: &[Leader], deployed: &[&str]) -> anyhow::Result<String> {
        if let Some(name) = &self.driver_name {
            return Ok(name.clone());
        }
        let reported = leaders.iter().filter_map(|leader| Some(leader.report.as_ref()?.driver.as_str()));
        let drivers: BTreeSet<&str> = reported.chain(deployed.iter().copied()).collect();
        match Vec::from_iter(drivers)[..] {
            [] => Ok(keys::AZURE_DRIVER.into()),
            [only] => Ok(only.into()),
            ref all => bail!("diskmoor serves several drivers; pass --driver-name, one of {}", clean(&all.join(", "))),
        }
    }
}

fn driver_name(text: &str) -> Result<String, String> {
    is_object_name(text).then(|| text.into()).ok_or("use lower-case letters, digits, dots and hyphens".into())
}
