//! Size classes: each power of two is cut into 32, so sizes in one class differ by under 3.2%.

const FINE_BITS: u32 = 5;
const FINE: usize = 1 << FINE_BITS;
/// Smaller sizes share the first class.
const LEAST: usize = 128;
const ROWS: usize = usize::BITS as usize;

/// Names one range of an [`Index`](super::Index).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeId(pub(in crate::pool) u32);

impl NodeId {
    pub const NONE: Self = Self(0);
}

/// The class of `size`: the exponent and the first five bits of it as a float. Up to `isize::MAX`,
/// which no range exceeds, it never decreases with size.
#[inline(always)]
pub fn class_of(size: usize) -> usize {
    let leading = |size: usize| ((size as i64 as f64).to_bits() >> (52 - FINE_BITS)) as usize;
    leading(size).saturating_sub(leading(LEAST))
}

/// The head of each class's free list, under two levels of bits that say which lists have one.
pub struct Classes {
    rows_in_use: u64,
    in_use: [u32; ROWS],
    /// Only as far as the greatest class so far, which keeps a small heap small.
    heads: Vec<NodeId>,
}

// `% ROWS` changes no class. It shows the compiler that an index is in bounds.
impl Classes {
    pub fn new() -> Self {
        Self { rows_in_use: 0, in_use: [0; ROWS], heads: Vec::new() }
    }

    #[inline(always)]
    pub fn head(&self, class: usize) -> NodeId {
        self.heads.get(class).copied().unwrap_or(NodeId::NONE)
    }

    /// Makes `node` the head of a class, and gives the one that was.
    #[inline(always)]
    pub fn push(&mut self, class: usize, node: NodeId) -> NodeId {
        if class >= self.heads.len() {
            self.grow(class);
        }
        self.in_use[class / FINE % ROWS] |= 1 << (class % FINE);
        self.rows_in_use |= 1 << (class / FINE % ROWS);
        std::mem::replace(&mut self.heads[class], node)
    }

    #[cold]
    fn grow(&mut self, class: usize) {
        self.heads.resize((class + 1).next_multiple_of(FINE), NodeId::NONE);
    }

    /// Drops the head of a class. `next` followed it.
    #[inline(always)]
    pub fn pop(&mut self, class: usize, next: NodeId) {
        self.heads[class] = next;
        let row = &mut self.in_use[class / FINE % ROWS];
        *row &= !(u32::from(next == NodeId::NONE) << (class % FINE));
        self.rows_in_use &= !(u64::from(*row == 0) << (class / FINE % ROWS));
    }

    /// The least class above `class` whose list is not empty.
    #[inline(always)]
    pub fn above(&self, class: usize) -> Option<usize> {
        let mut row = class / FINE % ROWS;
        let mut bits = self.in_use[row] & (!1 << (class % FINE));
        if bits == 0 {
            let rows = self.rows_in_use & (!1 << row);
            if rows == 0 {
                return None;
            }
            row = rows.trailing_zeros() as usize;
            bits = self.in_use[row];
        }
        Some(row * FINE + bits.trailing_zeros() as usize)
    }

    /// The heads of the lists from `class` up.
    pub fn heads_from(&self, class: usize) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(class), |&class| self.above(class)).map(|class| self.head(class))
    }
}
