//! Instruction counts under callgrind. Each loop runs `N` times: subtract `only_the_loop`, and
//! divide.

// The macros make public items without docs.
#![allow(missing_docs)]

use std::hint::black_box;

use device_arena::{
    Arena, CpuDevice, DType, Lifetime, PlannedArena, Planner, Pool, Shape, ShapeCache, Trace,
};
use iai_callgrind::{library_benchmark, library_benchmark_group, main};

const N: usize = 10_000;

/// Hides each size from the compiler, and uses each result.
#[inline(always)]
fn repeat(mut work: impl FnMut(usize) -> usize) {
    for _ in 0..black_box(N) {
        black_box(work(black_box(1000)));
    }
}

/// Leaked, so that no count includes a drop.
fn arena(live_blocks: usize) -> &'static mut Arena {
    let mut arena = Arena::new(CpuDevice::new().unwrap());
    arena.alloc(1 << 30).unwrap();
    arena.reset();
    (0..live_blocks).for_each(|_| _ = arena.alloc(1).unwrap());
    Box::leak(Box::new(arena))
}

fn pool(live_blocks: usize) -> &'static Pool {
    let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
    // Every other block, at random, is freed: that leaves a hole for every two that stay.
    let mut random = fastrand::Rng::with_seed(0);
    let alloc = |_| pool.alloc(random.usize(1..16_384)).unwrap();
    let mut blocks: Vec<_> = (0..2 * live_blocks + 2).map(alloc).collect();
    random.shuffle(&mut blocks);
    blocks.truncate(live_blocks);
    std::mem::forget(blocks);
    Box::leak(Box::new(pool))
}

fn pool_that_used_diagnostics() -> &'static Pool {
    let pool = pool(10);
    pool.start_recording();
    std::mem::forget(pool.request().label("weights").alloc(256).unwrap());
    pool.finish_recording().unwrap();
    pool
}

fn recording_pool() -> &'static Pool {
    let pool = pool(10);
    pool.start_recording();
    pool
}

fn cache(tracking: bool) -> (&'static ShapeCache, Shape) {
    let cache = ShapeCache::builder(pool(0)).tracking(tracking).build();
    let shape = Shape::new(DType::F32, &[8, 12, 128, 64]).unwrap();
    cache.intern(&shape).unwrap();
    (Box::leak(Box::new(cache)), shape)
}

fn planned() -> &'static PlannedArena {
    let trace = Trace::new((0..N as u64).map(|at| Lifetime::new(at.to_string(), at..at + 1, 1000)));
    let plan = Planner::new().plan(&trace.unwrap()).unwrap();
    Box::leak(Box::new(PlannedArena::new(CpuDevice::new().unwrap(), &plan).unwrap()))
}

#[library_benchmark]
fn only_the_loop() {
    repeat(|len| len);
}

#[library_benchmark]
#[bench::warm(arena(0))]
fn arena_alloc(arena: &Arena) {
    repeat(|len| arena.alloc(len).unwrap().offset());
}

#[library_benchmark]
#[bench::rank_3(arena(0))]
fn arena_tensor(arena: &Arena) {
    repeat(|len| black_box(&arena.empty::<f32>(&[2, len, 4]).unwrap()).len());
}

#[library_benchmark]
#[bench::empty(arena(0))]
fn arena_scope(arena: &Arena) {
    repeat(|len| arena.scope(|scope| Ok(black_box(scope).used_bytes() + len)).unwrap());
}

// Once, not `N` times.
#[library_benchmark]
#[bench::one_block(arena(1))]
#[bench::a_million_blocks(arena(1_000_000))]
fn arena_reset(arena: &mut Arena) {
    black_box(arena).reset();
}

#[library_benchmark]
#[bench::ten_live(pool(10))]
#[bench::a_thousand_live(pool(1000))]
#[bench::a_hundred_thousand_live(pool(100_000))]
#[bench::diagnostics_off_again(pool_that_used_diagnostics())]
#[bench::recording(recording_pool())]
fn pool_alloc_and_free(pool: &Pool) {
    repeat(|len| pool.alloc(len).unwrap().offset());
}

// Eight blocks, of which each step replaces one with a block of another size.
#[library_benchmark]
#[bench::a_hundred_thousand_live(pool(100_000))]
fn pool_replace(pool: &Pool) {
    let (mut blocks, mut step) = ([const { None }; 8], 0usize);
    repeat(|_| {
        step += 1;
        black_box(&mut blocks)[step * 5 % 8] = Some(pool.alloc(step * 7919 % 16_384 + 1).unwrap());
        step
    });
}

#[library_benchmark]
#[bench::rank_3(pool(1000))]
fn pool_tensor(pool: &Pool) {
    repeat(|len| black_box(&pool.empty::<f32>(&[1, len / 8, 2]).unwrap()).len());
}

#[library_benchmark]
#[bench::tracking_off(cache(false))]
#[bench::tracking_on(cache(true))]
fn cache_hit((cache, shape): (&ShapeCache, Shape)) {
    repeat(|_| cache.intern(black_box(&shape)).unwrap().shape().len());
}

#[library_benchmark]
#[bench::chain(planned())]
fn planned_alloc_and_release(arena: &PlannedArena) {
    repeat(|len| arena.alloc(len).unwrap().offset());
}

library_benchmark_group!(
    name = all;
    benchmarks = only_the_loop, arena_alloc, arena_tensor, arena_scope, arena_reset,
        pool_alloc_and_free, pool_replace, pool_tensor, cache_hit, planned_alloc_and_release
);
main!(library_benchmark_groups = all);
