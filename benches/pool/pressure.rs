//! The pool when it is large, fragmented, at its limit, or beside slow calls.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use device_arena::{CpuDevice, Pool};

use crate::support::{MIB, Spread, Table, new_pool, race, seconds};

const BLOCKS: usize = 40_000;

/// Replaces blocks at random among those that are live, with free ranges between them.
pub fn among_live_blocks() {
    let mut table = Table::new("ns to free and allocate, among", &["ten in use", "all in use"], 1);
    for count in [10, 1000, 1_000_000] {
        let (pool, mut random) = (new_pool(), fastrand::Rng::with_seed(0));
        let alloc = |random: &mut fastrand::Rng| pool.alloc(random.usize(1..16_384)).unwrap();
        let mut live: Vec<_> = (0..2 * count).map(|_| alloc(&mut random)).collect();
        random.shuffle(&mut live);
        live.truncate(count);
        let time = |in_use: usize| {
            let churn =
                || (0..BLOCKS).for_each(|_| live[random.usize(..in_use)] = alloc(&mut random));
            race(7, &mut [Box::new(churn)])[0].times(1e9 / BLOCKS as f64)
        };
        table.spreads(&format!("{count} live blocks"), [10, count].map(time).into());
    }
}

/// A pool at its limit, with `count` holes of `len` bytes between blocks that stay live.
fn with_holes(count: usize, len: usize) -> Pool {
    let pool = new_pool();
    let pair = |_| (pool.alloc(len).unwrap(), std::mem::forget(pool.alloc(256).unwrap()));
    let holes: Vec<_> = (0..count).map(pair).collect();
    pool.trim().and_then(|()| pool.set_limit(pool.stats().held_bytes())).unwrap();
    drop(holes);
    pool
}

pub fn at_the_limit() {
    const REQUESTS: usize = 200;
    let each = |request: &mut dyn FnMut()| {
        let round = |_| seconds(|| (0..REQUESTS).for_each(|_| request())) * 1e6 / REQUESTS as f64;
        Spread::of((0..5).map(round).collect())
    };
    println!("\n{:<22}{:>26}{:>26}{:>26}", "µs at the limit, among", "served", "refused", "resize");
    for count in [10_000, 100_000, 1_000_000] {
        let pool = with_holes(count, 16 << 10);
        let served = each(&mut || std::mem::forget(pool.alloc(32 << 10).unwrap()));
        // These holes are longer than a page, and few have a whole one.
        let pool = with_holes(count, 4096 + 256);
        let refused = each(&mut || drop(pool.alloc(pool.limit().unwrap() / 2).unwrap_err()));

        let pool = new_pool();
        let mut blocks: Vec<_> = (0..count / 25).map(|_| pool.growable(MIB).unwrap()).collect();
        blocks.iter_mut().for_each(|block| block.resize(8192).unwrap());
        pool.set_limit(pool.stats().held_bytes()).unwrap();
        let (mut at, last) = (0, blocks.len() - 1);
        let resize = each(&mut || {
            let (to, from) = (at % last, at % last + 1);
            let lens = [blocks[from].len().saturating_sub(4096), blocks[to].len()];
            let moved = blocks[from].len() - lens[0];
            blocks[from].resize(lens[0]).and_then(|()| blocks[to].resize(lens[1] + moved)).unwrap();
            at += 1;
        });
        println!("{:<22}{served:>26.2}{refused:>26.2}{resize:>26.2}", format!("{count} holes"));
    }
    println!("(`resize` moves a page between two of a 25th as many growable blocks.)");
}

pub fn beside_a_trim() {
    let device = CpuDevice::builder().prefault(true).build().unwrap();
    let pool = Pool::builder(device).limit(3 << 30).build().unwrap();
    let worst = |work: &dyn Fn()| {
        let (done, mut worst) = (AtomicBool::new(false), 0f64);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                pool.alloc(2 << 30).map(drop).and_then(|()| pool.trim()).unwrap();
                done.store(true, Relaxed);
            });
            while !done.load(Relaxed) {
                worst = worst.max(seconds(work));
            }
        });
        worst * 1e3
    };
    // The control shows how long the machine itself keeps a thread waiting.
    let request = || drop(pool.alloc(4096).unwrap());
    let control = || (0..100).for_each(|step| _ = std::hint::black_box(step));
    let rounds: Vec<_> = (0..21).map(|_| [worst(&request), worst(&control)]).collect();
    println!("\nlongest ms in each of 21 prefaults and trims of 2 GiB, on another thread");
    for (at, name) in ["a small request", "a loop without the pool"].into_iter().enumerate() {
        let worsts: Vec<_> = rounds.iter().map(|round| round[at]).collect();
        let most = worsts.iter().copied().fold(0.0, f64::max);
        println!("{name:<26}{:.2}, {most:.2} at most", Spread::of(worsts));
    }
}
