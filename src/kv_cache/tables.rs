//! What a paged-attention kernel is given for one step, on the host.

#![forbid(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use super::cache::KvCache;
use super::sequence::Sequence;
use crate::error::{Result, error};

/// A batch's tables in both forms that kernels take: padded rows, and FlashInfer's compressed ones.
///
/// A captured graph needs them at fixed addresses. [`pad_to`](Self::pad_to) gives every array the
/// size that was captured, so that it can be copied into a tensor that the caller keeps:
///
/// ```
/// use device_arena::{CpuDevice, KvCache, Pool};
///
/// let pool = Pool::new(CpuDevice::new()?)?;
/// let cache = KvCache::builder(&pool, 2, 64).build()?;
/// let keys = cache.plane(0)?;
/// let mut kept = pool.empty::<i32>(&[2, 3])?;
///
/// let mut sequence = cache.lookup(&[]);
/// sequence.grow(20)?;
/// let tables = cache.tables(&[(&sequence, 1)])?.pad_to(2, 3, 2)?;
/// kept.copy_from_host(&tables.padded)?;
/// assert_eq!(kept.to_vec()?, [1, 2, 0, 0, 0, 0]); // block 0 is all zeros
/// assert_eq!((tables.indptr, tables.last_page_len), (vec![0, 2, 2], vec![4, 0]));
/// # Ok::<(), device_arena::Error>(())
/// ```
///
/// Padding is the [null block](KvCache::null_block). A kernel still has to mask it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tables {
    /// A row of `width` block numbers for each sequence.
    pub padded: Vec<i32>,
    /// The entries of the longest table.
    pub width: usize,
    /// The tokens in each row: the sequence's length, less any that its table
    /// [leaves out](Sequence::left_out).
    pub lengths: Vec<i32>,
    /// The rows one after another, with no padding between them.
    pub indices: Vec<i32>,
    /// Where each row starts in `indices`, and where the last one ends.
    pub indptr: Vec<i32>,
    /// The tokens in each row's last block.
    pub last_page_len: Vec<i32>,
    /// For each new token, sequence after sequence: its block × `block_tokens` + its place there.
    pub slots: Vec<i64>,
    /// Where each sequence's new tokens start in `slots`, and where the last one's end.
    pub query_indptr: Vec<i32>,
    filler: i32,
}

impl KvCache {
    /// Describes sequences, each with the number of its last tokens that the kernel will write.
    ///
    /// # Errors
    /// `InvalidInput` for a sequence of another cache, or if those tokens are not the sequence's
    /// alone, as they are from `grow` until it is forked or they are published. `Overflow` for a
    /// length beyond `i32`. If the [null block](Self::null_block) has yet to be made, as
    /// [`Sequence::grow`].
    pub fn tables(&self, sequences: &[(&Sequence, usize)]) -> Result<Tables> {
        let block_tokens = self.block_tokens();
        let filler = self.0.ensure_null_block()? as i32;
        let (mut lengths, mut last_page_len) = (Vec::new(), Vec::new());
        let (mut indices, mut indptr) = (Vec::new(), vec![0]);
        let (mut slots, mut query_indptr) = (Vec::new(), vec![0]);
        for &(sequence, new) in sequences {
            self.check_own(sequence)?;
            let Sequence { table, len, start, own_from, .. } = sequence;
            if new > len.saturating_sub((own_from.load(Relaxed) * block_tokens).max(*start)) {
                return Err(error!(
                    InvalidInput,
                    "the last {new} tokens of {sequence:?} are not its alone; grow it by them first"
                ));
            }
            let too_long = |_| error!(Overflow, "{sequence:?} is too long for a kernel's `i32`");
            let tokens = len - sequence.left_out();
            lengths.push(i32::try_from(tokens).map_err(too_long)?);
            last_page_len.push(tokens.checked_sub(1).map_or(0, |it| it % block_tokens + 1) as i32);

            // After a cut or a skip among forgotten blocks, the table can be one entry short.
            let entries = table.entries.iter().map(|&block| block as i32).chain([filler]);
            indices.extend(entries.take(tokens.div_ceil(block_tokens)));
            indptr.push(i32::try_from(indices.len()).map_err(too_long)?);
            slots.extend((len - new..*len).map(|position| {
                let block = table.entries[table.entry(position / block_tokens)] as usize;
                (block * block_tokens + position % block_tokens) as i64
            }));
            query_indptr.push(i32::try_from(slots.len()).map_err(too_long)?);
        }
        let width = indptr.windows(2).map(|row| (row[1] - row[0]) as usize).max().unwrap_or(0);
        let padded = Vec::new();
        let mut tables = Tables {
            padded,
            width,
            lengths,
            indices,
            indptr,
            last_page_len,
            slots,
            query_indptr,
            filler,
        };
        tables.fill_rows();
        Ok(tables)
    }
}

impl Tables {
    /// Pads every array to the size that it would have for so many `sequences`, each `width` blocks
    /// long, with so many new `tokens` in all. The added sequences are empty, and the added slots
    /// are -1, which vLLM's kernels skip.
    ///
    /// # Errors
    /// `InvalidInput` if the batch is larger in any of the three. `Overflow` if the sizes are beyond
    /// `i32`.
    pub fn pad_to(mut self, sequences: usize, width: usize, tokens: usize) -> Result<Self> {
        let has = [self.lengths.len(), self.width, self.slots.len()];
        let sizes = ["sequences", "width", "tokens"].into_iter().zip([sequences, width, tokens]);
        for ((name, size), has) in sizes.zip(has) {
            if size < has {
                return Err(error!(InvalidInput, "`{name}` is {size}, and the batch needs {has}"));
            } else if size.max(sequences.saturating_mul(width)) > i32::MAX as usize {
                return Err(error!(
                    Overflow,
                    "{sequences} rows of {width} blocks and {tokens} tokens overflow a kernel's `i32`"
                ));
            }
        }
        self.lengths.resize(sequences, 0);
        self.last_page_len.resize(sequences, 0);
        self.indptr.resize(sequences + 1, self.indptr.last().copied().unwrap_or(0));
        self.query_indptr.resize(sequences + 1, self.query_indptr.last().copied().unwrap_or(0));
        self.slots.resize(tokens, -1);
        self.indices.resize(sequences * width, self.filler);
        self.width = width;
        self.fill_rows();
        Ok(self)
    }

    /// Makes `padded` from the compressed rows.
    fn fill_rows(&mut self) {
        self.padded = vec![self.filler; self.lengths.len() * self.width];
        for (row, ends) in self.padded.chunks_mut(self.width.max(1)).zip(self.indptr.windows(2)) {
            let blocks = &self.indices[ends[0] as usize..ends[1] as usize];
            row[..blocks.len()].copy_from_slice(blocks);
        }
    }
}
