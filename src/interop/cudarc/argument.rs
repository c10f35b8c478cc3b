//! Blocks and tensors as kernel arguments: each is the address of its first byte.
//!
//! Nothing is checked here. A launch is `unsafe`, and its caller answers for the memory being the
//! GPU's, for the strides, and for `use_on` before a launch on another stream.

use cudarc::driver::{DeviceRepr, LaunchArgs, PushKernelArg, ValidAsZeroBits};

use crate::block::{BlockOf, Owner, Writable};
use crate::tensor::{Bf16, F16, TensorOf};

impl<O: Owner> BlockOf<O> {
    /// The address, after a graph that is being captured has been told to keep the block.
    #[inline]
    fn as_argument(&self) -> &usize {
        if let Some(streams) = self.backing().streams() {
            streams.note_argument();
        }
        &self.position
    }
}

// SAFETY: the position is the address, has a pointer's size, and is borrowed until the launch.
unsafe impl<'a, 'b: 'a, O: Owner> PushKernelArg<&'b BlockOf<O>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, block: &'b BlockOf<O>) -> &mut Self {
        self.arg(block.as_argument())
    }
}

// SAFETY: as for a shared block.
unsafe impl<'a, 'b: 'a, O: Writable> PushKernelArg<&'b mut BlockOf<O>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, block: &'b mut BlockOf<O>) -> &mut Self {
        self.arg((*block).as_argument())
    }
}

// SAFETY: as for its block.
unsafe impl<'a, 'b: 'a, T, O: Owner> PushKernelArg<&'b TensorOf<T, O>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, tensor: &'b TensorOf<T, O>) -> &mut Self {
        self.arg(&tensor.block)
    }
}

// SAFETY: as for its block.
unsafe impl<'a, 'b: 'a, T, O: Writable> PushKernelArg<&'b mut TensorOf<T, O>> for LaunchArgs<'a> {
    #[inline]
    fn arg(&mut self, tensor: &'b mut TensorOf<T, O>) -> &mut Self {
        self.arg(&mut tensor.block)
    }
}

// SAFETY: a transparent `u16`, laid out as CUDA's `__half`.
unsafe impl DeviceRepr for F16 {}
// SAFETY: a transparent `u16`, laid out as CUDA's `__nv_bfloat16`.
unsafe impl DeviceRepr for Bf16 {}
// SAFETY: every bit pattern is a value.
unsafe impl ValidAsZeroBits for F16 {}
// SAFETY: every bit pattern is a value.
unsafe impl ValidAsZeroBits for Bf16 {}
