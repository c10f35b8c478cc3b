//! Sleeping pools, as the system sees them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use device_arena::device::FileDevice;
use device_arena::{CpuDevice, Pool};

use crate::fork::in_a_child;
use crate::{MIB, alone, status_bytes, written};

fn cpu() -> Pool {
    Pool::new(CpuDevice::new().unwrap()).unwrap()
}

fn disk() -> Pool {
    Pool::new(FileDevice::new(env!("CARGO_TARGET_TMPDIR")).unwrap()).unwrap()
}

fn sleep(pool: &Pool, target: &Pool) {
    // SAFETY: no slice is kept, and only children that are to die follow a pointer.
    unsafe { pool.sleep(target) }.unwrap();
}

#[test]
fn a_pool_that_sleeps_in_a_file_is_not_resident_and_cycles_leave_nothing() {
    alone("true", || {
        let (model, before) = (cpu(), status_bytes("VmRSS:"));
        let _weights = written(&model, 64 * MIB);
        let (disk, host) = (disk(), cpu());
        for _ in 0..3 {
            sleep(&model, &disk);
            assert!(status_bytes("VmRSS:") < before + 8 * MIB);
            model.wake().unwrap();
            sleep(&model, &host);
            model.wake().unwrap();
        }
        assert!(crate::resident_peak() < before + 84 * MIB);
    });
}

#[test]
fn a_stray_read_of_even_a_small_sleeping_block_faults() {
    alone("ulimit -c 0", || {
        let (pool, host) = (cpu(), cpu());
        let model = pool.child().build().unwrap();
        let (below, block) = (written(&pool, 4096), written(&model, 4096));
        let _above = written(&pool, 4096);
        let pointer = block.data().host().unwrap();
        // SAFETY: only in a child, which is to die of it.
        let faults = || libc::WTERMSIG(in_a_child(|| _ = unsafe { pointer.read_volatile() }));
        sleep(&model, &host);
        assert_eq!(faults(), libc::SIGSEGV);
        drop(below);
        pool.trim().unwrap();
        let _again = written(&pool, 4096);
        assert_eq!(faults(), libc::SIGSEGV);
        model.wake().unwrap();
        assert_eq!(faults(), 0);
    });
}

#[test]
fn a_forked_child_leaves_its_parents_file_alone() {
    alone("true", || {
        let (model, disk) = (cpu(), disk());
        let mut weights = Some(written(&model, 4 * MIB));
        sleep(&model, &disk);
        let in_child = in_a_child(|| {
            assert!(model.wake().unwrap_err().to_string().contains("forked child"));
            drop(weights.take());
        });
        assert_eq!((in_child, model.wake()), (0, Ok(())));
        assert!(weights.unwrap().as_slice().unwrap() == vec![1; 4 * MIB]);
    });
}

#[test]
fn a_child_that_is_forked_in_the_middle_of_a_cycle_can_finish_it() {
    alone("true", || {
        let (model, host, stop) = (cpu(), cpu(), AtomicBool::new(false));
        let weights = written(&model, 12 * MIB);
        let all_worked = std::thread::scope(|threads| {
            threads.spawn(|| {
                while !stop.load(Relaxed) {
                    sleep(&model, &host);
                    model.wake().unwrap();
                }
            });
            let finish = || {
                model.wake().unwrap();
                assert!(weights.as_slice().unwrap() == vec![1; 12 * MIB]);
            };
            let all_worked = (0..20).all(|_| in_a_child(finish) == 0);
            stop.store(true, Relaxed);
            all_worked
        });
        assert!(all_worked);
    });
}
