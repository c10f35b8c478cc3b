//! Row-major and column-major order.

/// Which axis varies fastest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Order {
    /// The last, as in C.
    #[default]
    RowMajor,
    /// The first, as in Fortran.
    ColumnMajor,
}

impl Order {
    /// The axes from the fastest to the slowest.
    #[inline]
    pub(super) fn axes(self, rank: usize) -> impl Iterator<Item = usize> + Clone {
        (0..rank).map(move |n| if self == Self::RowMajor { rank - 1 - n } else { n })
    }
}
