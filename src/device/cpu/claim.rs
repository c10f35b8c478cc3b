//! An aligned range of the process's addresses.

use std::ops::Range;
use std::ptr::NonNull;

use super::system;
use crate::align::Alignment;
use crate::device::Data;
use crate::error::{Result, Size, error};

/// Closed when it is made. Offsets count from its first aligned address.
#[derive(Debug)]
pub(super) struct Claim {
    /// All that the system gave, which is one alignment more than `len`.
    whole: (Data, usize),
    start: Data,
    len: usize,
}

impl Claim {
    pub fn new(len: usize, alignment: Alignment) -> Result<Self> {
        let padded = len.saturating_add(alignment.get());
        let whole = system::claim(padded).map(Data::Host).map_err(|cause| {
            let len = Size(len);
            error!(
                OutOfMemory,
                "cpu: the system refused to map {len}: {cause}; ask for a smaller capacity"
            )
        })?;
        let start = whole.offset_by(alignment.padding(whole.position()));
        Ok(Self { whole: (whole, padded), start, len })
    }

    pub fn start(&self) -> Data {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn at(&self, range: Range<usize>) -> NonNull<[u8]> {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        bytes(self.start.offset_by(range.start), range.len())
    }
}

fn bytes(start: Data, len: usize) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(start.host().expect("a claim is on the host"), len)
}

impl Drop for Claim {
    fn drop(&mut self) {
        // SAFETY: this is what was claimed, and its device is gone.
        unsafe { system::free(bytes(self.whole.0, self.whole.1)) };
    }
}
