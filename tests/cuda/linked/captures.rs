//! Graphs that the program captures, and who keeps their memory.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUresult, CUstream, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DriverError, result, sys};
use device_arena::interop::cuda_allocator::{take_error, with_pool};
use device_arena::{Error, ErrorKind, Pool, Stream};

use crate::support::kernels::capture;
use crate::{MIB, OUT_OF_MEMORY, filled, holds, on_another_thread, serve};

const THREAD_LOCAL: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;

/// A copy of `input`, by way of eight others of which two are live at a time.
fn forward(input: &CudaSlice<u8>) -> CudaSlice<u8> {
    (0..8).fold(input.clone(), |last, _| last.clone())
}

/// A stream as from candle's `new_cuda_with_stream`, without the events that a capture cannot wait for.
fn own_stream() -> Arc<CudaStream> {
    own_stream_on(0)
}

fn own_stream_on(index: usize) -> Arc<CudaStream> {
    let context = CudaContext::new(index).unwrap();
    // SAFETY: each test orders its streams itself.
    unsafe { context.disable_event_tracking() };
    context.new_stream().unwrap()
}

/// Makes `stream` wait for `earlier`, which may be of another GPU.
fn follow(stream: &CudaStream, earlier: &CudaStream) {
    let event = earlier.record_event(None).unwrap();
    stream.context().bind_to_thread().unwrap();
    // SAFETY: both are alive.
    unsafe { sys::cuStreamWaitEvent(stream.cu_stream(), event.cu_event(), 0) }.result().unwrap();
}

/// Begins a capture as CUDA's runtime does, which looks the driver's functions up.
fn begin_unseen(stream: &CudaStream) {
    type Begin = extern "C" fn(CUstream, u32) -> CUresult;
    // SAFETY: the library is loaded already, and the type is that of `cuda.h`.
    unsafe {
        let driver = libloading::Library::new("libcuda.so").unwrap();
        let begin = driver.get::<Begin>("cuStreamBeginCapture_v2").unwrap();
        begin(stream.cu_stream(), 0).result().unwrap();
    }
}

/// Replays `graph` while other slices take all the room that is left, and checks those.
fn replay_in_a_full_pool(graph: &CudaGraph, pool: &Pool, stream: &Arc<CudaStream>) {
    pool.trim().unwrap();
    let others = filled(stream, pool.available(), 99);
    graph.launch().unwrap();
    assert!(holds(&others, 99));
}

/// Nothing asks the allocator here, so only its own thread can free a graph's memory.
fn trim_until_empty(pool: &Pool) {
    let start = Instant::now();
    while pool.stats().held_bytes() > 0 {
        assert!(start.elapsed() < Duration::from_secs(60), "{pool:?}");
        pool.trim().unwrap();
        std::thread::yield_now();
    }
}

/// Three threads capture, replay, work eagerly and trim. Only a limit may refuse them anything.
fn capture_on_three_threads(limit: usize) {
    let (pool, stream) = serve(0, limit);
    let request = |len, value: u8, is_captured: bool| -> Result<(), DriverError> {
        let input = stream.clone_htod(&vec![value; len])?;
        if !is_captured {
            return stream.clone_dtod(&input).map(|output| assert!(holds(&output, value)));
        }
        stream.begin_capture(THREAD_LOCAL).unwrap();
        let output = stream.clone_dtod(&input).and_then(|it| stream.clone_dtod(&it));
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
        graph.launch().unwrap();
        output.map(|output| assert!(holds(&output, value)))
    };
    let requests = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..60 {
            if request(1 + random.usize(..MIB), random.u8(..), random.u8(..3) == 0).is_err() {
                let kind = take_error().unwrap().kind();
                assert!(matches!(kind, ErrorKind::OutOfMemory | ErrorKind::Capturing), "{kind:?}");
                assert!(pool.limit().is_some(), "{kind:?} without a limit");
            }
            if random.u8(..8) == 0
                && let Err(error) = pool.trim()
            {
                assert_eq!(error.kind(), ErrorKind::Capturing);
            }
        }
    };
    std::thread::scope(|scope| (0..3).for_each(|seed| _ = scope.spawn(move || requests(seed))));
    trim_until_empty(&pool);
}

linked! {
    fn a_graph_keeps_its_scratch_and_its_output_until_it_is_dropped(_) {
        let (pool, default) = serve(0, 16 * MIB);
        for stream in [default, own_stream()] {
            let mut input = filled(&stream, 2 * MIB, 1);
            let (graph, output) = capture(&stream, || forward(&input));
            assert_eq!(pool.available(), 10 * MIB);
            stream.memcpy_htod(&vec![2; 2 * MIB], &mut input).unwrap();
            replay_in_a_full_pool(&graph, &pool, &stream);
            assert!(holds(&output, 2));
            drop(output);
            replay_in_a_full_pool(&graph, &pool, &stream);

            graph.launch().unwrap();
            drop(graph);
            assert!(holds(&filled(&stream, 14 * MIB, 3), 3));
        }
    }

    fn an_output_outlives_its_graph_and_then_all_memory_goes_back(_) {
        let (pool, stream) = serve(0, 16 * MIB);
        let input = filled(&stream, MIB, 1);
        let (graph, output) = capture(&stream, || forward(&input));
        graph.launch().unwrap();
        drop(graph);
        pool.trim().unwrap();
        assert!(holds(&output, 1));
        drop((input, output));
        trim_until_empty(&pool);
    }

    fn an_input_that_is_dropped_in_the_capture_stays_with_the_graph(_) {
        let (pool, default) = serve(0, 16 * MIB);
        for stream in [default, own_stream()] {
            let input = filled(&stream, 2 * MIB, 1);
            let (graph, output) = capture(&stream, move || forward(&{ input }));
            replay_in_a_full_pool(&graph, &pool, &stream);
            assert!(holds(&output, 1));
            drop((graph, output));
            trim_until_empty(&pool);
        }
    }

    fn graphs_share_the_child_for_graphs_that_the_thread_has_chosen(_) {
        let (pool, stream) = serve(0, 64 * MIB);
        let shared = pool.child().for_graphs().build().unwrap();
        let record = |len| {
            let input = filled(&stream, len, 1);
            (capture(&stream, || drop(forward(&input))).0, input)
        };
        let graphs = with_pool(&shared, || [4 * MIB, 2 * MIB, MIB].map(record)).unwrap();
        assert_eq!((shared.stats().held_bytes(), shared.stats().live_bytes()), (8 * MIB, 0));
        for (graph, input) in &graphs {
            graph.launch().unwrap();
            assert!(holds(input, 1));
        }
    }

    fn a_capture_counts_against_the_threads_child_and_survives_a_refusal(_) {
        let (pool, stream) = serve(0, 64 * MIB);
        let (child, input) = (pool.child().limit(4 * MIB).build().unwrap(), filled(&stream, MIB, 1));
        let work = || {
            assert_eq!(stream.alloc_zeros::<u8>(5 * MIB).unwrap_err(), OUT_OF_MEMORY);
            forward(&input)
        };
        let (graph, output) = with_pool(&child, || capture(&stream, work)).unwrap();
        graph.launch().unwrap();
        assert!(holds(&output, 1) && child.stats().live_bytes() == MIB);
    }

    fn other_threads_go_on_during_a_capture_and_leave_it_nothing(_) {
        let (pool, stream) = serve(0, 16 * MIB);
        let input = filled(&stream, MIB, 1);
        stream.begin_capture(THREAD_LOCAL).unwrap();
        let output = forward(&input);
        on_another_thread(|| {
            for value in 0..20 {
                assert!(holds(&filled(&stream, 4 * MIB, value), value));
            }
            assert_eq!(pool.trim().unwrap_err().kind(), ErrorKind::Capturing);
            let input = filled(&stream, MIB, 2);
            stream.begin_capture(THREAD_LOCAL).unwrap();
            let output = forward(&input);
            stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap().launch().unwrap();
            assert!(holds(&output, 2));
        });
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
        assert_eq!(pool.stats().live_bytes(), 2 * MIB);
        replay_in_a_full_pool(&graph, &pool, &stream);
        assert!(holds(&output, 1));
    }

    fn threads_ruin_no_capture(_) {
        capture_on_three_threads(usize::MAX);
    }

    fn threads_at_the_limit_ruin_no_capture(_) {
        capture_on_three_threads(12 * MIB);
    }

    fn a_forked_stream_can_allocate_and_end_within_the_capture(_) {
        let ((pool, _), stream) = (serve(0, 32 * MIB), own_stream());
        let input = filled(&stream, 2 * MIB, 1);
        let (graph, outputs) = capture(&stream, || {
            let (side, mut joined) = (stream.fork().unwrap(), stream.alloc_zeros(2 * MIB).unwrap());
            side.join(&stream).unwrap();
            side.memcpy_dtod(&forward(&side.clone_dtod(&input).unwrap()), &mut joined).unwrap();
            let beside = forward(&input);
            stream.join(&side).unwrap();
            drop(side);
            [forward(&joined), beside]
        });
        replay_in_a_full_pool(&graph, &pool, &stream);
        assert!(outputs.iter().all(|output| holds(output, 1)));
    }

    fn a_capture_that_fails_or_is_abandoned_keeps_nothing(driver) {
        let (pool, default) = serve(0, 16 * MIB);
        let begin = |stream: &Arc<CudaStream>| {
            stream.begin_capture(THREAD_LOCAL).unwrap();
            drop(stream.alloc_zeros::<u8>(MIB).unwrap());
        };
        begin(&default);
        assert!(default.synchronize().is_err() && default.alloc_zeros::<u8>(1).is_err());
        assert!(default.end_capture(CUgraphInstantiate_flags(0)).is_err());
        assert!(default.context().default_stream().begin_capture(THREAD_LOCAL).is_err());
        assert_ne!(driver.misuse(), "");
        trim_until_empty(&pool);

        begin(&own_stream());
        trim_until_empty(&pool);
        on_another_thread(|| begin(&default));
        trim_until_empty(&pool);
    }

    fn plain_memory_can_be_freed_during_a_capture(_) {
        let (pool, stream) = serve(0, 16 * MIB);
        // SAFETY: the memory is not read.
        let plain = unsafe { result::malloc_sync(MIB) }.unwrap();
        // SAFETY: it is freed once.
        capture(&stream, || unsafe { result::free_sync(plain) }).1.unwrap();
        assert_eq!(pool.stats().live_bytes(), 0);
    }

    fn a_capture_that_began_unseen_gets_memory_of_its_own(_) {
        let ((pool, _), stream) = (serve(0, 16 * MIB), own_stream());
        let input = filled(&stream, 2 * MIB, 1);
        begin_unseen(&stream);
        let output = forward(&input);
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
        replay_in_a_full_pool(&graph, &pool, &stream);
        assert!(holds(&output, 1));
    }

    fn the_pools_own_capture_gives_slices_its_memory(_) {
        let ((pool, _), stream) = (serve(0, 16 * MIB), own_stream());
        let input = filled(&stream, 2 * MIB, 1);
        let work = |_: device_arena::pool::Request<'_>| Ok::<_, Error>(forward(&input));
        let (graph, output) = pool.capture(&Stream::from_cuda(&stream).unwrap(), work).unwrap();
        assert_eq!(graph.memory().stats().held_bytes(), 4 * MIB);
        graph.launch().unwrap();
        assert!(holds(&output, 1));
        drop((graph, input, output));
        trim_until_empty(&pool);
    }

    fn a_trim_spares_a_capture_that_began_unseen_on_a_default_stream(_) {
        let (pool, stream) = serve(0, 16 * MIB);
        let input = filled(&stream, 2 * MIB, 1);
        drop(filled(&stream, 4 * MIB, 2));
        pool.device().synchronize().unwrap();
        begin_unseen(&stream);
        let output = forward(&input);
        assert_eq!(pool.device().synchronize().unwrap_err().kind(), ErrorKind::Capturing);
        let _ = on_another_thread(|| pool.trim());
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
        replay_in_a_full_pool(&graph, &pool, &stream);
        assert!(holds(&output, 1));
    }

    fn a_capture_that_spans_two_gpus_gets_memory_on_each(_) {
        let ((near_pool, _), (far_pool, far_default)) = (serve(0, 16 * MIB), serve(1, 16 * MIB));
        // The stand-in runs all of a graph's work on the GPU that launches it.
        far_pool.allow_peer(0).unwrap();
        let (near, far) = (own_stream(), own_stream_on(1));
        let inputs = [filled(&near, 2 * MIB, 1), filled(&far, 2 * MIB, 2)];
        far.synchronize().unwrap();
        let (graph, outputs) = capture(&near, || {
            follow(&far, &near);
            let outputs = inputs.each_ref().map(forward);
            follow(&near, &far);
            outputs
        });
        assert_eq!([&near_pool, &far_pool].map(Pool::available), [10 * MIB; 2]);
        far_pool.trim().unwrap();
        let others = filled(&far_default, far_pool.available(), 99);
        replay_in_a_full_pool(&graph, &near_pool, &near);
        assert!(holds(&outputs[0], 1) && holds(&outputs[1], 2) && holds(&others, 99));
        drop((graph, inputs, outputs, others));
        trim_until_empty(&near_pool);
        trim_until_empty(&far_pool);
    }

    fn the_hook_can_make_room_by_dropping_a_graph(_) {
        thread_local!(static GRAPH: RefCell<Option<CudaGraph>> = const { RefCell::new(None) });
        let (pool, stream) = serve(0, 4 * MIB);
        pool.on_out_of_memory(|_| GRAPH.take().is_some());
        for value in 0..10 {
            GRAPH.set(Some(capture(&stream, || drop(stream.alloc_zeros::<u8>(4 * MIB).unwrap())).0));
            assert!(holds(&filled(&stream, 4 * MIB, value), value));
        }
    }

    fn what_is_freed_during_any_capture_serves_the_next_request(_) {
        let ((pool, stream), (_, far)) = (serve(0, 2 * MIB), serve(1, 2 * MIB));
        let own = Stream::from_cuda(&own_stream()).unwrap();
        let allocate = || {
            stream.context().bind_to_thread().unwrap();
            // SAFETY: the memory is not read.
            unsafe { result::malloc_sync(2 * MIB) }.unwrap()
        };
        // SAFETY: each block is freed once.
        let free = |plain| unsafe { result::free_sync(plain) }.unwrap();

        let plain = allocate();
        capture(&far, || free(plain));
        assert_eq!(pool.stats().live_bytes(), 0);

        let plain = allocate();
        let work = |_: device_arena::pool::Request<'_>| {
            free(plain);
            Ok::<_, Error>(())
        };
        pool.capture(&own, work).unwrap();
        assert!(holds(&filled(&stream, 2 * MIB, 1), 1));
    }

    fn a_free_on_another_gpus_stream_spares_other_threads_captures(_) {
        let ((pool, near), far) = (serve(0, 2 * MIB), own_stream_on(1));
        let block = filled(&near, MIB, 1).leak();
        let free = || {
            far.context().bind_to_thread().unwrap();
            // SAFETY: the block is live, and freed once.
            unsafe { result::free_async(block, far.cu_stream()) }.unwrap();
        };
        capture(&own_stream(), || on_another_thread(free));
        assert_eq!(pool.stats().live_bytes(), 0);
    }

    fn a_free_on_another_gpus_stream_spares_that_streams_capture(_) {
        let ((_pool, near), far) = (serve(0, 2 * MIB), own_stream_on(1));
        let block = filled(&near, 2 * MIB, 1).leak();
        // SAFETY: the block is live, and freed once.
        capture(&far, || unsafe { result::free_async(block, far.cu_stream()) }.unwrap());
        assert!(holds(&filled(&near, 2 * MIB, 2), 2));
    }

    fn a_free_on_another_gpus_stream_spares_a_capture_that_begins_meanwhile(_) {
        let ((_pool, near), far) = (serve(0, 16 * MIB), own_stream_on(1));
        let blocks: Vec<_> = (0..20_000).map(|_| near.alloc_zeros::<u8>(1).unwrap().leak()).collect();
        near.synchronize().unwrap();
        std::thread::scope(|threads| {
            let freeing = threads.spawn(|| {
                far.context().bind_to_thread().unwrap();
                for &block in &blocks {
                    // SAFETY: the block is live, and freed once.
                    unsafe { result::free_async(block, far.cu_stream()) }.unwrap();
                }
            });
            while !freeing.is_finished() {
                capture(&far, || ());
            }
        });
    }
}
