//! One block of a trace.

use std::ops::Range;
use std::sync::Arc;

use crate::align::Alignment;

/// A stretch of a block's life, and the bytes of the block that are in use during it.
pub type Piece = (Range<u64>, Range<usize>);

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
    /// Shared, since a plan is a copy of its trace.
    id: Arc<str>,
    pub(super) time: Range<u64>,
    pub(super) size: usize,
    pub(super) alignment: Option<Alignment>,
    pub(super) offset: Option<usize>,
    /// Whether a request may end before this block.
    pub(crate) optional: bool,
    pub(super) sharing: Option<Arc<Sharing>>,
}

/// How a block shares its memory. Few do, so this is kept out of line. It is shared like the id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Sharing {
    alias: Option<Box<str>>,
    /// In the order of time.
    gaps: Vec<Piece>,
}

/// Gives every gap in which no byte is used the same form.
fn gap((time, used): Piece) -> Piece {
    (time, if used.start == used.end { 0..0 } else { used })
}

impl Lifetime {
    /// A block with any text as its id. White space around the id is dropped, as in a file.
    pub fn new(id: impl AsRef<str>, time: Range<u64>, size: usize) -> Self {
        let id = id.as_ref().trim().into();
        Self { id, time, size, alignment: None, offset: None, optional: false, sharing: None }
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

    /// Gives the block the memory of the block `id`, as for a view of it or the result of an
    /// operator that works in place. See [`Trace::allocations`](super::Trace::allocations).
    #[must_use]
    pub fn with_alias(mut self, id: impl AsRef<str>) -> Self {
        self.sharing_mut().alias = Some(id.as_ref().trim().into());
        self
    }

    /// Says that during `time` the block uses only its bytes `used`, which may be `0..0`. A plan
    /// can give the others to other blocks meanwhile.
    ///
    /// ```
    /// use device_arena::{Lifetime, Planner, Trace};
    ///
    /// let spilled = Lifetime::new("spilled", 0..9, 1024).with_gap(3..6, 0..0);
    /// let trace = Trace::new([spilled, Lifetime::new("scratch", 3..6, 1024)])?;
    /// assert_eq!(Planner::new().plan(&trace)?.height(), 1024);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    #[must_use]
    pub fn with_gap(mut self, time: Range<u64>, used: Range<usize>) -> Self {
        let gaps = &mut self.sharing_mut().gaps;
        let at = gaps.partition_point(|(gap, _)| (gap.start, gap.end) <= (time.start, time.end));
        gaps.insert(at, gap((time, used)));
        self
    }

    /// Sets all the gaps at once, in any order, and takes no more memory than they need.
    pub(super) fn with_gaps(mut self, gaps: Vec<Piece>) -> Self {
        if !gaps.is_empty() {
            let mut gaps = Vec::from_iter(gaps.iter().cloned().map(gap));
            gaps.sort_unstable_by_key(|(time, _)| (time.start, time.end));
            self.sharing_mut().gaps = gaps;
        }
        self
    }

    /// One of its [pieces](Self::pieces) as a block of its own, under the same id.
    pub(super) fn part(&self, (time, bytes): Piece) -> Self {
        let (id, offset) = (self.id.clone(), self.offset.map(|offset| offset + bytes.start));
        Self {
            id,
            time,
            size: bytes.len(),
            alignment: None,
            offset,
            optional: false,
            sharing: None,
        }
    }

    fn sharing_mut(&mut self) -> &mut Sharing {
        Arc::make_mut(self.sharing.get_or_insert_default())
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

    /// The id of the block whose memory it has, if any.
    pub fn alias(&self) -> Option<&str> {
        self.sharing.as_ref()?.alias.as_deref()
    }

    /// The times at which it uses only some of its bytes, or none.
    pub fn gaps(&self) -> &[Piece] {
        self.sharing.as_ref().map_or(&[], |sharing| &sharing.gaps)
    }

    /// The bytes that it uses and when, in the order of time. No piece is empty.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> {
        let (mut since, end) = (self.lower(), (self.upper()..self.upper(), 0..0));
        let pieces = self.gaps().iter().cloned().chain([end]).flat_map(move |gap| {
            let whole = std::mem::replace(&mut since, gap.0.end)..gap.0.start;
            [(whole, 0..self.size), gap]
        });
        pieces.filter(|(time, bytes)| !time.is_empty() && !bytes.is_empty())
    }

    /// Its own alignment or `least`, whichever is greater.
    pub(crate) fn alignment_at_least(&self, least: Alignment) -> Alignment {
        self.alignment.map_or(least, |own| own.max(least))
    }
}
