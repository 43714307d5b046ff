//! What a command prints. All text passes through [`clean`], since most of it was written by the cluster's users.

use std::io::{self, ErrorKind, IsTerminal, Write};

use console::{Style, Term, measure_text_width};
use jiff::Timestamp;
use serde::Serialize;

/// Prose is wrapped here, or at the terminal's edge if that is nearer.
const WIDTH: usize = 110;

#[derive(clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Output {
    /// Prints `value` as JSON, or as `draw` lays it out. Returns whether anyone is still reading.
    pub fn print<T: Serialize>(&self, value: &T, draw: impl FnOnce(&T, &mut Page)) -> io::Result<bool> {
        if self.output == Format::Json {
            return print(&json(value)?);
        }
        let mut page = Page::for_stdout();
        draw(value, &mut page);
        print(page.text())
    }
}

/// JSON escapes only the ASCII controls by itself.
fn json(value: &impl Serialize) -> io::Result<String> {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value)?.chars() {
        if character != '\n' && is_unsafe(character) {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    Ok(text + "\n")
}

/// Returns whether anyone is still reading. A closed pipe, as under `| head`, is no error.
pub fn print(text: &str) -> io::Result<bool> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Good,
    Busy,
    Warning,
    Bad,
    Neutral,
}

impl Mark {
    fn look(self) -> (&'static str, Style) {
        match self {
            Self::Good => ("✓", Style::new().green()),
            Self::Busy => ("…", Style::new().cyan()),
            Self::Warning => ("!", Style::new().yellow().bold()),
            Self::Bad => ("✗", Style::new().red().bold()),
            Self::Neutral => ("-", Style::new().dim()),
        }
    }
}

/// A table's row: a mark in the margin, if any, and the cells.
pub type Row = (Option<Mark>, Vec<String>);

pub struct Page {
    text: String,
    colour: bool,
    width: usize,
}

impl Page {
    /// A page for standard output. It is in colour only on a terminal, and not under `NO_COLOR`.
    pub fn for_stdout() -> Self {
        let refused = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        let columns = Term::stdout().size_checked().map_or(WIDTH, |(_, columns)| columns.into());
        Self::new(is_capable_terminal() && !refused, columns.clamp(40, WIDTH))
    }

    pub fn new(colour: bool, width: usize) -> Self {
        Self { text: String::new(), colour, width }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn blank(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// Adds a heading, after a blank line.
    pub fn heading(&mut self, text: &str) {
        self.blank();
        self.flow("", text, &Style::new().bold());
    }

    pub fn paragraph(&mut self, indent: usize, text: &str) {
        self.flow(&" ".repeat(indent), text, &Style::new());
    }

    /// A paragraph in faint print.
    pub fn aside(&mut self, indent: usize, text: &str) {
        self.flow(&" ".repeat(indent), text, &Style::new().dim());
    }

    /// A paragraph behind a tick, a cross or the like.
    pub fn marked(&mut self, indent: usize, mark: Mark, text: &str) {
        self.flow(&format!("{:indent$}{} ", "", self.sign(mark)), text, &Style::new());
    }

    /// What the reader should know about what was read, at the foot of the page.
    pub fn notes(&mut self, notes: &[String]) {
        if !notes.is_empty() {
            self.heading("Notes");
        }
        notes.iter().for_each(|note| self.marked(2, Mark::Warning, note));
    }

    /// A line to paste, which is never wrapped. See [`shell`].
    pub fn command(&mut self, indent: usize, line: &str) {
        self.text += &format!("{:indent$}{}\n", "", self.paint(&Style::new().cyan(), &clean(line)));
    }

    /// Aligned columns, of which the last is wrapped. `header` may be empty.
    pub fn table(&mut self, indent: usize, header: &[&str], rows: &[Row]) {
        let header = (!header.is_empty()).then(|| (None, header.iter().map(|&cell| cell.to_owned()).collect()));
        let lines = header.iter().chain(rows).map(|(mark, cells)| (*mark, cells.iter().map(|cell| clean(cell))));
        let lines: Vec<Row> = lines.map(|(mark, cells)| (mark, cells.collect())).collect();
        let width = |column: usize| {
            let cells = lines.iter().filter_map(|(_, cells)| cells.split_last()?.1.get(column));
            cells.map(|cell| measure_text_width(cell)).max().unwrap_or_default()
        };
        let widths: Vec<_> = (0..lines.iter().map(|(_, cells)| cells.len()).max().unwrap_or(0)).map(width).collect();
        let margin = if rows.iter().any(|(mark, _)| mark.is_some()) { "  " } else { "" };
        for (index, (mark, cells)) in lines.iter().enumerate() {
            let Some((last, others)) = cells.split_last() else { continue };
            let style = if index == 0 && header.is_some() { Style::new().dim() } else { Style::new() };
            let mut lead = " ".repeat(indent) + &mark.map_or(margin.into(), |mark| self.sign(mark) + " ");
            for (cell, width) in others.iter().zip(&widths) {
                lead += &(self.paint(&style, cell) + &" ".repeat(width + 2 - measure_text_width(cell)));
            }
            self.flow(&lead, last, &style);
        }
    }

    /// A long word, such as a disk's handle, stays whole so that it can be copied.
    fn flow(&mut self, lead: &str, text: &str, style: &Style) {
        let indent = measure_text_width(lead);
        let options = textwrap::Options::new(self.width.saturating_sub(indent).max(30))
            .break_words(false)
            .word_splitter(textwrap::WordSplitter::NoHyphenation);
        for (index, line) in textwrap::wrap(&clean(text), options).iter().enumerate() {
            let lead = if index == 0 { lead.to_owned() } else { " ".repeat(indent) };
            self.text += (lead + &self.paint(style, line)).trim_end();
            self.text.push('\n');
        }
    }

    fn sign(&self, mark: Mark) -> String {
        let (sign, style) = mark.look();
        self.paint(&style, sign)
    }

    fn paint(&self, style: &Style, text: &str) -> String {
        style.clone().force_styling(self.colour).apply_to(text).to_string()
    }
}

pub fn is_capable_terminal() -> bool {
    io::stdout().is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// One line that cannot move the cursor, change colours or reverse the text around it.
pub fn clean(text: &str) -> String {
    text.chars().filter_map(|c| if c.is_whitespace() { Some(' ') } else { (!is_unsafe(c)).then_some(c) }).collect()
}

fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// A command line in which every word stays one word, whatever it holds.
pub fn shell<S: AsRef<str>>(words: impl IntoIterator<Item = S>) -> String {
    let quoted = words.into_iter().map(|word| {
        let word = clean(word.as_ref());
        let plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./=:,@".contains(c));
        if plain { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
    });
    quoted.collect::<Vec<_>>().join(" ")
}

/// How long before `now` it was, as kubectl writes it: 45s, 3m20s, 5h, 12d.
pub fn age(then: Timestamp, now: Timestamp) -> String {
    match now.duration_since(then).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..600 if seconds % 60 > 0 => format!("{}m{}s", seconds / 60, seconds % 60),
        seconds @ ..10_800 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// A number with its noun, such as "1 disk" or "2 disks".
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The words with which this program was started: `diskmoor`, or `kubectl diskmoor` through the plugin's link.
pub fn program() -> &'static [&'static str] {
    let path = std::path::PathBuf::from(std::env::args_os().next().unwrap_or_default());
    if path.ends_with("kubectl-diskmoor") { &["kubectl", "diskmoor"] } else { &["diskmoor"] }
}
