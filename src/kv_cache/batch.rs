//! What a paged-attention kernel is given for one step.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::cache::KvCache;
use super::sequence::Sequence;
use crate::block::Owner;
use crate::error::{Result, error};
use crate::tensor::{Allocator, Element, TensorOf};

/// A batch's tables, lengths and slots, on the allocator's device.
///
/// ```
/// use device_arena::{Arena, CpuDevice, KvCache, Pool};
///
/// let cache = KvCache::builder(&Pool::new(CpuDevice::new()?)?, 2, 64).build()?;
/// let (mut long, mut short) = (cache.lookup(&[]), cache.lookup(&[]));
/// cache.grow(&mut [(&mut long, 20), (&mut short, 2)])?;
///
/// let step = Arena::new(CpuDevice::new()?);
/// let batch = cache.batch(&step, &[(&long, 1), (&short, 2)])?;
/// assert_eq!((batch.tables.dims(), batch.lengths.to_vec()?), (&[2, 2][..], vec![20, 2]));
/// assert_eq!(batch.slots.to_vec()?[0], i64::from(long.table()[1]) * 16 + 3);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Batch<O: Owner> {
    /// A row of block numbers for each sequence, as long as the longest. Padding and forgotten
    /// blocks repeat a live block of the batch, so a kernel may read them but must mask them.
    pub tables: TensorOf<i32, O>,
    /// The length of each sequence.
    pub lengths: TensorOf<i32, O>,
    /// For each new token, sequence after sequence: its block × `block_tokens` + its place there.
    pub slots: TensorOf<i64, O>,
}

impl KvCache {
    /// Describes sequences, each with the number of its last tokens that the kernel will write.
    ///
    /// # Errors
    /// `InvalidInput` for a sequence of another cache, or if those tokens are not the sequence's
    /// alone, as they are from `grow` until it is forked or they are published. `Overflow` for a
    /// length beyond `i32`. Otherwise as the allocator, and as [`TensorOf::copy_from_host`].
    pub fn batch<'a, A: Allocator>(
        &self,
        memory: &'a A,
        sequences: &[(&Sequence, usize)],
    ) -> Result<Batch<A::Owner<'a>>> {
        let width = sequences.iter().map(|(sequence, _)| sequence.width()).max().unwrap_or(0);
        let mut tables = vec![0; sequences.len() * width];
        let (mut lengths, mut slots) = (vec![0; sequences.len()], Vec::new());
        self.describe(sequences, &mut tables, &mut lengths, &mut slots)?;
        Ok(Batch {
            tables: upload(memory, &[sequences.len(), width], &tables)?,
            lengths: upload(memory, &[lengths.len()], &lengths)?,
            slots: upload(memory, &[slots.len()], &slots)?,
        })
    }

    /// The same on the host. `tables` has a row for each sequence, which is long enough for it.
    pub(crate) fn describe(
        &self,
        sequences: &[(&Sequence, usize)],
        tables: &mut [i32],
        lengths: &mut [i32],
        slots: &mut Vec<i64>,
    ) -> Result<()> {
        let (block_tokens, width) = (self.block_tokens(), tables.len() / sequences.len().max(1));
        let mut live = sequences.iter().flat_map(|(it, _)| &it.table[it.kept()]);
        tables.fill(live.next().map_or(0, |&block| block as i32));
        for (row, &(sequence, new)) in sequences.iter().enumerate() {
            self.check_own(sequence)?;
            let own = sequence.start.max(sequence.own_from.load(Relaxed) * block_tokens);
            if new > sequence.len.saturating_sub(own) {
                return Err(error!(
                    InvalidInput,
                    "the last {new} tokens of {sequence:?} are not its alone; grow it by them first"
                ));
            }
            let too_long = |_| error!(Overflow, "{sequence:?} is too long for a kernel's `i32`");
            lengths[row] = i32::try_from(sequence.len).map_err(too_long)?;
            for index in sequence.kept() {
                tables[row * width + index] = sequence.table[index] as i32;
            }
            let slot = |position: usize| {
                let block = sequence.table[position / block_tokens] as usize;
                (block * block_tokens + position % block_tokens) as i64
            };
            slots.extend((sequence.len - new..sequence.len).map(slot));
        }
        Ok(())
    }
}

fn upload<'a, T: Element, A: Allocator>(
    memory: &'a A,
    dims: &[usize],
    values: &[T],
) -> Result<TensorOf<T, A::Owner<'a>>> {
    let mut tensor = memory.empty(dims)?;
    tensor.copy_from_host(values).map(|()| tensor)
}
