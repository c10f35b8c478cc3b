//! What a graph keeps, and what other threads can do while it is captured.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;

use cudarc::driver::result::stream::{self, StreamKind};
use device_arena::interop::Graph;
use device_arena::pool::Request;
use device_arena::{Arena, CudaDevice, Error, ErrorKind, KvCache, Pool, PoolBlock, Result, Stream};

use crate::conformance::{MIB, contents};
use crate::pool::new_stream;
use crate::support::StandIn;
use crate::support::kernels::{Kernels, capture};

/// A pool, its device's stream, and another.
pub fn open(limit: usize) -> (Pool, Stream, Stream) {
    let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(limit).build().unwrap();
    let (own, side) = (pool.device().stream().unwrap().clone(), new_stream(&pool));
    (pool, own, side)
}

fn filled(pool: &Pool, stream: &Stream, value: u8) -> PoolBlock {
    let mut block = pool.request().stream(stream).alloc(256).unwrap();
    block.copy_from_host(&[value; 256]).unwrap();
    block
}

fn copy(memory: Request<'_>, input: &PoolBlock) -> Result<PoolBlock> {
    let mut output = memory.alloc(input.len())?;
    output.copy_from(input).map(|()| output)
}

fn replay(graph: &Graph, output: &PoolBlock) -> u8 {
    graph.launch().unwrap();
    contents(output.view())[0]
}

pub fn on_another_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    scope(|threads| threads.spawn(work).join().unwrap())
}

#[test]
fn a_graph_keeps_the_inputs_of_its_copies_operands_and_kernels_from_any_pool() {
    let _driver = StandIn::start();
    let ((pool, own, _), (other, others, _)) = (open(usize::MAX), open(usize::MAX));
    let (raw, context) = (own.as_cuda().unwrap(), own.as_cuda().unwrap().context());
    let kernels = Kernels::load(context);
    for way in 0..6 {
        let (home, stream) = if way < 3 { (&pool, &own) } else { (&other, &others) };
        let input = filled(home, stream, 7);
        let work = |memory: Request<'_>| {
            let mut output = memory.alloc(256)?;
            match way % 3 {
                0 => output.copy_from(&input)?,
                1 => kernels.copy(raw, &mut output, &input),
                _ => {
                    let mut target = output.cuda_operand_mut(raw)?;
                    raw.memcpy_dtod(&input.cuda_operand(raw)?, &mut target).unwrap();
                }
            }
            Ok::<_, Error>(output)
        };
        let (graph, output) = pool.capture(&own, work).unwrap();
        drop(input);
        let later = filled(home, stream, 9);
        assert_eq!(replay(&graph, &output), 7, "{way}");
        drop((graph, output, later));
        assert_eq!(home.stats().live_blocks(), 0, "{way}");
    }
}

#[test]
fn each_of_two_captures_keeps_what_it_uses() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(usize::MAX);
    let (input, unshared) = (filled(&pool, &own, 7), filled(&pool, &own, 8));
    let inner = |memory: Request<'_>| {
        let outputs = (copy(memory, &input)?, copy(memory, &unshared)?);
        input.record_stream(&side)?;
        drop((input, unshared));
        Ok::<_, Error>(outputs)
    };
    let (outer, (graph, outputs)) = pool.capture(&side, |_| pool.capture(&own, inner)).unwrap();
    drop(outer);
    pool.trim().unwrap();
    let _later = [9; 2].map(|value| filled(&pool, &own, value));
    assert_eq!((replay(&graph, &outputs.0), replay(&graph, &outputs.1)), (7, 8));
}

#[test]
fn a_graph_keeps_an_earlier_ones_output() {
    let _driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let input = filled(&pool, &own, 7);
    let (first, middle) = pool.capture(&own, |memory| copy(memory, &input)).unwrap();
    first.launch().unwrap();
    let (second, output) = pool.capture(&own, |memory| copy(memory, &middle)).unwrap();
    drop((first, middle));
    pool.trim().unwrap();
    assert_eq!(replay(&second, &output), 7);
}

#[test]
fn a_replay_is_ordered_with_the_other_streams_of_its_blocks() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(usize::MAX);
    let mut input = filled(&pool, &side, 7);
    let (graph, output) = pool.capture(&own, |memory| copy(memory, &input)).unwrap();
    graph.launch().unwrap();
    input.zero().unwrap();
    assert_eq!((contents(output.view())[0], replay(&graph, &output)), (7, 0));
}

#[test]
fn dropped_graphs_give_their_pages_and_their_inputs_to_the_next() {
    let driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    for _ in 0..20 {
        let work = |memory: Request<'_>| memory.alloc(12 * MIB)?.view_mut().narrow(0..9)?.zero();
        pool.capture(&own, work).unwrap().0.launch().unwrap();
    }
    assert_eq!((pool.stats().held_bytes(), driver.count("cuCtxSynchronize")), (12 * MIB, 0));
    let shared = pool.child().for_graphs().build().unwrap();
    let input = filled(&pool, &own, 7);
    drop(shared.capture(&own, move |memory| copy(memory, &input)).unwrap());
    assert_eq!(pool.stats().live_blocks(), 0);
}

#[test]
fn a_graph_does_not_launch_over_memory_that_an_arena_or_a_cache_has_freed() {
    let _driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let mut arena = Arena::new(pool.alloc(MIB).unwrap().into_device().unwrap());
    let (graph, ()) = pool.capture(&own, |_| arena.alloc(9)?.zero()).unwrap();
    graph.launch().unwrap();
    arena.reset();
    assert_eq!(graph.launch().unwrap_err().kind(), ErrorKind::InvalidInput);
    let in_a_scope = pool.capture(&own, |_| arena.scope(|scope| scope.alloc(9)?.zero()));
    assert_eq!(in_a_scope.unwrap_err().kind(), ErrorKind::InvalidInput);

    let cache = KvCache::builder(&pool, 1, 64).build().unwrap();
    let (graph, ()) = pool.capture(&own, |_| cache.use_on(&own)).unwrap();
    graph.launch().unwrap();
    drop(cache);
    assert_eq!(graph.launch().unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_growable_block_keeps_the_pages_that_a_graph_uses() {
    let _driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let mut block = pool.growable(4 * MIB).unwrap();
    block.resize(4 * MIB).unwrap();
    let (graph, ()) = pool.capture(&own, |_| block.zero()).unwrap();
    block.resize(0).and_then(|()| pool.trim()).unwrap();
    graph.launch().and_then(|()| own.synchronize()).unwrap();
    assert_eq!(pool.stats().held_bytes(), 4 * MIB);
}

#[test]
fn another_thread_is_served_during_a_capture_and_adds_nothing_to_it() {
    let driver = StandIn::start();
    let (pool, own, side) = open(4 * MIB);
    let cache = KvCache::builder(&pool, 1, 4096).build().unwrap();
    for token in 0..64 {
        let mut sequence = cache.lookup(&[]);
        sequence.grow(16).and_then(|()| sequence.publish(&[token; 16])).unwrap();
    }
    // With ages that alternate, an eviction would pack blocks on the stream that is captured.
    (0..64).step_by(2).for_each(|token| drop(cache.lookup(&[token; 17])));
    let requests = || {
        pool.request().stream(&side).zeros::<u8>(&[2 * MIB])?;
        assert_eq!(pool.zeros::<u8>(&[9]).unwrap_err().kind(), ErrorKind::Capturing);
        Ok::<_, Error>(())
    };
    let (graph, ()) = pool.capture(&own, |_| on_another_thread(requests)).unwrap();
    side.synchronize().and_then(|()| graph.launch()).unwrap();
    assert_eq!(driver.count("queued"), 0);
}

#[test]
fn a_reservation_is_served_while_another_thread_captures() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(32 * MIB);
    let blocks: Vec<_> = (0..16).map(|_| pool.alloc(2 * MIB).unwrap()).collect();
    let _every_other: Vec<_> = blocks.into_iter().step_by(2).collect();
    let child = pool.child().reserve(8 * MIB).build().unwrap();
    let request = || child.request().stream(&own).alloc(8 * MIB).map(drop);
    pool.capture(&side, |_| on_another_thread(request)).unwrap();
}

#[test]
fn threads_that_allocate_at_the_limit_ruin_no_capture() {
    let driver = StandIn::start();
    driver.set("granularity", 4096);
    let ((pool, own, side), stop) = (open(16 * 4096), AtomicBool::new(false));
    let shared = pool.child().for_graphs().build().unwrap();
    let request = |stream, pages: usize| {
        pool.child().build()?.request().stream(stream).zeros::<u8>(&[pages * 4096]).map(drop)
    };
    let ruined = scope(|threads| {
        threads.spawn(|| {
            for pages in (1..12).cycle().take_while(|_| !stop.load(SeqCst)) {
                let _ = request(&side, pages);
            }
        });
        let ruined = (0..2000).find_map(|_| {
            let _ = request(&own, 6);
            shared.capture(&own, |_| Ok::<_, Error>(())).err()
        });
        stop.store(true, SeqCst);
        ruined
    });
    assert!(ruined.is_none(), "{ruined:?}");
}

#[test]
fn a_guard_keeps_blocks_until_its_pool_is_dropped_and_without_one_they_stay() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(usize::MAX);
    let memory = pool.child().for_graphs().build().unwrap();
    let [mut used, mut unannounced] = [7; 2].map(|value| filled(&pool, &own, value));
    let unrelated = filled(&pool, &side, 7);
    let guard = memory.begin_capture().unwrap();
    let (graph, ()) =
        capture(own.as_cuda().unwrap(), || used.zero().map(|()| drop(unrelated)).unwrap());
    drop((guard, used));
    assert_eq!(pool.stats().live_blocks(), 2);
    graph.launch().unwrap();
    drop((graph, memory));
    assert_eq!(pool.stats().live_blocks(), 1);

    capture(own.as_cuda().unwrap(), move || unannounced.zero().unwrap());
    pool.trim().unwrap();
    assert_eq!(pool.stats().live_blocks(), 1);
}

#[test]
fn streams_that_are_dropped_are_forgotten_and_still_waited_for() {
    let driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let kernels = Kernels::load(own.as_cuda().unwrap().context());
    let (cache, mut block) =
        (KvCache::builder(&pool, 2, 64).build().unwrap(), filled(&pool, &own, 0));
    let request = |mark| {
        let (stream, before) = (new_stream(&pool), driver.count("calls"));
        cache.use_on(&stream).and_then(|()| block.use_on(&stream)).unwrap();
        cache.lookup(&[]).grow(16).unwrap();
        kernels.fill(stream.as_cuda().unwrap(), &mut block, mark);
        (driver.count("calls") - before, Arc::downgrade(stream.as_cuda().unwrap()))
    };
    let requests: Vec<_> = (1..=200).map(request).collect();
    assert_eq!(requests[199].0, requests[9].0);
    assert_eq!(requests.iter().filter(|(_, stream)| stream.strong_count() > 0).count(), 1);
    assert_eq!(contents(block.view()), [200; 256]);
}

#[test]
fn a_graph_forgets_the_dropped_streams_that_have_shared_its_input() {
    let _driver = StandIn::start();
    for is_replayed in [false, true] {
        let (pool, own, _) = open(usize::MAX);
        let input = filled(&pool, &own, 7);
        let (graph, output) = pool.capture(&own, |memory| copy(memory, &input)).unwrap();
        let request = |number| {
            let stream = new_stream(&pool);
            if number % 2 == 0 {
                pool.capture(&stream, |memory| copy(memory, &input)).unwrap().0.launch().unwrap();
            } else {
                input.use_on(&stream).unwrap();
            }
            if is_replayed {
                graph.launch().unwrap();
            }
            Arc::downgrade(stream.as_cuda().unwrap())
        };
        let streams: Vec<_> = (0..40).map(request).collect();
        let kept = streams.iter().filter(|stream| stream.strong_count() > 0).count();
        assert!(kept <= 3, "{kept} streams are kept");
        assert_eq!(replay(&graph, &output), 7);
    }
}

#[test]
fn a_stream_that_is_retired_can_be_destroyed() {
    let _driver = StandIn::start();
    let (pool, own, _) = open(4 * MIB);
    let context = own.as_cuda().unwrap().context();
    let cache = KvCache::builder(&pool, 2, 64).build().unwrap();
    context.bind_to_thread().unwrap();
    let handle = stream::create(StreamKind::NonBlocking).unwrap();
    // SAFETY: the stream lives until it is retired.
    let raw = unsafe { Stream::from_raw_cuda(context, handle.cast()) }.unwrap();
    let mut block = pool.request().stream(&raw).zeroed(true).alloc(4 * MIB).unwrap();
    cache.use_on(&raw).unwrap();
    // SAFETY: no more work is queued on it.
    unsafe { raw.retire_cuda() }.unwrap();
    // SAFETY: nothing else has the stream.
    unsafe { stream::destroy(handle) }.unwrap();
    assert_eq!(block.zero().unwrap_err().kind(), ErrorKind::InvalidInput);
    drop(block);
    cache.lookup(&[]).grow(16).and_then(|()| pool.trim()).unwrap();
}

#[test]
fn a_graph_keeps_the_block_of_an_operand_that_was_made_before_the_capture() {
    let _driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let (raw, mut block) = (own.as_cuda().unwrap(), filled(&pool, &own, 7));
    let mut operand = block.cuda_operand_mut(raw).unwrap();
    let work = |_: Request<'_>| Ok::<_, Error>(raw.memset_zeros(&mut operand));
    let (graph, zeroed) = pool.capture(&own, work).unwrap();
    zeroed.unwrap();
    drop(operand);
    drop(block);
    assert_eq!(replay(&graph, &filled(&pool, &own, 8)), 8);
}

#[test]
fn a_capture_is_refused_the_block_of_a_sequence_but_not_the_whole_cache() {
    let _driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let cache = KvCache::builder(&pool, 2, 64).build().unwrap();
    let mut sequence = cache.lookup(&[]);
    sequence.grow(16).unwrap();
    let (_, refused) = pool
        .capture(&own, |memory| {
            memory.alloc(8)?.zero().and_then(|()| cache.use_on(&own))?;
            Ok::<_, Error>(sequence.block_mut(0, 0)?.zero())
        })
        .unwrap();
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::Capturing);
}

/// The stand-in reports it if two of these replays have no order.
#[test]
fn graphs_that_share_a_block_take_turns_at_every_replay() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(usize::MAX);
    let input = filled(&pool, &own, 7);
    let (first, middle) = pool.capture(&own, |memory| copy(memory, &input)).unwrap();
    let (second, output) = pool.capture(&side, |memory| copy(memory, &middle)).unwrap();
    for _ in 0..3 {
        first.launch().and_then(|()| second.launch()).unwrap();
    }
    assert_eq!(contents(output.view())[0], 7);
}

#[test]
fn a_replay_follows_the_copy_of_another_graphs_output_in_its_scratch_memory() {
    let _driver = StandIn::start();
    let (pool, own, side) = open(usize::MAX);
    let (shared, input) = (pool.child().for_graphs().build().unwrap(), filled(&pool, &side, 7));
    let scribble = |memory: Request<'_>| memory.alloc(2 * MIB)?.zero();
    let (first, ()) = shared.capture(&side, scribble).unwrap();
    let (second, output) = shared.capture(&side, |memory| copy(memory, &input)).unwrap();
    let mut kept = filled(&pool, &own, 0);
    second.launch().and_then(|()| kept.copy_from(&output)).and_then(|()| first.launch()).unwrap();
    side.synchronize().unwrap();
    assert_eq!(contents(kept.view())[0], 7);
}

#[test]
fn overlapping_guards_each_reuse_their_own_scratch_memory() {
    let _driver = StandIn::start();
    let (pool, own, _) = open(usize::MAX);
    let [memory, others] = [(); 2].map(|()| pool.child().for_graphs().build().unwrap());
    let (has_begun, has_ended) = (std::sync::Barrier::new(2), std::sync::Barrier::new(2));
    let live_bytes = scope(|threads| {
        threads.spawn(|| {
            let _guard = others.begin_capture();
            has_begun.wait();
            has_ended.wait();
        });
        has_begun.wait();
        let guard = memory.begin_capture();
        let zeroed = capture(own.as_cuda().unwrap(), || memory.alloc(MIB)?.zero()).1;
        drop(guard);
        let live_bytes = memory.stats().live_bytes();
        has_ended.wait();
        zeroed.map(|()| live_bytes)
    });
    assert_eq!(live_bytes, Ok(0));
}
