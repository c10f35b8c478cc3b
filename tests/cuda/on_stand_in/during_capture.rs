//! What a capture is served at the limit, and what is kept out of it, on any stream and GPU.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use device_arena::pool::Request;
use device_arena::{Arena, CudaDevice, Error, ErrorKind, KvCache, Pool, PoolBlock, Result, Stream};

use crate::conformance::{MIB, contents};
use crate::ownership::{on_another_thread, open};
use crate::pool::new_stream;
use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

/// cudarc's own `join` refuses two contexts.
fn wait(stream: &Stream, earlier: &Stream) {
    let event = earlier.as_cuda().unwrap().record_event(None).unwrap();
    let stream = stream.as_cuda().unwrap();
    stream.context().bind_to_thread().unwrap();
    // SAFETY: the stream and the event are alive.
    unsafe { cudarc::driver::sys::cuStreamWaitEvent(stream.cu_stream(), event.cu_event(), 0) }
        .result()
        .unwrap();
}

/// Runs `work` while `side` has joined the capture of `own`.
fn forked<R>(own: &Stream, side: &Stream, work: impl FnOnce() -> R) -> R {
    wait(side, own);
    let result = work();
    wait(own, side);
    result
}

fn zeros(memory: Request<'_>, len: usize) -> Result<PoolBlock> {
    memory.zeroed(true).alloc(len)
}

/// Fills a pool of 4 MiB with idle prefixes, on which `stream` has unfinished work.
fn full_cache(pool: &Pool, stream: &Stream, kernels: &Kernels) -> KvCache {
    let cache = KvCache::builder(pool, 1, MIB).block_tokens(1).build().unwrap();
    let mut sequence = cache.lookup(&[]);
    sequence.grow(4).and_then(|()| cache.use_on(stream)).unwrap();
    for at in 0..4 {
        kernels.fill(stream.as_cuda().unwrap(), &mut sequence.block_mut(0, at).unwrap(), 7);
    }
    sequence.publish(&[1; 4]).unwrap();
    cache
}

#[test]
fn no_gpu_is_waited_for_while_a_capture_may_reach_it() {
    let driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let second = Pool::new(CudaDevice::new(1).unwrap()).unwrap();
    let far = new_stream(&second);
    drop(second.alloc(MIB).unwrap());
    let dropped = Pool::new(CudaDevice::new(1).unwrap()).unwrap();
    drop(dropped.alloc(MIB).unwrap());
    let work = |_: Request<'_>| {
        // Right after any answer of the driver's, `far` could join.
        let trimmed = on_another_thread(|| second.trim());
        drop(dropped);
        forked(&own, &far, || Ok::<_, Error>(trimmed))
    };
    let (_, trimmed) = pool.capture(&own, work).unwrap();
    assert_eq!(trimmed.unwrap_err().kind(), ErrorKind::Capturing);
    assert_eq!(driver.count("bytes"), 2 * MIB, "the dropped pool's page went with the capture");
    second.trim().unwrap();
}

#[test]
fn trims_of_a_second_gpu_ruin_no_capture_that_spans_it() {
    let _driver = StandIn::start();
    let ((pool, own, _), stop) = (open(usize::MAX), AtomicBool::new(false));
    let second = Pool::new(CudaDevice::new(1).unwrap()).unwrap();
    // The library has never seen this one, and so cannot ask about it.
    let far = second.device().stream().unwrap().as_cuda().unwrap().context().new_stream().unwrap();
    let ruined = scope(|threads| {
        threads.spawn(|| {
            while !stop.load(SeqCst) {
                let _ = second.alloc(MIB).map(drop).and_then(|()| second.trim());
            }
        });
        // SAFETY: no block is used on it.
        let far = unsafe { Stream::transient_cuda(far.context(), far.cu_stream().cast()) }.unwrap();
        let work = |_: Request<'_>| forked(&own, &far, || on_another_thread(|| Ok::<_, Error>(())));
        let _stop = scopeguard::guard((), |()| stop.store(true, SeqCst));
        (0..100).find_map(|_| pool.capture(&own, work).err())
    });
    assert_eq!(ruined, None);
}

#[test]
fn a_capture_gets_the_pages_that_one_of_its_streams_freed_before_it_joined() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(4 * MIB);
    let kernels = Kernels::load(own.as_cuda().unwrap().context());
    let mut early = pool.request().stream(&side).alloc(4 * MIB).unwrap();
    kernels.fill(side.as_cuda().unwrap(), &mut early, 7);
    let work = |memory: Request<'_>| {
        drop(early);
        forked(&own, &side, || zeros(memory, 4 * MIB))
    };
    let (graph, mut output) = pool.capture(&own, work).unwrap();
    output.zero().and_then(|()| graph.launch()).unwrap();
    assert!(contents(output.view()) == vec![0; 4 * MIB]);
}

#[test]
fn a_capture_gets_the_pages_of_idle_prefixes_that_one_of_its_streams_has_used() {
    let _driver = StandIn::start();
    for has_guard in [false, true] {
        let (pool, own, side) = open(4 * MIB);
        let kernels = Kernels::load(own.as_cuda().unwrap().context());
        let _cache = full_cache(&pool, &side, &kernels);
        let memory = pool.child().for_graphs().build().unwrap();
        let work = |memory: Request<'_>| forked(&own, &side, || zeros(memory, 4 * MIB));
        let output = if has_guard {
            let guard = memory.begin_capture().unwrap();
            let (graph, output) = capture(own.as_cuda().unwrap(), || work(memory.request()));
            drop(guard);
            graph.launch().unwrap();
            output.unwrap()
        } else {
            let (graph, output) = memory.capture(&own, work).unwrap();
            graph.launch().unwrap();
            output
        };
        assert!(contents(output.view()) == vec![0; 4 * MIB]);
    }
}

#[test]
fn only_the_graph_gets_pages_that_nobody_can_wait_for() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(4 * MIB);
    let _cache = full_cache(&pool, &side, &Kernels::load(own.as_cuda().unwrap().context()));
    let work = |_: Request<'_>| forked(&own, &side, || zeros(pool.request(), 4 * MIB));
    assert_eq!(pool.capture(&own, work).unwrap_err().kind(), ErrorKind::Capturing);
}

#[test]
fn a_capture_gets_free_pages_that_cannot_move() {
    let _driver = StandIn::start();
    let device = CudaDevice::builder().exportable(true).build().unwrap();
    let pool = Pool::builder(device).limit(8 * MIB).build().unwrap();
    let blocks = Vec::from_iter((0..4).map(|_| pool.alloc(2 * MIB).unwrap()));
    let _every_other = Vec::from_iter(blocks.into_iter().step_by(2));
    pool.capture(pool.device().stream().unwrap(), |memory| zeros(memory, 4 * MIB)).unwrap();
}

#[test]
fn an_arenas_capture_leaves_the_free_pages_of_its_pool_to_others() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(6 * MIB);
    let arena = Arena::new(pool.alloc(2 * MIB).unwrap().into_device().unwrap());
    let other = new_stream(&pool);
    drop(zeros(pool.request().stream(&side), 4 * MIB).unwrap());
    let request = || zeros(pool.request().stream(&other), 4 * MIB);
    arena.capture(|| forked(&own, &side, || on_another_thread(request))).unwrap();
}

#[test]
fn a_sequence_grows_while_the_stream_of_its_cache_is_captured() {
    let driver = StandIn::start();
    let (pool, own, side) = open(4 * MIB);
    let cache = full_cache(&pool, &side, &Kernels::load(own.as_cuda().unwrap().context()));
    let mut sequence = cache.lookup(&[]);
    let (graph, ()) = pool.capture(&own, |_| on_another_thread(|| sequence.grow(3))).unwrap();
    assert!(contents(sequence.block(0, 2).unwrap()) == vec![0; MIB]);
    graph.launch().unwrap();
    assert_eq!(driver.count("queued"), 0, "the graph is empty");
}

#[test]
fn a_sequence_that_grows_during_a_capture_queues_no_wait_on_a_stream_that_could_join() {
    let driver = StandIn::start();
    for (is_abandoned, has_other_cache) in [(false, false), (true, false), (false, true)] {
        let (pool, own, side) = open(4 * MIB);
        let full = full_cache(&pool, &side, &Kernels::load(own.as_cuda().unwrap().context()));
        let other = KvCache::builder(&pool, 1, MIB).block_tokens(1).build().unwrap();
        let mut sequence = if has_other_cache { &other } else { &full }.lookup(&[]);
        let (captured, _side) = (new_stream(&pool), (!is_abandoned).then_some(side));
        let work = |_: Request<'_>| {
            let waits = driver.count("cuStreamWaitEvent");
            on_another_thread(|| sequence.grow(1))?;
            Ok::<_, Error>(driver.count("cuStreamWaitEvent") - waits)
        };
        let (_, waits) = pool.capture(&captured, work).unwrap();
        // The stream of the fill waits for each of the cache's.
        assert_eq!(waits, if is_abandoned || has_other_cache { 1 } else { 2 });
        assert!(contents(sequence.block(0, 0).unwrap()) == vec![0; MIB]);
    }
}

#[test]
fn under_pytorchs_rules_a_capture_leaves_other_gpus_their_free_pages() {
    let _driver = StandIn::start();
    let [first, second] = [0, 1].map(|index| {
        let pool = Pool::builder(CudaDevice::new(index).unwrap()).limit(4 * MIB).build().unwrap();
        // SAFETY: the one capture has a guard.
        unsafe { pool.use_pytorch_rules() };
        pool
    });
    let (own, side) = (first.device().stream().unwrap(), new_stream(&second));
    drop(zeros(second.request().stream(&side), 4 * MIB).unwrap());
    let memory = first.child().for_graphs().build().unwrap();
    let guard = memory.begin_capture().unwrap();
    capture(own.as_cuda().unwrap(), || {
        on_another_thread(|| {
            drop(zeros(second.request(), 4 * MIB).unwrap());
            second.trim().unwrap();
            assert_eq!(second.stats().held_bytes(), 0);
            assert_eq!(first.device().synchronize().unwrap_err().kind(), ErrorKind::Capturing);
        });
        // A stream that has joined is still asked about.
        let waited = forked(own, &side, || second.device().synchronize());
        assert_eq!(waited.unwrap_err().kind(), ErrorKind::Capturing);
    });
    drop(guard);
}

#[test]
fn a_guards_capture_records_no_fill_of_another_threads_sequence() {
    let driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let cache = KvCache::builder(&pool, 1, 256).block_tokens(1).build().unwrap();
    // Blocks that are no neighbours take a fill each.
    let mut pair = [(); 2].map(|()| cache.lookup(&[]));
    (0..200).for_each(|at| pair[at % 2].grow(1).unwrap());
    let [_between, mut sequence] = pair;
    let memory = pool.child().for_graphs().build().unwrap();
    for _ in 0..10 {
        sequence.truncate(0);
        let (guard, fills) = (memory.begin_capture().unwrap(), driver.count("cuMemsetD8Async"));
        let graph = scope(|threads| {
            let growing = threads.spawn(|| sequence.grow(100));
            while driver.count("cuMemsetD8Async") == fills && !growing.is_finished() {}
            capture(own.as_cuda().unwrap(), || growing.join().unwrap().unwrap()).0
        });
        drop(guard);
        own.synchronize().unwrap();
        graph.launch().unwrap();
        assert_eq!(driver.count("queued"), 0, "the graph is empty");
    }
}
