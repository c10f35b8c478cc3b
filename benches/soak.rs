//! 100 million allocations and frees on four threads, with trims and a tight limit. Fails on
//! corruption, on a broken limit, or if bookkeeping creeps. Linux only.

mod support;

use device_arena::{CpuDevice, Pool, PoolBlock};
use parking_lot::Mutex;
use support::{MIB, on_threads, resident, seconds};

const LIMIT: usize = 8 * MIB;
const THREADS: usize = 4;
const ROUNDS: usize = 10;
/// Each is an allocation and a free.
const STEPS: usize = 100_000_000 / 2 / THREADS / ROUNDS;

fn main() {
    let pool = Pool::builder(CpuDevice::new().unwrap()).limit(LIMIT).build().unwrap();
    // Any thread frees any other's blocks.
    let slots: Vec<Mutex<Option<(u8, PoolBlock)>>> = (0..512).map(|_| Mutex::default()).collect();
    let mut settled = usize::MAX;
    for round in 0..ROUNDS {
        let took = seconds(|| {
            on_threads(THREADS, |thread| churn(&pool, &slots, (round * THREADS + thread) as u64))
        });
        slots.iter().for_each(|slot| *slot.lock() = None);
        pool.trim().unwrap();
        let (stats, now) = (pool.stats(), resident());
        println!(
            "round {round}: {took:.1} s, {} served, {} refused, resident {now}",
            stats.allocations(),
            stats.failures()
        );
        assert!(stats.held_peak() <= LIMIT && stats.held_bytes() == 0 && stats.live_blocks() == 0);
        settled = settled.min(now);
        assert!(now < settled + MIB / 2, "bookkeeping creeps");
    }
}

fn churn(pool: &Pool, slots: &[Mutex<Option<(u8, PoolBlock)>>], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for step in 0..STEPS {
        let (len, mark) = (random.usize(..160_000) >> random.u32(..12), random.u8(1..));
        let new = pool.alloc(len).ok().map(|mut block| {
            block.as_mut_slice().unwrap().fill(mark);
            (mark, block)
        });
        let old = std::mem::replace(&mut *slots[random.usize(..slots.len())].lock(), new);
        if let Some((mark, block)) = old {
            assert_eq!(
                block.as_slice().unwrap().iter().fold(0, |wrong, byte| wrong | byte ^ mark),
                0
            );
        }
        if step % 10_000 == 0 {
            pool.trim_to(random.usize(..LIMIT)).unwrap();
        }
    }
}
