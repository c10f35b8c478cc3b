//! Pools that sleep and wake on a GPU.

use device_arena::device::FileDevice;
use device_arena::{Arena, CpuDevice, CudaDevice, Error, ErrorKind, KvCache, Pool, Result};

use crate::conformance::{MIB, contents, pattern};
use crate::support::kernels::Kernels;
use crate::support::pinned;
use crate::{driver, second_stream};

/// Gives the bytes saved.
fn try_sleep(pool: &Pool, target: &Pool) -> Result<usize> {
    // SAFETY: no test keeps an operand across a sleep.
    unsafe { pool.sleep(target) }.map(|slept| slept.saved_bytes())
}

fn sleep(pool: &Pool, target: &Pool) -> usize {
    try_sleep(pool, target).unwrap()
}

fn host() -> Pool {
    Pool::new(CpuDevice::new().unwrap()).unwrap()
}

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

#[test]
fn a_pool_sleeps_in_any_other_and_wakes_with_its_bytes() {
    let _driver = driver();
    let pool = Pool::builder(CudaDevice::new(0).unwrap()).limit(24 * MIB).build().unwrap();
    let model = pool.child().build().unwrap();
    let (mut weights, bytes) = (model.alloc(11 * MIB).unwrap(), pattern(1, 11 * MIB));
    weights.copy_from_host(&bytes).unwrap();
    let others = [
        Pool::new(pinned(12 * MIB).unwrap()),
        Pool::new(FileDevice::new(std::env::temp_dir()).unwrap()),
        Pool::new(CudaDevice::new(0).unwrap()),
    ];
    for target in others.map(Result::unwrap).into_iter().chain([host()]) {
        assert_eq!((sleep(&model, &target), pool.stats().held_bytes()), (12 * MIB, 0));
        assert_eq!(kind(weights.zero()), Some(ErrorKind::Asleep));
        assert_eq!(kind(weights.use_on(pool.device().stream().unwrap())), Some(ErrorKind::Asleep));
        drop(pool.zeros::<u8>(&[24 * MIB]).unwrap());
        model.wake().unwrap();
        assert!(contents(weights.view()) == bytes && target.stats().live_bytes() == 0);
    }
    // SAFETY: as above.
    unsafe { model.sleep_discarding() }.unwrap();
    pool.alloc(24 * MIB).unwrap().copy_from_host(&vec![9; 24 * MIB]).unwrap();
    model.wake().unwrap();
    assert!(contents(weights.view()) == vec![0; 11 * MIB]);
}

#[test]
fn work_that_is_queued_on_several_streams_finishes_first() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    let (kernels, streams) =
        (Kernels::load(device.context()), [0; 3].map(|_| second_stream(&device)));
    let pool = Pool::new(device).unwrap();
    let cache = KvCache::builder(&pool, 1, 4096).stream(&streams[2]).build().unwrap();
    let mut blocks = streams.each_ref().map(|it| pool.request().stream(it).alloc(3 * MIB).unwrap());
    let mut sequence = cache.lookup(&[]);
    sequence.grow(16).unwrap();
    for (block, stream) in blocks.iter_mut().zip(streams.iter().rev()) {
        block.use_on(stream).unwrap();
        kernels.fill(stream.as_cuda().unwrap(), block, 5);
    }
    kernels.fill(streams[2].as_cuda().unwrap(), &mut sequence.block_mut(0, 0).unwrap(), 6);
    let (host, [freed, kept @ ..]) = (host(), blocks);
    let saved = sleep(&pool, &host);
    drop(freed);
    assert_eq!(host.stats().live_bytes(), saved - 4 * MIB);
    pool.wake().unwrap();
    assert!(kept.iter().all(|block| contents(block.view()) == vec![5; 3 * MIB]));
    assert!(contents(sequence.block(0, 0).unwrap()) == vec![6; 16 * 4096]);
}

#[test]
fn a_graph_refuses_to_launch_while_any_of_its_memory_sleeps_and_replays_afterwards() {
    let _driver = driver();
    let device = CudaDevice::new(0).unwrap();
    let stream = second_stream(&device);
    let (pool, host) = (Pool::new(device).unwrap(), host());
    let [weights, graphs, workspace] = [0; 3].map(|_| pool.child().build().unwrap());
    let mut input = weights.alloc(MIB).unwrap();
    let work = |memory: device_arena::pool::Request<'_>| {
        let (mut output, mut scratch) = (memory.alloc(MIB)?, memory.alloc(16 * MIB)?);
        let mut far = scratch.view_mut().narrow(15 * MIB..16 * MIB)?;
        far.copy_from(&input).and_then(|()| output.copy_from(&far))?;
        assert_eq!(kind(try_sleep(&weights, &host)), Some(ErrorKind::Capturing));
        Ok::<_, Error>(output)
    };
    let (graph, output) = graphs.capture(&stream, work).unwrap();
    let memory = workspace.request().stream(&stream).alloc(MIB).unwrap();
    let arena = Arena::new(memory.into_device().unwrap());
    let (second, _) = arena.capture(|| arena.zeros::<u8>(&[100])).unwrap();

    for (mark, sleeper) in (1..).zip([&graphs, &weights]) {
        input.copy_from_host(&vec![mark; MIB]).unwrap();
        assert_eq!(sleep(sleeper, &host), 2 * MIB);
        assert_eq!(kind(graph.launch()), Some(ErrorKind::Asleep));
        sleeper.wake().and_then(|()| graph.launch()).unwrap();
        assert!(contents(output.view()) == vec![mark; MIB]);
    }
    sleep(&workspace, &host);
    assert_eq!(kind(second.launch()), Some(ErrorKind::Asleep));
    workspace.wake().and_then(|()| second.launch()).unwrap();
    // All of it can end asleep.
    sleep(&pool, &host);
}

#[test]
fn idle_prefixes_come_back_from_a_tier_in_a_file() {
    let _driver = driver();
    let pool = Pool::new(CudaDevice::new(0).unwrap()).unwrap();
    let disk = Pool::new(FileDevice::new(std::env::temp_dir()).unwrap()).unwrap();
    let lower = KvCache::builder(&disk, 1, 256).build().unwrap();
    let cache = KvCache::builder(&pool, 1, 256).spill_to(&lower).build().unwrap();
    let (mut sequence, bytes) = (cache.lookup(&[1; 17]), pattern(1, 4096));
    sequence.grow(17).and_then(|()| sequence.block_mut(0, 0)?.copy_from_host(&bytes)).unwrap();
    sequence.publish(&[1; 17]).unwrap();
    drop(sequence);
    assert_eq!(sleep(&pool, &disk), 0);
    pool.wake().unwrap();
    assert!(contents(cache.lookup(&[1; 17]).block(0, 0).unwrap()) == bytes);
}
