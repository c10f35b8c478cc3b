//! The pool's placement and speed beside its peers, on real traces.

mod peers;
#[path = "../support/mod.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::hint::black_box;
use std::sync::{Arc, Barrier};

use device_arena::{CpuDevice, Pool};
use parking_lot::Mutex;
use peers::{BestFit, Offset, Peer, Ranges, Rlsf};
use support::{Table, Workload, median, on_threads, race, seconds, workloads};

/// Each timing covers about this many blocks.
const BLOCKS: usize = 40_000;

/// Gives the seconds that it took, from when every thread was ready.
type Contender<'a> = Box<dyn Fn(&Barrier) -> f64 + Sync + 'a>;

fn main() {
    let workloads = workloads();
    let mut table = Table::new(
        "high water / live peak",
        &["pool", "best fit", "offset-alloc", "range-alloc", "rlsf"],
        3,
    );
    for work in &workloads {
        let pool = new_pool();
        work.replay(&mut work.slots(), |size| pool.alloc(size).unwrap(), drop);
        let marks = [
            pool.stats().high_water(),
            high_water::<BestFit>(work),
            high_water::<Offset>(work),
            high_water::<Ranges>(work),
            high_water::<Rlsf>(work),
        ];
        table.row(&work.name, marks.map(|mark| mark as f64 / work.trace.live_peak() as f64).into());
    }
    table.mean();

    for threads in [1, 2] {
        let columns = [
            "pool",
            "offset+Arc",
            "range+Arc",
            "rlsf+Arc",
            "offset",
            "range",
            "rlsf",
            "mimalloc",
            "system",
        ];
        let mut table =
            Table::new(&format!("ns to allocate and free, {threads} thread(s)"), &columns, 1);
        for work in &workloads {
            let contenders = [
                pooled(work),
                owning::<Offset>(work),
                owning::<Ranges>(work),
                owning::<Rlsf>(work),
                locked::<Offset>(work),
                locked::<Ranges>(work),
                locked::<Rlsf>(work),
                heap(work, mimalloc::MiMalloc),
                heap(work, System),
            ];
            let mut times = contenders.each_ref().map(|_| Mutex::new(Vec::new()));
            for _round in 0..15 {
                for (run, times) in contenders.iter().zip(&times) {
                    let ready = Barrier::new(threads);
                    on_threads(threads, |_| {
                        let took = run(&ready);
                        times.lock().push(took);
                    });
                }
            }
            let blocks = (threads * passes(work) * work.sizes.len()) as f64;
            let each = |times: &mut Mutex<Vec<f64>>| median(times.get_mut().clone()) * 1e9 / blocks;
            table.row(&work.name, times.iter_mut().map(each).collect());
        }
        table.mean();
    }
    among_live_blocks();
}

fn new_pool() -> Pool {
    Pool::new(CpuDevice::new().unwrap()).unwrap()
}

fn high_water<P: Peer>(work: &Workload) -> usize {
    let (peer, mut mark) = (Mutex::new(P::new()), 0);
    let alloc = |size| {
        let (handle, offset) = peer.lock().alloc(size);
        mark = mark.max(offset + size);
        handle
    };
    work.replay(&mut work.slots(), alloc, |handle| peer.lock().free(handle));
    mark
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

/// A peer behind the pool's lock.
fn locked<'a, P: Peer + 'a>(work: &'a Workload) -> Contender<'a> {
    let peer = Mutex::new(P::new());
    Box::new(move |ready| {
        run(ready, work, |size| peer.lock().alloc(size).0, |handle| peer.lock().free(handle))
    })
}

/// The same, with blocks that keep their allocator alive, as the pool's do.
fn owning<'a, P: Peer + 'a>(work: &'a Workload) -> Contender<'a> {
    struct Owned<P: Peer>(P::Handle, Arc<Mutex<P>>);
    impl<P: Peer> Drop for Owned<P> {
        #[inline]
        fn drop(&mut self) {
            self.1.lock().free(self.0.clone());
        }
    }
    let peer = Arc::new(Mutex::new(P::new()));
    let alloc = move |size| {
        let handle = peer.lock().alloc(size).0;
        Owned(handle, peer.clone())
    };
    Box::new(move |ready| run(ready, work, &alloc, drop))
}

fn heap<'a>(work: &'a Workload, heap: impl GlobalAlloc + Sync + 'a) -> Contender<'a> {
    let layout = |size: usize| Layout::from_size_align(size.max(1), 256).unwrap();
    // SAFETY: no size is 0, and each block is freed once, with its layout.
    Box::new(move |ready| unsafe {
        run(
            ready,
            work,
            |size| (heap.alloc(layout(size)), size),
            |(pointer, size)| heap.dealloc(pointer, layout(size)),
        )
    })
}

/// Replaces blocks at random among those that are live, with free ranges between them.
fn among_live_blocks() {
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
            race(7, &mut [Box::new(churn)])[0] * 1e9 / BLOCKS as f64
        };
        table.row(&format!("{count} live blocks"), [10, count].map(time).into());
    }
}
