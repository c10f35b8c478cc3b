//! Size classes: each power of two is cut into 64, so sizes in one class differ by under 1.6%.

use super::NodeId;

const FINE_BITS: u32 = 6;
const FINE: usize = 1 << FINE_BITS;
const COARSE: usize = usize::BITS as usize;
const COUNT: usize = COARSE * FINE;

/// The class of `size`: the exponent and the first bits of it as a float. Up to `isize::MAX`, which
/// no range exceeds, it never decreases with size.
#[inline(always)]
pub fn class_of(size: usize) -> usize {
    let leading = |size: usize| (size as i64 as f64).to_bits() >> (52 - FINE_BITS);
    leading(size).wrapping_sub(leading(1)) as usize % COUNT
}

/// The first node of each class, with two levels of bits that say which classes have one.
pub struct Classes {
    /// The range that joined the list last. It is filed in its class only when another joins,
    /// since more often than not it is split or merged before then.
    pub newest: NodeId,
    /// 0 if there is none.
    pub newest_size: usize,
    coarse: u64,
    fine: [u64; COARSE],
    heads: [NodeId; COUNT],
}

// `% COUNT` changes no class. It shows the compiler that an index is in bounds.
impl Classes {
    pub fn new() -> Self {
        Self {
            newest: NodeId::NONE,
            newest_size: 0,
            coarse: 0,
            fine: [0; COARSE],
            heads: [NodeId::NONE; COUNT],
        }
    }

    #[inline(always)]
    pub fn head(&self, class: usize) -> NodeId {
        self.heads[class % COUNT]
    }

    /// Makes `node` the first of its class, and gives the one that was.
    #[inline(always)]
    pub fn push(&mut self, class: usize, node: NodeId) -> NodeId {
        let class = class % COUNT;
        self.fine[class / FINE] |= 1 << (class % FINE);
        self.coarse |= 1 << (class / FINE);
        std::mem::replace(&mut self.heads[class], node)
    }

    /// Drops the first node of a class; `next` followed it.
    #[inline(always)]
    pub fn pop(&mut self, class: usize, next: NodeId) {
        let class = class % COUNT;
        self.heads[class] = next;
        let fine = &mut self.fine[class / FINE];
        *fine &= !(u64::from(next == NodeId::NONE) << (class % FINE));
        self.coarse &= !(u64::from(*fine == 0) << (class / FINE));
    }

    /// The least class above `class` that has a node.
    #[inline(always)]
    pub fn above(&self, class: usize) -> Option<usize> {
        let mut row = class % COUNT / FINE;
        let mut bits = self.fine[row] & (!1 << (class % FINE));
        if bits == 0 {
            let rows = self.coarse & (!1 << row);
            if rows == 0 {
                return None;
            }
            row = rows.trailing_zeros() as usize;
            bits = self.fine[row];
        }
        Some(row * FINE + bits.trailing_zeros() as usize)
    }

    /// The classes that have a node, from the greatest down.
    pub fn descending(&self) -> impl Iterator<Item = usize> {
        set_bits(self.coarse)
            .flat_map(|row| set_bits(self.fine[row]).map(move |bit| row * FINE + bit))
    }
}

fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let highest = bits.checked_ilog2()?;
        bits ^= 1 << highest;
        Some(highest as usize)
    })
}
