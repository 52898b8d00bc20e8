//! Markdown tables, and the verdict on each target.

use std::time::Duration;

use comfy_table::Table;
use comfy_table::presets::ASCII_MARKDOWN;

#[derive(Debug, Default)]
pub(crate) struct Report {
    tables: usize,
    targets: usize,
    missed: Vec<String>,
}

impl Report {
    /// Prints a table, unless it has no rows.
    pub(crate) fn table(&mut self, title: &str, header: &[&str], rows: Vec<Vec<String>>) {
        if !rows.is_empty() {
            self.tables += 1;
            println!(
                "### {title}\n\n{}\n",
                Table::new().load_preset(ASCII_MARKDOWN).set_header(header).add_rows(rows)
            );
        }
    }

    /// Counts a target, and returns its text for a table.
    pub(crate) fn judge(&mut self, cell: &str, target: &str, met: bool) -> String {
        self.targets += 1;
        if !met {
            self.missed.push(format!("{cell} ({target})"));
        }
        format!("{target}: {}", if met { "met" } else { "**missed**" })
    }

    /// Prints the count of targets. Returns whether anything was measured.
    pub(crate) fn finish(self) -> bool {
        if self.targets > 0 {
            println!("{} of {} targets met.", self.targets - self.missed.len(), self.targets);
            self.missed.iter().for_each(|target| println!("- Missed: {target}"));
        }
        self.tables > 0
    }
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Three significant digits, with commas between thousands.
pub(crate) fn figure(value: f64) -> String {
    if !value.is_normal() {
        return value.to_string();
    }
    let magnitude = value.log10().floor() as i32;
    let unit = 10f64.powi(magnitude - 2);
    let mut text = format!("{:.*}", (2 - magnitude).max(0) as usize, (value / unit).round() * unit);
    if !text.contains('.') {
        (1..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    }
    text
}

pub(crate) fn millis(time: Duration) -> String {
    figure(time.as_secs_f64() * 1e3)
}

/// The median, then the lowest and the highest.
pub(crate) fn spread(values: &[f64]) -> String {
    let [low, high] = [f64::min, f64::max].map(|pick| values.iter().copied().fold(f64::NAN, pick));
    format!("{} ({}–{})", figure(median(values.iter().copied())), figure(low), figure(high))
}
