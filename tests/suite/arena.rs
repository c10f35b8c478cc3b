use std::panic::{AssertUnwindSafe, catch_unwind};

use device_arena::ErrorKind::{OutOfMemory, Overflow, ScopeOpen};
use device_arena::{Alignment, Arena, Device};

use crate::events::events;
use crate::{MIB, cpu, cpu_arena, refused};

#[test]
fn one_far_larger_request_is_one_growth_and_moves_nothing() {
    let arena = cpu_arena();
    let early = arena.alloc(100).unwrap().into_slice().unwrap();
    early.fill(5);
    assert_eq!(events(|| assert_eq!(arena.alloc(1 << 30).unwrap().offset(), 256)).len(), 1);
    assert!(early == [5; 100] && arena.held_bytes() <= (1 << 30) + 2 * MIB);
}

#[test]
fn small_requests_reach_a_gibibyte_in_few_steps_with_little_slack() {
    let arena = cpu_arena();
    let steps = events(|| (0..1 << 14).for_each(|_| arena.alloc(1 << 16).map(drop).unwrap()));
    assert!(steps.len() < 30 && arena.held_bytes() < 1300 * MIB, "{steps:?}");
}

#[test]
fn models_that_take_turns_hold_the_largest_not_the_sum() {
    let mut device = cpu();
    for mib in [30, 10, 100, 50, 70, 20].repeat(2) {
        Arena::new(&mut device).with_limit(1 << 30).alloc(mib * MIB).unwrap();
    }
    assert_eq!(device.size(), 100 * MIB);
}

#[test]
fn reserving_the_peak_of_a_trial_run_is_enough() {
    let request = |arena: &Arena| {
        arena.alloc(12_345).unwrap();
        arena.scope(|scope| scope.scope(|inner| inner.alloc(3 * MIB + 1).map(drop))).unwrap();
        arena.alloc_aligned(77, Alignment::new(8192).unwrap()).unwrap();
    };
    let trial = cpu_arena();
    request(&trial);
    assert_eq!(trial.peak_bytes(), 12_544 + 3 * MIB + 256);
    let mut device = cpu();
    device.reserve(trial.peak_bytes()).unwrap();
    let mut arena = Arena::new(device).with_limit(trial.peak_bytes());
    assert_eq!(events(|| request(&arena)), [""; 0]);
    arena.reset();
    arena.reset_peak();
    assert_eq!(arena.peak_bytes(), 0);
}

#[test]
fn the_limit_is_exact_and_bounds_scopes_too() {
    let arena = Arena::new(cpu()).with_limit(MIB + 10);
    refused(arena.alloc(MIB + 11), OutOfMemory, &["1048587", "limit", "1048586"]);
    refused(arena.scope(|scope| scope.alloc(MIB + 11).map(drop)), OutOfMemory, &["limit"]);
    assert_eq!(arena.held_bytes(), 0);
    arena.alloc(MIB + 10).unwrap();
    assert!(arena.held_bytes() <= MIB + 65536);
}

#[test]
fn sizes_near_the_maximum_overflow_cleanly() {
    let arena = cpu_arena();
    arena.alloc(1).unwrap();
    for len in [usize::MAX, usize::MAX - 255, usize::MAX - 256] {
        refused(arena.alloc(len), Overflow, &["overflows"]);
    }
    refused(arena.alloc_aligned(1, Alignment::new(1 << 63).unwrap()), OutOfMemory, &[]);
    assert_eq!(arena.used_bytes(), 256);
}

#[test]
fn the_parent_is_shut_while_a_scope_is_open() {
    let arena = cpu_arena();
    arena.alloc(1).unwrap();
    let misuse = arena.scope(|_| {
        refused(arena.scope(|_| Ok(())), ScopeOpen, &["open scope"]);
        refused(arena.trim(), ScopeOpen, &[]);
        refused(arena.zeros::<u8>(&[1]), ScopeOpen, &[]);
        arena.alloc(8)
    });
    refused(misuse, ScopeOpen, &[]);
    assert_eq!(arena.alloc(8).unwrap().offset(), 256);
}

#[test]
fn unwinding_out_of_scopes_rewinds_them() {
    let arena = cpu_arena();
    arena.alloc(1).unwrap();
    let panic = || {
        arena.scope(|outer| outer.scope(|inner| inner.alloc(MIB).map(|_| panic!("in a kernel"))))
    };
    assert!(catch_unwind::<_, device_arena::Result<()>>(AssertUnwindSafe(panic)).is_err());
    assert_eq!((arena.alloc(8).unwrap().offset(), arena.peak_bytes()), (256, MIB + 256));
}

#[test]
fn a_trim_inside_a_scope_is_seen_by_its_parent() {
    let mut arena = cpu_arena();
    arena.alloc(4 * MIB).unwrap();
    arena.reset();
    arena.scope(|scope| scope.trim()).unwrap();
    arena.alloc(MIB).unwrap();
    assert!(arena.held_bytes() >= MIB);
}

#[test]
fn host_slices_go_to_worker_threads() {
    let arena = cpu_arena();
    let mut x = arena.zeros::<u32>(&[2, 1000]).unwrap();
    let (first, second) = x.view_mut().split_at(0, 1).unwrap();
    std::thread::scope(|threads| {
        for (value, mut part) in [(1, first), (2, second)] {
            threads.spawn(move || part.as_mut_slice().unwrap().fill(value));
        }
        arena.alloc(8 * MIB).unwrap();
    });
    assert_eq!(x.as_slice().unwrap().iter().sum::<u32>(), 3000);
}
