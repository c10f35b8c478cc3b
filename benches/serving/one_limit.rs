//! This crate's way: activations and KV blocks share one limit. The pool and the cache are real, and
//! only their device is on paper.

use std::ops::Range;

use device_arena::{Alignment, Data, Device, DeviceId, KvCache, Pool, Result, Sequence};

use crate::day::{ACTIVATION_BYTES, BLOCK_TOKENS, KV_BYTES, Memory};

/// One token of the cache stands for so many of the model's.
const SCALE: usize = BLOCK_TOKENS / 2;

/// A GPU's pages, with no memory behind them.
struct Paper;

// SAFETY: nothing can follow its addresses.
unsafe impl Device for Paper {
    fn id(&self) -> DeviceId {
        "other:0".parse().unwrap()
    }
    fn data(&self) -> Data {
        Data::Device(1 << 50)
    }
    fn size(&self) -> usize {
        0
    }
    fn capacity(&self) -> usize {
        1 << 42
    }
    fn page_size(&self) -> Option<Alignment> {
        Alignment::new(2 << 20).ok()
    }
    fn commit(&self, _: Range<usize>) -> Result<()> {
        Ok(())
    }
}

pub fn paper_pool(limit: usize) -> Pool {
    Pool::builder(Paper).limit(limit).build().unwrap()
}

pub struct OneLimit(KvCache);

impl OneLimit {
    pub fn new(bytes: usize) -> Self {
        let builder = KvCache::builder(&paper_pool(bytes), 1, SCALE * KV_BYTES);
        Self(builder.block_tokens(2).zeroed(false).build().unwrap())
    }
}

impl Memory for OneLimit {
    type Sequence = Sequence;

    fn admit(&mut self, ids: &[u32], len: usize) -> Option<(Sequence, usize)> {
        let mut tokens: Vec<_> = ids.iter().flat_map(|&id| [id; 2]).collect();
        tokens.resize(len.div_ceil(SCALE), u32::MAX);
        let activations = (len - self.0.peek(&tokens) * SCALE) * ACTIVATION_BYTES;
        let admission = self.0.admit(&tokens, tokens.len()).reserve(activations);
        let (request, mut sequence) = admission.build().ok()?;
        let found = sequence.len();
        sequence.grow(tokens.len() - found).unwrap();
        request.alloc(activations).unwrap();
        sequence.publish(&tokens[..2 * ids.len()]).unwrap();
        Some((sequence, found * SCALE))
    }

    fn grow(&mut self, sequence: &mut Sequence) -> bool {
        sequence.grow(2).is_ok()
    }

    fn release(&mut self, _: Sequence) {}
}
