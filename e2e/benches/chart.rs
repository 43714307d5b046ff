//! Bar charts of the results, as SVG.

use crate::{
    results::Run,
    row::{Row, Target},
};

const WIDTH: f64 = 860.0;
const LINE: f64 = 20.0;
/// The room to the right of the longest bar, for its figure.
const FIGURE_ROOM: f64 = 130.0;
const MEASURED: &str = "#2166ac";
const MISSED: &str = "#d6604d";
const STATED: &str = "#b0b7bf";

struct Bar {
    label: String,
    length: f64,
    figure: String,
    colour: &'static str,
}

/// Bars on one scale, and a line across them at `mark`.
struct Panel {
    title: String,
    bars: Vec<Bar>,
    mark: Option<f64>,
}

/// A panel for each figure that has a stated baseline.
pub fn against_upstream(runs: &[Run]) -> String {
    let mut works: Vec<&Row> = Vec::new();
    for (_, row) in rows(runs).filter(|(_, row)| !row.stated_baselines.is_empty()) {
        if works.iter().all(|known| known.work != row.work) {
            works.push(row);
        }
    }
    let panel = |first: &Row| {
        let same = rows(runs).filter(|(_, row)| row.work == first.work);
        let measured = same.map(|(run, row)| bar(run.attacher.clone(), row, 1.0));
        let stated = first.stated_baselines.iter().map(|(driver, value)| Bar {
            label: format!("{driver}, stated"),
            length: *value,
            figure: first.quantity(*value),
            colour: STATED,
        });
        let target = limit(first).map(|limit| format!(" (line: the target, {})", first.quantity(limit)));
        let title = format!("{}{}", first.work, target.unwrap_or_default());
        Panel { title, bars: measured.chain(stated).collect(), mark: limit(first) }
    };
    draw(&Vec::from_iter(works.into_iter().map(panel)), 170.0)
}

/// A panel for each attacher, with each figure that has an upper limit as a share of it.
pub fn against_targets(runs: &[Run]) -> String {
    let mut attachers: Vec<&String> = runs.iter().map(|run| &run.attacher).collect();
    attachers.sort();
    attachers.dedup();
    let panel = |attacher: &String| {
        let bars = rows(runs).filter(|(run, _)| run.attacher == *attacher).filter_map(|(_, row)| {
            let limit = limit(row)?;
            let figure = format!("{} of {}", row.measured(), row.quantity(limit));
            Some(Bar { figure, ..bar(row.work.clone(), row, limit) })
        });
        let title = format!("{attacher}: each figure as a share of its target (the line)");
        Panel { title, bars: bars.collect(), mark: Some(1.0) }
    };
    draw(&Vec::from_iter(attachers.into_iter().map(panel)), 440.0)
}

fn rows(runs: &[Run]) -> impl Iterator<Item = (&Run, &Row)> {
    runs.iter().flat_map(|run| run.rows.iter().map(move |row| (run, row)))
}

fn limit(row: &Row) -> Option<f64> {
    if let Target::AtMost(limit) = row.target? { Some(limit).filter(|limit| *limit > 0.0) } else { None }
}

fn bar(label: String, row: &Row, unit: f64) -> Bar {
    let colour = if row.met == Some(false) { MISSED } else { MEASURED };
    Bar { label, length: row.value.unwrap_or_default() / unit, figure: row.measured(), colour }
}

/// The bars begin at `left`.
fn draw(panels: &[Panel], left: f64) -> String {
    let (mut lines, mut y) = (Vec::new(), 0.0);
    for Panel { title, bars, mark } in panels {
        y += LINE * 1.4;
        lines.push(text(12.0, y, r#" font-weight="bold""#, title));
        let longest = bars.iter().map(|bar| bar.length).chain(*mark).fold(f64::MIN_POSITIVE, f64::max);
        let scaled = |length: f64| (WIDTH - left - FIGURE_ROOM) * (length / longest);
        let top = y + 5.0;
        for Bar { label, length, figure, colour } in bars {
            y += LINE;
            let (width, upper) = (scaled(*length), y - 12.0);
            lines.push(text(left - 8.0, y, r#" text-anchor="end""#, label));
            lines.push(format!(r#"<rect x="{left}" y="{upper}" width="{width:.1}" height="15" fill="{colour}"/>"#));
            // Clear of the line too.
            lines.push(text(left + scaled(length.max(mark.unwrap_or_default())) + 6.0, y, "", figure));
        }
        if let Some(x) = mark.map(|mark| left + scaled(mark)) {
            lines.push(format!(r#"<path d="M{x:.1} {top}V{}" stroke="black" stroke-dasharray="3 2"/>"#, y + 6.0));
        }
        y += 6.0;
    }
    let height = y + 10.0;
    let style = r#"font-family="sans-serif" font-size="12""#;
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" viewBox=\"0 0 {WIDTH} {height}\" \
         {style}>\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}\n</svg>\n",
        lines.join("\n")
    )
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y}"{attributes}>{}</text>"#, words.replace('&', "&amp;").replace('<', "&lt;"))
}
