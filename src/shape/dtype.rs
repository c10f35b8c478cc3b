//! Element types known at run time.

use std::fmt;

use crate::align::Alignment;

/// The type of a tensor's elements: every type that safetensors names.
///
/// A type of fewer than 8 bits is *packed*: its elements share bytes. A [`Shape`](super::Shape) of
/// such a type still counts elements, and must cover whole bytes. For block-quantised data, see
/// [`Shape::quantized`](super::Shape::quantized).
///
/// ```
/// use device_arena::DType;
///
/// assert_eq!((DType::Bf16.size(), DType::Bf16.to_string().as_str()), (2, "bf16"));
/// assert_eq!(DType::F4.bits(), 4);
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
    /// An 8-bit float with 4 bits of exponent and no infinities. The host views it, like the other
    /// 8-bit floats, as `u8`.
    F8E4M3,
    /// An 8-bit float with 5 bits of exponent.
    F8E5M2,
    /// As [`F8E4M3`](Self::F8E4M3), with a bias of 8 and no negative zero.
    F8E4M3Fnuz,
    /// As [`F8E5M2`](Self::F8E5M2), with a bias of 16, no infinities and no negative zero.
    F8E5M2Fnuz,
    /// A power of two in 8 bits: the scale of the microscaling formats.
    F8E8M0,
    /// A 6-bit float with 2 bits of exponent, packed four to three bytes.
    F6E2M3,
    /// A 6-bit float with 3 bits of exponent, packed four to three bytes.
    F6E3M2,
    /// A 4-bit float with 2 bits of exponent, packed two to a byte.
    F4,
    /// A complex number: two `f32`.
    C64,
}

const UNSIGNED: i64 = 1 << 23;
/// Types that libnd4j lacks are numbered from this bit on, far above the bits that it uses.
const EXTENDED: u32 = 48;

impl DType {
    const ALL: [Self; 22] = {
        use DType::*;
        [
            Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, Bf16, F32, F64, F8E4M3, F8E5M2,
            F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F6E2M3, F6E3M2, F4, C64,
        ]
    };

    /// The bits in one element.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::F4 => 4,
            Self::F6E2M3 | Self::F6E3M2 => 6,
            Self::Bool | Self::U8 | Self::I8 => 8,
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E4M3Fnuz | Self::F8E5M2Fnuz | Self::F8E8M0 => 8,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 16,
            Self::U32 | Self::I32 | Self::F32 => 32,
            Self::U64 | Self::I64 | Self::F64 | Self::C64 => 64,
        }
    }

    /// The bytes in one element, rounded up: 1 for a packed type. The size of a tensor is
    /// [`Shape::byte_len`](super::Shape::byte_len).
    #[inline]
    pub const fn size(self) -> usize {
        self.bits().div_ceil(8)
    }

    #[inline]
    pub(crate) const fn is_packed(self) -> bool {
        self.bits() < 8
    }

    /// The bytes in `elements`, or `None` if they end inside a byte. The caller knows that
    /// `elements` times [`size`](Self::size) does not overflow.
    #[inline]
    pub(crate) const fn bytes(self, elements: usize) -> Option<usize> {
        if !self.is_packed() {
            return Some(elements * self.size());
        }
        let bits = elements as u128 * self.bits() as u128;
        if bits.is_multiple_of(8) { Some((bits / 8) as usize) } else { None }
    }

    #[inline]
    pub(crate) const fn alignment(self) -> Alignment {
        Alignment::from_log2(self.size().trailing_zeros())
    }

    /// The type's bits in the flags of a [descriptor](crate::Shape::descriptor).
    #[inline]
    pub const fn flags(self) -> i64 {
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
            Self::F8E4M3 => 1 << EXTENDED,
            Self::F8E5M2 => 2 << EXTENDED,
            Self::F8E4M3Fnuz => 3 << EXTENDED,
            Self::F8E5M2Fnuz => 4 << EXTENDED,
            Self::F8E8M0 => 5 << EXTENDED,
            Self::F6E2M3 => 6 << EXTENDED,
            Self::F6E3M2 => 7 << EXTENDED,
            Self::F4 => 8 << EXTENDED,
            Self::C64 => 9 << EXTENDED,
        }
    }

    /// The type that has exactly these [`flags`](Self::flags).
    ///
    /// ```
    /// use device_arena::DType;
    ///
    /// assert_eq!((DType::F32.flags(), DType::from_flags(8192)), (8192, Some(DType::F32)));
    /// assert_eq!(DType::from_flags(8193), None);
    /// ```
    pub fn from_flags(flags: i64) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.flags() == flags)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
