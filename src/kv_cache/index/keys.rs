//! The keys of token ranges, and what a block is compared by.

use std::borrow::Cow;
use std::ops::Range;

/// Each key as words, after the position at which its range starts. Sorted, so the order in which
/// they were given does not matter.
#[derive(Clone, Debug, Default)]
pub struct Keys(Vec<(usize, Vec<u32>)>);

impl Keys {
    pub fn add(&mut self, range: Range<usize>, key: &[u8]) {
        let sizes = [range.start, range.end, key.len()].map(|size| size as u64);
        let mut words: Vec<u32> = bytemuck::cast_slice(&sizes).to_vec();
        words.extend(key.iter().map(|&byte| u32::from(byte)));
        let entry = (range.start.min(range.end), words);
        if let Err(at) = self.0.binary_search(&entry) {
            self.0.insert(at, entry);
        }
    }
}

/// Tokens with their keys, cut into blocks.
#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub tokens: &'a [u32],
    pub keys: &'a Keys,
    pub block_tokens: usize,
}

impl<'a> Text<'a> {
    /// The number of whole blocks.
    pub fn blocks(&self) -> usize {
        self.tokens.len() / self.block_tokens
    }

    /// What tells a block from others with the same prefix: its tokens, and the keys whose ranges
    /// start in it. The later blocks of a range need no key, since that block is in their prefix.
    #[inline]
    pub fn words(&self, block: usize) -> Cow<'a, [u32]> {
        let (from, to) = (block * self.block_tokens, (block + 1) * self.block_tokens);
        let keys = &self.keys.0[self.keys.0.partition_point(|(start, _)| *start < from)..];
        let mut words = Cow::Borrowed(&self.tokens[from..to]);
        for (_, key) in keys.iter().take_while(|(start, _)| *start < to) {
            words.to_mut().extend(key);
        }
        words
    }
}
