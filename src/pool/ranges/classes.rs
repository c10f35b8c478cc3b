//! Size classes: each power of two is cut into 64, so sizes in one class differ by under 1.6%.

const FINE_BITS: u32 = 6;
const FINE: usize = 1 << FINE_BITS;
const ROWS: usize = usize::BITS as usize;

/// Names one range of an [`Index`](super::Index).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(pub(super) u32);

impl NodeId {
    pub const NONE: Self = Self(0);
}

/// The class of `size`, which is not 0: its highest bit's place, and the six bits after that one.
#[inline(always)]
pub fn class_of(size: usize) -> usize {
    let zeros = size.leading_zeros();
    let leading = (size << zeros) >> (usize::BITS - 1 - FINE_BITS);
    ((usize::BITS - 1 - zeros) as usize * FINE + leading % FINE) % (ROWS * FINE)
}

/// The head of each class's free list, under two levels of bits that say which lists have one.
pub struct Classes {
    rows_in_use: u64,
    /// A row is made when it is first used, which keeps a small heap small.
    rows: [Option<Box<Row>>; ROWS],
}

/// The classes of one power of two.
struct Row {
    in_use: u64,
    heads: [NodeId; FINE],
}

// `% ROWS` changes no class. It shows the compiler that an index is in bounds.
impl Classes {
    pub fn new() -> Self {
        Self { rows_in_use: 0, rows: [const { None }; ROWS] }
    }

    #[inline(always)]
    fn row(&self, row: usize) -> Option<&Row> {
        self.rows[row % ROWS].as_deref()
    }

    #[inline(always)]
    pub fn head(&self, class: usize) -> NodeId {
        self.row(class / FINE).map_or(NodeId::NONE, |row| row.heads[class % FINE])
    }

    /// Makes `node`, which may be `NONE`, the head of a class. Gives the one that was.
    #[inline(always)]
    pub fn set_head(&mut self, class: usize, node: NodeId) -> NodeId {
        let (coarse, fine) = (class / FINE % ROWS, class % FINE);
        let row = self.rows[coarse].get_or_insert_with(empty_row);
        row.in_use = with_bit(row.in_use, fine, node != NodeId::NONE);
        self.rows_in_use = with_bit(self.rows_in_use, coarse, row.in_use != 0);
        std::mem::replace(&mut row.heads[fine], node)
    }

    /// The least class above `class` whose list is not empty.
    #[inline(always)]
    pub fn above(&self, class: usize) -> Option<usize> {
        let mut row = class / FINE % ROWS;
        let mut bits = self.row(row).map_or(0, |row| row.in_use) & (!1 << (class % FINE));
        if bits == 0 {
            let rows = self.rows_in_use & (!1 << row);
            if rows == 0 {
                return None;
            }
            row = rows.trailing_zeros() as usize;
            bits = self.row(row)?.in_use;
        }
        Some(row * FINE + bits.trailing_zeros() as usize)
    }

    /// The heads of the lists from `class` up.
    pub fn heads_from(&self, class: usize) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(class), |&class| self.above(class)).map(|class| self.head(class))
    }
}

#[cold]
fn empty_row() -> Box<Row> {
    Box::new(Row { in_use: 0, heads: [NodeId::NONE; FINE] })
}

#[inline(always)]
fn with_bit(bits: u64, at: usize, set: bool) -> u64 {
    bits & !(1 << at) | u64::from(set) << at
}
