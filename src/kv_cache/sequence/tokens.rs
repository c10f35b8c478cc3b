//! The bytes of a sequence's tokens. Writing a shared block copies it first.

use std::ops::Range;

use super::growth::acquire_copies;
use super::handle::Sequence;
use crate::block::{Block, BlockView};
use crate::error::{Error, Result, error};

impl Sequence {
    /// The index of the block that has `positions`, and their bytes in it.
    #[inline]
    fn locate(&self, plane: usize, positions: Range<usize>) -> Result<(usize, Range<usize>)> {
        self.store().check_awake()?;
        let (layout, position) = (&self.store().layout, positions.start);
        let kept =
            position < self.len && (position >= self.start || position < self.kept_for_good());
        let Some((offset, token_bytes)) = layout.plane(plane).filter(|_| kept) else {
            return Err(self.out_of_range(plane, position));
        };
        let from = offset + position % layout.block_tokens * token_bytes;
        Ok((position / layout.block_tokens, from..from + positions.len() * token_bytes))
    }

    #[cold]
    fn out_of_range(&self, plane: usize, position: usize) -> Error {
        let (planes, Self { start, len, .. }) = (self.store().layout.planes(), self);
        error!(
            InvalidInput,
            "plane {plane}, position {position} is not among {planes} planes and positions {start}..{len}"
        )
    }

    /// The positions of the tokens that the block at `index` of the table has.
    pub fn positions(&self, index: usize) -> Range<usize> {
        let index = self.table.index(index);
        let start = if index < self.table.first { 0 } else { self.start };
        let edge = |index: usize| index.saturating_mul(self.block_tokens());
        let clamp = |position: usize| position.clamp(start, self.len);
        clamp(edge(index))..clamp(edge(index.saturating_add(1)))
    }

    #[inline]
    fn read(&self, plane: usize, positions: Range<usize>) -> Result<BlockView<'_>> {
        let (index, bytes) = self.locate(plane, positions)?;
        // SAFETY: the table keeps the block live. Others write it only after copying it, and this
        // sequence only through `&mut self`.
        Ok(unsafe { self.store().part(self.table.entries[self.table.entry(index)], bytes) })
    }

    #[inline]
    fn write(&mut self, plane: usize, positions: Range<usize>) -> Result<Block<'_>> {
        let (index, bytes) = self.locate(plane, positions)?;
        if index < *self.own_from.get_mut() {
            self.make_own(index)?;
        }
        // SAFETY: no other table and no tree has the block, and it takes `self` to change that.
        Ok(unsafe { self.store().part_mut(self.table.entries[self.table.entry(index)], bytes) })
    }

    /// One token's bytes in one plane.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such plane or position, or it has been forgotten.
    #[inline]
    pub fn token(&self, plane: usize, position: usize) -> Result<BlockView<'_>> {
        self.read(plane, position..position.saturating_add(1))
    }

    /// The same, to write. If its block is shared, the sequence gets a copy first.
    ///
    /// # Errors
    /// As [`token`](Self::token), and for the copy as [`grow`](Self::grow).
    #[inline]
    pub fn token_mut(&mut self, plane: usize, position: usize) -> Result<Block<'_>> {
        self.write(plane, position..position.saturating_add(1))
    }

    /// One plane of the block at `index` of the table: its [`positions`](Self::positions), one
    /// after another.
    ///
    /// # Errors
    /// `InvalidInput` if there is no such plane or block, or it has been forgotten.
    #[inline]
    pub fn block(&self, plane: usize, index: usize) -> Result<BlockView<'_>> {
        self.read(plane, self.some_positions(index)?)
    }

    /// The same, to write.
    ///
    /// # Errors
    /// As [`block`](Self::block) and [`token_mut`](Self::token_mut).
    pub fn block_mut(&mut self, plane: usize, index: usize) -> Result<Block<'_>> {
        self.write(plane, self.some_positions(index)?)
    }

    fn some_positions(&self, index: usize) -> Result<Range<usize>> {
        let none =
            || error!(InvalidInput, "block {index} is not among {:?}", 0..self.table.entries.len());
        Some(self.positions(index)).filter(|positions| !positions.is_empty()).ok_or_else(none)
    }

    #[cold]
    fn make_own(&mut self, index: usize) -> Result<()> {
        let entry = self.table.entry(index);
        let (store, shared) = (&*self.store, self.table.entries[entry]);
        let demand = || {
            let count = store.blocks.lock().prepare_write(shared, 1);
            (count, std::iter::repeat_n((shared, 0), count).collect())
        };
        if let Some(&copy) = acquire_copies(store, &self.payer, demand)?.0.first() {
            self.table.entries[entry] = copy;
            self.release(&[shared]);
        }
        self.diverge(index);
        if index + 1 == self.table.end() {
            self.clear_stale_slots()?;
        }
        let own_from = self.own_from.get_mut();
        if *own_from == index + 1 {
            *own_from = index;
        }
        Ok(())
    }
}
