//! A hit at rank 4, beside a map with the same hasher behind two other locks; and a miss.
//!
//! With two threads, each makes every hit, and the figure is the time that one thread takes for
//! one of its own. Each figure is the median of rounds in which the contenders take turns, with the
//! middle half as its spread.

mod support;

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

use crossbeam_utils::CachePadded;
use crossbeam_utils::sync::ShardedLock;
use device_arena::{CpuDevice, DType, Pool, Shape, ShapeCache};
use support::{Spread, on_threads, seconds};

const HITS: usize = 200_000;
const ROUNDS: usize = 41;

/// Padded as the cache's entries are, so that no two reference counts share a line.
type Map = foldhash::HashMap<Vec<i64>, Arc<CachePadded<Shape>>>;

fn shape(n: usize) -> Shape {
    Shape::new(DType::F32, &[8, 12, n + 1, 64]).unwrap()
}

fn main() {
    let columns = ["ShapeCache", "RwLock", "ShardedLock", "… counting hits"];
    println!(
        "{:<30}{}",
        "ns for one thread's hit",
        columns.map(|name| format!("{name:>22}")).concat()
    );
    for (threads, count) in [(1, 1), (1, 64), (2, 1), (2, 64)] {
        hits(threads, count);
    }
    println!("\nns for a miss, at a bound of 1");
    for in_use in [1000, 10_000, 100_000] {
        let shapes: Vec<_> = (0..in_use).map(shape).collect();
        let round = |_| {
            let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
            let (cache, mut kept) = (ShapeCache::builder(&pool).bound(1).build(), Vec::new());
            seconds(|| kept.extend(shapes.iter().map(|shape| cache.intern(shape).unwrap())))
        };
        println!(
            "{:<30}{}",
            format!("{in_use} shapes kept in use"),
            cell((0..9).map(round).collect(), in_use)
        );
    }
}

fn hits(threads: usize, count: usize) {
    let shapes: Vec<_> = (0..count).map(shape).collect();
    let entry = |shape: &Shape| (shape.descriptor().to_vec(), Arc::new(shape.clone().into()));
    let map = || shapes.iter().map(entry).collect::<Map>();
    let cache = ShapeCache::new(CpuDevice::new().unwrap()).unwrap();
    let (plain, sharded) = (RwLock::new(map()), ShardedLock::new(map()));
    // The cache counts its hits. Under a shared lock, the cheapest count is an atomic for each thread.
    let counts = [const { CachePadded::new(AtomicU64::new(0)) }; 2];

    let keys =
        |thread: usize| shapes.iter().cycle().skip(thread * count / 2).take(HITS).map(black_box);
    let from_sharded = |shape: &Shape| sharded.read().unwrap()[shape.descriptor()].clone();
    let contenders: [&(dyn Fn(usize) + Sync); 4] = [
        &|thread| keys(thread).for_each(|shape| _ = black_box(cache.intern(shape).unwrap())),
        &|thread| {
            keys(thread)
                .for_each(|shape| _ = black_box(plain.read().unwrap()[shape.descriptor()].clone()))
        },
        &|thread| keys(thread).for_each(|shape| _ = black_box(from_sharded(shape))),
        &|thread| {
            for shape in keys(thread) {
                counts[thread].fetch_add(1, Relaxed);
                black_box(from_sharded(shape));
            }
        },
    ];
    let mut times = [const { Vec::new() }; 4];
    for _ in 0..ROUNDS {
        for (times, contender) in times.iter_mut().zip(contenders) {
            times.push(seconds(|| on_threads(threads, contender)));
        }
    }
    let name = format!("{threads} thread(s), {count} shape(s)");
    println!("{name:<30}{}", times.map(|times| cell(times, HITS)).concat());
}

/// The median nanoseconds for each of `count` calls, and the spread.
fn cell(times: Vec<f64>, count: usize) -> String {
    format!("{:>22.0}", Spread::of(times).times(1e9 / count as f64))
}
