//! The crate beside rayon, `bytes`, `ndarray` and `allocator-api2`.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use device_arena::{Arena, ErrorKind, Result};

use crate::{cpu_arena, refused};

/// On a pool of one thread, runs `job` in the middle of `job`, as rayon does when a task waits.
fn nested(job: fn(&dyn Fn()) -> Result<()>) -> Result<()> {
    let threads = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let wait = || assert_eq!(rayon::yield_now(), Some(rayon::Yield::Executed));
    let (outer, inner) = threads.install(|| rayon::join(|| job(&wait), || job(&|| ())));
    outer.and(inner)
}

#[test]
fn one_arena_for_each_thread_fails_when_rayon_nests_work() {
    thread_local!(static ARENA: Arena = cpu_arena());
    let job =
        |wait: &dyn Fn()| ARENA.with(|arena| arena.scope(|scope| scope.alloc(8).map(|_| wait())));
    refused(nested(job), ErrorKind::ScopeOpen, &[]);
}

/// The pattern of the manual.
#[test]
fn a_stack_of_arenas_for_each_thread_serves_nested_work() {
    static MADE: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static SPARE: RefCell<Vec<Arena>> = const { RefCell::new(Vec::new()) });
    let job = |wait: &dyn Fn()| {
        let arena = SPARE.with_borrow_mut(Vec::pop).unwrap_or_else(|| {
            MADE.fetch_add(1, Relaxed);
            cpu_arena()
        });
        let result = arena.scope(|scope| {
            let mut own = scope.zeros::<u8>(&[8])?;
            wait();
            assert_eq!(own.as_slice()?, [0; 8]);
            own.as_mut_slice().map(|bytes| bytes.fill(1))
        });
        SPARE.with_borrow_mut(|spare| spare.push(arena));
        result
    };
    assert_eq!((nested(job), MADE.load(Relaxed)), (Ok(()), 2));
}

#[test]
fn bytes_own_a_pool_block_until_their_last_slice_goes() {
    let parent = crate::cpu_pool(1 << 20);
    let pool = parent.child().build().unwrap();
    let mut block = pool.alloc(1000).unwrap().into_host().unwrap();
    block.as_mut().fill(7);
    let address = block.as_ref().as_ptr();
    let bytes = bytes::Bytes::from_owner(block);
    assert_eq!((bytes.as_ptr(), bytes.len()), (address, 1000));

    let tail = bytes.slice(990..);
    drop((bytes, pool));
    assert_eq!(parent.stats().live_bytes(), 1000);
    std::thread::spawn(move || assert_eq!(tail, [7; 10][..])).join().unwrap();
    assert_eq!(parent.stats().live_bytes(), 0);
    assert!(bytes::Bytes::from_owner(parent.alloc(0).unwrap().into_host().unwrap()).is_empty());
}

#[test]
fn bytes_outlast_a_sleep_and_an_owner_refuses_to_be_read_in_it() {
    let (pool, host) = (crate::cpu_pool(8 << 20), crate::cpu_pool(8 << 20));
    let [mut kept, dropped, owner] =
        [(); 3].map(|()| pool.alloc(1000).unwrap().into_host().unwrap());
    kept.as_mut().fill(7);
    let [kept, dropped] = [kept, dropped].map(bytes::Bytes::from_owner);
    // SAFETY: no byte is read until the pool wakes.
    unsafe { pool.sleep(&host) }.unwrap();
    drop(dropped);
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| owner.as_ref().len()));
    assert!(panic.unwrap_err().downcast_ref::<String>().unwrap().contains("while it sleeps"));
    pool.wake().unwrap();
    assert_eq!((&kept[..], pool.stats().live_bytes()), (&[7; 1000][..], 2000));
}

#[test]
#[cfg(feature = "ndarray")]
fn an_ndarray_view_reaches_the_tensors_elements_and_no_others() {
    let arena = cpu_arena();
    let mut x = arena.zeros::<i32>(&[2, 3]).unwrap();
    let (left, right) = x.view_mut().split_at(1, 1).unwrap();
    let mut turned = right.transpose(0, 1).unwrap();
    turned.as_array_mut().unwrap().assign(&ndarray::array![[1, 2], [3, 4]]);
    assert_eq!(left.narrow(0, 0..0).unwrap().as_array_mut().unwrap().shape(), [0, 1]);
    assert_eq!(x.as_slice().unwrap(), [0, 1, 3, 0, 2, 4]);
    assert_eq!(x.view().broadcast(&[5, 2, 3]).unwrap().as_array().unwrap().sum(), 50);
    assert_eq!(arena.zeros::<f32>(&[]).unwrap().as_array().unwrap().first(), Some(&0.0));

    let foreign =
        device_arena::WrappedDevice::from_vec(vec![0; 1024]).with_id("cuda:0".parse().unwrap());
    refused(
        Arena::new(foreign).empty::<f32>(&[1]).unwrap().as_array(),
        ErrorKind::NotHostMemory,
        &[],
    );
}

#[test]
#[cfg(feature = "allocator-api2")]
fn a_vec_lives_in_a_scope_and_leaves_only_zeros() {
    use allocator_api2::vec::Vec;

    #[repr(align(1024))]
    struct Wide(u8);

    let arena = cpu_arena().with_limit(crate::MIB);
    let used = arena.scope(|scope| {
        let mut values = Vec::new_in(scope);
        (0..100).for_each(|n| values.push(Wide(n)));
        assert!(values.as_ptr().is_aligned() && values.iter().map(|wide| wide.0).eq(0..100));
        assert!(values.try_reserve(1024).is_err());
        assert!(Vec::<u8, _>::new_in(&arena).try_reserve(1).is_err());
        Ok(scope.used_bytes())
    });
    assert!(arena.alloc(used.unwrap()).unwrap().as_slice().unwrap().iter().all(|&byte| byte == 0));

    let foreign =
        device_arena::WrappedDevice::from_vec(vec![0; 1024]).with_id("cuda:0".parse().unwrap());
    let foreign = Arena::new(foreign);
    assert!(Vec::<u8, _>::new_in(&foreign).try_reserve(1).is_err() && foreign.used_bytes() == 0);
}

#[test]
#[cfg(feature = "allocator-api2")]
fn an_empty_box_neither_fails_nor_hides_a_leaked_one() {
    use allocator_api2::boxed::Box;

    let mut arena = cpu_arena();
    drop(Box::new_in((), &arena));
    std::mem::forget(Box::new_in((1u8, 2u64), &arena));
    drop(Box::new_in((), &arena));
    arena.reset();
    assert_eq!(arena.alloc(16).unwrap().as_slice().unwrap(), [0; 16]);
}

#[test]
#[cfg(feature = "allocator-api2")]
fn a_leaked_arena_leaves_no_collections_bytes_in_a_borrowed_buffer() {
    use allocator_api2::boxed::Box;

    let mut buffer = vec![0; 1024];
    let arena = Arena::new(device_arena::WrappedDevice::from_slice(&mut buffer));
    assert_eq!(arena.scope(|scope| Ok(Box::leak(Box::new_in([7u8; 64], scope))[0])), Ok(7));
    std::mem::forget(arena);
    assert_eq!(buffer, [0; 1024]);
}

#[test]
#[cfg(feature = "allocator-api2")]
fn a_vec_in_a_pool_keeps_to_its_limit_and_frees_its_blocks() {
    use allocator_api2::alloc::{Allocator, Layout};

    let pool = crate::cpu_pool(crate::MIB);
    let mut values = allocator_api2::vec::Vec::new_in(pool.clone());
    (0..1000u32).for_each(|n| values.push(n));
    assert!(values.try_reserve(crate::MIB).is_err() && values.iter().copied().eq(0..1000));
    assert_eq!(pool.stats().live_bytes(), values.capacity() * 4);
    std::thread::spawn(move || drop(values)).join().unwrap();

    for size in [0, 1] {
        let layout = Layout::from_size_align(size, 4096).unwrap();
        let start = pool.allocate(layout).unwrap().cast::<u8>();
        assert_eq!((start.addr().get() % 4096, pool.stats().live_bytes()), (0, size));
        // SAFETY: the pool has just given out this block.
        unsafe { pool.deallocate(start, layout) };
    }
    assert_eq!(pool.stats().live_bytes(), 0);
    assert!(pool.alloc(8192).unwrap().as_slice().unwrap().iter().all(|&byte| byte == 0));
}

#[test]
#[cfg(feature = "allocator-api2")]
fn a_collection_that_is_leaked_in_a_pool_is_never_handed_out_again() {
    use allocator_api2::boxed::Box;
    use device_arena::Pool;

    let pool = crate::cpu_pool(crate::MIB);
    let child = pool.child().build().unwrap();
    let nested = Pool::new(pool.alloc(64 << 10).unwrap().into_device().unwrap()).unwrap();
    for inner in [child, nested] {
        std::mem::forget(Box::new_in([0xAB_u8; 64], &inner));
    }
    let blocks: Vec<_> = std::iter::from_fn(|| pool.alloc(256).ok()).collect();
    assert!(blocks.len() > 1000);
    assert!(blocks.iter().all(|block| !block.as_slice().unwrap().contains(&0xAB)));
}
