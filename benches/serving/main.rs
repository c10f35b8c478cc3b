//! How long admission takes. With the path of a Mooncake trace after `--`, also a day of its traffic
//! in simulation, beside a fixed split of the memory as vLLM makes.

mod day;
mod fixed_split;
mod one_limit;
#[path = "../support/mod.rs"]
mod support;

use std::hint::black_box;

use day::{ACTIVATION_BYTES, Request};
use device_arena::KvCache;
use fixed_split::FixedSplit;
use one_limit::{OneLimit, paper_pool};
use support::{Spread, Table, paths, seconds};

fn main() {
    admission();
    paths().iter().for_each(|path| days(&std::fs::read_to_string(path).unwrap()));
}

/// Each running request has a common prompt of 1,000 tokens, 100 of its own, and room for more.
fn admission() {
    let mut table = Table::new("µs, among so many requests", &["10", "10,000"], 1);
    let prompt: Vec<u32> = (0..1000).collect();
    let times = [10, 10_000].map(|count| {
        let pool = paper_pool(1 << 39);
        let cache = KvCache::builder(&pool, 60, 384).zeroed(false).build().unwrap();
        let admit = || cache.admit(&prompt, 1200).reserve(2 << 20).build();
        let run = |_| {
            let (request, mut sequence) = admit().unwrap();
            sequence.grow(1100 - sequence.len()).unwrap();
            sequence.publish(&prompt).unwrap();
            (request, sequence)
        };
        let _running: Vec<_> = (0..count).map(run).collect();
        let time = |is_served| {
            let once = |_| assert_eq!(black_box(admit()).is_ok(), is_served);
            Spread::of((0..41).map(|_| seconds(|| (0..50).for_each(once)) * 1e6 / 50.0).collect())
        };
        let served = time(true);
        let _rest = pool.child().reserve(pool.available()).build().unwrap();
        [served, time(false)]
    });
    table.spreads("admit 1,000 cached tokens, and drop", times.map(|it| it[0]).into());
    table.spreads("the same, refused", times.map(|it| it[1]).into());
}

fn days(text: &str) {
    let trace: Vec<_> = text.lines().map(Request::parse).collect();
    let largest = trace.iter().map(|it| it.prompt + it.answer).max().unwrap() * ACTIVATION_BYTES;
    let columns = ["served", "mean batch", "hits, %", "preemptions", "most wait, s"];
    let mut table = Table::new("a day", &columns, 1);
    for gibibytes in [32, 64, 128] {
        let bytes = gibibytes << 30;
        table.row(&format!("{gibibytes} GiB, one limit"), day::run(&trace, OneLimit::new(bytes)));
        let fixed = FixedSplit::new(bytes - largest);
        table.row(&format!("{gibibytes} GiB, a fixed split"), day::run(&trace, fixed));
    }
}
