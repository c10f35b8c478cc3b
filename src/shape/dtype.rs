//! Element types known at run time.

use std::fmt;

use crate::align::Alignment;

/// The type of a tensor's elements.
///
/// ```
/// use device_arena::DType;
///
/// assert_eq!((DType::Bf16.size(), DType::Bf16.to_string().as_str()), (2, "bf16"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// A truth value in one byte. The host views it as `u8`, since any byte may be found there.
    Bool,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// IEEE 754 half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
}

const UNSIGNED: i64 = 1 << 23;

impl DType {
    const ALL: [Self; 13] = {
        use DType::*;
        [Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, Bf16, F32, F64]
    };

    /// The bytes in one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }

    #[inline]
    pub(crate) const fn alignment(self) -> Alignment {
        Alignment::from_log2(self.size().trailing_zeros())
    }

    /// The type's bits in a descriptor's flags.
    #[inline]
    pub(crate) const fn flags(self) -> i64 {
        match self {
            Self::Bf16 => 1 << 11,
            Self::F16 => 1 << 12,
            Self::F32 => 1 << 13,
            Self::F64 => 1 << 14,
            Self::I8 => 1 << 15,
            Self::I16 => 1 << 16,
            Self::I32 => 1 << 17,
            Self::I64 => 1 << 18,
            Self::Bool => 1 << 19,
            Self::U8 => 1 << 15 | UNSIGNED,
            Self::U16 => 1 << 16 | UNSIGNED,
            Self::U32 => 1 << 17 | UNSIGNED,
            Self::U64 => 1 << 18 | UNSIGNED,
        }
    }

    pub(crate) fn from_flags(flags: i64) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.flags() == flags)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
