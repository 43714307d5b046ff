//! Figures beside their targets.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The percentile of the slowest run.
pub const WORST: usize = 100;

#[derive(Default, Serialize, Deserialize)]
pub struct Row {
    pub work: String,
    /// The figure, or `None` if the work was not done in the time allowed.
    pub value: Option<f64>,
    /// The figure's unit, which is empty for a count.
    pub unit: String,
    pub target: Option<Target>,
    pub met: Option<bool>,
    pub note: String,
    /// The samples that `value` sums up.
    pub samples: Vec<f64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

impl Row {
    pub fn new(work: impl Into<String>, value: impl Into<Option<f64>>, unit: &str) -> Self {
        Self { work: work.into(), value: value.into(), unit: unit.into(), ..Self::default() }
    }

    pub fn count(work: impl Into<String>, count: usize) -> Self {
        Self::new(work, count as f64, "")
    }

    /// The median, with one higher percentile as a note.
    pub fn median(work: impl Into<String>, times: &[Duration], tail: usize) -> Self {
        let row = Self::percentile(work, times, 50);
        let name = if tail == WORST { "worst".to_owned() } else { format!("{tail}th percentile") };
        let note = format!("median of {}; {name} {}", times.len(), Self::percentile("", times, tail).measured());
        row.noting(note)
    }

    pub fn worst(work: impl Into<String>, times: &[Duration]) -> Self {
        Self::percentile(work, times, WORST).noting(format!("worst of {}", times.len()))
    }

    pub fn mean(work: impl Into<String>, times: &[Duration]) -> Self {
        let mean = times.iter().sum::<Duration>().as_secs_f64() / times.len() as f64;
        let worst = Self::worst(work, times);
        let note = format!("mean of {}; worst {}", times.len(), worst.measured());
        Self { value: Some(mean), note, ..worst }
    }

    fn percentile(work: impl Into<String>, times: &[Duration], percent: usize) -> Self {
        let samples: Vec<f64> = times.iter().map(|time| time.as_millis() as f64 / 1000.0).collect();
        let mut sorted = samples.clone();
        sorted.sort_by(f64::total_cmp);
        Self { samples, ..Self::new(work, sorted[(sorted.len() * percent).div_ceil(100) - 1], "s") }
    }

    pub fn noting(self, note: impl Into<String>) -> Self {
        Self { note: note.into(), ..self }
    }

    pub fn at_most(self, limit: f64) -> Self {
        Self { target: Some(Target::AtMost(limit)), met: Some(self.value.is_some_and(|it| it <= limit)), ..self }
    }

    pub fn at_least(self, limit: f64) -> Self {
        Self { target: Some(Target::AtLeast(limit)), met: Some(self.value.is_some_and(|it| it >= limit)), ..self }
    }

    pub fn measured(&self) -> String {
        self.value.map_or_else(|| "not done".into(), |value| self.quantity(value))
    }

    /// A value to three digits, with the row's unit.
    pub fn quantity(&self, value: f64) -> String {
        let whole = value.fract() == 0.0;
        let digits = if whole { 0 } else { [100.0, 10.0, 1.0].into_iter().filter(|step| value < *step).count() };
        format!("{value:.digits$} {}", self.unit).trim_end().into()
    }
}

/// Prints the rows as Markdown.
pub fn print<'a>(rows: impl Iterator<Item = &'a Row>) {
    let mut lines = vec![["Work", "Measured", "Target", "Met", "Note"].map(String::from)];
    lines.extend(rows.map(|row| {
        let target = row.target.map(|(Target::AtMost(limit) | Target::AtLeast(limit))| row.quantity(limit));
        let met = row.met.map_or("", |met| if met { "yes" } else { "NO" });
        [row.work.clone(), row.measured(), target.unwrap_or_default(), met.into(), row.note.clone()]
    }));
    let widths = [0, 1, 2, 3, 4].map(|column| lines.iter().map(|line| line[column].len()).max().unwrap_or(0));
    lines.insert(1, widths.map(|width| "-".repeat(width)));
    for line in lines {
        let cells: Vec<_> = line.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        println!("| {} |", cells.join(" | "));
    }
}
