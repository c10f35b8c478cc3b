//! What a paged-attention kernel is given for one step, on a device.

#![forbid(unsafe_code)]

use super::cache::KvCache;
use super::sequence::Sequence;
use super::tables::Tables;
use crate::block::Owner;
use crate::error::Result;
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
    /// A row of block numbers for each sequence, as long as the longest. Padding is the
    /// [null block](KvCache::null_block).
    pub tables: TensorOf<i32, O>,
    /// The tokens in each row.
    pub lengths: TensorOf<i32, O>,
    /// For each new token, sequence after sequence: its block × `block_tokens` + its place there.
    pub slots: TensorOf<i64, O>,
}

impl KvCache {
    /// Uploads the padded form of [`tables`](Self::tables) to new tensors.
    ///
    /// # Errors
    /// As [`tables`](Self::tables), as the allocator, and as [`TensorOf::copy_from_host`].
    pub fn batch<'a, A: Allocator>(
        &self,
        memory: &'a A,
        sequences: &[(&Sequence, usize)],
    ) -> Result<Batch<A::Owner<'a>>> {
        let Tables { padded, width, lengths, slots, .. } = self.tables(sequences)?;
        Ok(Batch {
            tables: upload(memory, &[sequences.len(), width], &padded)?,
            lengths: upload(memory, &[lengths.len()], &lengths)?,
            slots: upload(memory, &[slots.len()], &slots)?,
        })
    }
}

fn upload<'a, T: Element, A: Allocator>(
    memory: &'a A,
    dims: &[usize],
    values: &[T],
) -> Result<TensorOf<T, A::Owner<'a>>> {
    let mut tensor = memory.empty(dims)?;
    tensor.copy_from_host(values)?;
    Ok(tensor)
}
