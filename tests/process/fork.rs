//! A child that is forked beside busy threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Waker};
use std::time::Duration;

use device_arena::{CpuDevice, KvCache, Pool};

use crate::{MIB, alone, written};

/// The wait status of a forked child that has twenty seconds for `work`.
pub fn in_a_child(work: impl FnOnce()) -> libc::c_int {
    let mut status = 0;
    // SAFETY: the child leaves without running destructors.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(20);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    status
}

fn works_in_a_child(work: impl FnOnce()) -> bool {
    in_a_child(work) == 0
}

#[test]
fn a_pool_that_is_made_the_global_allocator_aborts_and_does_not_hang() {
    alone("ulimit -c 0", || {
        let pool = Box::leak(Box::new(Pool::new(CpuDevice::new().unwrap()).unwrap()));
        let status = in_a_child(|| {
            crate::GLOBAL_POOL.set(Some(pool));
            std::hint::black_box(Box::new(1));
        });
        assert_eq!(libc::WTERMSIG(status), libc::SIGABRT);
    });
}

#[test]
fn a_child_allocates_and_frees_whatever_other_threads_were_doing() {
    alone("true", || {
        let pool = Pool::builder(CpuDevice::new().unwrap()).limit(16 * MIB).build().unwrap();
        let (stop, mut inherited) = (AtomicBool::new(false), Some(written(&pool, 1000)));
        let chores: [&(dyn Fn() + Sync); 4] = [
            &|| drop(pool.alloc(300)),
            &|| drop(pool.request().label("named").alloc(5000)),
            &|| (drop(pool.growable(MIB).unwrap().resize(MIB)), pool.trim().unwrap()).1,
            &|| drop(Pool::new(CpuDevice::new().unwrap())),
        ];
        let all_worked = std::thread::scope(|threads| {
            for chore in chores {
                threads.spawn(|| {
                    while !stop.load(Relaxed) {
                        chore()
                    }
                });
            }
            let all_worked = (0..100).all(|_| {
                works_in_a_child(|| {
                    drop((inherited.take(), written(&pool, 12 * MIB)));
                    chores.iter().for_each(|chore| chore());
                    assert!(pool.alloc(16 * MIB + 1).is_err() && pool.set_limit(4 * MIB).is_ok());
                    pool.check();
                })
            });
            stop.store(true, Relaxed);
            all_worked
        });
        assert!(all_worked);
    });
}

#[test]
fn idle_pages_go_back_in_a_child_too() {
    alone("true", || {
        let builder = Pool::builder(CpuDevice::new().unwrap());
        let pool = builder.trim_after(Duration::from_millis(20)).build().unwrap();
        assert!(works_in_a_child(|| {
            drop(written(&pool, 8 * MIB));
            while pool.stats().held_bytes() > 0 {
                std::thread::sleep(Duration::from_millis(5));
            }
        }));
    });
}

#[test]
fn a_pool_has_a_thread_only_for_trim_after_and_only_while_it_lives() {
    alone("true", || {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let (before, builder) = (threads(), || Pool::builder(CpuDevice::new().unwrap()));
        let pools = [builder(), builder().trim_after(Duration::MAX)].map(|it| it.build().unwrap());
        assert_eq!(threads(), before + 1);
        drop(pools);
        let has_ended = |_| {
            std::thread::sleep(Duration::from_millis(5));
            threads() == before
        };
        assert!((0..4000).any(has_ended));
    });
}

#[test]
fn the_idle_thread_takes_no_signal_and_a_fork_starts_none() {
    alone("true", || {
        let builder = Pool::builder(CpuDevice::new().unwrap());
        let _pool = builder.trim_after(Duration::from_secs(1)).build().unwrap();
        let statuses = || {
            let tasks = std::fs::read_dir("/proc/self/task").unwrap();
            tasks.map(|task| std::fs::read_to_string(task.unwrap().path().join("status")).unwrap())
        };
        let named = || statuses().find(|status| status.starts_with("Name:\tdevice-arena"));
        let status = std::iter::repeat_with(named).flatten().next().unwrap();
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
        let blocked = u64::from_str_radix(blocked, 16).unwrap();
        assert!(
            [libc::SIGTERM, libc::SIGUSR1].iter().all(|signal| blocked >> (signal - 1) & 1 == 1)
        );
        assert!(works_in_a_child(|| assert_eq!(statuses().count(), 1)));
    });
}

#[test]
fn a_child_can_report_while_another_thread_was_resolving_backtraces() {
    alone("true", || {
        let pool = Pool::builder(CpuDevice::new().unwrap()).tracking(true).build().unwrap();
        let (stop, _block) = (AtomicBool::new(false), pool.alloc(100).unwrap());
        let report = || assert!(pool.report().groups()[0].backtrace().is_some());
        let all_worked = std::thread::scope(|threads| {
            threads.spawn(|| {
                while !stop.load(Relaxed) {
                    report();
                }
            });
            let in_child = || (pool.alloc(8).unwrap(), report()).1;
            let all_worked = (0..20).all(|_| works_in_a_child(in_child));
            stop.store(true, Relaxed);
            all_worked
        });
        assert!(all_worked);
    });
}

#[test]
fn a_child_keeps_no_room_for_the_threads_that_it_lacks() {
    alone("true", || {
        let pool =
            Pool::builder(CpuDevice::new().unwrap()).limit(16 * MIB + (64 << 10)).build().unwrap();
        let cache =
            KvCache::builder(&pool, 8, 512).max_blocks(129).null_block(true).build().unwrap();
        let own = pool.child().reserve(2 * MIB).build().unwrap();
        let of_another_thread = || {
            let reserved = pool.child().reserve(4 * MIB).build().unwrap();
            let admitted = cache.admit(&[], 2048).reserve(MIB).build().unwrap();
            let mut waiter = Box::pin(pool.child().reserve(16 * MIB).into_future());
            assert!(waiter.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            (reserved, admitted, waiter)
        };
        let mut others = std::thread::scope(|it| it.spawn(of_another_thread).join().ok());
        assert!(works_in_a_child(|| {
            assert_eq!((pool.available(), own.available()), (14 * MIB, 16 * MIB));
            drop(cache.admit(&[], 2048).reserve(6 * MIB).build().unwrap());
            others.take();
            assert_eq!(pool.available(), 14 * MIB);
            pool.check();
        }));
        assert_eq!(pool.available(), MIB);
    });
}
