//! Graphs that are captured from a pool.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use device_arena::interop::Graph;
use device_arena::pool::Request;
use device_arena::{CudaDevice, Error, ErrorKind, KvCache, Pool, PoolBlock, Result, Stream};

use crate::conformance::{MIB, contents};
use crate::support::kernels::Kernels;
use crate::{driver, second_stream};

struct Gpu {
    kernels: Kernels,
    own: Stream,
    side: Stream,
    pool: Pool,
}

impl Gpu {
    fn open(limit: usize) -> Self {
        let device = CudaDevice::new(0).unwrap();
        let (kernels, side) = (Kernels::load(device.context()), second_stream(&device));
        let pool = Pool::builder(device).limit(limit).build().unwrap();
        Self { kernels, own: pool.device().stream().unwrap().clone(), side, pool }
    }

    fn filled(&self, memory: Request<'_>, len: usize, value: u8) -> Result<PoolBlock> {
        let mut block = memory.alloc(len)?;
        let stream = block.stream().unwrap().clone();
        self.kernels.fill(stream.as_cuda().unwrap(), &mut block, value);
        Ok(block)
    }

    /// Nine bytes of `value`, which have passed through scratch memory of `len` bytes.
    fn through_scratch(&self, memory: Request<'_>, len: usize, value: u8) -> Result<PoolBlock> {
        let mut output = memory.alloc(9)?;
        output.copy_from(&self.filled(memory, len, value)?.view().narrow(len - 9..len)?)?;
        Ok(output)
    }

    fn capture(&self, pool: &Pool, len: usize, value: u8) -> (Graph, PoolBlock) {
        pool.capture(&self.own, |memory| self.through_scratch(memory, len, value)).unwrap()
    }

    fn held(&self) -> usize {
        self.pool.stats().held_bytes()
    }
}

fn wait(stream: &Stream, earlier: &Stream) {
    stream.as_cuda().unwrap().join(earlier.as_cuda().unwrap()).unwrap();
}

#[test]
fn a_capture_grows_and_reuses_what_it_frees() {
    let _driver = driver();
    let gpu = Gpu::open(64 * MIB);
    let steps = |memory: Request<'_>| {
        (0..200).try_fold(gpu.filled(memory, MIB, 7)?, |last, _| {
            let mut next = memory.alloc(MIB)?;
            next.copy_from(&last).map(|()| next)
        })
    };
    let (graph, output) = gpu.pool.capture(&gpu.own, steps).unwrap();
    graph.launch().unwrap();
    assert_eq!((contents(output.view()), gpu.held()), (vec![7; MIB], 2 * MIB));
}

#[test]
fn nothing_takes_a_graphs_pages_until_it_is_dropped() {
    let _driver = driver();
    let gpu = Gpu::open(16 * MIB);
    let (graph, output) = gpu.capture(&gpu.pool, 9 * MIB, 7);
    gpu.pool.trim().unwrap();
    assert_eq!(gpu.pool.set_limit(8 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(gpu.pool.alloc(8 * MIB).unwrap_err().kind(), ErrorKind::OutOfMemory);
    let other = gpu.filled(gpu.pool.request(), gpu.pool.available(), 1).unwrap();
    graph.launch().unwrap();
    assert_eq!(contents(other.view()), vec![1; 6 * MIB]);

    // The replay may still be running when its pages go to another stream.
    graph.launch().unwrap();
    drop((graph, other));
    let next = gpu.filled(gpu.pool.request().stream(&gpu.side), 14 * MIB, 2).unwrap();
    gpu.side.synchronize().unwrap();
    assert_eq!(contents(output.view()), [7; 9]);
    assert_eq!(contents(next.view()), vec![2; 14 * MIB]);
    drop((next, output));
    gpu.pool.trim().unwrap();
    assert_eq!(gpu.held(), 0);
}

#[test]
fn the_idle_timer_spares_a_capture_and_its_graph() {
    let _driver = driver();
    let mut gpu = Gpu::open(0);
    let device = CudaDevice::builder().stream(gpu.own.as_cuda().unwrap()).build().unwrap();
    gpu.pool = Pool::builder(device).trim_after(Duration::from_millis(1)).build().unwrap();
    let pause = || std::thread::sleep(Duration::from_millis(30));
    let slowly = |memory: Request<'_>| {
        drop(gpu.pool.request().stream(&gpu.side).alloc(8 * MIB)?);
        pause();
        gpu.through_scratch(memory, 8 * MIB, 7)
    };
    let (graph, output) = gpu.pool.capture(&gpu.own, slowly).unwrap();
    pause();
    graph.launch().unwrap();
    assert_eq!(contents(output.view()), [7; 9]);
}

#[test]
fn graphs_that_share_a_child_need_the_memory_of_the_largest() {
    let _driver = driver();
    let gpu = Gpu::open(64 * MIB);
    let shared = gpu.pool.child().for_graphs().build().unwrap();
    let mut graphs: Vec<_> = (1..=15).map(|n| gpu.capture(&shared, n * MIB, n as u8)).collect();
    assert_eq!(gpu.held(), 16 * MIB);
    let on_side = |memory: Request<'_>| gpu.filled(memory, 12 * MIB, 99).map(drop);
    drop(shared.capture(&gpu.side, on_side).unwrap());
    drop(shared);
    assert_eq!(gpu.held(), 16 * MIB);
    while let Some((graph, output)) = graphs.pop() {
        gpu.pool.trim().unwrap();
        graph.launch().unwrap();
        assert_eq!(contents(output.view()), [graphs.len() as u8 + 1; 9]);
    }
}

#[test]
fn streams_share_memory_across_a_fork_or_a_join_and_not_in_between() {
    let _driver = driver();
    for (is_joined_first, held) in [(true, 12 * MIB), (false, 20 * MIB)] {
        let gpu = Gpu::open(64 * MIB);
        let branches = |memory: Request<'_>| {
            let side = memory.stream(&gpu.side);
            let mut kept = [memory.alloc(2 * MIB)?, side.alloc(2 * MIB)?];
            for (step, value) in (0..5).zip((1..).step_by(2)) {
                let [own, other] = kept.each_mut().map(|it| it.view_mut().narrow(step..step + 1));
                wait(&gpu.side, &gpu.own);
                other?.copy_from(&gpu.filled(side, 8 * MIB, value)?.view().narrow(0..1)?)?;
                if is_joined_first {
                    wait(&gpu.own, &gpu.side);
                }
                own?.copy_from(&gpu.filled(memory, 8 * MIB, value + 1)?.view().narrow(0..1)?)?;
                wait(&gpu.own, &gpu.side);
            }
            Ok::<_, Error>(kept)
        };
        let (graph, outputs) = gpu.pool.capture(&gpu.own, branches).unwrap();
        graph.launch().unwrap();
        gpu.own.synchronize().unwrap();
        assert_eq!(contents(outputs[0].view())[..5], [2, 4, 6, 8, 10]);
        assert_eq!(contents(outputs[1].view())[..5], [1, 3, 5, 7, 9]);
        assert_eq!(gpu.held(), held);
    }
}

#[test]
fn a_block_that_two_streams_use_is_reused_only_after_their_join() {
    let _driver = driver();
    let gpu = Gpu::open(64 * MIB);
    let handing_over = |memory: Request<'_>| {
        let (first, mut output) = (gpu.filled(memory, 2 * MIB, 7)?, memory.alloc(2 * MIB)?);
        let offset = first.offset();
        wait(&gpu.side, &gpu.own);
        first.record_stream(&gpu.side)?;
        gpu.kernels.copy(gpu.side.as_cuda().unwrap(), &mut output, &first);
        drop(first);
        let early = gpu.filled(memory, 2 * MIB, 1)?;
        wait(&gpu.own, &gpu.side);
        assert_ne!(early.offset(), offset);
        assert_eq!(gpu.filled(memory, 2 * MIB, 2)?.offset(), offset);
        Ok::<_, Error>(output)
    };
    let (graph, output) = gpu.pool.capture(&gpu.own, handing_over).unwrap();
    graph.launch().unwrap();
    assert_eq!(contents(output.view()), vec![7; 2 * MIB]);
}

#[test]
fn an_input_that_the_capture_drops_is_kept_with_the_graph() {
    let _driver = driver();
    let gpu = Gpu::open(64 * MIB);
    let input = gpu.filled(gpu.pool.request(), 9, 7).unwrap();
    let consume = move |memory: Request<'_>| {
        let mut output = memory.alloc(9)?;
        output.copy_from(&input).map(|()| output)
    };
    let (graph, output) = gpu.pool.capture(&gpu.own, consume).unwrap();
    drop(gpu.filled(gpu.pool.request(), 9, 1));
    graph.launch().unwrap();
    assert_eq!(contents(output.view()), [7; 9]);
    drop((graph, output));
    assert_eq!(gpu.pool.stats().live_blocks(), 0);
}

#[test]
fn an_output_can_be_had_again_at_its_offset() {
    let _driver = driver();
    let gpu = Gpu::open(64 * MIB);
    let (graph, output) = gpu.capture(&gpu.pool, 4 * MIB, 7);
    let (memory, offset) = (graph.memory().request(), output.offset());
    assert_eq!(memory.alloc_at(offset, 9).unwrap_err().kind(), ErrorKind::InvalidInput);
    drop(output);
    // This takes the pages to another stream.
    let on_side = |memory: Request<'_>| gpu.filled(memory, 6 * MIB, 1).map(drop);
    let _second = graph.memory().capture(&gpu.side, on_side).unwrap();
    assert_eq!(gpu.held(), 6 * MIB);

    let output = memory.alloc_at(offset, 9).unwrap();
    graph.launch().unwrap();
    assert_eq!(contents(output.view()), [7; 9]);
    for wrong in [offset + 4097, 32 * MIB, usize::MAX - 255] {
        assert_eq!(memory.alloc_at(wrong, 9).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    gpu.pool.check();
}

#[test]
fn a_failure_or_a_panic_ends_the_capture_and_keeps_nothing() {
    let _driver = driver();
    let gpu = Gpu::open(8 * MIB);
    let too_much = gpu.pool.capture(&gpu.own, |memory| gpu.through_scratch(memory, 8 * MIB, 1));
    assert_eq!(too_much.unwrap_err().kind(), ErrorKind::OutOfMemory);
    let nested = gpu.pool.capture(&gpu.own, |_| gpu.pool.capture(&gpu.own, |it| it.alloc(1)));
    assert_eq!(nested.unwrap_err().kind(), ErrorKind::Capturing);
    let panics = || gpu.pool.capture::<(), Error>(&gpu.own, |it| panic!("{:?}", it.alloc(1)));
    assert!(catch_unwind(AssertUnwindSafe(panics)).is_err());
    let default = Stream::from_cuda(&gpu.own.as_cuda().unwrap().context().default_stream());
    let on_default = gpu.pool.capture(&default.unwrap(), |memory| memory.alloc(1));
    assert_eq!(on_default.unwrap_err().kind(), ErrorKind::InvalidInput);
    gpu.pool.trim().unwrap();
    assert_eq!(gpu.held(), 0);
}

#[test]
fn an_ordinary_pool_and_a_kv_cache_grow_during_a_capture() {
    let _driver = driver();
    let gpu = Gpu::open(64 * MIB);
    // A fill would go into the graph.
    let cache = KvCache::builder(&gpu.pool, 2, 512).zeroed(false).build().unwrap();
    let mut sequence = cache.lookup(&[]);
    let grow = |_: Request<'_>| {
        sequence.grow(5000)?;
        gpu.filled(gpu.pool.request(), 4 * MIB, 7)
    };
    let (graph, block) = gpu.pool.capture(&gpu.own, grow).unwrap();
    graph.launch().unwrap();
    assert_eq!((contents(block.view()), sequence.len()), (vec![7; 4 * MIB], 5000));
}
