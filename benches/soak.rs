//! Four threads under a tight limit, with trims: 100 million allocations and frees, and then 200,000
//! requests that each have a child pool and share a KV cache. With the feature `cuda`, such requests
//! also run on three streams of the stand-in driver. Fails on corruption, on a broken limit or
//! reservation, or if bookkeeping creeps. Linux only.

#[cfg(all(feature = "cuda", target_os = "linux"))]
#[path = "../tests/cuda/support/mod.rs"]
mod cuda;
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use device_arena::{Block, CpuDevice, ErrorKind, GrowableBlock, KvCache, Pool, PoolBlock};
use device_arena::{Result, Sequence, Stream};
use parking_lot::Mutex;
use support::{MIB, on_threads, resident, seconds};

const LIMIT: usize = 8 * MIB;
const THREADS: usize = 4;
const ROUNDS: usize = 10;
/// Each is an allocation and a free.
const STEPS: usize = 100_000_000 / 2 / THREADS / ROUNDS;
const REQUESTS: usize = 200_000 / THREADS / ROUNDS;
/// What each request reserves, and the bytes of a KV block, which holds one token.
const RESERVED: usize = 256 << 10;
const TOKEN_BYTES: usize = 24 << 10;
/// Blocks are written and read this much at a time.
const PIECE: usize = 16 << 10;

/// Any thread frees what any other has left in one of these.
type Slots<T> = Vec<Mutex<Option<T>>>;

/// Counts the bytes on the heap. Resident memory would also count what the C library keeps of the
/// threads' frees, and the stand-in's own.
struct Counted(AtomicUsize);

#[global_allocator]
static HEAP: Counted = Counted(AtomicUsize::new(0));

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn main() {
    let cpu = || Pool::builder(CpuDevice::new().unwrap()).limit(LIMIT).build().unwrap();
    let pool = cpu();
    soak("blocks", &pool, 512, |slots, seed| churn(&pool, slots, seed));
    soak_requests("requests", &cpu(), &[], REQUESTS);

    #[cfg(all(feature = "cuda", target_os = "linux"))]
    {
        let driver = cuda::StandIn::start();
        driver.set("granularity", 64 << 10);
        let device = device_arena::CudaDevice::new(0).unwrap();
        let stream = |()| Stream::from_cuda(&device.context().new_stream().unwrap()).unwrap();
        let streams = [(); 3].map(stream);
        let pool = Pool::builder(device).limit(LIMIT).build().unwrap();
        soak_requests("streams", &pool, &streams, REQUESTS / 10);
    }
}

/// Runs `work` on every thread in each round, with a seed of its own.
fn soak<T: Send>(name: &str, pool: &Pool, slots: usize, work: impl Fn(&Slots<T>, u64) + Sync) {
    let slots: Slots<T> = (0..slots).map(|_| Mutex::default()).collect();
    let mut settled = usize::MAX;
    for round in 0..ROUNDS {
        let seed = |thread| (round * THREADS + thread) as u64;
        let took = seconds(|| on_threads(THREADS, |thread| work(&slots, seed(thread))));
        slots.iter().for_each(|slot| *slot.lock() = None);
        // What is cached gives way, and nothing else is left.
        drop(pool.alloc(LIMIT).unwrap());
        pool.trim().unwrap();
        pool.check();
        let (stats, now) = (pool.stats(), HEAP.0.load(Relaxed));
        println!(
            "{name}, round {round}: {took:.1} s, {} served, {} refused, heap {now}, resident {}",
            stats.allocations(),
            stats.failures(),
            resident()
        );
        assert!(stats.held_peak() <= LIMIT && stats.held_bytes() == 0 && stats.live_blocks() == 0);
        settled = settled.min(now);
        assert!(now < settled + MIB / 4, "bookkeeping creeps");
    }
}

fn churn(pool: &Pool, slots: &Slots<(u8, PoolBlock)>, seed: u64) {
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

fn pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(PIECE).map(move |start| start..len.min(start + PIECE))
}

/// What a request leaves behind its child pool, all filled with `mark`.
struct Answer {
    mark: u8,
    block: PoolBlock,
    growable: GrowableBlock,
    sequence: Sequence,
}

impl Answer {
    fn new(parent: &Pool, cache: &KvCache, streams: &[Stream], seed: u64) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(seed);
        let [own, user] = [(); 2].map(|()| random.choice(streams));
        let (mark, tokens) = (random.u8(1..100), random.usize(1..6));
        let fill = |mut block: Block<'_>| {
            user.map_or(Ok(()), |user| block.use_on(user))?;
            pieces(block.len()).try_for_each(|piece| {
                block
                    .view_mut()
                    .narrow(piece.clone())?
                    .copy_from_host(&[mark; PIECE][..piece.len()])
            })
        };

        let child = parent.child().reserve(RESERVED).wait(Duration::from_millis(2)).build()?;
        let request = own.map_or(child.request(), |own| child.request().stream(own));
        drop(request.alloc(RESERVED).expect("the room is reserved"));
        let mut block = request.alloc(random.usize(..RESERVED)).expect("the room is reserved");
        fill(block.view_mut())?;
        let mut growable = request.growable(RESERVED)?;
        growable.resize(random.usize(..RESERVED))?;
        fill(growable.view_mut())?;
        growable.resize(random.usize(..=growable.len()))?;

        let prompt = vec![u32::from(mark); tokens];
        let mut sequence = cache.lookup(&prompt);
        let found = sequence.len();
        sequence.grow(tokens - found)?;
        (found..tokens).try_for_each(|at| fill(sequence.block_mut(0, at)?))?;
        sequence.publish(&prompt)?;
        Ok(Self { mark, block, growable, sequence })
    }

    fn assert_intact(&self) {
        let tokens = (0..self.sequence.len()).map(|at| self.sequence.block(0, at).unwrap());
        for block in tokens.chain([self.block.view(), self.growable.view()]) {
            for piece in pieces(block.len()) {
                let found = &mut [0; PIECE][..piece.len()];
                block.view().narrow(piece).unwrap().copy_to_host(found).unwrap();
                assert!(*found == [self.mark; PIECE][..found.len()]);
            }
        }
    }
}

/// Requests are children of the pool or of a tenant, which has the KV cache too.
fn soak_requests(name: &str, pool: &Pool, streams: &[Stream], requests: usize) {
    let tenant = pool.child().limit(LIMIT * 3 / 4).build().unwrap();
    let cache = KvCache::builder(&tenant, 1, TOKEN_BYTES).block_tokens(1).build().unwrap();
    soak(name, pool, 24, |slots, seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for step in 0..requests {
            let parent = if random.bool() { pool } else { &tenant };
            let new = Answer::new(parent, &cache, streams, random.u64(..))
                .inspect_err(|error| assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}"));
            let old = std::mem::replace(&mut *slots[random.usize(..slots.len())].lock(), new.ok());
            old.iter().for_each(Answer::assert_intact);
            if step % 1000 == 0 {
                parent.trim_to(random.usize(..LIMIT)).unwrap();
            }
        }
    });
}
