//! Memory that is kept by its address: a pool's raw blocks, and an arena's marks.

use std::panic::{AssertUnwindSafe, catch_unwind};

use device_arena::ErrorKind::{InvalidInput, OutOfMemory};
use device_arena::{Alignment, Mark, Pool};

use crate::{MIB, cpu_arena, cpu_pool, refused};

#[test]
fn a_raw_block_is_freed_once_by_any_pool_of_its_family() {
    let (pool, stranger) = (cpu_pool(8 * MIB), cpu_pool(8 * MIB));
    let child = pool.child().build().unwrap();
    refused(stranger.block_into_raw(pool.alloc(1).unwrap()), InvalidInput, &["family"]);
    refused(pool.block_into_raw(pool.alloc(0).unwrap()), InvalidInput, &["empty"]);
    refused(pool.block_into_raw(pool.growable(0).unwrap()), InvalidInput, &["empty"]);
    let pointer = child.block_into_raw(child.alloc(100).unwrap()).unwrap();
    drop(child);
    // SAFETY: nothing uses the bytes.
    unsafe {
        refused(stranger.free_raw(pointer), InvalidInput, &["never issued"]);
        refused(pool.free_raw(pointer.add(1)), InvalidInput, &["never issued"]);
        refused(pool.resize_raw(pointer, 1), InvalidInput, &["not growable"]);
        pool.free_raw(pointer).unwrap();
        refused(pool.free_raw(pointer), InvalidInput, &["freed already"]);
    }
    assert_eq!(pool.stats().live_blocks(), 0);
}

#[test]
fn a_growable_raw_block_survives_refusals_and_a_hook_that_panics() {
    let pool = cpu_pool(8 * MIB);
    let pointer = pool.block_into_raw(pool.growable(64 * MIB).unwrap()).unwrap();
    // SAFETY: the one byte that is written is the block's from then on.
    unsafe {
        pool.resize_raw(pointer, 1).unwrap();
        pointer.write(7);
        refused(pool.block_from_raw(pointer), InvalidInput, &["growable"]);
        refused(pool.resize_raw(pointer, 9 * MIB), OutOfMemory, &["limit"]);
        pool.on_out_of_memory(|_| panic!("in the hook"));
        assert!(catch_unwind(AssertUnwindSafe(|| pool.resize_raw(pointer, 9 * MIB))).is_err());
        assert_eq!(pool.with_raw(pointer, |it| it.as_slice().unwrap().to_vec()).unwrap(), [7]);
        pool.free_raw(pointer).unwrap();
    }
}

#[test]
fn a_pool_frees_all_raw_blocks_of_its_own_and_of_its_descendants() {
    let pool = cpu_pool(64 * MIB);
    let [batch, sibling] = [(); 2].map(|()| pool.child().build().unwrap());
    let keep = |pool: &Pool, len| _ = pool.block_into_raw(pool.alloc(len).unwrap()).unwrap();
    keep(&pool, 1);
    keep(&sibling, 2);
    keep(&batch.child().build().unwrap(), 4);
    std::thread::scope(|threads| _ = threads.spawn(|| keep(&batch, 8)));
    batch.block_into_raw(batch.growable(MIB).unwrap()).unwrap();
    let owned = batch.alloc(16).unwrap();

    // SAFETY: nothing has the pointers.
    unsafe { batch.free_all_raw() };
    assert_eq!((pool.stats().live_bytes(), batch.stats().live_blocks()), (1 + 2 + 16, 1));
    // SAFETY: as before.
    unsafe { pool.free_all_raw() };
    assert_eq!(pool.stats().live_bytes(), owned.len());
}

#[test]
fn a_recording_with_live_blocks_has_a_row_for_each_raw_one() {
    let pool = cpu_pool(8 * MIB);
    let _owned = [pool.alloc(1).unwrap(), pool.alloc(2).unwrap()];
    let pointer = pool.block_into_raw(pool.growable(MIB).unwrap()).unwrap();
    pool.start_recording_with_live();
    // SAFETY: nothing uses the bytes.
    unsafe {
        pool.resize_raw(pointer, 300).unwrap();
        pool.free_raw(pointer).unwrap();
    }
    let mut csv = Vec::new();
    pool.write_recording(&mut csv).unwrap();
    assert_eq!(csv, b"id,lower,upper,size\n0,0,2,300\n1 already live,1,3,3\n");
}

#[test]
fn a_mark_is_good_only_in_its_arena_until_that_goes_back_past_it() {
    let (mut arena, mut other) = (cpu_arena(), cpu_arena());
    let kept = arena.alloc_zeroed(1, Alignment::ONE).unwrap().data().host().unwrap();
    // SAFETY: the byte stays allocated until the reset.
    unsafe { kept.write(7) };
    let first = arena.mark();
    assert_eq!(arena.mark(), first);
    arena.alloc(1000).unwrap();
    let second = arena.mark();
    other.mark();
    refused(other.rewind(first), InvalidInput, &["another arena's"]);

    arena.rewind(Mark::from(u64::from(first))).unwrap();
    // SAFETY: as above.
    assert_eq!((arena.used_bytes(), unsafe { kept.read() }), (256, 7));
    arena.alloc(5000).unwrap();
    refused(arena.rewind(second), InvalidInput, &["rewound past it"]);
    arena.reset();
    refused(arena.rewind(first), InvalidInput, &["reset"]);
}
