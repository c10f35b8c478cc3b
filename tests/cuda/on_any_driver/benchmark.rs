//! Figures beside the driver's own allocators. They are printed, and mean something only on a GPU.

use std::hint::black_box;
use std::time::Instant;

use cudarc::driver::result::{free_async, free_sync, malloc_async, malloc_sync};
use device_arena::{Arena, CpuDevice, CudaDevice, Device, Pool};

use crate::conformance::MIB;
use crate::driver;

/// The blocks of one request.
const SIZES: [usize; 8] = [1 << 10, 3 << 20, 64 << 10, 512, 768 << 10, 12 << 20, 4096, 1 << 20];

/// The median of nine timings of `rounds` requests, in nanoseconds for each block.
pub fn nanoseconds_per_block(rounds: usize, mut request: impl FnMut(&[usize])) -> f64 {
    let mut timings = [(); 9].map(|()| {
        let start = Instant::now();
        (0..rounds).for_each(|_| request(black_box(&SIZES)));
        start.elapsed().as_secs_f64() * 1e9 / (rounds * SIZES.len()) as f64
    });
    timings.sort_by(f64::total_cmp);
    timings[4]
}

#[test]
#[ignore = "needs a GPU for its figures"]
fn allocation_beside_the_driver() {
    let _driver = driver();
    let mut arena = Arena::new(CudaDevice::new(0).unwrap());
    let stream = arena.device().cuda_stream().clone();
    let ours = nanoseconds_per_block(100_000, |sizes| {
        for &len in sizes {
            black_box(arena.alloc(len).unwrap());
        }
        arena.reset();
    });

    stream.context().bind_to_thread().unwrap();
    let (raw, mut live) = (stream.cu_stream(), Vec::new());
    // SAFETY: each allocation is freed once, and never used.
    let ordered = nanoseconds_per_block(100, |sizes| unsafe {
        live.extend(sizes.iter().map(|&len| malloc_async(raw, len).unwrap()));
        live.drain(..).for_each(|address| free_async(address, raw).unwrap());
    });
    stream.synchronize().unwrap();
    // SAFETY: as above.
    let plain = nanoseconds_per_block(20, |sizes| unsafe {
        live.extend(sizes.iter().map(|&len| malloc_sync(len).unwrap()));
        live.drain(..).for_each(|address| free_sync(address).unwrap());
    });

    println!("\nallocate and free, on {}:", stream.context().name().unwrap());
    for (name, time) in [("arena", ours), ("cuMemAllocAsync", ordered), ("cuMemAlloc", plain)] {
        println!("  {name:<16} {time:>12.1} ns {:>10.0} x", time / ours);
    }
    println!("  target: cuMemAllocAsync at 100 x or more");
}

#[test]
#[ignore = "needs an optimised build for its figures"]
fn a_block_on_a_stream_beside_one_on_the_host() {
    let _driver = driver();
    let pools = [Pool::new(CpuDevice::new().unwrap()), Pool::new(CudaDevice::new(0).unwrap())];
    let (pools, mut live, mut seed) = (pools.map(Result::unwrap), Vec::new(), 0);
    println!("\nallocate and free, in ns: host, stream, ratio");
    for (name, jitter) in [("the same sizes again", 0), ("new sizes each time", 256)] {
        for _round in 0..3 {
            let [host, stream] = pools.each_ref().map(|pool| {
                nanoseconds_per_block(2000, |sizes| {
                    seed = (seed + 1) % 16;
                    live.extend(sizes.iter().map(|len| pool.alloc(len + seed * jitter).unwrap()));
                    live.clear();
                })
            });
            println!("  {name:<24} {host:>8.1} {stream:>8.1} {:>6.2}", stream / host);
        }
    }
}

#[test]
#[ignore = "needs a GPU for its figures"]
fn growth_and_trim() {
    let _driver = driver();
    let mut device = CudaDevice::new(0).unwrap();
    let context = device.context().clone();
    let free = || context.mem_get_info().unwrap().0;
    let before = free();
    println!("\ngrowth, on {}:", context.name().unwrap());
    for size in [64 * MIB, 256 * MIB, 1024 * MIB, 0] {
        let start = Instant::now();
        if size > 0 { device.reserve(size) } else { device.trim(0) }.unwrap();
        let (time, taken) = (start.elapsed(), before.saturating_sub(free()));
        println!(
            "  to {:>4} MiB in {time:>10.2?}: {:>4} MiB of the GPU taken",
            size / MIB,
            taken / MIB
        );
    }
    println!("  target: no more taken than the new size");
}
