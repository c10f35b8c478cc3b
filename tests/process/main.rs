//! What the process as a whole pays: heap allocations, system calls, resident memory, addresses.
//!
//! Sanitizers and valgrind change all of these, so they do not run this file.

#![cfg(target_os = "linux")]

mod checkpoint;
mod fork;
mod guest;
mod moves;
mod recording;
mod sleep;
mod threads;

#[path = "../scale/mod.rs"]
mod scale;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::Command;

use device_arena::{
    Arena, CpuDevice, DType, Device, ErrorKind, Pool, PoolBlock, Shape, ShapeCache,
};

const MIB: usize = 1 << 20;

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });
// Asked for a block at each heap allocation, as if it were the global allocator.
thread_local!(static GLOBAL_POOL: Cell<Option<&'static Pool>> = const { Cell::new(None) });

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        drop(GLOBAL_POOL.get().map(|pool| pool.alloc(layout.size())));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static HEAP: Counting = Counting;

fn heap_allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

/// Whether `work` gets through in a child that the kernel kills at its first system call.
fn runs_without_system_calls(work: impl FnOnce()) -> bool {
    let mut status = 0;
    // SAFETY: the child has only this thread, and leaves without running destructors.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let ret = |verdict| libc::sock_filter { code: 0x06, jt: 0, jf: 0, k: verdict };
            // Load the call's number; allow it if it is `exit_group`; otherwise kill.
            let mut filter = [
                libc::sock_filter { code: 0x20, jt: 0, jf: 0, k: 0 },
                libc::sock_filter { code: 0x15, jt: 0, jf: 1, k: libc::SYS_exit_group as u32 },
                ret(libc::SECCOMP_RET_ALLOW),
                ret(libc::SECCOMP_RET_KILL_PROCESS),
            ];
            let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
            libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0);
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program);
            work();
            libc::_exit(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    status == 0
}

/// Runs the calling test again in a process of its own, after the shell command `setup`.
fn alone(setup: &str, test: fn()) {
    if std::env::var_os("DEVICE_ARENA_TEST_ALONE").is_some() {
        return test();
    }
    let output = Command::new("sh")
        .args(["-c", &format!(r#"{setup} && exec "$0" --include-ignored --exact "$1""#)])
        .arg(std::env::current_exe().unwrap())
        .arg(std::thread::current().name().unwrap())
        .env("DEVICE_ARENA_TEST_ALONE", "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && report.contains(" 1 passed"), "{report}");
}

fn resident() -> usize {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let kib =
        rollup.lines().find_map(|line| line.strip_prefix("Anonymous:")?.trim().strip_suffix(" kB"));
    kib.unwrap().parse::<usize>().unwrap() * 1024
}

/// The most that has been resident, mapped files included.
fn resident_peak() -> usize {
    status_bytes("VmHWM:")
}

fn status_bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    kib.unwrap().parse::<usize>().unwrap() * 1024
}

fn written(pool: &Pool, len: usize) -> PoolBlock {
    let mut block = pool.alloc(len).unwrap();
    block.as_mut_slice().unwrap().fill(1);
    block
}

/// Whether the kernel may make a huge page at `address`.
fn may_be_huge(address: u64) -> bool {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let covers = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(
            (u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
                .contains(&address),
        )
    };
    let mut entry = maps.lines().skip_while(|line| covers(line) != Some(true));
    entry.find(|line| line.starts_with("VmFlags:")).unwrap().contains(" hg")
}

fn request(arena: &mut Arena) {
    let mut hidden = arena.zeros::<f32>(&[2, 2, 2, 2, 64, 384]).unwrap();
    arena.shape_block(hidden.shape()).unwrap();
    let layer = |scratch: &device_arena::Scope<'_>| {
        let inner = scratch.zeros::<f32>(&[1024, 1536])?;
        hidden.view_mut().reshape(&[1024, 384])?.copy_from(&inner.view().narrow(1, 0..384)?)
    };
    arena.scope(layer).unwrap();
    arena.reset();
}

#[test]
fn a_warmed_up_request_makes_no_heap_allocation_and_no_system_call() {
    alone("true", || {
        let mut arena = Arena::new(CpuDevice::new().unwrap());
        assert!(!runs_without_system_calls(|| request(&mut arena)), "a cold one makes some");
        assert!(heap_allocations(|| request(&mut arena)) > 0);
        assert_eq!(heap_allocations(|| request(&mut arena)), 0);
        assert!(runs_without_system_calls(|| request(&mut arena)));
    });
}

#[test]
fn a_warm_pool_and_a_cache_hit_make_no_heap_allocation() {
    let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
    let cache = ShapeCache::builder(&pool).build();
    let work = || {
        let tensor = pool.zeros::<f32>(&[8, 12, 64, 64]).unwrap();
        let cached = cache.intern(tensor.shape()).unwrap();
        drop((pool.alloc(100).unwrap(), cache.intern_descriptor(cached.host()).unwrap()));
    };
    assert!(heap_allocations(|| (0..2).for_each(|_| work())) > 0);
    assert_eq!(heap_allocations(work), 0);
    assert_eq!(heap_allocations(|| drop(Shape::new(DType::F32, &[1; 6]))), 0);
}

#[test]
fn a_child_pool_for_each_request_makes_no_system_call() {
    alone("true", || {
        let pool = Pool::builder(CpuDevice::new().unwrap()).limit(16 * MIB).build().unwrap();
        let request = || {
            let child = pool.child().limit(8 * MIB).reserve(4 * MIB).build().unwrap();
            drop([MIB, 300, 3 * MIB].map(|len| written(&child, len)));
        };
        assert!(!runs_without_system_calls(request), "a cold one makes some");
        drop(written(&pool, 8 * MIB));
        request();
        assert!(runs_without_system_calls(|| (0..1000).for_each(|_| request())));
    });
}

#[test]
fn two_dozen_default_devices_fit_in_the_addresses_of_a_small_board() {
    alone("ulimit -v 536870912", || {
        let devices: Vec<_> = (0..24).map(|_| CpuDevice::new().unwrap()).collect();
        assert!(devices.iter().all(|device| device.capacity() > 1 << 30));
        assert!(Vec::<u8>::new().try_reserve(1 << 30).is_ok(), "and the heap has addresses left");
    });
}

#[test]
fn a_steady_decode_makes_no_system_call() {
    alone("true", || {
        let pool = Pool::builder(CpuDevice::new().unwrap()).limit(16 * MIB).build().unwrap();
        let cache = device_arena::KvCache::builder(&pool, 60, 384).build().unwrap();
        let request = |first: u32| {
            let (prompt, mut sequence) = (Vec::from_iter(first..first + 100), cache.lookup(&[]));
            for position in 0..100 {
                let _activations = pool.alloc(MIB).unwrap();
                sequence.grow(1).and_then(|()| sequence.token_mut(59, position)?.zero()).unwrap();
            }
            sequence.publish(&prompt).unwrap();
        };
        assert!(!runs_without_system_calls(|| request(0)), "a cold one makes some");
        (0..40).for_each(request);
        assert!(cache.stats().evictions() > 0 && runs_without_system_calls(|| request(40)));
    });
}

#[test]
fn hundreds_of_small_arenas_stay_small() {
    alone("true", || {
        let before = resident();
        let arenas: Vec<_> = (0..500).map(|_| Arena::new(CpuDevice::new().unwrap())).collect();
        arenas.iter().for_each(|arena| drop(arena.zeros::<u8>(&[1000]).unwrap()));
        assert!(arenas.iter().all(|arena| arena.device().capacity() == 128 << 30));
        assert!(resident() - before < 500 * (80 << 10));
    });
}

#[test]
fn prefaulting_makes_pages_resident_and_trimming_returns_them() {
    alone("true", || {
        for (prefault, expected) in [(false, 0), (true, 32)] {
            let (before, mut device) =
                (resident(), CpuDevice::builder().prefault(prefault).build().unwrap());
            device.reserve(32 * MIB).unwrap();
            assert_eq!((resident() + MIB / 2 - before) / MIB, expected);
            device.trim(0).unwrap();
            assert!(resident() < before + MIB);
        }
    });
}

#[test]
fn after_one_huge_request_trim_brings_resident_memory_back() {
    alone("true", || {
        let pool = Pool::new(CpuDevice::new().unwrap()).unwrap();
        let before = resident();
        let huge = written(&pool, 200 * MIB);
        let _small_above_it = pool.zeros::<u8>(&[1000]).unwrap();
        assert!(resident() >= before + 200 * MIB);
        drop(huge);
        pool.trim().unwrap();
        assert!(resident() < before + MIB);
    });
}

#[test]
#[ignore = "needs a kernel with transparent huge pages"]
fn only_wholly_held_huge_pages_are_eligible() {
    let mut device = CpuDevice::new().unwrap();
    let base = device.data().address().unwrap();
    let eligible = || [0, 2, 4].map(|mib| may_be_huge(base + (mib << 20)));
    device.reserve(5 * MIB).unwrap();
    assert_eq!(eligible(), [true, true, false]);
    device.trim(3 * MIB).unwrap();
    assert_eq!(eligible(), [true, false, false]);
    device.reserve(6 * MIB).unwrap();
    assert_eq!(eligible(), [true; 3]);
}

#[test]
fn under_ulimit_the_default_capacity_opens_and_an_explicit_one_is_an_error() {
    alone("ulimit -v 2000000", || {
        let arenas: Vec<_> = (0..4).map(|_| Arena::new(CpuDevice::new().unwrap())).collect();
        arenas[0].zeros::<u8>(&[64 * MIB]).unwrap();
        assert_eq!(arenas[0].alloc(2 << 30).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!(
            CpuDevice::builder().capacity(4 << 30).build().unwrap_err().kind(),
            ErrorKind::OutOfMemory
        );
        assert!(Vec::<u8>::new().try_reserve(32 * MIB).is_ok(), "the heap has addresses left");
    });
}
