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
const EXTERNAL: &str = "#b0b7bf";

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

/// A panel for each figure of diskmoor's that has a target, and that another attacher has too.
pub fn against_upstream(runs: &[Run]) -> String {
    let panel = |(run, own): (&Run, &Row)| {
        let limit = limit(own)?;
        let others = rows(runs).filter(|(other, row)| other.is_external && row.work == own.work);
        let others = others.map(|(other, row)| Bar { colour: EXTERNAL, ..bar(other.attacher.clone(), row, 1.0) });
        let bars = Vec::from_iter([bar(run.attacher.clone(), own, 1.0)].into_iter().chain(others));
        let title = format!("{} (line: the target, {})", own.work, own.quantity(limit));
        (bars.len() > 1).then_some(Panel { title, bars, mark: Some(limit) })
    };
    draw(&Vec::from_iter(own_rows(runs).filter_map(panel)), 170.0)
}

/// Each figure of diskmoor's that has an upper limit, as a share of it.
pub fn against_targets(runs: &[Run]) -> String {
    let bars = own_rows(runs).filter_map(|(_, row)| {
        let limit = limit(row)?;
        let figure = format!("{} of {}", row.measured(), row.quantity(limit));
        Some(Bar { figure, ..bar(row.work.clone(), row, limit) })
    });
    let title = "Each figure as a share of its target (the line)".into();
    draw(&[Panel { title, bars: bars.collect(), mark: Some(1.0) }], 440.0)
}

fn own_rows(runs: &[Run]) -> impl Iterator<Item = (&Run, &Row)> {
    rows(runs).filter(|(run, _)| !run.is_external)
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
