//! What a hand-off costs with 64 waiting clients, and with 640.

use anyhow::Result;

use crate::Options;
use crate::contender::{Contender, Entrant, Load};
use crate::report::{Report, figure, median, spread};
use crate::sites::{Backend, Sites};

pub(crate) fn run(options: &Options, sites: &Sites, report: &mut Report) -> Result<()> {
    let mut rows = Vec::new();
    for backend in Backend::SINGLE {
        let cell = format!("scaling/{}", backend.name());
        if !options.selects(&cell) {
            continue;
        }
        eprintln!("{cell}");
        let turnlock = Contender::start(Entrant::Turnlock, &sites.url(backend), sites)?;
        // A long queue takes a while to form.
        let costs = options
            .interleave(&[(64, options.span / 4), (640, options.span)], |&(clients, lead)| {
                Ok(1e6 / turnlock.run(Load::of(clients, 1), lead, options.span)?.rate)
            })?;
        let ratio = median(costs[1].clone()) / median(costs[0].clone());
        let verdict = report.judge(&cell, "at most 2×", ratio <= 2.0);
        rows.push(vec![
            backend.title().into(),
            spread(&costs[0]),
            spread(&costs[1]),
            figure(ratio) + "×",
            verdict,
        ]);
    }
    report.table("Long queues", &["Backend", "Hand-off at 64, µs", "At 640, µs", "Ratio", "Target"], rows);
    Ok(())
}
