//! What the benchmarks share.

#![allow(dead_code)]

use std::path::{Path, PathBuf};
use std::time::Instant;

use device_arena::trace::Step;
use device_arena::{CpuDevice, Pool, Trace};

pub const MIB: usize = 1 << 20;

/// The paths on the command line, without the flag that `cargo bench` adds. A relative one starts
/// at the repository's root, though Cargo runs a benchmark in `benches`.
pub fn paths() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    std::env::args_os()
        .skip(1)
        .filter(|argument| argument != "--bench")
        .map(|path| root.join(path))
        .collect()
}

pub fn new_pool() -> Pool {
    Pool::new(CpuDevice::new().unwrap()).unwrap()
}

pub struct Workload {
    pub name: String,
    pub trace: Trace,
    pub steps: Vec<Step>,
    pub sizes: Vec<usize>,
}

/// The traces in the files and folders on the command line, or else the project's own.
pub fn workloads() -> Vec<Workload> {
    let mut roots = paths();
    if roots.is_empty() {
        roots.push(Path::new(env!("CARGO_MANIFEST_DIR")).join("traces"));
    }
    let listed = |root: PathBuf| match root.read_dir() {
        Ok(entries) => entries.map(|entry| entry.unwrap().path()).collect(),
        Err(_) => vec![root],
    };
    let mut files: Vec<_> = roots.into_iter().flat_map(listed).collect();
    files.retain(|path| path.extension().is_some_and(|end| end == "csv"));
    files.sort();
    let load = |path: &PathBuf| {
        let trace = Trace::load(path).unwrap();
        let sizes = trace.blocks().iter().map(|block| block.size()).collect();
        Workload {
            name: path.file_stem().unwrap().to_string_lossy().into(),
            steps: trace.steps(),
            sizes,
            trace,
        }
    };
    files.iter().map(load).collect()
}

impl Workload {
    /// Runs the trace once. `live` has a slot for each block, and is empty before and after.
    #[inline(always)]
    pub fn replay<B>(
        &self,
        live: &mut [Option<B>],
        mut alloc: impl FnMut(usize) -> B,
        mut free: impl FnMut(B),
    ) {
        for &step in &self.steps {
            match step {
                Step::Alloc(at) => live[at] = Some(alloc(self.sizes[at])),
                Step::Free(at) => free(live[at].take().unwrap()),
            }
        }
    }

    pub fn slots<B>(&self) -> Vec<Option<B>> {
        self.sizes.iter().map(|_| None).collect()
    }
}

pub fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

/// The seconds of each contender. They take turns, so that noise falls on all alike.
pub fn race(rounds: usize, contenders: &mut [Box<dyn FnMut() + '_>]) -> Vec<Spread> {
    let mut times = vec![Vec::new(); contenders.len()];
    for _ in 0..rounds {
        for (times, contender) in times.iter_mut().zip(&mut *contenders) {
            times.push(seconds(contender));
        }
    }
    times.into_iter().map(Spread::of).collect()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median of some measurements, and the bounds of their middle half.
#[derive(Clone, Copy)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Spread {
    pub fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarters| values[values.len() * quarters / 4]);
        Self { low, median, high }
    }

    pub fn times(self, factor: f64) -> Self {
        Self { low: self.low * factor, median: self.median * factor, high: self.high * factor }
    }

    pub fn range(&self, decimals: usize) -> String {
        format!("{:.decimals$}-{:.decimals$}", self.low, self.high)
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (decimals, width) = (f.precision().unwrap_or(1), f.width().unwrap_or(0));
        let text = format!("{:.decimals$} ({})", self.median, self.range(decimals));
        write!(f, "{text:>width$}")
    }
}

pub fn on_threads(count: usize, work: impl Fn(usize) + Sync) {
    let work = &work;
    std::thread::scope(|threads| {
        (0..count).for_each(|thread| drop(threads.spawn(move || work(thread))))
    });
}

/// Prints rows of figures, and the geometric mean of each column.
pub struct Table {
    rows: Vec<Vec<f64>>,
    decimals: usize,
}

impl Table {
    pub fn new(title: &str, columns: &[&str], decimals: usize) -> Self {
        println!(
            "\n{title:<38}{}",
            columns.iter().map(|name| format!("{name:>13}")).collect::<String>()
        );
        Self { rows: Vec::new(), decimals }
    }

    pub fn row(&mut self, name: &str, values: Vec<f64>) {
        println!(
            "{name:<38}{}",
            values.iter().map(|value| format!("{value:>13.0$}", self.decimals)).collect::<String>()
        );
        self.rows.push(values);
    }

    /// The medians, and under them the middle half of each column's measurements.
    pub fn spreads(&mut self, name: &str, values: Vec<Spread>) {
        self.row(name, values.iter().map(|value| value.median).collect());
        let ranges = values.iter().map(|value| format!("{:>13}", value.range(self.decimals)));
        println!("{:<38}{}", "", ranges.collect::<String>());
    }

    pub fn mean(mut self) {
        let mean = |column: usize| {
            (self.rows.iter().map(|row| row[column].ln()).sum::<f64>() / self.rows.len() as f64)
                .exp()
        };
        self.row("geometric mean", (0..self.rows[0].len()).map(mean).collect());
    }
}

/// The process's resident anonymous memory, from a walk of its page tables. Linux only.
pub fn resident() -> usize {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let kib =
        rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")?.trim().strip_suffix(" kB"));
    kib.unwrap().parse::<usize>().unwrap() * 1024
}
