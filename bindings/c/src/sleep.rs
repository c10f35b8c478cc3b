//! Sleep and wake.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use device_arena::Result;
use device_arena::pool::Slept;

use super::boundary::{cleared, give, given};
use super::handles::create;
use super::pool::da_pool;
use super::status::{da_status, guarded};
use super::waits::{Served, da_wait, da_wake};

type Bytes<'a> = Option<&'a mut MaybeUninit<usize>>;

fn report(slept: Result<Slept>, freed_bytes: Bytes<'_>, saved_bytes: Bytes<'_>) -> Result<()> {
    let figures = slept.as_ref().copied().unwrap_or_default();
    let places = [(freed_bytes, figures.freed_bytes()), (saved_bytes, figures.saved_bytes())];
    for (place, bytes) in places {
        if let Some(place) = place {
            place.write(bytes);
        }
    }
    slept.map(drop)
}

/// Copies the pages that live blocks touch to `target`, which is any other pool, and returns all of
/// the pool's memory to the system. Its descendants, KV caches and graphs sleep with it, and its
/// reservation is free. Every address stays as it is. Either figure may be null.
///
/// It first waits for the device's queued work. From this call until the pool wakes, nothing may use
/// its blocks but to free them: a call of this library gives DA_ASLEEP, and an access faults.
///
/// DA_UNAVAILABLE on a device without pages. After an error no byte is lost, and the pool is awake
/// unless da_pool_is_asleep says otherwise. `target` may be destroyed before the pool wakes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_sleep(
    pool: Option<&da_pool>,
    target: Option<&da_pool>,
    freed_bytes: Option<&mut MaybeUninit<usize>>,
    saved_bytes: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    // SAFETY: the header's contract.
    let sleep = || unsafe { given(pool, "pool")?.pool.sleep(&given(target, "target")?.pool) };
    guarded(|| report(sleep(), freed_bytes, saved_bytes))
}

/// The same with nothing saved. Its blocks wake as zeros, and its KV caches lose their prefixes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_sleep_discarding(
    pool: Option<&da_pool>,
    freed_bytes: Option<&mut MaybeUninit<usize>>,
) -> da_status {
    // SAFETY: the header's contract.
    let sleep = || unsafe { given(pool, "pool")?.pool.sleep_discarding() };
    guarded(|| report(sleep(), freed_bytes, None))
}

/// Gives 1 if the pool has fallen asleep, by itself or with an ancestor, and not woken since.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_is_asleep(
    pool: Option<&da_pool>,
    is_asleep: Option<&mut MaybeUninit<c_int>>,
) -> da_status {
    guarded(|| give(is_asleep, "is_asleep", given(pool, "pool")?.pool.is_asleep().into()))
}

/// Gives a sleeping pool, and the descendants that fell asleep with it, their memory, contents and
/// reservations again. It waits for that room for `wait_ms`, in line with children and admissions;
/// UINT64_MAX waits for ever. After an error it is asleep, and whole.
#[unsafe(no_mangle)]
pub extern "C" fn da_pool_wake(pool: Option<&da_pool>, wait_ms: u64) -> da_status {
    guarded(|| given(pool, "pool")?.pool.wake_within(Duration::from_millis(wait_ms)))
}

/// The same for an event loop: gives a wait. The da_wait_poll that finds room makes the copies, and
/// gives `pool` itself, and no new handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn da_pool_begin_wake(
    pool: Option<&da_pool>,
    wake: da_wake,
    context: *mut c_void,
    wait: Option<&mut MaybeUninit<*mut da_wait>>,
) -> da_status {
    guarded(|| {
        let (result, handle) = (cleared(wait, "wait")?, given(pool, "pool")?);
        let (waking, same) = (handle.pool.wake_async(), std::ptr::from_ref(handle).cast_mut());
        let future = async move { waking.await.map(|()| Served::Woken(same)) };
        // SAFETY: the contract of `da_wake`.
        *result = create(unsafe { da_wait::new(future, handle.family.clone(), 0, wake, context)? });
        Ok(())
    })
}
