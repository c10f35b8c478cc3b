//! The planner on the problems in the folders given, or else on the project's traces and on a
//! million random blocks. A file called `NAME.CAPACITY.csv` is planned to that capacity.
//!
//! Problems from a path are planned at alignment 1 for 5 s; the project's at 256 for 2 s.

mod support;

use std::time::{Duration, Instant};

use device_arena::{Alignment, Lifetime, Planner, Trace};
use support::{paths, workloads};

fn main() {
    let own = paths().is_empty();
    let planner = match own {
        true => Planner::new().timeout(Duration::from_secs(2)),
        false => {
            Planner::new().alignment(Alignment::new(1).unwrap()).timeout(Duration::from_secs(5))
        }
    };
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
        let mut random = fastrand::Rng::with_seed(0);
        let block = |at: u64| {
            Lifetime::new(
                at.to_string(),
                at..at + 1 + (random.u64(..4096) >> random.u32(..12)),
                random.usize(1..1 << 20),
            )
        };
        report(
            "random, first plan",
            &Trace::new((0..1_000_000).map(block)).unwrap(),
            planner.timeout(Duration::ZERO),
        );
    }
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
