//! Draws the waits by percentile, with both axes stretched so that the tail shows.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use plotters::prelude::*;

use super::report::Report;
use crate::failure::{Failure, IO};

/// Finds out before the run, rather than after it, whether the plot can be written.
pub(super) fn parse_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) || path.is_dir() {
        return Err("the plot is SVG, so give a file name such as waits.svg".to_owned());
    }
    let folder = Path::new(".").join(path.parent().unwrap_or(Path::new("")));
    if !path.exists() {
        tempfile::tempfile_in(folder)
            .map_err(|error| format!("cannot write in its folder: {}", error.kind()))?;
    }
    Ok(path)
}

pub(super) fn draw(report: &Report, path: &Path) -> Result<(), Failure> {
    let written = svg(report).and_then(|svg| Ok(fs::write(path, svg)?));
    written.map_err(|error| Failure::new(IO, format_args!("cannot write {}: {error}", path.display())))
}

fn svg(report: &Report) -> Result<String, Box<dyn Error>> {
    const POINTS: u32 = 400;
    // x counts nines, so that 2 is the 99th percentile. y is the wait's power of ten, in nanoseconds.
    let height =
        |nines: f64| (report.waits.value_at_quantile(1.0 - 0.1f64.powf(nines)).max(1) as f64).log10();
    let width = (report.waits.len() as f64).log10().floor() + 1.0;
    let (bottom, top) = (height(0.0).floor(), height(width).floor() + 1.0);
    let curve = (0..=POINTS).map(|step| width * f64::from(step) / f64::from(POINTS)).map(|x| (x, height(x)));

    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (800, 450)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas)
            .caption(format!("Waits for the lock: {}", report.headline()), ("sans-serif", 22))
            .margin(15)
            .margin_right(45)
            .x_label_area_size(50)
            .y_label_area_size(75)
            .build_cartesian_2d(0.0..width, bottom..top)?;
        chart
            .configure_mesh()
            .x_labels(width as usize + 1)
            .y_labels((top - bottom) as usize + 1)
            .max_light_lines(0)
            .label_style(("sans-serif", 16))
            .x_label_formatter(&|&nines| {
                format!("{:.*}%", (nines as usize).saturating_sub(2), 100.0 - 100.0 * 0.1f64.powf(nines))
            })
            .y_label_formatter(&|&power| {
                format!("{:?}", Duration::from_nanos(10f64.powf(power).round() as u64))
            })
            .x_desc("percentile of requests")
            .y_desc("wait")
            .draw()?;
        chart.draw_series(LineSeries::new(curve, RGBColor(0, 100, 180).stroke_width(2)))?;
        canvas.present()?;
    }
    Ok(svg)
}
