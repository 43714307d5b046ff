//! `diskmoor completions`, and the answers that kubectl asks of a plugin's completion helper.

use std::{ffi::OsString, path::Path};

use clap::ValueHint;
use clap_complete::Shell;
use diskmoor_inspect::{explain, page};

use crate::plugin;

/// kubectl runs the program of this name with the words so far, the last of which may be empty.
const HELPER: &str = "kubectl_complete-diskmoor";
/// The last line of an answer tells the shell what to do beyond offering the candidates.
const FILES: &str = ":0\n";
const NO_FILES: &str = ":4\n";
const NO_FILES_OR_SPACE: &str = ":6\n";

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn print(args: Args) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut plugin::grammar(false), "diskmoor", &mut script);
    page::print(&String::from_utf8(script)?)?;
    Ok(())
}

/// The answer to kubectl's request for completions, or `None` unless this program was started as its helper.
pub fn answer_kubectl() -> Option<String> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    words.first().filter(|program| Path::new(program).ends_with(HELPER))?;
    let partial = if words.len() > 1 { words.pop()? } else { OsString::new() };
    let before: Vec<_> = plugin::command_first(words).iter().skip(1).map(|it| it.to_string_lossy().into()).collect();
    Some(answer(&before, &partial.to_string_lossy()))
}

fn answer(before: &[String], partial: &str) -> String {
    let mut grammar = plugin::grammar(true);
    grammar.build();
    let command = before.iter().fold(&grammar, |command, word| command.find_subcommand(word).unwrap_or(command));
    let spellings = |flag: &clap::Arg| {
        let long = flag.get_long().map(|long| format!("--{long}"));
        long.into_iter().chain(flag.get_short().map(|short| format!("-{short}")))
    };
    let values = |argument: &clap::Arg| -> Vec<String> {
        argument.get_possible_values().iter().map(|value| value.get_name().into()).collect()
    };
    let mut flags = command.get_arguments().filter(|flag| flag.get_action().takes_values());
    let open = flags.find(|flag| spellings(flag).any(|spelling| Some(&spelling) == before.last()));
    let (candidates, directive): (Vec<String>, _) = match open {
        Some(flag) if flag.get_value_hint() == ValueHint::AnyPath => (Vec::new(), FILES),
        Some(flag) => (values(flag), NO_FILES),
        None if partial.starts_with('-') => {
            (command.get_arguments().filter(|flag| !flag.is_hide_set()).flat_map(spellings).collect(), NO_FILES)
        }
        None if command.get_name() == "explain" => (explain::KINDS.map(String::from).into(), NO_FILES_OR_SPACE),
        None => {
            let commands = command.get_subcommands().filter(|command| !command.is_hide_set());
            let commands = commands.map(|command| command.get_name().into());
            (commands.chain(command.get_positionals().flat_map(values)).collect(), NO_FILES)
        }
    };
    let fitting = candidates.into_iter().filter(|candidate| candidate.starts_with(partial));
    fitting.map(|candidate| candidate + "\n").collect::<String>() + directive
}
