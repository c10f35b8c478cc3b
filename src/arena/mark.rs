//! Marks: freeing back to an earlier point, for an engine that keeps its blocks as addresses.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Arena;
use crate::device::Device;
use crate::error::{Result, error};

/// A point in one arena's allocations, from [`Arena::mark`].
///
/// It converts to a `u64` and back, to pass through another language.
///
/// ```
/// use device_arena::{Arena, CpuDevice};
///
/// let mut arena = Arena::new(CpuDevice::new()?).with_limit(1 << 30);
/// let weights = arena.alloc(1024)?.data(); // for kernels, in every step
/// let after_weights = arena.mark();
/// for _step in 0..3 {
///     assert_ne!(arena.alloc(4096)?.data(), weights);
///     arena.rewind(after_weights)?;
/// }
/// assert_eq!(arena.used_bytes(), 1024);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mark(u64);

impl From<Mark> for u64 {
    fn from(mark: Mark) -> Self {
        mark.0
    }
}

impl From<u64> for Mark {
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl<D: Device> Arena<D> {
    /// The present point. It is good until the arena is reset, or rewound to an earlier mark.
    ///
    /// Marks are for memory that is kept by its address or offset: no [`Block`](crate::Block)
    /// outlives this call. To keep blocks, use a [`scope`](Self::scope).
    pub fn mark(&mut self) -> Mark {
        /// No two marks of the process are equal, so one from another arena is never found.
        static NEXT: AtomicU64 = AtomicU64::new(1);

        let cursor = self.cursor.get();
        if let Some(&(newest, position)) = self.marks.last()
            && position == cursor
        {
            return newest;
        }
        let mark = Mark(NEXT.fetch_add(1, Relaxed));
        self.marks.push((mark, cursor));
        mark
    }

    /// Frees every block that was made since `mark`. The memory of earlier ones stays as it is.
    ///
    /// # Errors
    /// `InvalidInput` if the mark is another arena's, or is no longer good.
    pub fn rewind(&mut self, mark: Mark) -> Result<()> {
        let Ok(index) = self.marks.binary_search_by_key(&mark.0, |(known, _)| known.0) else {
            return Err(error!(
                InvalidInput,
                "the mark is another arena's, or this one has been reset or rewound past it"
            ));
        };
        self.marks.truncate(index + 1);
        self.free_from(self.marks[index].1);
        Ok(())
    }
}
