use device_arena::ErrorKind::{InvalidInput, OutOfMemory, Overflow};
use device_arena::{Arena, CpuDevice, Device, Pool, PoolBlock, WrappedDevice};

use crate::scale::scaled;
use crate::{MIB, cpu, cpu_pool, refused};

#[test]
fn a_request_over_the_limit_says_what_is_live_and_the_next_succeeds() {
    let pool = cpu_pool(8 * MIB);
    let _kept = [pool.alloc(3 * MIB).unwrap(), pool.alloc(MIB).unwrap()];
    refused(
        pool.alloc(5 * MIB),
        OutOfMemory,
        &["cpu", "5.0 MiB", "4.0 MiB", "2 blocks", "8.0 MiB"],
    );
    refused(pool.alloc(usize::MAX), Overflow, &["overflows"]);
    pool.alloc(4 * MIB).unwrap();
    let stats = pool.stats();
    assert_eq!((stats.allocations(), stats.failures(), stats.live_blocks()), (3, 2, 2));
    assert_eq!(
        (stats.live_peak(), stats.held_peak(), stats.high_water()),
        (8 * MIB, 8 * MIB, 8 * MIB)
    );
}

#[test]
fn fragmentation_cannot_break_the_limit() {
    let pool = cpu_pool(8 * MIB);
    let mut blocks: Vec<_> = (0..64).map(|_| pool.zeros::<u8>(&[MIB / 8]).unwrap()).collect();
    blocks.retain(|block| block.offset() % (MIB / 4) == 0);
    blocks.iter_mut().for_each(|block| block.as_mut_slice().unwrap().fill(1));
    let large = pool.zeros::<u8>(&[4 * MIB]).unwrap();
    assert!(large.offset() > 7 * MIB && pool.stats().held_peak() == 8 * MIB);
    assert!(blocks.iter().all(|block| block.as_slice().unwrap() == vec![1; MIB / 8]));
}

#[test]
fn an_exact_fit_succeeds_behind_many_near_misses_of_its_class() {
    let sizes = [vec![MIB + 512], vec![MIB; 20]].concat();
    let pool = Pool::builder(WrappedDevice::from_vec(vec![0; 22 * MIB]))
        .limit(21 * (MIB + 256) + 512)
        .build()
        .unwrap();
    let pairs = sizes.iter().map(|&size| (pool.alloc(size).unwrap(), pool.alloc(256).unwrap()));
    let (holes, _walls): (Vec<_>, Vec<_>) = pairs.unzip();
    drop(holes);
    assert_eq!(pool.alloc(MIB + 512).unwrap().offset(), 0);
}

#[test]
fn sizes_and_counts_go_beyond_32_and_16_bits() {
    let pool = Pool::builder(CpuDevice::builder().capacity(8 << 30).build().unwrap())
        .limit(8 << 30)
        .build()
        .unwrap();
    let _claim = pool.growable(5 << 30).unwrap();
    let many: Vec<_> = (0..200_000).map(|_| pool.alloc(1).unwrap()).collect();
    assert_eq!(many[199_999].offset(), (5 << 30) + 199_999 * 256);
}

#[test]
fn a_reserved_device_is_brought_under_the_limit() {
    let mut device = cpu();
    device.reserve(8 * MIB).unwrap();
    let pool = Pool::builder(device).limit(MIB + 1).build().unwrap();
    assert_eq!((pool.stats().held_bytes(), pool.device().size()), (MIB, MIB));
}

#[test]
fn a_growable_block_takes_memory_only_as_it_grows_and_never_moves() {
    let pool = cpu_pool(4 * MIB);
    let mut cache = pool.growable(1 << 30).unwrap();
    let start = cache.data();
    assert_eq!(pool.stats().held_bytes(), 0);
    cache.resize(3 * MIB).unwrap();
    cache.as_mut_slice().unwrap().fill(3);
    refused(pool.alloc(2 * MIB), OutOfMemory, &["3.0 MiB"]);
    refused(cache.resize(5 * MIB), OutOfMemory, &["4.0 MiB"]);
    refused(cache.resize(2 << 30), InvalidInput, &["maximum"]);

    // Shrinking to a size that is no multiple of the page loses no live byte.
    cache.resize(MIB + 1).unwrap();
    let _other = pool.zeros::<u8>(&[2 * MIB]).unwrap();
    pool.trim().unwrap();
    assert!(cache.data() == start && cache.as_slice().unwrap() == vec![3; MIB + 1]);
    assert_eq!(pool.stats().held_bytes(), 3 * MIB + pool.device().page_size().unwrap().get());
}

#[test]
fn a_block_outlives_its_pool() {
    let mut tensor = cpu_pool(MIB).empty::<i64>(&[2]).unwrap();
    tensor.copy_from_host(&[4, 2]).unwrap();
    let tensor = tensor.reshape(&[1, 2]).unwrap().transpose(0, 1).unwrap();
    assert_eq!(std::thread::spawn(move || tensor.to_vec()).join().unwrap().unwrap(), [4, 2]);
}

#[test]
fn a_tensor_over_part_of_a_block_frees_all_of_it() {
    let pool = cpu_pool(MIB);
    drop(pool.alloc(MIB).unwrap().into_tensor::<u8>(&[1]).unwrap());
    assert_eq!(pool.stats().live_bytes(), 0);
}

#[test]
fn each_request_can_have_an_arena_in_one_pool() {
    let pool = cpu_pool(3 * MIB);
    let arenas = [(); 2].map(|()| Arena::new(pool.alloc(MIB).unwrap().into_device().unwrap()));
    let mut tensors = arenas.each_ref().map(|arena| arena.zeros::<u8>(&[MIB]).unwrap());
    tensors[1].copy_from_host(&vec![1; MIB]).unwrap();
    assert!(tensors[0].to_vec().unwrap() == vec![0; MIB]);
    refused(arenas[0].alloc(1), OutOfMemory, &["capacity"]);
}

#[test]
fn threads_under_a_tight_limit_never_see_each_others_bytes() {
    let pool = cpu_pool(2 * MIB);
    let exchange = std::sync::Mutex::new(Vec::<(u8, PoolBlock)>::new());
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for step in 0..scaled(5000) {
            if let Ok(mut block) = pool.alloc(random.usize(..200_000) >> random.u32(..8)) {
                let mark = random.u8(1..);
                block.as_mut_slice().unwrap().fill(mark);
                exchange.lock().unwrap().push((mark, block));
            }
            let mut all = exchange.lock().unwrap();
            let at = random.usize(..60);
            let taken = (at < all.len()).then(|| all.swap_remove(at));
            drop(all);
            if let Some((mark, block)) = taken {
                assert!(block.as_slice().unwrap() == vec![mark; block.len()]);
            }
            if step % 500 == 0 {
                pool.trim().unwrap();
            }
        }
    };
    std::thread::scope(|threads| (0..4).for_each(|seed| drop(threads.spawn(move || work(seed)))));
    exchange.lock().unwrap().clear();
    let stats = pool.stats();
    assert!(
        stats.failures() > 0 && stats.live_bytes() == 0 && stats.held_peak() <= 2 * MIB,
        "{stats:?}"
    );
}

#[test]
fn a_refusal_says_when_pages_or_claims_are_the_cause() {
    let pool = cpu_pool(1000);
    assert_eq!((pool.limit(), Pool::new(cpu()).unwrap().limit()), (Some(1000), None));
    refused(pool.alloc(10), OutOfMemory, &["counts whole"]);
    let _claim = pool.growable(3 << 30).unwrap();
    refused(pool.growable(2 << 30), OutOfMemory, &["growable blocks have set aside 3.0 GiB"]);
}

#[test]
fn a_zeroed_request_clears_blocks_and_what_they_grow_by() {
    let pool = cpu_pool(8 * MIB);
    let zeroed = pool.request().zeroed(true);
    for len in [100, MIB] {
        pool.alloc(len).unwrap().as_mut_slice().unwrap().fill(7);
        assert!(zeroed.alloc(len).unwrap().as_slice().unwrap() == vec![0; len]);

        let mut growing = zeroed.growable(MIB).unwrap();
        growing.resize(len).unwrap();
        growing.as_mut_slice().unwrap().fill(7);
        growing.resize(2).unwrap();
        growing.resize(len).unwrap();
        assert!(growing.as_slice().unwrap() == [vec![7; 2], vec![0; len - 2]].concat());
    }
}

#[test]
fn zeroed_padding_stops_at_the_end_of_wrapped_memory() {
    let mut buffer = vec![7u8; 2048];
    let start = buffer.as_ptr().align_offset(256);
    let pointer = std::ptr::NonNull::new(buffer.as_mut_ptr().wrapping_add(start)).unwrap();
    // SAFETY: each device is dropped before the next is made, and before the buffer is read.
    let device = || unsafe { device_arena::WrappedDevice::from_raw(pointer, 1000) };
    device_arena::Pool::new(device()).unwrap().zeros::<u8>(&[999]).unwrap();
    device_arena::Arena::new(device()).zeros::<u8>(&[999]).unwrap();
    assert!(buffer[start..][..1000] == [0; 1000] && buffer[start + 1000] == 7);
}
