use std::fs;

use diskmoor_cloud::contract::corrupt;
use proptest::{collection::vec, prelude::*};

use super::*;

const CONF: &str = "[Global]\nauth-url=https://keystone.invalid:5000\nusername=demo\npassword=hunter2\n\
                    tenant-name=shop\ndomain-name=Default\nregion=One\n";
const CLOUDS: &str = "clouds:\n  prod:\n    region_name: One\n    auth:\n      auth_url: https://keystone.invalid:5000/v3\n      \
                      username: demo\n      password: hunter2\n      project_name: shop\n      user_domain_name: Default\n";

/// Reads the first of the files.
fn read_all(files: &[(&str, &[u8])], cloud: Option<&str>) -> Result<Config, String> {
    let dir = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(dir.path().join(name), bytes).unwrap());
    let env = Environment { cloud: cloud.map(Into::into), ..Environment::default() };
    let config = Config::read(&dir.path().join(files[0].0), &env).and_then(|config| config.http().map(|_| config));
    config.map_err(|error| error.to_string().replace(&format!("{}/", dir.path().display()), ""))
}

fn read(text: &str) -> Result<Config, String> {
    read_all(&[("file", text.as_bytes())], None)
}

/// All that decides who signs in where.
fn summary_line(config: &Config) -> String {
    let (Credential::Password { password: secret, .. } | Credential::Application { secret, .. }) = &config.credential;
    let url = below(&config.auth_url, "");
    format!("{url} {:?} {:?} {:?} {}", config.credential, secret.expose(), config.region, config.interface)
}

fn password(line: &str) -> String {
    let Credential::Password { password, .. } = read(&CONF.replace("password=hunter2", line)).unwrap().credential
    else {
        panic!("no password")
    };
    password.expose().into()
}

#[test]
fn both_files_say_the_same_however_they_were_typed_or_saved() {
    let expected = "https://keystone.invalid:5000/v3/ Password { user: InDomain(\"demo\", Domain(\"Default\")), password: \
                    <secret>, scope: Project(InDomain(\"shop\", Domain(\"Default\"))) } \"hunter2\" Some(\"One\") public";
    let untidy = "; made by hand\n\n  [ global ]  # the only cloud\n\tAuth-URL = \"https://keystone.invalid:5000/v3/\"\n\
                  USERNAME = demo ; me\npassword = \"hunter2\" # for now\nproject_name = shop\ndomain-name=Def\\\nault\n\
                  region = Two\nregion = One  \nca-file =\ntls-insecure = False\n[LoadBalancer]\nanything goes\n\
                  [BlockStorage]\nrescan-on-resize\n";
    let shared = format!(
        "---\n# ours\nbase: &base\n  identity_api_version: 3\n  regions: [a, b]\n{}    <<: *base\n    verify: true\n    cacert:\n",
        CLOUDS.replace("username: demo", "UserName: 'demo' # me")
    );
    for text in [CONF, untidy, &CONF.replace("[Global]", "[Global \"prod\"]"), CLOUDS, &shared] {
        let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(
                read_all(&[("file", bytes)], None).as_ref().map(summary_line).as_deref(),
                Ok(expected),
                "{text}"
            );
        }
    }
}

#[test]
fn a_password_is_kept_exactly() {
    assert_eq!(password(r#"password = " a#b;c\"d\\e= ""#), r#" a#b;c"d\e= "#);
    assert_eq!(password("password = it's two words # and a comment"), "it's two words");
    for typed in ["007", "1e5", "no", "a#b"] {
        assert!(
            summary_line(&read(&CLOUDS.replace("hunter2", typed)).unwrap()).contains(&format!("{typed:?}")),
            "{typed}"
        );
    }
}

#[test]
fn a_bad_file_is_refused_by_key_and_line_and_never_quoted() {
    let conf = |from: &str, to: &str| CONF.replace(from, to);
    for (text, expected) in [
        (conf("hunter2", "hunter2#x"), "file, line 4: `password` has a # or ;"),
        (conf("hunter2", "\"hunter2"), "file, line 4: `password` has a quote that is not closed"),
        (conf("hunter2", "'hunter2'"), "file, line 4: `password` is in single or curly quotes"),
        (conf("hunter2", "hunter2\\x"), "file, line 4: `password` has a lone backslash"),
        (conf("=hunter2", ": hunter2"), "file, line 4: `password` is not of the form key = value"),
        (conf("hunter2", "a\nhunter2"), "file, line 5: the entry is not of the form"),
        (conf("[Global]\n", ""), "file, line 1: the file has to begin with [Global]"),
        (conf("[Global]", "[Global"), "file, line 1: write a section"),
        (conf("https://", "https://demo:hunter2@"), "file, line 2: `auth-url` must be an https:// URL"),
        (conf("5000", "5000/v2.0/"), "file, line 2: `auth-url` names Keystone v2.0"),
        (conf("domain-name=Default\n", ""), "file: `user-domain-name` is missing"),
        (conf("password=hunter2", "application-credential-id=a"), "file: `application-credential-secret` is missing"),
        (format!("{CONF}TLS-Insecure=true"), "file, line 8: `TLS-Insecure` cannot turn certificate checks off"),
        (format!("{CONF}ca-file=absent.pem"), "file, line 8: `ca-file` names absent.pem, which cannot be read"),
        (format!("{CONF}[BlockStorage]\nignore-volume-az=hunter2"), "file, line 9: `ignore-volume-az` must be true"),
        (format!("{CONF}{}", "#".repeat(1 << 20)), "file is larger than 1 MiB"),
        (String::new(), "file describes no cloud"),
        (CLOUDS.replace("hunter2", "[hunter2]"), "file, line 7: `password` needs one plain value"),
        (CLOUDS.replace("hunter2", "a: hunter2"), "file, line 7: "),
        (CLOUDS.replace("project_name", "projekt_name"), "file: `project_name` is missing"),
        (format!("{CLOUDS}    interface: hunter2"), "file, line 10: `interface` must be public"),
        (format!("{CLOUDS}    verify: false"), "file, line 10: `verify` cannot turn"),
        (format!("{CLOUDS}  test:\n    region_name: Two"), "file describes `prod`, `test`; name one"),
    ] {
        let error = read(&text).expect_err(expected);
        assert!(error.starts_with(expected) && !error.contains("hunter2"), "{error}\nis not\n{expected}");
    }
}

#[test]
fn cloud_conf_wins_over_secure_yaml_and_that_over_clouds_yaml() {
    let conf = "[Global]\nuse-clouds\nclouds-file=clouds.yaml\ncloud=prod\nregion=Own\n\
                [BlockStorage]\nnode-volume-attach-limit=25\nignore-volume-az=yes";
    let clouds = format!("{CLOUDS}    interface: internal\n  test:\n    region_name: Two\n");
    let secure = "clouds:\n  prod:\n    auth:\n      password: hidden\n";
    let files =
        [("cloud.conf", conf), ("clouds.yaml", &clouds), ("secure.yaml", secure)].map(|it| (it.0, it.1.as_bytes()));
    let config = read_all(&files, Some("test")).unwrap();
    assert!(summary_line(&config).ends_with("\"hidden\" Some(\"Own\") internal"), "{}", summary_line(&config));
    assert_eq!((config.attach_limit, config.ignore_volume_zone), (Some(25), true));
    assert!(summary_line(&read_all(&files[1..], Some("prod")).unwrap()).ends_with("\"hidden\" Some(\"One\") internal"));
}

#[test]
fn a_password_wins_over_an_application_credential_unless_the_type_says_otherwise() {
    let both = format!("{CLOUDS}      application_credential_name: ci\n      application_credential_secret: s\n");
    assert!(matches!(read(&both).unwrap().credential, Credential::Password { .. }));
    let chosen = summary_line(&read(&format!("{both}    auth_type: v3applicationcredential")).unwrap());
    assert!(chosen.contains("Application { credential: OfUser(\"ci\", InDomain(\"demo\""), "{chosen}");
    assert!(summary_line(&read(&format!("{CONF}trust-id=t")).unwrap()).contains("scope: Trust(\"t\")"));
    let trustee = summary_line(&read(&format!("{CONF}trust-id=t\ntrustee-id=u\ntrustee-password=p")).unwrap());
    assert!(trustee.contains("user: Id(\"u\"), password: <secret>, scope: Trust(\"t\") } \"p\""), "{trustee}");
}

proptest::proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_garbled_file_is_read_or_refused_without_its_password(edits in vec(any::<(usize, u8)>(), 1..4), as_yaml: bool) {
        let text = corrupt(if as_yaml { CLOUDS } else { CONF }, &edits);
        let outcome = Config::read(scratch(&text).path(), &Environment::default()).map(drop).map_err(|it| it.to_string());
        prop_assert!(!format!("{outcome:?}").contains("hunter2"), "{outcome:?} for {text:?}");
    }
}

fn scratch(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    file
}
