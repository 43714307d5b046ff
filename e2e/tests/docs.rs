//! The manual's links, commands and tables, held against the code. `guides` runs the commands.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::Command,
};

use serde_json::Value;

use crate::rig::helm::{Helm, REPOSITORY};

const CLIENT_ID: &str = "00000000-0000-4000-8000-000000000000";

/// A fenced block of a page.
pub struct Block {
    pub language: String,
    pub text: String,
    /// Whether the line before it is a comment that begins with `not run:`.
    pub is_exempt: bool,
}

/// `path` is taken from the repository's root, as are those that `pages_in` gives.
pub fn read(path: &str) -> String {
    fs::read_to_string(format!("{REPOSITORY}/{path}")).expect(path)
}

pub fn pages_in(folder: &str) -> BTreeSet<String> {
    let entries = fs::read_dir(format!("{REPOSITORY}/{folder}")).unwrap();
    let paths = entries.map(|entry| format!("{folder}/{}", entry.unwrap().file_name().display()));
    paths.filter(|path| path.ends_with(".md")).collect()
}

fn pages() -> Vec<String> {
    let docs = ["docs/guides", "docs/reference", "docs/internals"].into_iter().flat_map(pages_in);
    docs.chain(["README.md".into(), "CHANGELOG.md".into()]).collect()
}

pub fn blocks(page: &str) -> Vec<Block> {
    let (mut lines, mut before, mut blocks) = (page.lines(), "", Vec::new());
    while let Some(line) = lines.next() {
        if let Some(language) = line.strip_prefix("```") {
            let text = lines.by_ref().take_while(|line| *line != "```").collect::<Vec<_>>().join("\n");
            blocks.push(Block { language: language.into(), text, is_exempt: before.starts_with("<!-- not run: ") });
        }
        before = line;
    }
    blocks
}

/// Each line of the page's shell blocks and indented blocks, and each piece of code in its sentences.
fn code(page: &str) -> Vec<String> {
    let scripts = blocks(page).into_iter().filter(|block| block.language == "sh");
    let scripts: Vec<_> = scripts.map(|block| block.text.replace("\\\n", "")).collect();
    let rest = page.lines().flat_map(|line| match line.strip_prefix("    ") {
        Some(code) => vec![code],
        None => quoted(line).collect(),
    });
    scripts.iter().flat_map(|script| script.lines()).chain(rest).map(String::from).collect()
}

fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The text under a second-level heading.
fn section(path: &str, heading: &str) -> String {
    let page = read(path);
    let (_, rest) = page.split_once(&format!("\n## {heading}\n")).unwrap_or_else(|| panic!("{path} lacks {heading}"));
    rest.split("\n## ").next().unwrap().into()
}

/// The names in the first column of the text's tables, each with its row.
fn rows(text: &str) -> BTreeMap<&str, &str> {
    let cells = text.lines().filter_map(|row| Some((row.strip_prefix("| ")?.split(" |").next()?, row)));
    cells.flat_map(|(cell, row)| quoted(cell).map(move |name| (name, row))).collect()
}

fn links(text: &str) -> impl Iterator<Item = &str> {
    text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
}

fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
}

fn help(words: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_diskmoor")).args(words).arg("--help").output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

/// A command's long flags, each with its default if that is one word.
fn flags_of(command: &str) -> BTreeMap<String, Option<String>> {
    let (mut flags, mut flag) = (BTreeMap::new(), String::new());
    for line in help(&command.split(' ').collect::<Vec<_>>()).lines() {
        if line.starts_with("  -") || line.starts_with("      --") {
            flag = line.split_whitespace().find(|word| word.starts_with("--")).unwrap().into();
            flags.insert(flag.clone(), None);
        }
        let default = line.split_once("[default: ").and_then(|(_, rest)| rest.split(']').next());
        if let (Some(default), Some(known)) = (default.filter(|it| !it.contains(' ')), flags.get_mut(&flag)) {
            *known = Some(default.to_owned());
        }
    }
    flags.remove("--help").expect(command);
    flags
}

#[test]
fn every_link_leads_somewhere_and_the_readme_links_every_page() {
    let mut broken = Vec::new();
    for page in pages() {
        let path = Path::new(REPOSITORY).join(&page);
        for link in links(&read(&page)) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == heading);
            if !target.exists() || !(heading.is_empty() || fs::read_to_string(target).is_ok_and(has_heading)) {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    let readme = read("README.md");
    let unlisted = pages().into_iter().filter(|page| page != "README.md" && !links(&readme).any(|link| link == page));
    broken.extend(unlisted.chain(pages_in("docs")).map(|page| format!("unlisted: {page}")));
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn every_command_in_the_docs_exists_with_its_flags() {
    let starts = ["diskmoor ", "kubectl diskmoor ", "cargo run -- "];
    let shown: Vec<_> = pages().iter().flat_map(|page| code(&read(page))).collect();
    let commands = shown.iter().filter_map(|code| starts.iter().find_map(|start| code.strip_prefix(start)));
    let commands: BTreeSet<_> = commands.filter_map(|command| command.split(['|', '>', '#']).next()).collect();
    assert!(commands.len() > 10, "{commands:?}");
    let mut helps = BTreeMap::new();
    for command in commands {
        let words: Vec<_> = command.split_whitespace().collect();
        let depth = match words[0] {
            "sandbox" | "reservation" => 2,
            "-n" => 3,
            _ => 1,
        };
        let name = &words[..depth.min(words.len())];
        let help = helps.entry(name.join(" ")).or_insert_with(|| help(name));
        let mut flags = words.iter().filter(|word| word.starts_with('-')).filter_map(|flag| flag.split('=').next());
        assert!(help.contains("Usage:") && flags.all(|flag| help.contains(flag)), "diskmoor {command}\n{help}");
    }
}

#[test]
fn the_tables_of_flags_have_each_flag_with_its_default_and_no_other() {
    let page = |name: &str| format!("docs/reference/{name}.md");
    let mut tables = Vec::new();
    let common = section(&page("commands"), "Common flags");
    for command in ["status", "explain", "protection", "drill", "doctor", "bundle", "handback"] {
        tables.push((command, section(&page("commands"), &format!("`{command}`")), common.as_str()));
    }
    tables.push(("verify", section(&page("verify"), "Flags"), common.as_str()));
    tables.push(("reservation clear", section(&page("commands"), "`reservation`"), ""));
    tables.extend(["controller", "node"].map(|command| (command, section(&page(command), "Flags"), "")));
    tables.extend(["demo", "sandbox up"].map(|it| (it, section(&page("sandbox"), &format!("`{it}`")), "")));

    let flag_rows = |text: &str| -> BTreeMap<String, String> {
        let flags = rows(text).into_iter().filter(|(name, _)| name.starts_with("--"));
        flags.map(|(name, row)| (name.split(' ').next().unwrap().into(), row.into())).collect()
    };
    let mut wrong = Vec::new();
    for (command, table, common) in tables {
        let (flags, own, common) = (flags_of(command), flag_rows(&table), flag_rows(common));
        wrong.extend(own.keys().filter(|it| !flags.contains_key(*it)).map(|flag| format!("{command} has no {flag}")));
        for (flag, default) in flags {
            let states_default = |row: &String| {
                let cell = row.split(" | ").nth(1).unwrap_or_default();
                default.as_ref().is_none_or(|default| cell.trim_matches('`') == default)
            };
            if !own.get(&flag).or(common.get(&flag)).is_some_and(states_default) {
                wrong.push(format!("{command} needs a row for {flag}, with the default {default:?}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// The labels, annotations, taints and finalizers under `diskmoor.io/` that the text names.
fn keys_in(text: &str) -> BTreeSet<String> {
    let names = text.split("diskmoor.io/").skip(1);
    let names = names.filter_map(|rest| rest.split(|c: char| !c.is_ascii_lowercase() && c != '-').next());
    // With a hyphen at its end, a key is one that kubectl is to remove.
    let names = names.map(|name| name.trim_end_matches('-'));
    names.filter(|name| !name.is_empty()).map(|name| format!("diskmoor.io/{name}")).collect()
}

#[test]
fn the_tables_of_keys_have_each_public_key_and_the_docs_name_no_key_that_the_code_lacks() {
    let listed = keys_in(&rows(&read("docs/reference/keys.md")).into_keys().collect::<Vec<_>>().join(" "));
    let public = keys_in(&read("crates/api/src/keys.rs"));
    assert_eq!(Vec::from_iter(public.difference(&listed)), [""; 0], "these are not in docs/reference/keys.md");

    let mut search = Command::new("grep");
    search.args([
        "-rhoE",
        r#"diskmoor\.io/[a-z-]+"#,
        "--exclude=*tests*",
        "--exclude-dir=tests",
        "crates",
        "deploy/chart",
    ]);
    let known = keys_in(&String::from_utf8(search.current_dir(REPOSITORY).output().unwrap().stdout).unwrap());
    for page in pages() {
        assert_eq!(Vec::from_iter(keys_in(&read(&page)).difference(&known)), [""; 0], "{page} has unknown keys");
    }
}

#[test]
fn the_tables_of_the_chart_have_each_value_and_no_other() {
    let values: Value = serde_saphyr::from_str(&read("deploy/chart/values.yaml")).unwrap();
    let table = section("docs/reference/chart.md", "Values");
    let listed: BTreeSet<_> = rows(&table).into_keys().collect();
    let exists = |path: &str| values.pointer(&format!("/{}", path.replace('.', "/"))).is_some();
    let is_under_both = |name: &str| exists(&format!("controller.{name}")) && exists(&format!("node.{name}"));
    let mut wrong: Vec<_> =
        listed.iter().filter(|it| !exists(it) && !is_under_both(it)).map(|it| it.to_string()).collect();

    let names = |path: &str| listed.iter().any(|it| *it == path || it.starts_with(&format!("{path}.")));
    for (key, value) in values.as_object().unwrap().iter().filter(|(key, _)| !listed.contains(key.as_str())) {
        let inner: Vec<_> = value.as_object().into_iter().flatten().map(|(name, _)| name).collect();
        wrong.extend(inner.is_empty().then(|| format!("unlisted: {key}")));
        let unlisted =
            inner.into_iter().filter(|it| !(names(&format!("{key}.{it}")) || is_under_both(it) && names(it)));
        wrong.extend(unlisted.map(|name| format!("unlisted: {key}.{name}")));
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn the_chart_takes_the_values_that_the_docs_show() {
    let home = tempfile::tempdir().unwrap();
    let helm = Helm::on(&home.path().join("no-cluster"), home.path()).await;
    let (mut settings, mut files) = (BTreeSet::new(), Vec::new());
    for page in pages().iter().map(|page| read(page)) {
        for command in code(&page).iter().filter(|code| code.starts_with("helm ") && code.contains(" --set ")) {
            let values = command.split(" --set ").skip(1).filter_map(|rest| rest.split_whitespace().next());
            settings.insert(values.collect::<Vec<_>>().join(",").replace("$CLIENT_ID", CLIENT_ID));
        }
        files.extend(blocks(&page).into_iter().filter(|block| block.text.starts_with("# values.yaml")));
    }
    assert!(settings.len() > 2 && files.len() > 2, "{settings:?}");
    for values in settings {
        helm.run(&format!("template diskmoor deploy/chart --set {values}")).await.expect(&values);
    }
    for file in files {
        helm.render("diskmoor", "kube-system", serde_saphyr::from_str(&file.text).unwrap()).await.expect(&file.text);
    }
}
