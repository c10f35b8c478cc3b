//! The process can lock its memory, dump core and start threads as if the library were not there.

use std::fs::read_to_string;

use device_arena::{Arena, CpuDevice, Device, ErrorKind, KvCache, Pool};

use crate::scale::scaled;
use crate::{MIB, alone, resident, status_bytes, written};

pub fn small_device() -> CpuDevice {
    CpuDevice::builder().capacity(1 << 30).build().unwrap()
}

/// The bytes of each of the device's mappings, and its lines in `smaps`.
pub fn mappings(device: &dyn Device) -> Vec<(usize, String)> {
    let start = device.data().address().unwrap() as usize;
    let (end, mut found, mut inside) = (start + device.capacity(), Vec::new(), false);
    for line in read_to_string("/proc/self/smaps").unwrap().lines() {
        let bounds = line.split(' ').next().unwrap().split_once('-');
        let hex = |text| usize::from_str_radix(text, 16).unwrap();
        if let Some((from, to)) = bounds.map(|(from, to)| (hex(from).max(start), hex(to).min(end)))
        {
            inside = from < to;
            found.extend(inside.then(|| (to - from, String::new())));
        } else if inside {
            found.last_mut().unwrap().1 += &format!("{line}\n");
        }
    }
    found
}

/// The sum of a field of `smaps`, such as `Rss:`, over the device.
pub fn total(device: &dyn Device, field: &str) -> usize {
    let text: String = mappings(device).into_iter().map(|(_, text)| text).collect();
    let values = text.lines().filter_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    values.map(|kib| kib.trim().parse::<usize>().unwrap() * 1024).sum()
}

pub fn lock_all(flags: libc::c_int) {
    // SAFETY: locking changes no contents.
    assert_eq!(unsafe { libc::mlockall(flags) }, 0);
}

fn only_held_pages_are_locked(pool: &Pool) {
    let is_exact = || total(pool.device(), "Rss:").abs_diff(pool.stats().held_bytes()) < 128 << 10;
    let (large, above) = (pool.alloc(64 * MIB + 1).unwrap(), pool.alloc(100).unwrap());
    assert!(is_exact());
    drop(large);
    pool.trim().unwrap();
    assert!(pool.stats().held_bytes() < MIB && is_exact());
    lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE);
    assert!(is_exact(), "a large hole is not filled again");
    drop(above);
    pool.trim().unwrap();
    assert_eq!(total(pool.device(), "Rss:"), 0);
}

#[test]
#[ignore = "needs the right to lock memory"]
fn memory_is_locked_before_a_device_opens() {
    alone("true", || {
        lock_all(libc::MCL_CURRENT | libc::MCL_FUTURE);
        only_held_pages_are_locked(&Pool::new(small_device()).unwrap());
    });
}

#[test]
#[ignore = "needs the right to lock memory"]
fn memory_is_locked_after_a_device_opens() {
    alone("true", || {
        let (pool, mut arena) = (Pool::new(small_device()).unwrap(), Arena::new(small_device()));
        arena.alloc(3 * MIB).unwrap();
        lock_all(libc::MCL_CURRENT);
        only_held_pages_are_locked(&pool);
        assert_eq!(total(arena.device(), "Rss:"), arena.held_bytes());
        arena.reset();
        arena.trim().unwrap();
        assert_eq!(total(arena.device(), "Rss:"), 0);
    });
}

#[test]
fn a_core_dump_covers_what_is_held() {
    alone("true", || {
        let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
        let dumped = || -> usize {
            let is_dumped = |(_, text): &(usize, String)| !text.contains(" dd");
            mappings(pool.device()).into_iter().filter(is_dumped).map(|(len, _)| len).sum()
        };
        assert_eq!(dumped(), 0);
        let _growable = pool.growable(20 << 30).unwrap();
        let (large, _above) = (pool.alloc(8 << 30).unwrap(), written(&pool, 4 * MIB));
        assert_eq!(dumped(), pool.stats().held_bytes());
        drop(large);
        pool.trim().unwrap();
        assert_eq!(dumped(), 4 * MIB);
    });
}

#[test]
fn any_number_of_holes_takes_a_bounded_number_of_mappings() {
    alone("true", || {
        for (len, count) in [(128 << 10, scaled(80_000)), (4 * MIB, scaled(20_000))] {
            let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
            let mut blocks: Vec<_> = (0..count).map(|_| Some(pool.alloc(len).unwrap())).collect();
            blocks.iter_mut().step_by(2).for_each(|block| *block = None);
            pool.trim().unwrap();
            assert_eq!(pool.stats().held_bytes(), count / 2 * len);
            assert!(mappings(pool.device()).len() <= 300);
            let refilled: Vec<_> = (0..count / 4).map(|_| pool.alloc(len).unwrap()).collect();
            assert!(mappings(pool.device()).len() <= 300);
            drop((blocks, refilled));
            pool.trim().unwrap();
            assert_eq!(mappings(pool.device()).len(), 1);
        }

        let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
        let mut growables: Vec<_> =
            (0..scaled(10_000)).map(|_| pool.growable(4 * MIB).unwrap()).collect();
        for block in &mut growables {
            block.resize(1).and_then(|()| block.zero()).unwrap();
        }
        assert!(mappings(pool.device()).len() <= 300);
    });
}

#[test]
fn growth_by_touched_pieces_does_not_add_mappings() {
    alone("true", || {
        let pool = Pool::new(small_device()).unwrap();
        let mut block = pool.growable(64 * MIB).unwrap();
        for len in (1..64 * MIB).step_by(700_000) {
            block.resize(len).unwrap();
            block.as_mut_slice().unwrap()[len - 1] = 1;
        }
        assert!(mappings(pool.device()).len() <= 3);
    });
}

#[test]
fn zeros_touch_no_fresh_page_and_clear_every_used_one() {
    alone("true", || {
        let mut reserved = CpuDevice::new().unwrap();
        reserved.reserve(1 << 30).unwrap();
        reserved.copy_from_host(500 * MIB + 1, &[1; 9]).unwrap();
        let (pool, arena) = (Pool::new(CpuDevice::new().unwrap()).unwrap(), Arena::new(reserved));
        let before = resident();
        for _again in 0..2 {
            let mut zeros = pool.zeros::<u8>(&[(1 << 30) + 7]).unwrap();
            for at in [0, 300 * MIB + 5, (1 << 30) + 6] {
                assert_eq!(std::mem::replace(zeros.get_mut(&[at]).unwrap(), 1), 0);
            }
        }
        assert_eq!(arena.zeros::<u8>(&[1 << 30]).unwrap().get(&[500 * MIB + 3]), Ok(&0));
        arena.scope(|scope| scope.zeros::<u8>(&[1 << 30]).map(drop)).unwrap();
        assert!(resident() < before + 16 * MIB);
    });
}

/// `ulimit -d` charges for private, writable mappings, as strict overcommit does.
#[test]
fn only_held_pages_are_charged_for() {
    alone("ulimit -d 500000", || {
        let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
        assert_eq!(pool.device().capacity(), 128 << 30);
        let error = pool.alloc(1 << 30).unwrap_err();
        assert_eq!((error.kind(), error.limit()), (ErrorKind::OutOfMemory, None));
        assert_eq!(pool.stats().held_bytes(), 0);
        drop(written(&pool, 300 * MIB));
        pool.trim().unwrap();
        assert!(Vec::<u8>::new().try_reserve(300 * MIB).is_ok());
    });
}

#[test]
fn a_default_device_leaves_the_process_as_many_addresses_as_it_takes() {
    alone("ulimit -v 140000000", || {
        let device = CpuDevice::new().unwrap();
        assert!(device.capacity() > 50 << 30);
        CpuDevice::builder().capacity(device.capacity() - (1 << 30)).build().unwrap();
    });
}

#[test]
fn opening_default_devices_makes_no_allocation_of_another_thread_fail() {
    alone("ulimit -v 8000000", || {
        let failures = std::thread::scope(|threads| {
            let opener = threads.spawn(|| (0..2000).for_each(|_| drop(CpuDevice::new().unwrap())));
            let mut failures = 0;
            while !opener.is_finished() {
                let mut bytes = Vec::<u8>::new();
                failures += usize::from(bytes.try_reserve(1 << 30).is_err());
                std::hint::black_box(bytes);
            }
            failures
        });
        // A device takes half of the 7.6 GiB. The peak shows more, however the threads took turns.
        let peak = status_bytes("VmPeak:");
        assert!(failures == 0 && peak < 6 << 30, "{failures} failed, and the peak was {peak}");
    });
}

#[test]
fn threads_that_open_default_devices_at_once_each_get_their_share_of_the_addresses() {
    alone("ulimit -v 40000000", || {
        let start = std::sync::Barrier::new(2);
        let least_capacity = || {
            start.wait();
            let capacities = (0..2000).map(|_| CpuDevice::new().unwrap().capacity());
            capacities.min().unwrap()
        };
        std::thread::scope(|threads| {
            // Half of the half that the other thread leaves.
            for thread in [threads.spawn(least_capacity), threads.spawn(least_capacity)] {
                assert!(thread.join().unwrap() > 8 << 30);
            }
        });
    });
}

#[test]
#[ignore = "needs a kernel with transparent huge pages"]
fn a_huge_page_that_is_partly_returned_is_split_at_once() {
    alone("true", || {
        let splits = || {
            let counters = read_to_string("/proc/vmstat").unwrap();
            let count = counters.lines().find_map(|line| line.strip_prefix("thp_split_page "));
            count.unwrap().parse::<usize>().unwrap()
        };
        let pool = Pool::new(small_device()).unwrap();
        drop(written(&pool, 128 * MIB));
        let mut blocks: Vec<_> = (0..2048).map(|_| pool.alloc(64 << 10).unwrap()).collect();
        blocks.retain(|block| block.offset() % (2 * MIB) == MIB);
        let (huge, before) = (total(pool.device(), "AnonHugePages:") / (2 * MIB), splits());
        pool.trim().unwrap();
        assert!(huge > 0 && splits() - before >= huge * 9 / 10, "{huge}, {}", splits() - before);
    });
}

#[test]
#[ignore = "needs a kernel with transparent huge pages"]
fn a_block_that_grows_token_by_token_ends_up_on_huge_pages() {
    alone("true", || {
        let pool = Pool::new(small_device()).unwrap();
        let mut block = pool.growable(1 << 29).unwrap();
        for len in (3072..=33 * MIB).step_by(3072) {
            block.resize(len).unwrap();
            block.as_mut_slice().unwrap()[len - 3072..].fill(1);
        }
        assert!(total(pool.device(), "AnonHugePages:") >= 28 * MIB);
    });
}

#[test]
fn idle_prefixes_make_way_for_blocks_that_are_not_written_yet() {
    let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
    let cache = KvCache::builder(&pool, 8, 512).build().unwrap();
    let mut sequence = cache.lookup(&[]);
    sequence.grow(16).and_then(|()| sequence.publish(&[1; 16])).unwrap();
    drop(sequence);
    // Each fits into what the system has left, and together they are all of its memory.
    let _blocks = Vec::from_iter((0..64).map(|_| pool.alloc(pool.device_memory() / 64)));
    assert_eq!(cache.stats().idle_blocks(), 0);
}
