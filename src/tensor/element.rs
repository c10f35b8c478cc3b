//! The Rust types that a tensor can hold.

use bytemuck::{Pod, Zeroable};

use crate::shape::DType;

/// A type for which every bit pattern is a value, so that left-over bytes are safe to read. Sealed.
///
/// With the `half` feature, that crate's `f16` and `bf16` are elements too.
pub trait Element: Sealed + Copy + Send + Sync + 'static {
    /// The same type at run time.
    const DTYPE: DType;
}

pub trait Sealed: Pod {}

/// In place of an [`Element`]: the type is known only at run time, from the tensor's shape.
///
/// ```
/// use device_arena::{Arena, CpuDevice, DType, Dyn, Shape, Tensor};
///
/// let arena = Arena::new(CpuDevice::new()?);
/// let tensor: Tensor<Dyn> = arena.tensor(Shape::new(DType::I32, &[4])?)?;
/// assert!(tensor.view().typed::<f32>().is_err());
/// assert_eq!(tensor.typed::<i32>()?.as_slice()?.len(), 4);
/// # Ok::<(), device_arena::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub enum Dyn {}

macro_rules! half_float {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// For storage only; the `half` feature brings types with arithmetic.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name(pub u16);

        // SAFETY: a transparent `u16`.
        unsafe impl Zeroable for $name {}
        // SAFETY: a transparent `u16`.
        unsafe impl Pod for $name {}
    };
}
half_float! {
    /// The bits of an IEEE 754 half-precision number.
    F16
}
half_float! {
    /// The bits of a bfloat16 number.
    Bf16
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        static_assertions::const_assert_eq!(size_of::<$type>(), DType::$dtype.size());
        static_assertions::const_assert!(align_of::<$type>() <= DType::$dtype.size());
    )*};
}
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64, i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(F16 => F16, Bf16 => Bf16, f32 => F32, f64 => F64);
#[cfg(feature = "half")]
elements!(half::f16 => F16, half::bf16 => Bf16);
