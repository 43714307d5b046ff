//! Holds the OpenStack emulator and the Cinder back end to the real services.
//!
//! `answers.txt` is what the real ones said to the calls in `calls`. The tests that need them are ignored, and
//! `e2e/openstack/run` runs those.

mod calls;
mod client;
mod contract;
mod emulator;
mod real;
mod stage;
mod transcript;

use std::{env, fs};

use stage::TargetCloud;

const ANSWERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../e2e/openstack/answers.txt");

fn assert_as_recorded(heard: &str) {
    let recorded = fs::read_to_string(ANSWERS).unwrap();
    let (recorded, heard): (Vec<_>, Vec<_>) = (recorded.split("\n\n").collect(), heard.split("\n\n").collect());
    let differing = recorded.iter().zip(&heard).filter(|(recorded, heard)| recorded != heard);
    let differing: Vec<_> =
        differing.map(|(recorded, heard)| format!("recorded: {recorded}\nheard: {heard}")).collect();
    let first = differing[..differing.len().min(5)].join("\n\n");
    assert!(differing.is_empty(), "{} answers differ, from these on:\n\n{first}", differing.len());
    assert_eq!(recorded.len(), heard.len());
}

#[tokio::test]
async fn the_emulator_answers_as_the_real_services_did() {
    assert_as_recorded(&calls::make(TargetCloud::emulated().await).await);
}

/// This test has to come first, because it expects an empty project.
#[tokio::test]
#[ignore = "needs the services that e2e/openstack/run starts"]
async fn a_recording_of_the_real_services_is_the_one_on_file() {
    let heard = calls::make(TargetCloud::Real(real::Real::find().await)).await;
    if env::var_os("OPENSTACK_RECORD").is_some() {
        fs::write(ANSWERS, &heard).unwrap();
    }
    assert_as_recorded(&heard);
}
