//! Element types.

// They are for the header. Older compilers do not count the assertion as a use.
#![allow(dead_code)]

use device_arena::DType;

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

/// Element types that libnd4j lacks. DA_F6E2M3, DA_F6E3M2 and DA_F4 are packed: a shape counts
/// their elements, which must fill whole bytes.
pub const DA_F8E4M3: i64 = 281474976710656;
pub const DA_F8E5M2: i64 = 562949953421312;
pub const DA_F8E4M3FNUZ: i64 = 844424930131968;
pub const DA_F8E5M2FNUZ: i64 = 1125899906842624;
pub const DA_F8E8M0: i64 = 1407374883553280;
pub const DA_F6E2M3: i64 = 1688849860263936;
pub const DA_F6E3M2: i64 = 1970324836974592;
pub const DA_F4: i64 = 2251799813685248;
pub const DA_C64: i64 = 2533274790395904;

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
    let extended = F8E4M3.flags() == DA_F8E4M3
        && F8E5M2.flags() == DA_F8E5M2
        && F8E4M3Fnuz.flags() == DA_F8E4M3FNUZ
        && F8E5M2Fnuz.flags() == DA_F8E5M2FNUZ
        && F8E8M0.flags() == DA_F8E8M0
        && F6E2M3.flags() == DA_F6E2M3
        && F6E3M2.flags() == DA_F6E3M2
        && F4.flags() == DA_F4
        && C64.flags() == DA_C64;
    floats && integers && extended && Bool.flags() == DA_BOOL && U8.flags() == DA_I8 + DA_UNSIGNED
});
