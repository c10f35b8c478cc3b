//! Threads that commit and release different pages of one CPU device.

use std::ops::Range;

use device_arena::{CpuDevice, Device, ErrorKind};

use crate::guest::lock_all;
use crate::{MIB, alone, resident};

const LARGE: Range<usize> = 0..512 * MIB;
const SMALL: Range<usize> = 600 * MIB..600 * MIB + 1;

fn device() -> CpuDevice {
    CpuDevice::builder().capacity(1 << 30).prefault(true).build().unwrap()
}

fn is_resident(device: &CpuDevice, offset: usize) -> bool {
    let (address, mut state) = (device.data().address().unwrap() as usize + offset, 0);
    // SAFETY: the kernel writes one byte for the one page.
    assert_eq!(unsafe { libc::mincore(address as *mut _, 1, &mut state) }, 0);
    state & 1 == 1
}

/// Whether a small commit that begins while `large` fills or empties `LARGE` ends before that does.
fn overtakes(device: &CpuDevice, fills: bool, large: impl FnOnce() + Send) -> bool {
    let has_reached = |offset| is_resident(device, offset) == fills;
    let overtook = std::thread::scope(|threads| {
        let large = threads.spawn(large);
        while !has_reached(LARGE.start) && !large.is_finished() {}
        device.commit(SMALL).unwrap();
        !has_reached(LARGE.end - MIB)
    });
    // SAFETY: nothing uses the device's memory.
    unsafe { device.release(SMALL.start..device.capacity()) }.unwrap();
    overtook
}

/// The scheduler can hold the small commit up, so it has many tries. Behind a lock it wins none.
fn a_small_commit_overtakes(device: &CpuDevice) {
    let (mut a_commit, mut a_release) = (false, false);
    for _ in 0..100 {
        a_commit |= overtakes(device, true, || device.commit(LARGE).unwrap());
        // SAFETY: nothing uses the device's memory.
        a_release |= overtakes(device, false, || unsafe { device.release(LARGE) }.unwrap());
        if a_commit && a_release {
            return;
        }
    }
    panic!("it overtook a commit: {a_commit}, and a release: {a_release}");
}

#[test]
fn a_small_commit_waits_for_no_large_prefault_or_release() {
    a_small_commit_overtakes(&device());
}

#[test]
#[ignore = "needs the right to lock memory"]
fn a_small_commit_waits_for_no_large_one_in_locked_memory() {
    alone("true", || {
        lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE);
        a_small_commit_overtakes(&device());
    });
}

#[test]
#[ignore = "needs the right to lock memory"]
fn a_commit_that_is_refused_half_way_through_locked_memory_keeps_no_page() {
    alone("ulimit -d 300000", || {
        lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE);
        let mut device = device();
        device.reserve(3 * MIB).unwrap();
        device.copy_from_host(3 * MIB - 4, b"kept").unwrap();
        let before = resident();
        assert_eq!(device.commit(LARGE).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert!(device.size() == 3 * MIB && resident() < before + MIB);

        let mut bytes = [0; 4];
        device.copy_to_host(3 * MIB - 4, &mut bytes).unwrap();
        assert_eq!(&bytes, b"kept");
        assert!(Vec::<u8>::new().try_reserve(100 * MIB).is_ok(), "nothing stays charged for");
    });
}

/// Each of three threads has a stripe, whose ends lie inside huge pages.
fn neighbours_keep_their_bytes() {
    const STRIPE: usize = 13 * MIB;
    let device = device();
    let work = |index: usize| {
        let mut random = fastrand::Rng::with_seed(index as u64);
        for _ in 0..100 {
            let start = index * STRIPE + random.usize(..2) * random.usize(..6) * MIB;
            let end = (index + 1) * STRIPE - random.usize(..2) * random.usize(..6) * MIB;
            device.commit(start..end).unwrap();
            // SAFETY: the range is held, and only this thread uses it.
            unsafe {
                let first = device.data().host().unwrap();
                let places = || (start..end).step_by(64 << 10).map(|offset| first.add(offset));
                assert!(places().all(|byte| byte.replace(1) == 0));
                std::thread::yield_now();
                assert!(places().all(|byte| byte.read_volatile() == 1));
                device.release(start..end).unwrap();
            }
        }
    };
    std::thread::scope(|threads| {
        for index in 0..3 {
            threads.spawn(move || work(index));
        }
    });
    assert!((0..3 * STRIPE).step_by(MIB).all(|offset| !is_resident(&device, offset)));
}

#[test]
fn threads_commit_and_release_side_by_side() {
    neighbours_keep_their_bytes();
}

#[test]
#[ignore = "needs the right to lock memory"]
fn threads_commit_and_release_side_by_side_in_locked_memory() {
    alone("true", || {
        lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE);
        neighbours_keep_their_bytes();
    });
}
