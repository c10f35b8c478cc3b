//! The arena's wall time beside bumpalo and the system allocator, all at alignment 256.

mod support;

use std::alloc::{self, Layout};
use std::hint::black_box;

use device_arena::{Arena, CpuDevice};
use support::{Spread, Table, race, seconds};

const REQUESTS: usize = 200;

fn layout(size: usize) -> Layout {
    Layout::from_size_align(size, 256).unwrap()
}

fn main() {
    let mut random = fastrand::Rng::with_seed(0);
    let sizes: Vec<_> = (0..1000).map(|_| random.usize(1..65_536)).collect();
    // Made beforehand, so that the peers are not charged for checking them.
    let layouts: Vec<_> = sizes.iter().map(|&size| layout(size)).collect();
    let new_arena = || Arena::new(CpuDevice::new().unwrap());
    let (mut arena, mut tensors, mut bump) = (new_arena(), new_arena(), bumpalo::Bump::new());
    let mut pointers = Vec::new();

    let mut contenders: [Box<dyn FnMut()>; 4] = [
        Box::new(|| {
            for _ in 0..REQUESTS {
                let request = black_box(&mut arena);
                sizes.iter().for_each(|&size| _ = black_box(request.alloc(size).unwrap().offset()));
                request.reset();
            }
        }),
        Box::new(|| {
            for _ in 0..REQUESTS {
                let request = black_box(&mut bump);
                layouts.iter().for_each(|layout| {
                    _ = black_box(request.alloc_layout(aligned_statically(layout)))
                });
                request.reset();
            }
        }),
        Box::new(|| {
            for _ in 0..REQUESTS {
                // SAFETY: no size is 0, and each block is freed with its layout.
                unsafe {
                    pointers.extend(layouts.iter().map(|&layout| black_box(alloc::alloc(layout))));
                    pointers
                        .drain(..)
                        .zip(&layouts)
                        .for_each(|(pointer, &layout)| alloc::dealloc(pointer, layout));
                }
            }
        }),
        Box::new(|| {
            for _ in 0..REQUESTS {
                let request = black_box(&mut tensors);
                sizes.iter().for_each(|&size| {
                    _ = black_box(&request.empty::<f32>(&[2, 4, size / 32]).unwrap())
                });
                request.reset();
            }
        }),
    ];
    let mut table = Table::new("nanoseconds", &["arena", "bumpalo", "system", "tensor"], 2);
    let each = |seconds: &Spread| seconds.times(1e9 / (REQUESTS * sizes.len()) as f64);
    table.spreads(
        "a block, in requests of 1000",
        race(31, &mut contenders).iter().map(each).collect(),
    );
    first_touch();
}

/// Lets bumpalo's code be specialised for the alignment, as in a program that always asks for 256.
#[inline(always)]
fn aligned_statically(layout: &Layout) -> Layout {
    // SAFETY: the same size and alignment as a valid layout.
    unsafe { Layout::from_size_align_unchecked(layout.size(), 256) }
}

fn first_touch() {
    const GIB: usize = 1 << 30;
    const STEP: usize = 4 << 20;
    let touch = |start: *mut u8, len: usize| {
        // SAFETY: both callers pass a live block.
        (0..len).step_by(4096).for_each(|at| unsafe { start.add(at).write_volatile(1) });
    };
    let grow = |_| {
        let arena = Arena::new(CpuDevice::new().unwrap());
        let block = || arena.alloc(STEP).unwrap().into_slice().unwrap().as_mut_ptr();
        seconds(|| (0..GIB / STEP).for_each(|_| touch(block(), STEP)))
    };
    let allocate = |_| {
        let mut start = std::ptr::null_mut();
        let took = seconds(|| {
            // SAFETY: the size is not 0.
            start = unsafe { alloc::alloc(layout(GIB)) };
            assert!(!start.is_null());
            touch(start, GIB);
        });
        // SAFETY: allocated above with this layout.
        unsafe { alloc::dealloc(start, layout(GIB)) };
        took
    };
    // What a program does that knows of huge pages, and the size in advance.
    let map = |_| {
        let map = memmap2::MmapOptions::new().len(GIB).map_anon().unwrap();
        let map = memmap2::MmapRaw::from(map);
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).unwrap();
        seconds(|| touch(map.as_mut_ptr(), GIB))
    };
    // Each contender's five runs follow one another. A virtual machine may hand pages that stay
    // free for a second or two to its host, and the time would then be that of getting them back.
    let runs: [&dyn Fn(u8) -> f64; 3] = [&grow, &allocate, &map];
    let times = runs.map(|run| Spread::of((0..5).map(run).collect()).times(1e3));
    Table::new("milliseconds", &["arena", "std::alloc", "huge mmap"], 0)
        .spreads("growing to 1 GiB and touching it", times.into());
}
