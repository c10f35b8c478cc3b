//! One block of a trace.

use std::ops::Range;

use crate::align::Alignment;

/// A block of `size` bytes that is live from time `lower` until just before time `upper`.
///
/// ```
/// use device_arena::{Alignment, Lifetime};
///
/// let logits = Lifetime::new("logits", 3..8, 4096).with_alignment(Alignment::new(1024)?);
/// assert_eq!((logits.lower(), logits.upper(), logits.offset()), (3, 8, None));
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lifetime {
    id: Box<str>,
    time: Range<u64>,
    size: usize,
    pub(super) alignment: Option<Alignment>,
    pub(super) offset: Option<usize>,
}

impl Lifetime {
    /// A block with any text as its id. White space around the id is dropped, as in a file.
    pub fn new(id: impl AsRef<str>, time: Range<u64>, size: usize) -> Self {
        Self { id: id.as_ref().trim().into(), time, size, alignment: None, offset: None }
    }

    /// Asks for this alignment where the allocator's own is less.
    #[must_use]
    pub fn with_alignment(mut self, alignment: Alignment) -> Self {
        self.alignment = Some(alignment);
        self
    }

    /// Fixes the block's offset.
    #[must_use]
    pub fn with_offset(mut self, offset: usize) -> Self {
        self.offset = Some(offset);
        self
    }

    /// The name that is unique within a trace.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// When the block is allocated.
    pub fn lower(&self) -> u64 {
        self.time.start
    }

    /// When it is freed.
    pub fn upper(&self) -> u64 {
        self.time.end
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The alignment that it asks for, if any.
    pub fn alignment(&self) -> Option<Alignment> {
        self.alignment
    }

    /// Its offset, if that is fixed.
    pub fn offset(&self) -> Option<usize> {
        self.offset
    }

    /// Its own alignment or `least`, whichever is greater.
    pub(crate) fn alignment_at_least(&self, least: Alignment) -> Alignment {
        self.alignment.map_or(least, |own| own.max(least))
    }
}
