//! The time to allocate and free, on real traces.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::sync::Barrier;
use std::sync::mpsc::sync_channel;

use parking_lot::Mutex;

use crate::peers::{Offset, Peer, Ranges, Rlsf};
use crate::support::{Spread, Table, Workload, median, new_pool, on_threads, seconds};

/// Each timing covers about this many blocks.
const BLOCKS: usize = 40_000;
const ROUNDS: usize = 15;
/// A general allocator is at its best with small sizes and an alignment that costs it no padding.
const SMALL: (usize, usize) = (8 << 10, 16);

/// Gives the seconds that it took, from when every thread was ready.
type Contender<'a> = Box<dyn Fn(&Barrier) -> f64 + Sync + 'a>;

pub fn one_thread(workloads: &[Workload]) {
    let columns = ["pool", "pool.empty", "offset", "range", "rlsf"];
    compare("ns to allocate and free", &columns, workloads, |work| {
        let all = [
            pooled(work),
            tensors(work),
            locked::<Offset>(work),
            locked::<Ranges>(work),
            locked::<Rlsf>(work),
        ];
        all.map(|contender| (1, contender)).into()
    });
}

/// The figures are wall time over the blocks of all threads, so half means twice the work.
pub fn two_threads(workloads: &[Workload]) {
    let columns = ["pool 1", "pool 2", "by address 1", "by address 2", "range 1", "range 2"];
    compare("wall ns for each block, by threads", &columns, workloads, |work| {
        let range = || locked::<Ranges>(work);
        let kinds: [&dyn Fn() -> _; 3] = [&|| pooled(work), &|| by_address(work), &range];
        kinds.iter().flat_map(|kind| [(1, kind()), (2, kind())]).collect()
    });

    let shrink = |work: &Workload| Workload {
        name: work.name.clone(),
        trace: work.trace.clone(),
        steps: work.steps.clone(),
        sizes: work.sizes.iter().map(|size| size.isqrt().clamp(1, SMALL.0)).collect(),
    };
    let small: Vec<_> = workloads.iter().map(shrink).collect();
    let columns = ["pool 1", "pool 2", "mimalloc 1", "mimalloc 2", "pool, handed", "mi., handed"];
    compare("the same with small sizes", &columns, &small, |work| {
        let (pool, mimalloc) = (new_pool(), || heap(work, mimalloc::MiMalloc, SMALL.1));
        let (alloc, free) = raw(&mimalloc::MiMalloc, SMALL.1);
        vec![
            (1, pooled(work)),
            (2, pooled(work)),
            (1, mimalloc()),
            (2, mimalloc()),
            (1, handed(work, move |size| pool.alloc(size).unwrap(), drop)),
            (1, handed(work, alloc, free)),
        ]
    });
}

/// Runs each contender on its number of threads, in turns. The last line is the spread of the
/// rounds' geometric means.
fn compare<'a>(
    title: &str,
    columns: &[&str],
    workloads: &'a [Workload],
    contenders: impl Fn(&'a Workload) -> Vec<(usize, Contender<'a>)>,
) {
    let mut table = Table::new(title, columns, 1);
    let mut means = vec![vec![1.0; columns.len()]; ROUNDS];
    for work in workloads {
        let (contenders, mut times) = (contenders(work), vec![Vec::new(); columns.len()]);
        for round in &mut means {
            for (at, (threads, run)) in contenders.iter().enumerate() {
                let (ready, slowest) = (Barrier::new(*threads), Mutex::new(0f64));
                on_threads(*threads, |_| {
                    let took = run(&ready);
                    let mut slowest = slowest.lock();
                    *slowest = slowest.max(took);
                });
                let each =
                    *slowest.lock() * 1e9 / (threads * passes(work) * work.sizes.len()) as f64;
                round[at] *= each.powf(1.0 / workloads.len() as f64);
                times[at].push(each);
            }
        }
        table.row(&work.name, times.into_iter().map(median).collect());
    }
    table.mean();
    let spread = |at: usize| Spread::of(means.iter().map(|round| round[at]).collect());
    let spreads = (0..columns.len()).map(|at| format!("{:>13}", spread(at).range(1)));
    println!("{:<38}{}", "middle half of the rounds", spreads.collect::<String>());
}

fn passes(work: &Workload) -> usize {
    BLOCKS.div_ceil(work.sizes.len())
}

/// The first pass is not timed: it faults in the table of live blocks, whose size is the handle's.
#[inline(always)]
fn run<B>(ready: &Barrier, work: &Workload, alloc: impl Fn(usize) -> B, free: impl Fn(B)) -> f64 {
    let mut live = work.slots();
    let mut replay =
        |passes| (0..passes).for_each(|_| work.replay(black_box(&mut live), &alloc, &free));
    replay(1);
    ready.wait();
    seconds(|| replay(passes(work)))
}

fn pooled(work: &Workload) -> Contender<'_> {
    let pool = new_pool();
    Box::new(move |ready| run(ready, work, |size| pool.alloc(size).unwrap(), drop))
}

/// The path of C, Python and ONNX Runtime, which free by address.
fn by_address(work: &Workload) -> Contender<'_> {
    let pool = new_pool();
    Box::new(move |ready| {
        let alloc = |size: usize| pool.block_into_raw(pool.alloc(size.max(1)).unwrap()).unwrap();
        // SAFETY: nothing uses the pointers.
        run(ready, work, alloc, |pointer| drop(unsafe { pool.block_from_raw(pointer) }.unwrap()))
    })
}

/// A peer behind a `parking_lot` mutex. Its handles free nothing by themselves.
fn locked<'a, P: Peer + 'a>(work: &'a Workload) -> Contender<'a> {
    let peer = Mutex::new(P::new());
    Box::new(move |ready| {
        run(ready, work, |size| peer.lock().alloc(size).0, |handle| peer.lock().free(handle))
    })
}

fn tensors(work: &Workload) -> Contender<'_> {
    let pool = new_pool();
    let alloc = move |size: usize| pool.empty::<f32>(&[1, size.div_ceil(4)]).unwrap();
    Box::new(move |ready| run(ready, work, &alloc, drop))
}

/// An address and a size.
type Raw = (usize, usize);

/// How to allocate and free with a general allocator.
fn raw(
    heap: &(impl GlobalAlloc + Sync),
    alignment: usize,
) -> (impl Fn(usize) -> Raw + Sync, impl Fn(Raw) + Sync) {
    let layout = move |size: usize| Layout::from_size_align(size.max(1), alignment).unwrap();
    // SAFETY: no size is 0, and each block is freed once, with its layout.
    unsafe {
        (
            move |size| (heap.alloc(layout(size)) as usize, size),
            move |(address, size)| heap.dealloc(address as *mut u8, layout(size)),
        )
    }
}

fn heap<'a>(work: &'a Workload, heap: impl GlobalAlloc + Sync + 'a, align: usize) -> Contender<'a> {
    Box::new(move |ready| {
        let (alloc, free) = raw(&heap, align);
        run(ready, work, alloc, free)
    })
}

/// One thread allocates the trace's sizes, and hands them in batches to another that frees them.
fn handed<'a, B: Send>(
    work: &'a Workload,
    alloc: impl Fn(usize) -> B + Sync + 'a,
    free: impl Fn(B) + Sync + 'a,
) -> Contender<'a> {
    Box::new(move |_| {
        let (sender, receiver) = sync_channel::<Vec<B>>(4);
        seconds(|| {
            std::thread::scope(|threads| {
                threads.spawn(|| receiver.into_iter().flatten().for_each(&free));
                for sizes in (0..passes(work)).flat_map(|_| work.sizes.chunks(256)) {
                    sender.send(sizes.iter().map(|&size| alloc(size)).collect()).unwrap();
                }
                drop(sender);
            })
        })
    })
}
