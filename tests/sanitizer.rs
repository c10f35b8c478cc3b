//! AddressSanitizer catches stray accesses to blocks as it would to `malloc`'s.
//!
//! Built only under it: `RUSTFLAGS=-Zsanitizer=address cargo +nightly test --target …`.

#![cfg(asan)]

use std::process::Command;

use device_arena::{
    Arena, CpuDevice, KvCache, Lifetime, PlannedArena, Planner, Pool, Trace, WrappedDevice,
};

/// Runs `stray` in a process of its own, which the sanitizer must stop.
fn caught(stray: fn()) {
    if std::env::var_os("DEVICE_ARENA_TEST_ALONE").is_some() {
        return stray();
    }
    let mut test = Command::new(std::env::current_exe().unwrap());
    test.args(["--exact", std::thread::current().name().unwrap()])
        .env("DEVICE_ARENA_TEST_ALONE", "1");
    let report = String::from_utf8(test.output().unwrap().stderr).unwrap();
    assert!(report.contains("use-after-poison") && report.contains("sanitizer::poke"), "{report}");
}

/// A kernel with a bug.
#[inline(never)]
fn poke(start: device_arena::Data, offset: usize) {
    // SAFETY: the byte is mapped, though it is not the block's.
    unsafe { start.host().unwrap().add(offset).write_volatile(1) };
}

fn cpu() -> CpuDevice {
    CpuDevice::new().unwrap()
}

#[test]
fn an_overrun_from_one_arena_tensor_toward_the_next() {
    caught(|| {
        let arena = Arena::new(cpu());
        let (first, _next) =
            (arena.zeros::<f32>(&[64]).unwrap(), arena.zeros::<f32>(&[64]).unwrap());
        poke(first.data(), 256);
    });
}

#[test]
fn an_overrun_from_one_pool_tensor_toward_the_next() {
    caught(|| {
        let pool = Pool::new(cpu()).unwrap();
        let (first, _next) = (pool.zeros::<f32>(&[64]).unwrap(), pool.zeros::<f32>(&[64]).unwrap());
        poke(first.data(), 256);
    });
}

#[test]
fn an_overrun_into_padding_in_a_wrapped_buffer() {
    caught(|| {
        poke(Arena::new(WrappedDevice::from_vec(vec![0; 1024])).alloc(100).unwrap().data(), 100)
    });
}

#[test]
fn a_use_after_reset() {
    caught(|| {
        let mut arena = Arena::new(cpu());
        let data = arena.alloc(100).unwrap().data();
        arena.reset();
        poke(data, 0);
    });
}

#[test]
fn a_use_after_a_scope() {
    caught(|| {
        let arena = Arena::new(cpu());
        poke(arena.scope(|scope| Ok(scope.alloc(100)?.data())).unwrap(), 0);
    });
}

#[test]
fn a_use_after_free() {
    caught(|| {
        let pool = Pool::new(cpu()).unwrap();
        let data = pool.alloc(100).unwrap().data();
        poke(data, 0);
    });
}

#[test]
fn a_use_of_a_released_planned_block() {
    caught(|| {
        let plan = Planner::new().plan(&Trace::new([Lifetime::new("a", 0..1, 100)]).unwrap());
        let arena = PlannedArena::new(cpu(), &plan.unwrap()).unwrap();
        let data = arena.alloc(100).unwrap().data();
        poke(data, 0);
    });
}

#[test]
fn addresses_between_blocks_cost_the_sanitizer_no_memory() {
    let pool = Pool::new(CpuDevice::builder().capacity(16 << 30).build().unwrap()).unwrap();
    let vast = [(); 2].map(|()| pool.growable(4 << 30).unwrap());
    let cache = KvCache::builder(&pool, 3, 1000).build().unwrap();
    cache.lookup(&[]).grow(40).unwrap();
    drop((vast, cache, pool));

    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let kib: usize = peak.trim_end_matches("kB").trim().parse().unwrap();
    assert!(kib < 256 << 10, "{peak}");
}

#[test]
fn a_dropped_pool_leaves_no_poison() {
    let mut buffer = vec![0u8; 40 << 20];
    let start = std::ptr::NonNull::new(buffer.as_mut_ptr()).unwrap();
    // SAFETY: the buffer outlives the pool, and is not used until that is dropped.
    let pool = Pool::new(unsafe { WrappedDevice::from_raw(start, buffer.len()) }).unwrap();
    drop([10 << 20, 25 << 20, 100].map(|len| pool.alloc(len).unwrap()));
    drop(pool);
    std::hint::black_box(&mut buffer).fill(1);
    assert!(buffer.iter().all(|&byte| byte == 1));
}

#[test]
fn a_free_during_a_sleep_poisons_no_page_that_is_being_copied() {
    let (pool, host) = (Pool::new(cpu()).unwrap(), Pool::new(cpu()).unwrap());
    for _ in 0..100 {
        let mut kept = pool.alloc(100).unwrap();
        kept.as_mut_slice().unwrap().fill(7);
        let blocks: Vec<_> = (0..200).map(|_| pool.alloc(10_000).unwrap()).collect();
        std::thread::scope(|threads| {
            threads.spawn(|| drop(blocks));
            // SAFETY: no block is used until the pool wakes.
            unsafe { pool.sleep(&host) }.unwrap();
        });
        pool.wake().unwrap();
        assert_eq!(kept.as_slice().unwrap(), [7; 100]);
    }
}
