//! What every device must do. A back end joins with `conformance!(name, how_to_open_one)`.
//!
//! The device needs a capacity of at least `ROOM`.

#![allow(dead_code, unused_macros, unused_imports)]

use std::task::{Context, Poll, Waker};

use device_arena::{
    Alignment, Arena, CpuDevice, DType, Data, Device, ErrorKind, KvCache, Lifetime, Order,
    PlannedArena, Planner, Pool, Sequence, Shape, ShapeCache, Trace,
};

pub const MIB: usize = 1 << 20;
pub const ROOM: usize = 32 * MIB;

/// Calls `$each!` with the name of every check, for a runner that is not `#[test]`.
macro_rules! with_checks {
    ($each:ident $(, $argument:tt)*) => {
        $each! { $($argument)* [
            growth_keeps_every_address_and_byte
            reserve_never_shrinks
            reserve_beyond_the_capacity_names_both_sizes
            copies_and_fills_are_exact_and_checked
            trim_keeps_the_prefix_and_reserve_refills
            pages_return_from_the_middle
            blocks_are_aligned_and_disjoint
            an_arena_zeros_a_blocks_padding
            a_pool_zeros_a_blocks_padding
            a_plan_zeros_a_blocks_padding
            a_full_arena_reports_it_and_goes_on
            scopes_free_scratch_and_keep_results
            arena_trim_loses_no_live_byte
            views_reach_exactly_their_elements
            shape_blocks_hold_the_descriptor
            only_host_memory_gives_slices
            only_a_block_on_the_host_can_own_bytes
            the_device_works_on_another_thread
            a_pool_keeps_its_limit_and_its_blocks
            an_arena_works_inside_a_pool_block
            cached_shapes_keep_their_addresses
            a_plan_is_served_without_overlap
            a_kv_cache_shares_copies_moves_and_gives_way
            a_kv_cache_is_a_tier_between_two_others
            a_request_is_admitted_with_its_room_or_waits_for_it
        ] }
    };
}
pub(crate) use with_checks;

macro_rules! conformance_tests {
    ({$(#[$attribute:meta])*} $open:tt []) => {};
    ({$(#[$attribute:meta])*} $open:tt [$check:ident $($rest:ident)*]) => {
        #[test]
        $(#[$attribute])*
        fn $check() {
            $crate::conformance::$check($open);
        }
        conformance_tests! { {$(#[$attribute])*} $open [$($rest)*] }
    };
}
pub(crate) use conformance_tests;

/// A module of tests, one for each check. Attributes, such as `#[ignore]`, go on each test.
macro_rules! conformance {
    ($(#[$attribute:meta])* $name:ident, $open:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use super::*;
            use $crate::conformance::conformance_tests;
            $crate::conformance::with_checks!(conformance_tests, {$(#[$attribute])*}, {$open});
        }
    };
}
pub(crate) use conformance;

/// Bytes that differ for each seed and repeat at no power of two.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at + seed * 7) % 251 + 1) as u8).collect()
}

pub fn contents(block: device_arena::BlockView<'_>) -> Vec<u8> {
    let mut bytes = vec![0; block.len()];
    block.copy_to_host(&mut bytes).unwrap();
    bytes
}

pub fn is_aligned(data: Data, alignment: usize) -> bool {
    match data {
        Data::Buffer { offset, .. } => offset.is_multiple_of(alignment),
        _ => data.address().unwrap().is_multiple_of(alignment as u64),
    }
}

fn read(device: &mut impl Device, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    device.copy_to_host(offset, &mut bytes).unwrap();
    bytes
}

pub fn growth_keeps_every_address_and_byte(mut device: impl Device) {
    let data = device.data();
    assert!(is_aligned(data, device.alignment().get()));
    device.reserve(5000).unwrap();
    device.copy_from_host(0, &pattern(1, 5000)).unwrap();
    for size in [MIB + 1, 7 * MIB, ROOM] {
        device.reserve(size).unwrap();
        assert!((size..=device.capacity()).contains(&device.size()));
        device.copy_from_host(size - 9, &pattern(2, 9)).unwrap();
        assert_eq!((device.data(), read(&mut device, 0, 5000)), (data, pattern(1, 5000)));
    }
}

pub fn reserve_never_shrinks(mut device: impl Device) {
    device.reserve(5 * MIB).unwrap();
    let size = device.size();
    for smaller in [0, 1, MIB] {
        device.reserve(smaller).unwrap();
        assert_eq!(device.size(), size);
    }
}

pub fn reserve_beyond_the_capacity_names_both_sizes(mut device: impl Device) {
    let (size, capacity) = (device.size(), device.capacity());
    for too_much in [capacity + 1, usize::MAX] {
        let error = device.reserve(too_much).unwrap_err();
        assert_eq!((error.kind(), device.size()), (ErrorKind::OutOfMemory, size));
        let text = error.to_string();
        assert!(
            text.contains(&too_much.to_string()) && text.contains(&capacity.to_string()),
            "{text}"
        );
    }
}

pub fn copies_and_fills_are_exact_and_checked(mut device: impl Device) {
    device.reserve(4 * MIB).unwrap();
    let (start, mut expected) = (2 * MIB - 501, pattern(3, 1001));
    device.copy_from_host(start, &expected).unwrap();
    device.zero(start + 3, 777).unwrap();
    expected[3..780].fill(0);
    assert_eq!(read(&mut device, start, 1001), expected);

    let size = device.size();
    device.copy_from_host(size, &[]).unwrap();
    for offset in [size - 1, usize::MAX] {
        assert_eq!(
            device.copy_from_host(offset, &[1, 2]).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert_eq!(
            device.copy_to_host(offset, &mut [0; 2]).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        assert_eq!(device.zero(offset, 2).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

pub fn trim_keeps_the_prefix_and_reserve_refills(mut device: impl Device) {
    let keep = 3 * MIB + 1;
    device.reserve(16 * MIB).unwrap();
    let (data, before) = (device.data(), device.size());
    device.copy_from_host(0, &pattern(4, keep)).unwrap();
    device.trim(keep).unwrap();
    let expected = device.page_size().map_or(before, |page| page.round_up(keep).unwrap());
    assert_eq!(device.size(), expected);
    device.reserve(16 * MIB).unwrap();
    device.zero(keep, 16 * MIB - keep).unwrap();
    assert!(device.data() == data && read(&mut device, 0, keep) == pattern(4, keep));
}

pub fn pages_return_from_the_middle(mut device: impl Device) {
    let (bytes, hole) = (pattern(5, 12 * MIB), 2 * MIB + 5..8 * MIB + 5);
    device.reserve(bytes.len()).unwrap();
    let before = device.size();
    device.copy_from_host(0, &bytes).unwrap();
    // SAFETY: nothing uses the device.
    unsafe { device.release(hole.clone()).unwrap() };
    assert_eq!(
        device.size(),
        device.page_size().map_or(before, |page| page.round_up(hole.start).unwrap())
    );
    device.reserve(bytes.len()).unwrap();
    let after = read(&mut device, 0, bytes.len());
    assert!(after[..hole.start] == bytes[..hole.start] && after[hole.end..] == bytes[hole.end..]);
}

pub fn blocks_are_aligned_and_disjoint(device: impl Device) {
    let least = device.alignment().get();
    let arena = Arena::new(device);
    let mut blocks = Vec::new();
    for (seed, len) in [0, 1, 255, 256, 257, 1000, 3 * MIB, 0, 77].into_iter().enumerate() {
        for alignment in [1, 4096] {
            let mut block = arena.alloc_aligned(len, Alignment::new(alignment).unwrap()).unwrap();
            assert!(block.len() == len && is_aligned(block.data(), alignment.max(least)));
            block.copy_from_host(&pattern(seed + alignment, len)).unwrap();
            blocks.push((seed + alignment, block));
        }
    }
    for (seed, block) in &blocks {
        assert!(contents(block.view()) == pattern(*seed, block.len()), "{block:?}");
    }
}

pub fn an_arena_zeros_a_blocks_padding(mut device: impl Device) {
    device.reserve(2 * MIB).unwrap();
    device.copy_from_host(0, &pattern(1, 2 * MIB)).unwrap();
    // With a limit, AddressSanitizer leaves no gaps.
    let arena = Arena::new(&mut device).with_limit(2 * MIB);
    arena.alloc(1).unwrap();
    let start = arena.used_bytes();
    for (len, alignment) in [(1, 1), (0, 1 << 16), (257, 4096), (MIB + 3, 1), (1001, 1)] {
        arena.alloc_zeroed(len, Alignment::new(alignment).unwrap()).unwrap();
    }
    let mut expected = pattern(1, 2 * MIB);
    expected[start..arena.used_bytes()].fill(0);
    drop(arena);
    assert!(read(&mut device, 0, 2 * MIB) == expected);
}

pub fn a_pool_zeros_a_blocks_padding(device: impl Device + 'static) {
    let unit = device.alignment().get();
    let pool = Pool::builder(device).limit(4 * MIB).build().unwrap();
    let (all, zeroed) = (pool.available(), pool.request().zeroed(true));
    for (len, grows) in [(1, false), (MIB + 3, false), (1001, true)] {
        pool.alloc(all).unwrap().copy_from_host(&vec![7; all]).unwrap();
        let start = if grows {
            let mut block = zeroed.growable(MIB).unwrap();
            block.resize(3).and_then(|()| block.resize(len)).unwrap();
            block.offset()
        } else {
            zeroed.alloc(len).unwrap().offset()
        };
        // No block reaches the padding, so a later one looks at what was left over.
        let later = pool.alloc(all).unwrap();
        let mut expected = vec![7; all];
        expected[start - later.offset()..][..len.next_multiple_of(unit)].fill(0);
        assert!(contents(later.view()) == expected, "{len}");
    }
}

pub fn a_plan_zeros_a_blocks_padding(mut device: impl Device) {
    use device_arena::Allocator;

    device.reserve(MIB).unwrap();
    device.copy_from_host(0, &pattern(1, MIB)).unwrap();
    // The planned size and the one that is asked for. All are live together.
    let (sizes, unit) = ([(1, 1), (9001, 257), (300, 0), (1001, 1001)], device.alignment());
    let blocks = sizes.map(|(planned, _)| Lifetime::new(planned.to_string(), 0..1, planned));
    let plan = Planner::new().alignment(unit).plan(&Trace::new(blocks).unwrap()).unwrap();
    let arena = PlannedArena::new(&mut device, &plan).unwrap();
    let mut expected = pattern(1, MIB);
    for tensor in sizes.map(|(_, len)| arena.zeros::<u8>(&[len]).unwrap()) {
        expected[tensor.offset()..][..tensor.len().next_multiple_of(unit.get())].fill(0);
    }
    drop(arena);
    assert!(read(&mut device, 0, MIB) == expected);
}

pub fn a_full_arena_reports_it_and_goes_on(device: impl Device) {
    let capacity = device.capacity();
    let arena = Arena::new(device);
    let mut first = arena.alloc(1000).unwrap();
    first.copy_from_host(&pattern(6, 1000)).unwrap();
    let before = (arena.used_bytes(), arena.held_bytes());
    assert_eq!(arena.alloc(capacity).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!(arena.alloc(usize::MAX).unwrap_err().kind(), ErrorKind::Overflow);
    assert_eq!((arena.used_bytes(), arena.held_bytes()), before);
    arena.zeros::<u8>(&[MIB]).unwrap();
    assert_eq!(contents(first.view()), pattern(6, 1000));
}

pub fn scopes_free_scratch_and_keep_results(device: impl Device) {
    let arena = Arena::new(device);
    let mut result = arena.zeros::<i32>(&[3]).unwrap();
    let used = arena.used_bytes();
    arena
        .scope(|outer| {
            let mut scratch = outer.empty::<i32>(&[3])?;
            scratch.copy_from_host(&[7, 8, 9])?;
            outer.scope(|inner| inner.zeros::<u8>(&[5 * MIB]).map(drop))?;
            result.copy_from(&scratch)
        })
        .unwrap();
    assert!(arena.used_bytes() == used && arena.peak_bytes() > 5 * MIB);
    assert_eq!(arena.zeros::<i32>(&[3]).unwrap().to_vec().unwrap(), [0; 3]);
    assert_eq!(result.to_vec().unwrap(), [7, 8, 9]);
}

pub fn arena_trim_loses_no_live_byte(device: impl Device) {
    let (page, len) = (device.page_size(), 2 * MIB + 4097);
    let arena = Arena::new(device);
    let mut block = arena.alloc(len).unwrap();
    block.copy_from_host(&pattern(7, len)).unwrap();
    arena.scope(|scope| scope.zeros::<u8>(&[9 * MIB]).map(drop)).unwrap();
    let before = arena.held_bytes();
    for (keep, kept) in [(5 * MIB + 3, 5 * MIB + 3), (11, len)] {
        arena.trim_to(keep).unwrap();
        assert_eq!(arena.held_bytes(), page.map_or(before, |page| page.round_up(kept).unwrap()));
    }
    arena.zeros::<u8>(&[9 * MIB]).unwrap();
    assert!(contents(block.view()) == pattern(7, len));
}

pub fn views_reach_exactly_their_elements(device: impl Device) {
    let arena = Arena::new(device);
    let mut x = arena.empty::<i16>(&[12]).unwrap();
    x.copy_from_host(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]).unwrap();
    let (mut left, right) = x.view_mut().reshape(&[3, 4]).unwrap().split_at(1, 1).unwrap();
    left.copy_from(&right.view().narrow(1, 2..3).unwrap()).unwrap();
    right.narrow(0, 1..2).unwrap().zero().unwrap();
    assert_eq!(x.to_vec().unwrap(), [3, 1, 2, 3, 7, 0, 0, 0, 11, 9, 10, 11]);
}

pub fn shape_blocks_hold_the_descriptor(device: impl Device) {
    let arena = Arena::new(device);
    arena.alloc(3).unwrap();
    let shape = Shape::with_order(DType::F64, &[2, 3], Order::ColumnMajor).unwrap();
    let block = arena.shape_block(&shape).unwrap();
    assert!(is_aligned(block.data(), 256));
    let words = block.to_vec().unwrap();
    assert_eq!(words, [2, 2, 3, 1, 2, 16384, 1, 102]);
    assert_eq!(Shape::from_descriptor(&words).unwrap(), shape);
}

pub fn only_host_memory_gives_slices(device: impl Device) {
    let on_host = device.data().host().is_some();
    let arena = Arena::new(device);
    let mut x = arena.zeros::<f32>(&[2]).unwrap();
    let expected = if on_host { Ok(2) } else { Err(ErrorKind::NotHostMemory) };
    assert_eq!(x.as_slice().map(<[_]>::len).map_err(|error| error.kind()), expected);
    assert_eq!(x.as_mut_slice().map(|all| all.len()).map_err(|error| error.kind()), expected);
    assert_eq!(x.get(&[1]).is_ok(), on_host);
}

pub fn only_a_block_on_the_host_can_own_bytes(device: impl Device + 'static) {
    let on_host = device.data().host().is_some();
    let pool = Pool::new(device).unwrap();
    let owner = pool.alloc(1000).unwrap().into_host();
    let len = owner.map(|owner| owner.as_ref().len()).map_err(|error| error.kind());
    assert_eq!(len, if on_host { Ok(1000) } else { Err(ErrorKind::NotHostMemory) });
    assert_eq!(pool.stats().live_bytes(), 0);
}

pub fn the_device_works_on_another_thread(mut device: impl Device) {
    device.reserve(100).unwrap();
    device.copy_from_host(0, &pattern(8, 100)).unwrap();
    std::thread::scope(|threads| {
        threads.spawn(move || {
            device.reserve(6 * MIB).unwrap();
            device.trim(100).unwrap();
            assert_eq!(read(&mut device, 0, 100), pattern(8, 100));
        });
    });
}

pub fn a_pool_keeps_its_limit_and_its_blocks(device: impl Device + 'static) {
    let (page, least) = (device.page_size(), device.alignment().get());
    let pool = Pool::builder(device).limit(16 * MIB).build().unwrap();
    let filled = |seed, len| {
        let mut block = pool.alloc(len)?;
        assert!(is_aligned(block.data(), least));
        block.copy_from_host(&pattern(seed, len)).map(|()| (seed, block))
    };
    let mut blocks: Vec<_> = (0..8).map(|seed| filled(seed, 2 * MIB).unwrap()).collect();
    assert_eq!(pool.alloc(1).unwrap_err().kind(), ErrorKind::OutOfMemory);
    blocks.retain(|(seed, _)| seed % 2 == 1);
    // No hole is long enough, so this works exactly where pages can be returned.
    let large = filled(8, 8 * MIB);
    assert_eq!(large.is_ok(), page.is_some());
    drop(large);
    blocks.push(filled(9, 1000).unwrap());
    pool.trim().unwrap();
    assert!(
        blocks.iter().all(|(seed, block)| contents(block.view()) == pattern(*seed, block.len()))
    );
    assert_eq!(pool.stats().held_peak(), 16 * MIB);
    assert_eq!(pool.stats().held_bytes(), page.map_or(16 * MIB, |page| 8 * MIB + page.get()));
}

pub fn an_arena_works_inside_a_pool_block(device: impl Device + 'static) {
    let pool = Pool::new(device).unwrap();
    let mut before = pool.alloc(5000).unwrap();
    before.copy_from_host(&pattern(1, 5000)).unwrap();
    views_reach_exactly_their_elements(pool.alloc(MIB).unwrap().into_device().unwrap());
    shape_blocks_hold_the_descriptor(pool.alloc(MIB).unwrap().into_device().unwrap());
    assert_eq!((contents(before.view()), pool.stats().live_blocks()), (pattern(1, 5000), 1));
}

pub fn cached_shapes_keep_their_addresses(device: impl Device + 'static) {
    let pool = Pool::new(device).unwrap();
    let cache = ShapeCache::builder(&pool).bound(4).build();
    let intern = |n| cache.intern(&Shape::new(DType::F16, &[n, 3]).unwrap()).unwrap();
    let held = intern(2);
    let mut arena = Arena::new(pool.alloc(MIB).unwrap().into_device().unwrap());
    for n in 0..40 {
        assert_eq!(contents(intern(n).block()), bytemuck::cast_slice::<_, u8>(intern(n).host()));
        arena.zeros::<u8>(&[MIB]).unwrap();
        arena.reset();
    }
    assert!(cache.stats().entries() <= 5);
    cache.clear().unwrap();
    assert_eq!((intern(2).data(), cache.stats().entries()), (held.data(), 1));
    drop(cache);
    assert!(is_aligned(held.data(), 256));
    assert_eq!(
        contents(held.block()),
        bytemuck::cast_slice::<i64, u8>(&[2, 2, 3, 3, 1, 4096, 1, 99])
    );
    assert!(
        held.data().host().is_none_or(|host| host.as_ptr().addr() == held.host().as_ptr().addr())
    );
}

pub fn a_plan_is_served_without_overlap(device: impl Device) {
    let trace =
        Trace::new((0..4).map(|at| Lifetime::new(at.to_string(), at..at + 2, MIB))).unwrap();
    let plan = Planner::new().alignment(device.alignment()).plan(&trace).unwrap();
    let mut arena = PlannedArena::new(device, &plan).unwrap();
    for request in 0..2 {
        let mut last = arena.alloc(MIB).unwrap();
        last.copy_from_host(&pattern(request, MIB)).unwrap();
        for _ in 1..4 {
            let mut next = arena.alloc(MIB).unwrap();
            next.zero().unwrap();
            next.copy_from(&last).unwrap();
            last = next;
        }
        assert!(plan.height() == 2 * MIB && contents(last.view()) == pattern(request, MIB));
        drop(last);
        arena.finish().unwrap();
    }
}

pub fn a_kv_cache_shares_copies_moves_and_gives_way(device: impl Device + 'static) {
    let pool = Pool::builder(device).limit(16 * MIB).build().unwrap();
    let open = |pool: &Pool| KvCache::builder(pool, 3, 1000).zeroed(true).build().unwrap();
    let (cache, host) = (open(&pool), open(&Pool::new(CpuDevice::new().unwrap()).unwrap()));
    let (prompt, mut first) = (Vec::from_iter(0..40), cache.lookup(&[]));
    first.grow(40).unwrap();
    for position in [0, 20, 39] {
        first.token_mut(2, position).unwrap().copy_from_host(&pattern(position, 1000)).unwrap();
    }
    first.publish(&prompt).unwrap();

    let mut beam = first.fork();
    beam.token_mut(2, 21).unwrap().copy_from_host(&[9; 1000]).unwrap();
    beam.move_to(&host).and_then(|()| beam.move_to(&cache)).unwrap();
    let read = |sequence: &Sequence, position| contents(sequence.token(2, position).unwrap());
    assert!([0, 20, 39].iter().all(|&at| read(&beam, at) == pattern(at, 1000)));
    assert!(read(&beam, 21) == [9; 1000] && read(&cache.lookup(&prompt), 21) == [0; 1000]);

    let room = first.room();
    assert!(room > 4000 && first.grow(room + 1).is_err() && first.grow(room).is_ok());
    drop((first, beam));
    pool.alloc(16 * MIB).unwrap();
    assert_eq!(cache.lookup(&prompt).len(), 0);
}

pub fn a_kv_cache_is_a_tier_between_two_others(device: impl Device + 'static) {
    let host = || Pool::new(CpuDevice::new().unwrap()).unwrap();
    let tier = |pool: &Pool, blocks| KvCache::builder(pool, 3, 1000).max_blocks(blocks);
    let lowest = tier(&host(), 99).build().unwrap();
    let middle = tier(&Pool::new(device).unwrap(), 8).spill_to(&lowest).build().unwrap();
    let cache = tier(&host(), 4).spill_to(&middle).build().unwrap();
    for (id, found) in (0..6).map(|id| (id, 0)).chain((0..6).rev().map(|id| (id, 48))) {
        let prompt = [id as u32; 49];
        let mut sequence = cache.lookup(&prompt);
        assert_eq!(sequence.len(), found);
        sequence.grow(49 - found).unwrap();
        for index in 0..3 {
            let bytes = pattern(3 * id + index, 16_000);
            if found == 0 {
                sequence.block_mut(2, index).unwrap().copy_from_host(&bytes).unwrap();
            }
            assert!(contents(sequence.block(2, index).unwrap()) == bytes);
        }
        sequence.publish(&prompt).unwrap();
    }
    assert!(
        middle.stats().hit_tokens() > lowest.stats().hit_tokens()
            && lowest.stats().hit_tokens() > 0
    );
}

pub fn a_request_is_admitted_with_its_room_or_waits_for_it(device: impl Device + 'static) {
    // On a small device, all sizes are a quarter.
    let (unit, token_bytes) =
        if device.capacity() < 256 * MIB { (MIB / 4, 128) } else { (MIB, 512) };
    let pool = Pool::builder(device).limit(64 * unit).build().unwrap();
    let cache = KvCache::builder(&pool, 8, token_bytes).build().unwrap();
    let prompt = Vec::from_iter(0..1000);
    let (request, mut sequence) = cache.admit(&prompt, 8192).reserve(8 * unit).build().unwrap();
    let rest = pool.alloc(pool.available()).unwrap();
    sequence.grow(8192).unwrap();
    assert!(request.stats().live_bytes() >= 32 * unit);
    drop((request.alloc(8 * unit).unwrap(), rest));
    assert_eq!(contents(sequence.token(7, 8191).unwrap()), vec![0; token_bytes]);
    sequence.token_mut(7, 5).unwrap().copy_from_host(&pattern(5, token_bytes)).unwrap();
    sequence.publish(&prompt).unwrap();

    assert!(cache.admit(&prompt, 12_000).build().unwrap_err().is_temporary());
    assert!(!cache.admit(&prompt, 20_000).build().unwrap_err().is_temporary());
    assert_eq!(cache.stats().prompt_tokens(), 1000);

    let mut next = std::pin::pin!(cache.admit(&prompt, 12_000).into_future());
    let mut context = Context::from_waker(Waker::noop());
    assert!(next.as_mut().poll(&mut context).is_pending());
    drop((request, sequence));
    let Poll::Ready(admitted) = next.poll(&mut context) else { panic!("there is room now") };
    let (_, found) = admitted.unwrap();
    assert_eq!((found.len(), contents(found.token(7, 5).unwrap())), (992, pattern(5, token_bytes)));
    drop(found);

    let tenant = pool.child().limit(unit).build().unwrap();
    assert!(cache.admit(&prompt[1..], 2000).under(&tenant).build().is_err());
}
