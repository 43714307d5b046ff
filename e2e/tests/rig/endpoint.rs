//! What a controller serves at `--http-endpoint`.

use std::collections::BTreeMap;

use diskmoor_sandbox::ControllerProcess;

use super::Rig;

pub const ENDPOINT: &str = "--http-endpoint=127.0.0.1:0";

/// The metrics, by name and labels as in the page.
pub type Series = BTreeMap<String, f64>;

pub fn address(controller: &ControllerProcess) -> String {
    let log = controller.log();
    log.split("serving probes on ").nth(1).unwrap().split(['\n', '"']).next().unwrap().into()
}

pub async fn get(url: &str) -> reqwest::Result<reqwest::Response> {
    reqwest::Client::builder().no_proxy().build().unwrap().get(url).send().await
}

pub async fn probe(controller: &ControllerProcess, path: &str) -> u16 {
    get(&format!("http://{}{path}", address(controller))).await.unwrap().status().as_u16()
}

pub async fn page(controller: &ControllerProcess) -> String {
    let reply = get(&format!("http://{}/metrics", address(controller))).await.unwrap();
    reply.error_for_status().unwrap().text().await.unwrap()
}

pub fn series(page: &str) -> Series {
    let samples = page.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

impl Rig {
    /// The full name of a series that is given as `name` or `name label=value ...`.
    pub fn series(&self, short: &str) -> String {
        let mut words = short.split(' ');
        let name = words.next().unwrap();
        let labels: String = words.map(|label| format!(",{}\"", label.replace('=', "=\""))).collect();
        format!("diskmoor_{name}{{driver=\"{}\"{labels}}}", self.driver)
    }

    /// Waits for a scrape of the rig's controller that has all of these values.
    pub async fn measures(&self, expected: &[(&str, u32)]) -> Series {
        let probe = async || {
            let all = series(&page(self.controller.as_ref().unwrap()).await);
            let found = expected.iter().map(|(name, value)| (name, all.get(&self.series(name)).copied(), *value));
            let wrong: Vec<_> = found.filter(|(_, found, value)| *found != Some(f64::from(*value))).collect();
            if wrong.is_empty() { Ok(all) } else { Err(wrong) }
        };
        self.until("the metrics", probe).await
    }
}
