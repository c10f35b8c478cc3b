//! Where each plane lies in a block.

#![forbid(unsafe_code)]

use smallvec::SmallVec;

/// Neighbouring planes of one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Planes {
    pub planes: usize,
    pub token_bytes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub runs: SmallVec<[Planes; 2]>,
    pub block_tokens: usize,
}

impl Layout {
    pub fn add(&mut self, planes: usize, token_bytes: usize) {
        match self.runs.last_mut() {
            Some(last) if last.token_bytes == token_bytes && planes.min(last.planes) > 0 => {
                last.planes = last.planes.saturating_add(planes);
            }
            _ => self.runs.push(Planes { planes, token_bytes }),
        }
    }

    pub fn has_zero(&self) -> bool {
        self.block_tokens == 0 || self.runs.iter().any(|it| it.planes == 0 || it.token_bytes == 0)
    }

    /// `None` if it overflows. The other methods are for layouts that do not.
    pub fn checked_block_bytes(&self) -> Option<usize> {
        let add = |sum: usize, it: &Planes| sum.checked_add(it.planes.checked_mul(it.token_bytes)?);
        self.runs.iter().try_fold(0, add)?.checked_mul(self.block_tokens)
    }

    pub fn block_bytes(&self) -> usize {
        self.runs.iter().map(|it| it.planes * it.token_bytes).sum::<usize>() * self.block_tokens
    }

    pub fn planes(&self) -> usize {
        self.runs.iter().map(|it| it.planes).sum()
    }

    /// The offset of a plane in a block, and the bytes of a token there.
    #[inline]
    pub fn plane(&self, mut plane: usize) -> Option<(usize, usize)> {
        let mut before = 0;
        for &Planes { planes, token_bytes } in &self.runs {
            if plane < planes {
                return Some(((before + plane * token_bytes) * self.block_tokens, token_bytes));
            }
            (plane, before) = (plane - planes, before + planes * token_bytes);
        }
        None
    }
}
