//! The `Stream` for each of the program's handles.
//!
//! A pool asks about a stream for as long as it has memory that was used there. So when the program
//! destroys a stream that a pool has seen, that is put off until the pool has let go of it too.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr;

use cudarc::driver::sys::{self, CUresult};

use super::entry::Handle;
use super::foreign::Event;
use super::next;
use super::pools::Served;
use crate::device::Stream;
use crate::device::cuda::{PER_THREAD, Queue, call, current};
use crate::error::Result;
use crate::sync::{Mutex, Rank};

/// The streams that the program has made and not destroyed, by handle.
static MADE: Mutex<BTreeMap<usize, Stream>> = Mutex::new(Rank::Leaf, BTreeMap::new());

thread_local!(
    /// The default streams, by context and handle.
    static DEFAULT: RefCell<BTreeMap<(usize, usize), Stream>> =
        const { RefCell::new(BTreeMap::new()) }
);

/// The stream that the driver would take `handle` for, if a pool serves its context.
///
/// # Safety
/// `handle` is a default stream's, or that of a live stream.
pub unsafe fn find(handle: Handle) -> Option<(&'static Served, Stream)> {
    if is_default(handle) {
        let served = Served::current()?;
        return Some((served, default_of(served, handle)));
    }
    Served::all().next()?;
    let known = MADE.lock().get(&handle.addr()).cloned();
    if let Some(stream) = known {
        return Some((Served::of(stream.raw().context())?, stream));
    }
    let mut context = ptr::null_mut();
    // SAFETY: the stream is alive, and the driver writes one handle.
    if unsafe { sys::cuStreamGetCtx(handle.cast(), &mut context) } != CUresult::CUDA_SUCCESS {
        return None;
    }
    let served = Served::of(context.addr())?;
    // SAFETY: the stream is of that context, and `take_over` keeps it alive for as long as the result.
    let new = unsafe { Stream::from_raw_cuda(&served.context, handle) }.ok()?;
    let stream = MADE.lock().entry(handle.addr()).or_insert_with(|| new.clone()).clone();
    Some((served, stream))
}

/// The stream that `handle` means for memory of `served`. `None` if it is of another context.
///
/// With another context current, a default stream's handle is ambiguous. C means that context's stream,
/// while cudarc frees without making the slice's context current. The result then follows both.
///
/// # Safety
/// As [`find`].
pub unsafe fn find_in(served: &Served, handle: Handle) -> Result<Option<Stream>> {
    if is_default(handle) {
        let stream = default_of(served, handle);
        follow_current_context(served, &stream, handle)?;
        return Ok(Some(stream));
    }
    // SAFETY: the caller's promise.
    let found = unsafe { find(handle) };
    Ok(found.filter(|(own, _)| ptr::eq(*own, served)).map(|(_, stream)| stream))
}

/// Has `own`, the default stream `handle` of `served`, wait for its namesake in the current context.
/// A wait would draw one stream into the other's capture, so there is none during those.
fn follow_current_context(served: &Served, own: &Stream, handle: Handle) -> Result<()> {
    let id = served.installed.device().id();
    if !current(id).is_ok_and(|context| !context.is_null() && context.addr() != served.handle()) {
        return Ok(());
    }
    let _steady = own.hold_off_captures();
    if own.raw().is_capturing() {
        return Ok(());
    }
    // SAFETY: a default stream is always alive, and so is the event.
    unsafe {
        let Some(event) = Event::record(id, handle)? else { return Ok(()) };
        Queue::of(own)?.in_context(|| call!(id, cuStreamWaitEvent(handle.cast(), event.raw, 0)))?
    }
}

/// Has the last clone of the result destroy the stream. `None` if no pool has seen it.
pub fn take_over(handle: Handle) -> Option<Stream> {
    let stream = MADE.lock().remove(&handle.addr())?;
    // SAFETY: the program has given the stream up, and this is called once, after the last use.
    let destroy = |stream: sys::CUstream| _ = unsafe { next::cuStreamDestroy_v2(stream.cast()) };
    Queue::of(&stream).ok()?.destroy_when_dropped(destroy);
    Some(stream)
}

pub fn is_default(handle: Handle) -> bool {
    handle.addr() <= PER_THREAD
}

fn default_of(served: &Served, handle: Handle) -> Stream {
    let make = || {
        // SAFETY: a default stream is never destroyed.
        unsafe { Stream::from_raw_cuda(&served.context, handle) }.expect("it is a default stream")
    };
    let key = (served.handle(), handle.addr());
    // A thread that is ending may still drop tensors, as candle's caches do.
    let known = DEFAULT.try_with(|all| all.borrow_mut().entry(key).or_insert_with(make).clone());
    known.unwrap_or_else(|_| make())
}
