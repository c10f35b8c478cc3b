//! A strided copy as a GPU gets it: one launch of a kernel that walks both layouts.

#![cfg_attr(not(any(feature = "cuda", feature = "opencl")), allow(dead_code))]

use std::fmt;

use super::{Data, Stream};
use crate::shape::{Axis, Shape, Walk};

/// The most that a kernel's thread moves at once, in bytes.
const WIDEST_UNIT: usize = 16;

/// What [`Device::copy_strided`](super::Device::copy_strided) is asked to do. It is opaque.
///
/// It names its memory by [`Data`], not by offsets, and brings its stream. So a device that is
/// another device, or a part of one, passes it on unchanged. Any other declines it.
pub struct StridedCopy<'a> {
    pub(crate) walk: &'a Walk,
    pub(crate) ends: Ends<'a>,
    pub(crate) stream: &'a Stream,
}

impl fmt::Debug for StridedCopy<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StridedCopy")
            .field("bytes", &self.walk.bytes())
            .field("stream", self.stream)
            .finish_non_exhaustive()
    }
}

/// The two sides of a copy. The host's side is *packed*: its runs follow each other with no gaps,
/// in a buffer that the device provides.
pub(crate) enum Ends<'a> {
    /// On the device, which the host does not wait for. Without a source it writes zeros.
    Within { source: Option<Data>, target: Data },
    /// From the host. `pack` fills the buffer.
    Upload { pack: &'a dyn Fn(&mut [u8]), target: Data },
    /// To the host. `unpack` reads the buffer.
    Download { source: Data, unpack: &'a dyn Fn(&[u8]) },
}

/// A walk as a kernel's argument. Each thread takes a *unit* of bytes, and finds its place on
/// both sides by dividing its number by each loop's count in turn.
#[repr(C)]
pub(crate) struct Loops {
    /// The bytes in a unit: a power of two that divides every offset.
    unit: u64,
    /// How many units there are to copy.
    pub units: u64,
    /// How many of `loops` are in use.
    depth: u64,
    /// The count, the source step and the target step of each loop. The first is along a run.
    loops: [[u64; 3]; Shape::MAX_RANK + 1],
}

// Both kernels declare the argument with this size.
static_assertions::assert_eq_size!(Loops, [u8; 816]);

impl Loops {
    /// The loops of `walk`, between two sides that start at these addresses or offsets.
    pub fn new(walk: &Walk, source: usize, target: usize) -> Self {
        let steps = walk.axes.iter().fold(0, |bits, axis| bits | axis.source | axis.target);
        let unit = 1 << (steps | walk.run | source | target | WIDEST_UNIT).trailing_zeros();
        let along_a_run = Axis { count: walk.run / unit, source: unit, target: unit };
        let mut loops = [[0; 3]; Shape::MAX_RANK + 1];
        let mut depth = 0;
        for axis in [&along_a_run].into_iter().chain(&walk.axes) {
            loops[depth] = [axis.count, axis.source, axis.target].map(|word| word as u64);
            depth += 1;
        }
        Self { unit: unit as u64, units: (walk.bytes() / unit) as u64, depth: depth as u64, loops }
    }
}
