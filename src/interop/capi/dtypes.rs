//! Element types.

// They are for the header. Older compilers do not count the assertion as a use.
#![allow(dead_code)]

use crate::shape::DType;

/// Element types, as a descriptor's flags. Add DA_UNSIGNED to an integer type.
pub const DA_BF16: i64 = 2048;
pub const DA_F16: i64 = 4096;
pub const DA_F32: i64 = 8192;
pub const DA_F64: i64 = 16384;
pub const DA_I8: i64 = 32768;
pub const DA_I16: i64 = 65536;
pub const DA_I32: i64 = 131072;
pub const DA_I64: i64 = 262144;
pub const DA_BOOL: i64 = 524288;
pub const DA_UNSIGNED: i64 = 8388608;

static_assertions::const_assert!({
    use DType::*;
    let floats = Bf16.flags() == DA_BF16
        && F16.flags() == DA_F16
        && F32.flags() == DA_F32
        && F64.flags() == DA_F64;
    let integers = I8.flags() == DA_I8
        && I16.flags() == DA_I16
        && I32.flags() == DA_I32
        && I64.flags() == DA_I64;
    floats && integers && Bool.flags() == DA_BOOL && U8.flags() == DA_I8 + DA_UNSIGNED
});
