//! Pages that move at the limit, and what the size of a page's handle costs.

use std::time::{Duration, Instant};

use device_arena::{CudaDevice, Device, Pool};

use crate::conformance::{MIB, contents};
use crate::support::kernels::Kernels;
use crate::{driver, second_stream};

#[test]
fn blocks_on_two_streams_keep_their_bytes_while_pages_move_under_queued_work() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    let kernels = Kernels::load(device.context());
    let streams = [second_stream(&device), second_stream(&device)];
    let pool = Pool::builder(device).limit(24 * MIB).build().unwrap();
    let (mut random, mut live) = (fastrand::Rng::with_seed(30), Vec::new());
    for mark in 1..=40 {
        let (len, stream) = (random.usize(1..=4) * 2 * MIB, &streams[random.usize(..2)]);
        while pool.available() < len {
            live.swap_remove(random.usize(..live.len()));
        }
        let mut block = pool.request().stream(stream).alloc(len).unwrap();
        kernels.fill(stream.as_cuda().unwrap(), &mut block, mark);
        live.push((mark, block));
    }
    pool.device().synchronize().unwrap();
    for (mark, block) in &live {
        assert!(contents(block.view()) == vec![*mark; block.len()]);
    }
}

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// 32 GiB, or half of what is free on a smaller GPU.
fn much(device: &CudaDevice) -> usize {
    let (free, _) = device.context().mem_get_info().unwrap();
    (free / 2 / (64 * MIB) * (64 * MIB)).min(32 << 30)
}

#[test]
#[ignore = "needs a GPU for its figures"]
fn growth_in_small_handles_beside_large_ones() {
    let _driver = driver();
    let mut device = CudaDevice::new(0).unwrap();
    let len = much(&device);
    println!("\ngrowing by {} MiB, on {}:", len / MIB, device.context().name().unwrap());
    let small = [time(|| device.commit(0..len).unwrap()), time(|| device.trim(0).unwrap())];
    let large = [time(|| device.reserve(len).unwrap()), time(|| device.trim(0).unwrap())];
    for (name, [grow, trim]) in [("2 MiB handles", small), ("64 MiB handles", large)] {
        println!("  {name:<16} {grow:>10.2?}, and {trim:>10.2?} to return them");
    }
}

#[test]
#[ignore = "needs a GPU for its figures"]
fn a_move_beside_returning_pages_and_taking_new_ones() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    println!("\npages at another address, on {}:", device.context().name().unwrap());
    for len in [2 * MIB, 32 * MIB, much(&device).min(512 * MIB)] {
        let [a, b, c] = [0, 1, 2].map(|at| at * len..(at + 1) * len);
        let one = std::slice::from_ref;
        device.commit(a.clone()).unwrap();
        // SAFETY: no work is queued.
        let (moved, back, traded) = unsafe {
            let moved = time(|| assert!(device.move_pages(one(&a), one(&b)).unwrap()));
            let back = time(|| assert!(device.move_pages(one(&b), one(&a)).unwrap()));
            let traded =
                time(|| device.release(a).and_then(|()| device.commit(c.clone())).unwrap());
            device.release(c).unwrap();
            (moved, back, traded)
        };
        println!(
            "  {:>4} MiB: moved {moved:>10.2?}, moved back {back:>10.2?}, returned and taken {traded:>10.2?}",
            len / MIB
        );
    }
}
