//! `device-arena plan`.

use std::time::Instant;

use bytesize::ByteSize;
use device_arena::{Planner, Trace};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::arguments::Plan;
use crate::input::Input;
use crate::messages::{Result, tell};
use crate::output::{Figure, Outputs, figures};
use crate::picture::Limit;

pub fn run(arguments: &Plan) -> Result<()> {
    let started = Instant::now();
    let paths = [&arguments.files.trace].into_iter().chain(&arguments.more);
    let load = |path| Input::load(path, &arguments.files);
    let inputs = paths.map(|path| load(path.as_path())).collect::<Result<Vec<_>>>()?;
    let mut outputs = Outputs::open(&arguments.files, &inputs)?;
    let trace = one_trace(inputs)?;
    let bound = trace.live_peak();

    // The timeout is for the whole command. Writing the plan takes about as long as reading the
    // trace did, and the solver needs a moment to stop.
    let margin = started.elapsed() * (1 + u32::from(outputs.wanted())) + arguments.timeout / 100;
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
    // Freeing millions of ids one by one would only delay the exit. A sanitizer would see a leak.
    #[cfg(not(asan))]
    std::mem::forget((trace, plan));
    outputs.finish(&figures(&results, arguments.files.json))
}

fn one_trace(mut inputs: Vec<Input>) -> Result<Trace> {
    if inputs.len() == 1 {
        return Ok(inputs.remove(0).trace);
    }
    let recordings = inputs.iter().map(|input| &input.trace);
    let counts: Vec<_> =
        recordings.clone().map(|trace| trace.allocations().blocks().len()).collect();
    if counts.iter().any(|&count| count != counts[0]) {
        tell(
            "warning",
            format_args!(
                "the recordings have {counts:?} blocks; they are matched by their order, so the plan serves each but may be far higher than any needs"
            ),
        );
    }
    Ok(Trace::covering(recordings)?)
}
