//! One trace that stands for several recordings.

use super::{Lifetime, Step, Trace};
use crate::error::{Result, error};

impl Trace {
    /// A trace whose plan serves each of `recordings`, and every request that allocates and frees
    /// in the order of one of them with blocks that are no larger.
    ///
    /// Its n-th block stands for the n-th allocation of every recording: it is as large and as
    /// aligned as any of them, and lives as long. Time counts allocations, and the ids are those of
    /// the longest recording. A request may end anywhere after the shortest one does.
    ///
    /// ```
    /// use device_arena::{Lifetime, Trace};
    ///
    /// let pass = |x, scores| Trace::new([Lifetime::new("x", 0..4, x), Lifetime::new("scores", 1..3, scores)]);
    /// let (wide, long) = (pass(4096, 512)?, pass(1024, 8192)?);
    /// assert_eq!(Trace::covering([&wide, &long])?.live_peak(), 4096 + 8192);
    /// # Ok::<(), device_arena::Error>(())
    /// ```
    ///
    /// # Errors
    /// `InvalidInput` if a block has a fixed offset or gaps; otherwise as [`Trace::new`].
    pub fn covering<'a>(recordings: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let mut recordings: Vec<_> =
            recordings.into_iter().map(Self::allocations).zip(1..).collect();
        recordings.sort_by_key(|(recording, _)| std::cmp::Reverse(recording.blocks.len()));
        let mut cover: Vec<Lifetime> = Vec::new();
        for (recording, number) in recordings {
            let (mut turns, mut turn) = (vec![0; recording.blocks.len()], 0);
            for step in recording.each_step() {
                match step {
                    Step::Alloc(at) => {
                        let block = &recording.blocks[at];
                        if block.offset.is_some() || !block.gaps().is_empty() {
                            return Err(error!(
                                InvalidInput,
                                "recording {number}: {} has a fixed offset or gaps, which only a trace that is planned alone can have",
                                recording.name(at)
                            ));
                        }
                        if turn == cover.len() {
                            cover.push(Lifetime::new(block.id(), turn as u64..0, 0));
                        }
                        let slot = &mut cover[turn];
                        slot.size = slot.size.max(block.size);
                        slot.alignment = slot.alignment.max(block.alignment);
                        slot.optional |= block.optional;
                        (turns[at], turn) = (turn, turn + 1);
                    }
                    Step::Free(at) => {
                        let time = &mut cover[turns[at]].time;
                        time.end = time.end.max(turn as u64);
                    }
                }
            }
            cover[turn..].iter_mut().for_each(|slot| slot.optional = true);
        }
        Self::new(cover)
    }
}
