//! Pools that sleep and wake, on the host.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use device_arena::pool::{Change, Slept};
use device_arena::{
    Arena, CpuDevice, DType, Data, Device, Error, ErrorKind, Pool, PoolBlock, Result, Shape,
    ShapeCache, WrappedDevice,
};

use crate::{MIB, cpu, cpu_pool, refused};

pub fn sleep(pool: &Pool, target: &Pool) -> Result<Slept> {
    // SAFETY: no test keeps a slice across a sleep.
    unsafe { pool.sleep(target) }
}

pub fn discard(pool: &Pool) -> Result<Slept> {
    // SAFETY: as above.
    unsafe { pool.sleep_discarding() }
}

#[track_caller]
pub fn is_refused_asleep<T>(result: Result<T>) {
    refused(result, ErrorKind::Asleep, &["asleep", "wake"]);
}

/// A block in which each 4 KiB starts with its own number.
fn marked(pool: &Pool, len: usize, mark: u8) -> PoolBlock {
    let mut block = pool.alloc(len).unwrap();
    for (number, part) in block.as_mut_slice().unwrap().chunks_mut(4096).enumerate() {
        part.fill(mark);
        part[0] = number as u8 ^ (number >> 8) as u8;
    }
    block
}

#[track_caller]
fn has_mark(block: &PoolBlock, mark: u8) {
    let mut expected = [mark; 4096];
    for (number, part) in block.as_slice().unwrap().chunks(4096).enumerate() {
        expected[0] = number as u8 ^ (number >> 8) as u8;
        assert!(part == &expected[..part.len()], "part {number} of {block:?}");
    }
}

fn held(pool: &Pool) -> usize {
    pool.check();
    pool.stats().held_bytes()
}

/// A pool of 64 MiB, a child of it, and a pool to sleep in.
fn pools() -> (Pool, Pool, Pool) {
    let pool = cpu_pool(64 * MIB);
    let model = pool.child().build().unwrap();
    (pool, model, cpu_pool(1024 * MIB))
}

#[test]
fn a_sleeping_pool_holds_nothing_and_wakes_at_the_same_addresses() {
    let (pool, model, host) = pools();
    let weights = marked(&model, 48 * MIB, 7);
    let (address, pages) = (weights.data(), model.held_pages());
    let slept = sleep(&model, &host).unwrap();
    assert_eq!((slept.freed_bytes(), slept.saved_bytes()), (48 * MIB, 48 * MIB));
    assert_eq!((held(&pool), held(&model), host.stats().live_bytes()), (0, 0, 48 * MIB));
    let stats = pool.stats();
    assert_eq!((stats.live_bytes(), stats.sleeping_bytes()), (48 * MIB, 48 * MIB));
    assert_eq!((pool.available(), model.available()), (64 * MIB, 0));
    assert!(model.is_asleep() && !pool.is_asleep() && model.held_pages().is_empty());
    assert_eq!(pool.sleeping_pages(), pages);

    let other = marked(&pool, 64 * MIB, 9);
    let error = model.wake().unwrap_err();
    assert!(error.is_temporary() && model.is_asleep(), "{error}");
    has_mark(&other, 9);
    drop(other);
    model.wake().unwrap();
    has_mark(&weights, 7);
    assert_eq!((weights.data(), held(&host), pool.stats().sleeping_bytes()), (address, 0, 0));
    assert!(pool.stats().held_peak() <= 64 * MIB && pool.available() == 16 * MIB);
    assert!(pool.sleeping_pages().is_empty());
}

#[test]
fn what_is_discarded_wakes_as_zeros_even_on_pages_that_moved() {
    let (pool, model, _) = pools();
    let blocks = [marked(&model, 40 * MIB, 7), marked(&model, 100, 7)];
    assert_eq!(discard(&model).unwrap().saved_bytes(), 0);
    drop(marked(&pool, 64 * MIB, 9));
    model.wake().unwrap();
    for block in blocks {
        assert!(block.as_slice().unwrap().chunks(4096).all(|it| it == &[0; 4096][..it.len()]));
    }
}

#[test]
fn a_root_sleeps_with_its_descendants_and_growable_blocks() {
    let (pool, model, host) = pools();
    let grandchild = model.child().reserve(8 * MIB).build().unwrap();
    let blocks = [&pool, &model, &grandchild].map(|it| marked(it, MIB + 100, 3));
    let mut growing = model.growable(1 << 30).unwrap();
    growing.resize(5 * MIB).unwrap();
    growing.as_mut_slice().unwrap().fill(4);
    let available = pool.available();
    sleep(&pool, &host).unwrap();
    assert!(held(&pool) == 0 && grandchild.is_asleep());
    is_refused_asleep(growing.resize(6 * MIB));
    is_refused_asleep(growing.resize(0));
    pool.wake().unwrap();
    assert_eq!(pool.available(), available);
    blocks.iter().for_each(|block| has_mark(block, 3));
    growing.resize(6 * MIB).unwrap();
    assert!(growing.as_slice().unwrap()[..5 * MIB] == vec![4; 5 * MIB]);
}

#[test]
fn every_use_of_a_sleeping_pool_is_an_error() {
    let (pool, model, host) = pools();
    let (mut block, mut awake) = (marked(&model, MIB, 1), pool.alloc(MIB).unwrap());
    let mut tensor = model.zeros::<f32>(&[64, 64]).unwrap();
    let arena = Arena::new(model.alloc(4 * MIB).unwrap().into_device().unwrap());
    let mut device = model.alloc(MIB).unwrap().into_device().unwrap();
    let inner = Pool::new(model.alloc(MIB).unwrap().into_device().unwrap()).unwrap();
    let (carved, nested) = (arena.alloc(100).unwrap(), inner.alloc(100).unwrap());
    drop(model.alloc(256));
    sleep(&model, &host).unwrap();

    for len in [0, 1, MIB] {
        is_refused_asleep(model.alloc(len));
    }
    is_refused_asleep(model.growable(MIB));
    is_refused_asleep(model.child().build());
    is_refused_asleep(model.device().commit(0..MIB));
    is_refused_asleep(block.as_slice());
    is_refused_asleep(block.view().narrow(1..9).unwrap().into_slice());
    is_refused_asleep(block.as_mut_slice());
    is_refused_asleep(block.zero());
    is_refused_asleep(block.copy_to_host(&mut vec![0; MIB]));
    is_refused_asleep(block.copy_from(&awake));
    is_refused_asleep(awake.copy_from(&block));
    is_refused_asleep(tensor.to_vec());
    is_refused_asleep(tensor.view().narrow(1, 0..3).unwrap().to_vec());
    is_refused_asleep(tensor.view_mut().narrow(1, 0..3).unwrap().zero());
    is_refused_asleep(carved.as_slice());
    is_refused_asleep(arena.zeros::<u8>(&[MIB]));
    is_refused_asleep(device.copy_to_host(0, &mut [0; 4]));
    is_refused_asleep(nested.as_slice());
    is_refused_asleep(inner.alloc(1));
    is_refused_asleep(sleep(&pool, &host).and_then(|_| sleep(&host, &model)));
    pool.wake().and_then(|()| model.wake()).unwrap();
    has_mark(&block, 1);
    assert!(carved.as_slice().is_ok() && inner.alloc(1).is_ok());
}

#[test]
fn a_block_that_is_freed_asleep_takes_its_saved_copy_along() {
    let (pool, model, host) = pools();
    let [first, second, third] = [1, 2, 3].map(|mark| marked(&model, 16 * MIB, mark));
    let mut growing = model.growable(1 << 30).unwrap();
    growing.resize(8 * MIB).unwrap();
    sleep(&model, &host).unwrap();
    for (block, left) in [(first, 40), (third, 24)] {
        drop(block);
        assert_eq!((held(&host), pool.stats().sleeping_bytes()), (left * MIB, left * MIB));
    }
    drop(growing);
    assert_eq!((held(&host), held(&pool)), (16 * MIB, 0));

    let other = marked(&pool, 48 * MIB, 9);
    model.wake().unwrap();
    has_mark(&second, 2);
    has_mark(&other, 9);
    sleep(&model, &host).unwrap();
    drop((model, second, other));
    pool.trim().unwrap();
    assert_eq!((held(&host), held(&pool), pool.available()), (0, 0, 64 * MIB));
}

#[test]
fn sleeping_or_waking_twice_changes_nothing() {
    let (pool, model, host) = pools();
    let block = marked(&model, 8 * MIB, 1);
    model.wake().unwrap();
    sleep(&model, &host).unwrap();
    assert_eq!(sleep(&model, &host), Ok(Slept::default()));
    pool.trim().and_then(|()| model.trim()).unwrap();
    assert_eq!(held(&host), 8 * MIB);
    model.wake().and_then(|()| model.wake()).unwrap();
    has_mark(&block, 1);
    assert_eq!((held(&pool), held(&host)), (8 * MIB, 0));

    sleep(&model, &host).and_then(|_| discard(&pool)).unwrap();
    assert_eq!(held(&host), 8 * MIB);
    pool.wake().and_then(|()| discard(&model)).and_then(|_| discard(&model)).unwrap();
    assert_eq!((held(&host), model.wake(), block.as_slice().unwrap()[1]), (0, Ok(()), 0));
}

#[test]
fn pools_sleep_apart_and_wake_one_by_one() {
    let (pool, model, host) = pools();
    let [weights, scratch, early] = [(); 3].map(|()| model.child().build().unwrap());
    let owners = [&model, &weights, &scratch, &early];
    let blocks: Vec<_> = (0..200).map(|at| marked(owners[at % 4], 10_000, at as u8)).collect();
    sleep(&early, &host).and_then(|_| sleep(&model, &host)).unwrap();
    assert_eq!(held(&pool), 0);

    weights.wake().unwrap();
    assert_eq!(owners.map(Pool::is_asleep), [true, false, true, true]);
    has_mark(&blocks[1], 1);
    has_mark(&marked(&weights, MIB, 1), 1);
    sleep(&model, &host).unwrap();
    model.wake().unwrap();
    assert_eq!(owners.map(Pool::is_asleep), [false, false, false, true]);
    early.wake().unwrap();
    blocks.iter().enumerate().for_each(|(at, block)| has_mark(block, at as u8));
    assert_eq!(held(&host), 0);
}

#[test]
fn a_reservation_is_free_asleep_and_taken_again_to_wake() {
    let (pool, _, host) = pools();
    let model = pool.child().reserve(48 * MIB).build().unwrap();
    let _block = model.alloc(MIB).unwrap();
    sleep(&model, &host).unwrap();
    let other = pool.alloc(32 * MIB).unwrap();
    refused(model.wake(), ErrorKind::OutOfMemory, &["cannot wake a pool of 48.0 MiB", "sleep"]);
    drop(other);
    model.wake().unwrap();
    assert_eq!(pool.available(), 16 * MIB);

    sleep(&model, &host).unwrap();
    pool.set_limit(32 * MIB).unwrap();
    assert!(!model.wake_within(Duration::MAX).unwrap_err().is_temporary());
    assert!(model.set_limit(4096).is_err());
    model.release_reservation();
    model.wake().unwrap();
    assert_eq!(pool.available(), 31 * MIB);
}

#[test]
fn waking_waits_in_line_and_sleep_serves_those_who_wait() {
    let (pool, first, host) = pools();
    let second = pool.child().build().unwrap();
    let one = marked(&first, 40 * MIB, 1);
    sleep(&first, &host).unwrap();
    let two = marked(&second, 40 * MIB, 2);

    let mut context = Context::from_waker(Waker::noop());
    let mut waking = pin!(first.wake_async());
    assert!(waking.as_mut().poll(&mut context).is_pending());
    refused(pool.child().reserve(MIB).build(), ErrorKind::OutOfMemory, &["waiting"]);
    let mut within = pin!(second.child().reserve(30 * MIB).into_future());
    assert!(within.as_mut().poll(&mut context).is_pending());
    sleep(&second, &host).unwrap();
    assert!(
        matches!(within.poll(&mut context), Poll::Ready(Err(it)) if it.kind() == ErrorKind::Asleep)
    );
    assert_eq!(waking.poll(&mut context), Poll::Ready(Ok(())));
    has_mark(&one, 1);

    std::thread::scope(|threads| {
        let waking = threads.spawn(|| second.wake_within(Duration::from_secs(60)));
        sleep(&first, &host).unwrap();
        waking.join().unwrap().unwrap();
    });
    has_mark(&two, 2);
}

#[test]
fn a_hook_can_put_one_model_to_sleep_to_wake_another() {
    let (pool, first, host) = pools();
    let second = pool.child().build().unwrap();
    let one = marked(&first, 40 * MIB, 1);
    sleep(&first, &host).unwrap();
    let _two = marked(&second, 40 * MIB, 2);
    let (other, waking) = (second.clone(), first.clone());
    first.on_out_of_memory(move |_| {
        refused(waking.wake(), ErrorKind::InvalidInput, &["in the middle"]);
        sleep(&waking, &host).and_then(|_| sleep(&other, &host)).is_ok()
    });
    first.wake().unwrap();
    first.on_out_of_memory(|_| false);
    has_mark(&one, 1);
    assert!(second.is_asleep());
}

#[test]
fn the_hooks_of_two_pools_that_wake_at_once_do_not_wait_for_each_other() {
    let (pool, first, host) = pools();
    let models = [first, pool.child().build().unwrap()];
    let _blocks = models.each_ref().map(|model| model.alloc(MIB).unwrap());
    let in_hooks = Arc::new(std::sync::Barrier::new(2));
    for (model, other) in models.iter().zip(models.iter().rev().cloned()) {
        sleep(model, &host).unwrap();
        let (host, in_hooks) = (host.clone(), in_hooks.clone());
        model.on_out_of_memory(move |_| {
            in_hooks.wait();
            let _ = sleep(&other, &host);
            false
        });
    }
    let _all = pool.alloc(64 * MIB).unwrap();
    std::thread::scope(|threads| {
        for model in &models {
            threads.spawn(|| refused(model.wake(), ErrorKind::OutOfMemory, &["cannot wake"]));
        }
    });
    models.iter().for_each(|model| model.on_out_of_memory(|_| false));
}

#[test]
fn a_cycle_never_has_both_copies_whole() {
    let (pool, model, host) = pools();
    let (now, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    for pool in [&pool, &host] {
        let (now, most) = (now.clone(), most.clone());
        let watcher = move |change, pages: Range<usize>| match change {
            Change::Committed => {
                most.fetch_max(now.fetch_add(pages.len(), SeqCst) + pages.len(), SeqCst);
            }
            _ => _ = now.fetch_sub(pages.len(), SeqCst),
        };
        pool.watch(watcher).unwrap();
    }
    let block = marked(&model, 64 * MIB, 1);
    for _ in 0..3 {
        sleep(&model, &host).and_then(|_| model.wake()).unwrap();
        assert_eq!(now.load(SeqCst), 64 * MIB);
    }
    has_mark(&block, 1);
    assert!(most.load(SeqCst) <= 72 * MIB, "{most:?}");
}

#[test]
fn a_pool_can_sleep_in_a_relative_under_one_limit() {
    let (pool, model, _) = pools();
    let block = marked(&model, 48 * MIB, 1);
    for target in [&pool.child().build().unwrap(), &pool] {
        sleep(&model, target).unwrap();
        assert_eq!((held(&model), held(&pool)), (0, 48 * MIB));
        model.wake().unwrap();
        has_mark(&block, 1);
    }
    sleep(&model, &pool).unwrap();
    let (rest, mut waking) = (pool.alloc(16 * MIB).unwrap(), pin!(model.wake_async()));
    let mut context = Context::from_waker(Waker::noop());
    assert!(waking.as_mut().poll(&mut context).is_pending());
    drop(rest);
    assert_eq!(waking.poll(&mut context), Poll::Ready(Ok(())));
    refused(sleep(&pool, &model), ErrorKind::InvalidInput, &["in itself"]);
    refused(sleep(&model, &model), ErrorKind::InvalidInput, &["in itself"]);
}

#[test]
fn a_target_needs_no_pages_but_the_sleeper_does() {
    let (_, model, _) = pools();
    let block = marked(&model, 6 * MIB, 1);
    let fixed = Pool::new(WrappedDevice::from_vec(vec![0; 6 * MIB + 256])).unwrap();
    sleep(&model, &fixed).unwrap();
    refused(sleep(&fixed, &cpu_pool(MIB)), ErrorKind::Unavailable, &["without pages"]);
    model.wake().unwrap();
    has_mark(&block, 1);
    assert_eq!(fixed.stats().live_bytes(), 0);
}

#[cfg(unix)]
#[test]
fn a_pool_sleeps_in_a_file_that_has_no_name() {
    let (_, model, _) = pools();
    let (block, folder) = (marked(&model, 20 * MIB + 1, 1), tempfile::tempdir().unwrap());
    let name = format!("file:{}", folder.path().display());
    let disk = Pool::new(device_arena::open(&name).unwrap()).unwrap();
    sleep(&model, &disk).unwrap();
    assert!(disk.stats().live_bytes() > 20 * MIB);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    model.wake().unwrap();
    has_mark(&block, 1);
    assert_eq!(disk.stats().live_bytes(), 0);
    refused(device_arena::open(&(name + "/none")), ErrorKind::Io, &["none"]);
}

#[test]
fn a_pool_that_another_sleeps_in_can_sleep_but_not_discard() {
    let (_, model, host) = pools();
    let (block, further) = (marked(&model, 6 * MIB, 1), cpu_pool(64 * MIB));
    sleep(&model, &host).unwrap();
    refused(discard(&host), ErrorKind::InvalidInput, &["another sleeps in"]);
    sleep(&host, &further).unwrap();
    is_refused_asleep(model.wake());
    let inner = Pool::new(further.alloc(MIB).unwrap().into_device().unwrap()).unwrap();
    host.wake().and_then(|()| model.wake()).and_then(|()| discard(&host)).unwrap();
    refused(discard(&further), ErrorKind::InvalidInput, &["built on"]);
    drop(inner);
    discard(&further).unwrap();
    has_mark(&block, 1);
}

#[test]
fn the_awake_pages_are_those_that_then_sleep() {
    let (pool, model, host) = pools();
    let _of_the_parent = pool.alloc(MIB).unwrap();
    let _of_a_dropped_child = model.child().build().unwrap().alloc(2 * MIB).unwrap();
    let mut growable = model.growable(8 * MIB).unwrap();
    growable.resize(MIB).unwrap();
    let awake = model.awake_pages();
    assert_eq!(awake.iter().map(Range::len).sum::<usize>(), 3 * MIB);
    sleep(&model, &host).unwrap();
    assert_eq!((pool.sleeping_pages(), model.awake_pages()), (awake, vec![]));
    assert_eq!(pool.awake_pages().iter().map(Range::len).sum::<usize>(), MIB);
}

#[test]
fn a_full_target_leaves_the_pool_awake_and_whole() {
    let (pool, model, _) = pools();
    let (block, small) = (marked(&model, 48 * MIB, 1), cpu_pool(30 * MIB));
    refused(sleep(&model, &small), ErrorKind::OutOfMemory, &["pool to sleep in", "30.0 MiB"]);
    has_mark(&block, 1);
    assert_eq!((held(&pool), held(&small), pool.available()), (48 * MIB, 0, 16 * MIB));
}

/// The host's memory, whose calls for pages all fail from a set one on.
struct Failing(CpuDevice, Arc<AtomicUsize>);

impl Failing {
    fn count(&self) -> Result<()> {
        let left = self.1.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1));
        left.map(drop).map_err(|_| Error::new(ErrorKind::System, "the device fails"))
    }
}

// SAFETY: everything goes to the inner device.
unsafe impl Device for Failing {
    same_sizes_as_the_inner_device!();
    fn data(&self) -> Data {
        self.0.data()
    }
    fn commit(&self, range: Range<usize>) -> Result<()> {
        self.count().and_then(|()| self.0.commit(range))
    }
    unsafe fn release(&self, range: Range<usize>) -> Result<()> {
        // SAFETY: the caller's promise.
        self.count().and_then(|()| unsafe { self.0.release(range) })
    }
}

#[test]
fn devices_that_stop_working_half_way_lose_nothing() {
    let calls = Arc::new(AtomicUsize::new(usize::MAX));
    let open = || Pool::builder(Failing(cpu(), calls.clone())).limit(64 * MIB).build().unwrap();
    let (pool, host) = (open(), open());
    let model = pool.child().build().unwrap();
    let block = marked(&model, 12 * MIB, 1);
    for allowed in 0.. {
        calls.store(allowed, SeqCst);
        let cycle = sleep(&model, &host).and_then(|_| model.wake());
        let is_done = calls.swap(usize::MAX, SeqCst) > 0;
        assert!(cycle.is_ok() || !is_done);
        host.check();
        if allowed % 2 == 0 {
            sleep(&model, &host).unwrap();
            assert_eq!((held(&model), pool.available()), (0, 64 * MIB));
        }
        model.wake().unwrap();
        has_mark(&block, 1);
        assert_eq!((held(&model), host.stats().live_bytes()), (12 * MIB, 0));
        pool.trim().and_then(|()| host.trim()).unwrap();
        if is_done {
            return assert!(allowed > 10);
        }
    }
}

#[test]
fn shapes_keep_their_descriptors_through_a_discard() {
    let (_, model, _) = pools();
    let (cache, shape) =
        (ShapeCache::builder(&model).build(), Shape::new(DType::F32, &[2, 3]).unwrap());
    let cached = cache.intern(&shape).unwrap();
    discard(&model).unwrap();
    is_refused_asleep(cache.intern(&shape));
    assert_eq!(cached.host(), shape.descriptor());
    model.wake().unwrap();
    assert_eq!(
        cached.block().as_slice().unwrap(),
        bytemuck::cast_slice::<_, u8>(shape.descriptor())
    );
}

#[test]
fn other_threads_free_and_allocate_while_a_pool_sleeps_and_wakes() {
    let (pool, model, host) = pools();
    let (kept, is_over) = (marked(&model, 9 * MIB, 1), AtomicBool::new(false));
    std::thread::scope(|threads| {
        threads.spawn(|| {
            while !is_over.load(SeqCst) {
                has_mark(&marked(&pool, 3 * MIB, 2), 2);
                pool.trim().unwrap();
            }
        });
        let _over = scopeguard::guard((), |()| is_over.store(true, SeqCst));
        for round in 0..20 {
            let child = model.child().build().unwrap();
            let mut growing = model.growable(64 * MIB).unwrap();
            growing.resize(2 * MIB).unwrap();
            let blocks: Vec<_> =
                (0..16).map(|at| marked([&model, &child][at % 2], MIB, 3)).collect();
            let dropping = threads.spawn(move || {
                for block in blocks {
                    std::thread::sleep(Duration::from_micros(100 * round));
                    drop(block);
                }
                drop((growing, child));
            });
            sleep(&model, &host).and_then(|_| model.wake()).unwrap();
            has_mark(&kept, 1);
            dropping.join().unwrap();
        }
    });
    pool.trim().unwrap();
    assert_eq!((held(&pool), held(&host)), (9 * MIB, 0));
}

const UNIT: usize = 256 << 10;

/// It lends a `UNIT` at a time, and its device ends half-way through the last of them.
fn cut_short(units: usize) -> Pool {
    let alignment = device_arena::Alignment::new(UNIT).unwrap();
    let device = CpuDevice::builder().capacity(units * UNIT - UNIT / 2).alignment(alignment);
    Pool::new(device.build().unwrap()).unwrap()
}

#[test]
fn a_page_that_the_capacity_cuts_short_sleeps_within_it() {
    let (pool, host) = (cut_short(2), Pool::new(cpu()).unwrap());
    let mut block = pool.alloc(UNIT + UNIT / 2).unwrap();
    block.as_mut_slice().unwrap().fill(7);
    assert_eq!(pool.held_pages().last().unwrap().end, block.len());
    assert_eq!(pool.awake_pages(), pool.held_pages());
    assert_eq!(sleep(&pool, &host).unwrap().saved_bytes(), block.len());
    assert_eq!(pool.sleeping_pages().last().unwrap().end, block.len());
    pool.wake().unwrap();
    assert!(block.as_slice().unwrap().iter().all(|&byte| byte == 7));
    discard(&pool).unwrap();
    pool.wake().unwrap();
    assert!(block.as_slice().unwrap().iter().all(|&byte| byte == 0));
}

#[test]
fn no_whole_page_moves_to_one_that_the_capacity_cuts_short() {
    let pool = cut_short(4);
    let (first, _second) = (pool.alloc(UNIT).unwrap(), pool.alloc(UNIT).unwrap());
    pool.set_limit(3 * UNIT).unwrap();
    let spacer = pool.alloc(UNIT).unwrap();
    drop((first, spacer));
    let mut block = pool.alloc(UNIT + UNIT / 2).unwrap();
    block.as_mut_slice().unwrap().fill(7);
    assert_eq!(block.offset() + block.len(), pool.device().capacity());
    assert!(pool.stats().held_bytes() <= 3 * UNIT);
}
