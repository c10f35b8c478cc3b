//! What a tight limit holds and costs. Linux only; takes a few minutes, one of them idle.
//! `LIMIT_BENCH=time,pages` runs only those parts.

mod support;

use std::ops::Range;
use std::time::Duration;

use device_arena::pool::PoolStats;
use device_arena::trace::Step;
use device_arena::{Alignment, CpuDevice, Data, Device, DeviceId, Pool, PoolBlock, Result};
use support::{MIB, Table, Workload, race, resident, workloads};

fn tight(work: &Workload) -> usize {
    work.trace.live_peak() * 102 / 100 + 2 * MIB
}

fn pool(limit: usize) -> Pool {
    Pool::builder(CpuDevice::new().unwrap()).limit(limit).build().unwrap()
}

fn written(pool: &Pool, size: usize) -> PoolBlock {
    let mut block = pool.alloc(size).unwrap();
    block.zero().unwrap();
    block
}

fn main() {
    let workloads = workloads();
    let chosen = std::env::var("LIMIT_BENCH").ok();
    let parts = [("resident", residence as fn(&_)), ("time", steady_state), ("pages", on_paper)];
    for (name, part) in parts {
        if chosen.as_ref().is_none_or(|chosen| chosen.split(',').any(|it| it == name)) {
            part(&workloads);
        }
    }
}

fn residence(workloads: &[Workload]) {
    let mut table =
        Table::new("MiB, every block written", &["live peak", "limit", "held peak", "resident"], 2);
    for work in workloads {
        let (pool, mut live) = (pool(tight(work)), work.slots());
        let (before, mut most) = (resident(), 0);
        // Nothing becomes resident while the counters that the kernel keeps for free stand still.
        let mut faults = 0;
        let alloc = |size| {
            let block = written(&pool, size);
            if std::mem::replace(&mut faults, page_faults()) != faults {
                most = most.max(resident().saturating_sub(before));
            }
            block
        };
        work.replay(&mut live, alloc, drop);
        let sizes = [work.trace.live_peak(), tight(work), pool.stats().held_peak(), most];
        table.row(&work.name, sizes.map(|bytes| bytes as f64 / MIB as f64).into());
    }

    // Every pool stops half-way through its trace, and all of them idle together.
    let slots: Vec<Vec<Option<PoolBlock>>> = workloads.iter().map(Workload::slots).collect();
    let before = resident();
    let halfway = |(work, mut live): (&Workload, Vec<_>)| {
        let pool = pool(tight(work));
        for &step in &work.steps[..work.steps.len() / 2] {
            match step {
                Step::Alloc(at) => live[at] = Some(written(&pool, work.sizes[at])),
                Step::Free(at) => live[at] = None,
            }
        }
        (pool, live)
    };
    let idle: Vec<_> = workloads.iter().zip(slots).map(halfway).collect();
    let held = idle.iter().map(|(pool, _)| pool.stats().held_bytes()).sum();
    let at_once = resident() - before;
    std::thread::sleep(Duration::from_secs(60));
    let sizes = [workloads.iter().map(tight).sum(), held, at_once, resident() - before];
    Table::new("MiB", &["limits", "held", "resident", "after 60 s"], 2)
        .row("all pools, idle", sizes.map(|bytes| bytes as f64 / MIB as f64).into());
}

/// Each pool has served its trace twice before it is timed.
fn steady_state(workloads: &[Workload]) {
    let mut table = Table::new("ms, every block written", &["no limit", "tight limit", "ratio"], 2);
    for work in workloads {
        let run = |limit| {
            let pool = pool(limit);
            let pass = move || work.replay(&mut work.slots(), |size| written(&pool, size), drop);
            (0..2).for_each(|_| pass());
            Box::new(pass) as Box<dyn FnMut()>
        };
        let times = race(5, &mut [run(usize::MAX), run(tight(work))]);
        let ratio = times[1].times(1.0 / times[0].median);
        table.spreads(&work.name, vec![times[0].times(1e3), times[1].times(1e3), ratio]);
    }
    table.mean();
}

/// On a device without memory.
fn on_paper(workloads: &[Workload]) {
    let columns = ["limit, 4 KiB", "limit, 2 MiB", "held, 2 MiB"];
    let mut table = Table::new("smallest limit, and held without one", &columns, 3);
    for work in workloads {
        let held = replay_on_paper(work, 2 * MIB, usize::MAX).held_peak();
        let figures = [smallest_limit(work, 4096), smallest_limit(work, 2 * MIB), held];
        table.row(&work.name, figures.map(|it| it as f64 / work.trace.live_peak() as f64).into());
    }
    table.mean();
}

fn page_faults() -> u64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    stat.rsplit(") ").next().unwrap().split(' ').nth(7).unwrap().parse().unwrap()
}

fn replay_on_paper(work: &Workload, page: usize, limit: usize) -> PoolStats {
    let pool = Pool::builder(Paper(Alignment::new(page).unwrap())).limit(limit).build().unwrap();
    work.replay(&mut work.slots(), |size| pool.alloc(size), drop);
    pool.stats()
}

fn smallest_limit(work: &Workload, page: usize) -> usize {
    let fits = |&limit: &usize| replay_on_paper(work, page, limit).failures() == 0;
    (work.trace.live_peak().next_multiple_of(page)..).step_by(page).find(fits).unwrap()
}

/// A device that exists only on paper, with pages of any size.
struct Paper(Alignment);

// SAFETY: nothing can follow its addresses, so there is no memory to misuse.
unsafe impl Device for Paper {
    fn id(&self) -> DeviceId {
        "other:0".parse().unwrap()
    }

    fn data(&self) -> Data {
        Data::Device(1 << 40)
    }

    fn size(&self) -> usize {
        0
    }

    fn capacity(&self) -> usize {
        1 << 40
    }

    fn page_size(&self) -> Option<Alignment> {
        Some(self.0)
    }

    fn commit(&self, _: Range<usize>) -> Result<()> {
        Ok(())
    }
}
