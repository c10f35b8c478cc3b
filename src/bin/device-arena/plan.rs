//! `device-arena plan`.

use std::time::Instant;

use bytesize::ByteSize;
use device_arena::Planner;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Result;
use crate::arguments::Plan;
use crate::output::{Figure, Outputs, figures};
use crate::picture::Limit;

pub fn run(arguments: &Plan) -> Result<String> {
    let started = Instant::now();
    let trace = arguments.files.load()?;
    let outputs = Outputs::open(&arguments.files)?;
    let bound = trace.live_peak();

    // The timeout is for the whole command. Checking and writing the plan take about as long as
    // reading the trace did, and the solver needs a moment to stop.
    let margin = 3 * started.elapsed() + arguments.timeout / 100;
    let planner = Planner::new()
        .alignment(arguments.alignment)
        .timeout(arguments.timeout.saturating_sub(margin));
    let planner = arguments.capacity.map_or(planner, |bytes| planner.capacity(bytes));

    // Drawn only on a terminal.
    let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}")?;
    let spinner =
        ProgressBar::new_spinner().with_style(style).with_finish(ProgressFinish::AndClear);
    let plan = planner.plan_with_progress(&trace, move |height| {
        let over = (height as f64 / bound.max(1) as f64 - 1.0) * 100.0;
        spinner.set_message(format!(
            "best height {}, {over:.2}% above the lower bound",
            ByteSize(height as u64)
        ));
        spinner.tick();
    })?;

    outputs
        .write(plan.trace(), arguments.capacity.map(|bytes| Limit { name: "capacity", bytes }))?;
    let results = [
        ("blocks", Figure::Count(trace.blocks().len())),
        ("lower_bound", Figure::Bytes(plan.lower_bound())),
        ("height", Figure::Bytes(plan.height())),
        ("optimal", Figure::Flag(plan.is_optimal())),
        ("seconds", Figure::Seconds(started.elapsed().as_secs_f64())),
    ];
    Ok(figures(&results, arguments.files.json))
}
