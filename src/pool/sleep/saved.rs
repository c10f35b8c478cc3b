//! The saved copies of sleeping pages, and the transfers to them and back.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::captures::outside_captures;
use crate::block::BlockView;
use crate::device::pages::HUGE_PAGE;
use crate::device::{Device, poison};
use crate::error::{Error, Result, error};
use crate::lender::{Contents, Token};
use crate::pool::{Pool, PoolBlock, PoolState};

/// What the pools that fell asleep in one call share.
pub struct Nap {
    /// The child of the user's target that has the copies. `None` if their contents were discarded.
    pub shelf: Option<Pool>,
}

impl Nap {
    /// For `pool` to sleep in `target`. The shelf has room reserved for the live bytes, so that a target
    /// that is too small refuses before anything has changed.
    pub fn saving(pool: &PoolState, target: &Pool) -> Result<Self> {
        if target.state().is_within(pool) {
            return Err(error!(
                InvalidInput,
                "a pool cannot sleep in itself, or in one of its own"
            ));
        }
        // Under the same limits, the room is made as the copy proceeds.
        let is_apart = !Arc::ptr_eq(&target.state().lender, &pool.lender);
        let shelf =
            target.child().reserve(if is_apart { pool.live_bytes_awake() } else { 0 }).build();
        let shelf = shelf.map_err(refused_by_target)?;
        shelf.state().lender.with(|state| state.sleep.shelves.insert(shelf.state().id));
        Ok(Self { shelf: Some(shelf) })
    }

    pub fn of(token: &Token) -> &Self {
        token.0.downcast_ref().expect("a sleeping pool's token is a nap")
    }

    /// The shelf, if its copies count against the same limits as `pool`.
    pub fn shelf_beside(&self, pool: &PoolState) -> Option<&Pool> {
        self.shelf.as_ref().filter(|shelf| Arc::ptr_eq(&shelf.state().lender, &pool.lender))
    }
}

fn refused_by_target(error: Error) -> Error {
    error.prefixed("the pool to sleep in has refused")
}

/// The bytes that `device` has of these pages. Its capacity may cut the last one short.
fn bytes_of(device: &dyn Device, pages: &Range<usize>) -> Range<usize> {
    pages.start..pages.end.min(device.capacity())
}

/// A block for `pages`, which are 2 MiB at most. It goes with the last of them.
pub struct Saved {
    pages: Range<usize>,
    block: PoolBlock,
    /// After `block`, so that it finds that freed.
    _trim: TrimOnDrop,
}

struct TrimOnDrop(Pool);

impl Drop for TrimOnDrop {
    fn drop(&mut self) {
        // Growth may have committed more than the shelf was lent. If the driver fails, pages stay free.
        let _ = self.0.trim().and_then(|()| self.0.state().lender.release_free_pages());
    }
}

impl Saved {
    pub fn new(shelf: &Pool, device: &dyn Device, pages: Range<usize>) -> Result<Self> {
        let mut request = shelf.request().label("saved pages of a sleeping pool");
        if pages.len() == HUGE_PAGE.get() && shelf.device().page_size().is_some() {
            request = request.alignment(HUGE_PAGE);
        }
        let _trim = TrimOnDrop(shelf.clone());
        let block = request.alloc(bytes_of(device, &pages).len()).map_err(refused_by_target)?;
        Ok(Self { pages, block, _trim })
    }

    pub fn pages(&self) -> Range<usize> {
        self.pages.clone()
    }

    pub fn bytes(&self) -> usize {
        self.block.len()
    }

    fn view(&self, pages: &Range<usize>) -> Result<BlockView<'_>> {
        self.block.view().narrow(pages.start - self.pages.start..pages.end - self.pages.start)
    }
}

/// Fills each of `copies` from its pages.
///
/// # Safety
/// Those are held by `device`, and nothing else uses them.
pub unsafe fn save(device: &dyn Device, copies: &mut [Saved]) -> Result<()> {
    let _steady = outside_captures(device)?;
    let (mut downloads, mut buffer) = (Vec::new(), Vec::new());
    for copy in copies {
        let (pages, block) = (bytes_of(device, &copy.pages), &mut copy.block);
        if let Some(bytes) = on_host(device, &pages) {
            // SAFETY: the caller's promise.
            block.copy_from_host(unsafe { bytes.as_ref() })?;
        } else if block.data().host().is_some() {
            downloads.push((pages.start, block.as_mut_slice()?));
        } else {
            buffer.resize(pages.len(), 0);
            // SAFETY: the caller's promise.
            unsafe { device.read(pages.start, &mut buffer, None)? };
            block.copy_from_host(&buffer)?;
        }
    }
    // SAFETY: the caller's promise.
    if downloads.is_empty() { Ok(()) } else { unsafe { device.read_many(&mut downloads, None) } }
}

/// Gives each run of pages its contents, and waits for that.
///
/// # Safety
/// As [`save`].
pub unsafe fn restore(device: &dyn Device, runs: &[(Range<usize>, Contents)]) -> Result<()> {
    let _steady = outside_captures(device)?;
    let (mut uploads, mut buffer) = (Vec::new(), Vec::new());
    for (pages, contents) in runs {
        let pages = &bytes_of(device, pages);
        let target = on_host(device, pages);
        let Contents::Saved(Token(copy)) = contents else {
            // SAFETY: the caller's promise.
            unsafe { zero(device, pages)? };
            continue;
        };
        let copy = copy.downcast_ref::<Saved>().expect("saved pages have a copy").view(pages)?;
        if let Some(mut target) = target {
            // SAFETY: the caller's promise.
            copy.copy_to_host(unsafe { target.as_mut() })?;
        } else if copy.data().host().is_some() {
            uploads.push((pages.start, copy.into_slice()?));
        } else {
            buffer.resize(pages.len(), 0);
            copy.copy_to_host(&mut buffer)?;
            // SAFETY: the caller's promise.
            unsafe { device.write(pages.start, &buffer, None)? };
        }
    }
    // SAFETY: the caller's promise.
    if uploads.is_empty() { Ok(()) } else { unsafe { device.write_many(&uploads, None) } }?;
    let has_fills = runs.iter().any(|(_, contents)| *contents == Contents::Zeros);
    device.stream().filter(|_| has_fills).map_or(Ok(()), |stream| stream.synchronize())
}

/// # Safety
/// As [`save`].
unsafe fn zero(device: &dyn Device, pages: &Range<usize>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if device.zero_sparingly(pages.clone()) {
            return Ok(());
        }
        device.write_zeros(pages.start, pages.len(), None)
    }
}

/// The bytes of `pages`, if the host can reach them. AddressSanitizer allows the gaps between their
/// blocks from now on.
fn on_host(device: &dyn Device, pages: &Range<usize>) -> Option<NonNull<[u8]>> {
    let start = device.data().offset_by(pages.start).host()?;
    poison::allow(device.data(), pages.clone());
    Some(NonNull::slice_from_raw_parts(start, pages.len()))
}
