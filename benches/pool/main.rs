//! The pool beside its peers. `POOL_BENCH=traces,threads` runs only those parts.

mod children;
mod peers;
mod pressure;
#[path = "../support/mod.rs"]
mod support;
mod traces;

use parking_lot::Mutex;
use peers::{BestFit, Offset, Peer, Ranges, Rlsf};
use support::{Table, Workload, new_pool, workloads};

fn main() {
    let workloads = workloads();
    let parts: [(&str, &dyn Fn()); 7] = [
        ("placement", &|| placement(&workloads)),
        ("traces", &|| traces::one_thread(&workloads)),
        ("threads", &|| traces::two_threads(&workloads)),
        ("children", &children::one_for_each_request),
        ("live", &pressure::among_live_blocks),
        ("holes", &pressure::at_the_limit),
        ("stalls", &pressure::beside_a_trim),
    ];
    let chosen = std::env::var("POOL_BENCH").ok();
    for (name, part) in parts {
        if chosen.as_ref().is_none_or(|chosen| chosen.split(',').any(|it| it == name)) {
            part();
        }
    }
}

fn placement(workloads: &[Workload]) {
    let mut table = Table::new(
        "high water / live peak",
        &["pool", "best fit", "offset-alloc", "range-alloc", "rlsf"],
        3,
    );
    for work in workloads {
        let pool = new_pool();
        work.replay(&mut work.slots(), |size| pool.alloc(size).unwrap(), drop);
        let marks = [
            pool.stats().high_water(),
            high_water::<BestFit>(work),
            high_water::<Offset>(work),
            high_water::<Ranges>(work),
            high_water::<Rlsf>(work),
        ];
        table.row(&work.name, marks.map(|mark| mark as f64 / work.trace.live_peak() as f64).into());
    }
    table.mean();
}

fn high_water<P: Peer>(work: &Workload) -> usize {
    let (peer, mut mark) = (Mutex::new(P::new()), 0);
    let alloc = |size| {
        let (handle, offset) = peer.lock().alloc(size);
        mark = mark.max(offset + size);
        handle
    };
    work.replay(&mut work.slots(), alloc, |handle| peer.lock().free(handle));
    mark
}
