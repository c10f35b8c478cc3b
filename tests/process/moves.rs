//! Pages that move at the limit keep every promise to the process.

use device_arena::{Pool, PoolBlock};

use crate::guest::{lock_all, mappings, small_device, total};
use crate::{MIB, alone};

const LIMIT: usize = 48 * MIB;

fn pool() -> Pool {
    Pool::builder(small_device()).limit(LIMIT).build().unwrap()
}

fn page_faults() -> i64 {
    // SAFETY: zeros are a valid record, and the call fills it.
    unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &mut usage), 0);
        usage.ru_minflt
    }
}

/// Replaces random blocks of up to `most` bytes in a full pool. Each starts as zeros and keeps its
/// mark. `check` is called now and then.
fn churn(pool: &Pool, most: usize, steps: usize, check: impl Fn()) {
    let mut random = fastrand::Rng::with_seed(most as u64);
    let mut live: Vec<(u8, PoolBlock)> = Vec::new();
    let has_only = |block: &PoolBlock, mark: u8| {
        block.as_slice().unwrap().iter().step_by(1021).all(|&byte| byte == mark)
    };
    for step in 0..steps {
        let (len, mark) = (random.usize(1..most), random.u8(1..));
        while pool.available() < len {
            let (mark, block) = live.swap_remove(random.usize(..live.len()));
            assert!(has_only(&block, mark), "step {step}");
        }
        let mut block = pool.request().zeroed(true).alloc(len).unwrap();
        assert!(has_only(&block, 0), "step {step}");
        block.as_mut_slice().unwrap().fill(mark);
        live.push((mark, block));
        if step % 20 == 0 {
            check();
        }
    }
}

#[test]
#[ignore = "needs Linux 5.7"]
fn a_page_that_has_moved_takes_no_fault() {
    alone("true", || {
        let pool = pool();
        let mut blocks: Vec<_> = (0..48).map(|_| crate::written(&pool, MIB)).collect();
        blocks.retain(|block| block.offset().is_multiple_of(2 * MIB));
        let (mut block, before) = (pool.alloc(3 * MIB / 2).unwrap(), page_faults());
        block.as_mut_slice().unwrap().fill(1);
        assert!(page_faults() - before < 16, "{} faults", page_faults() - before);
    });
}

#[test]
fn moves_keep_to_the_mappings_and_to_the_held_bytes() {
    alone("true", || {
        for (most, steps) in [(256 << 10, 2000), (9 * MIB, 200)] {
            let pool = pool();
            churn(&pool, most, steps, || {
                assert!(mappings(pool.device()).len() <= 256);
                assert!(total(pool.device(), "Rss:") <= pool.stats().held_bytes());
            });
            pool.trim().unwrap();
            assert_eq!((mappings(pool.device()).len(), total(pool.device(), "Rss:")), (1, 0));
        }
    });
}

#[test]
fn pages_that_the_user_has_advised_on_can_still_be_traded() {
    alone("true", || {
        let pool = pool();
        let mut block = crate::written(&pool, LIMIT);
        for part in block.as_mut_slice().unwrap().chunks_mut(MIB / 2).step_by(3) {
            // SAFETY: this advice changes no contents. It splits the mapping.
            unsafe { libc::madvise(part.as_mut_ptr().cast(), part.len(), libc::MADV_RANDOM) };
        }
        drop(block);
        churn(&pool, 9 * MIB, 60, || pool.check());
    });
}

#[test]
#[ignore = "needs the right to lock memory"]
fn locked_pages_stay_locked_at_the_limit() {
    alone("true", || {
        let pool = pool();
        churn(&pool, 9 * MIB, 40, || ());
        pool.trim().unwrap();
        lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE);
        churn(&pool, 9 * MIB, 60, || {
            assert!(mappings(pool.device()).iter().all(|(_, text)| text.contains(" lo")));
        });
    });
}
