//! The planner on the problems in the folders given, or else on the project's traces and on
//! generated problems. A file called `NAME.CAPACITY.csv` is planned to that capacity.
//!
//! Problems from a path and tight packings are planned at alignment 1 for 5 s; the project's traces
//! at 256 for 2 s; large generated problems with the default options.

#[path = "support/problems.rs"]
mod problems;
mod support;

use std::time::{Duration, Instant};

use device_arena::{Alignment, Lifetime, Planner, Trace};
use fastrand::Rng;
use problems::Row;
use support::{paths, workloads};

fn main() {
    let own = paths().is_empty();
    let exact =
        Planner::new().alignment(Alignment::new(1).unwrap()).timeout(Duration::from_secs(5));
    let planner = if own { Planner::new().timeout(Duration::from_secs(2)) } else { exact };
    println!(
        "{:<38}{:>9}{:>15}{:>10}{:>8}{:>9}",
        "", "blocks", "height", "over", "proven", "seconds"
    );
    let mut total = 0.0;
    for work in workloads() {
        let capacity = work.name.rsplit_once('.').and_then(|(_, bytes)| bytes.parse().ok());
        total += report(
            &work.name,
            &work.trace,
            capacity.map_or(planner, |bytes| planner.capacity(bytes)),
        );
    }
    println!("{total:.2} s in all");
    if own {
        for (name, family) in problems::TIGHT_FAMILIES {
            for seed in 0..3 {
                let rows = family(&mut Rng::with_seed(seed));
                report(name, &trace(rows), exact.capacity(problems::TIGHT));
            }
        }
        large_problems();
    }
}

fn large_problems() {
    let random = |blocks, longest| problems::random(blocks, longest, &mut Rng::with_seed(0));
    for (one_in, share) in [(20, 2), (100, 1), (10, 1)] {
        let mut rows = random(100_000, 4096);
        let height = trace(rows.clone()).live_peak() / share;
        problems::fix_some(&mut rows, one_in, height, &mut Rng::with_seed(1));
        let name = format!("1/{one_in} fixed, below 1/{share} of the peak");
        report(&name, &trace(rows), Planner::new());
    }
    for (blocks, longest) in [(1_000_000, 4096), (4_000_000, 4096), (4_000_000, 4_000_000)] {
        let name = format!("random, lifetimes up to {longest}");
        report(&name, &trace(random(blocks, longest)), Planner::new());
    }
}

fn trace(rows: Vec<Row>) -> Trace {
    let block = |(at, (time, size, offset)): (usize, Row)| {
        let block = Lifetime::new(at.to_string(), time, size);
        offset.into_iter().fold(block, Lifetime::with_offset)
    };
    Trace::new(rows.into_iter().enumerate().map(block)).unwrap()
}

fn report(name: &str, trace: &Trace, planner: Planner) -> f64 {
    let started = Instant::now();
    let plan = planner.plan(trace);
    let seconds = started.elapsed().as_secs_f64();
    match plan {
        Ok(plan) => {
            let over = (plan.height() as f64 / plan.lower_bound() as f64 - 1.0) * 100.0;
            println!(
                "{name:<38}{:>9}{:>15}{over:>9.3}%{:>8}{seconds:>9.2}",
                trace.blocks().len(),
                plan.height(),
                plan.is_optimal()
            );
        }
        Err(error) => println!("{name:<38}{error}"),
    }
    seconds
}
