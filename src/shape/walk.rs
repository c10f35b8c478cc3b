//! A copy between two layouts, reduced to the fewest loops.
//!
//! A *run* is bytes that are adjacent in both layouts. A *walk* is a run and the nested loops that
//! repeat it. Whatever the ranks, orders and types were, a device sees only this:
//!
//! ```text
//! f32 [2, 3, 4] with strides [4, 8, 1], into a contiguous tensor
//!
//! run: 16 bytes    axes:  count  source step  target step
//!                           3        32           16
//!                           2        16           48
//! ```

use smallvec::SmallVec;

use super::Shape;
use crate::error::{Result, error};

/// One loop of a [`Walk`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub count: usize,
    /// The bytes between neighbours in the source: 0 where it is broadcast.
    pub source: usize,
    /// The bytes between neighbours in the target.
    pub target: usize,
}

/// Which bytes of a source go to which bytes of a target. Both start at offset 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Walk {
    /// The bytes in each run: 0 if there is nothing to copy.
    pub run: usize,
    /// In order of their target steps, the smallest first. Each has a count of at least 2, and
    /// none continues the run or the axis before it in both layouts.
    pub axes: SmallVec<[Axis; 6]>,
}

impl Walk {
    /// The walk that takes each element of `source` to the same index of `target`. The two have
    /// the same type and dimensions.
    pub fn between(source: &Shape, target: &Shape) -> Result<Self> {
        debug_assert_eq!((source.dtype(), source.dims()), (target.dtype(), target.dims()));
        let mut axes = SmallVec::<[Axis; 6]>::new();
        if target.is_contiguous() && source.strides() == target.strides() || target.is_empty() {
            return Ok(Self { run: target.byte_len(), axes });
        }

        // The run and the steps count elements until the end, because those may be packed.
        let steps = source.strides().iter().zip(target.strides());
        for (&count, (&source, &target)) in target.dims().iter().zip(steps) {
            if count > 1 {
                axes.push(Axis { count, source, target });
            }
        }
        axes.sort_unstable_by_key(|axis| axis.target);
        axes.dedup_by(|outer, inner| {
            let continues = outer.source == inner.source * inner.count
                && outer.target == inner.target * inner.count;
            if continues {
                inner.count *= outer.count;
            }
            continues
        });
        let adjacent = axes.iter().position(|axis| (axis.source, axis.target) == (1, 1));
        let run = adjacent.map_or(1, |at| axes.remove(at).count);

        let bytes = |elements| {
            target.dtype().bytes(elements).ok_or_else(|| {
                error!(InvalidInput, "cannot copy {source} into {target}: it would split bytes")
            })
        };
        for axis in &mut axes {
            (axis.source, axis.target) = (bytes(axis.source)?, bytes(axis.target)?);
        }
        Ok(Self { run: bytes(run)?, axes })
    }

    /// How many runs there are.
    pub fn runs(&self) -> usize {
        self.axes.iter().map(|axis| axis.count).product()
    }

    /// The bytes in all the runs.
    pub fn bytes(&self) -> usize {
        self.runs() * self.run
    }

    /// The same copy in two steps: into a buffer where the runs follow each other with no gaps,
    /// and out of it.
    pub fn through_packed(&self) -> (Self, Self) {
        let [mut into, mut out] = [(); 2].map(|()| Self { run: self.run, axes: SmallVec::new() });
        let mut packed = self.run;
        for &axis in &self.axes {
            into.repeat(Axis { target: packed, ..axis });
            out.repeat(Axis { source: packed, ..axis });
            packed *= axis.count;
        }
        (into, out)
    }

    /// Adds an outermost loop, or lengthens the run or the loop that it continues.
    fn repeat(&mut self, outer: Axis) {
        let continues = |source, target| (outer.source, outer.target) == (source, target);
        match self.axes.last_mut() {
            None if continues(self.run, self.run) => self.run *= outer.count,
            Some(last) if continues(last.source * last.count, last.target * last.count) => {
                last.count *= outer.count;
            }
            _ => self.axes.push(outer),
        }
    }

    /// The bytes from the start of the first run to the end of the last: in the source, and in
    /// the target.
    pub fn extents(&self) -> (usize, usize) {
        self.axes.iter().fold((self.run, self.run), |(source, target), axis| {
            (source + (axis.count - 1) * axis.source, target + (axis.count - 1) * axis.target)
        })
    }
}

impl Axis {
    /// Calls `visit` with the source and target offset of each turn of the loops `axes`, of which
    /// the first is the innermost. With no axes there is one turn.
    #[inline]
    pub fn try_for_each<E>(
        axes: &[Self],
        mut visit: impl FnMut(usize, usize) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut index = super::layout::PerAxis::from_elem(0, axes.len());
        let (index, mut source, mut target) = (&mut index[..], 0, 0);
        'turns: loop {
            visit(source, target)?;
            for (axis, at) in axes.iter().zip(&mut *index) {
                if *at + 1 < axis.count {
                    (*at, source, target) = (*at + 1, source + axis.source, target + axis.target);
                    continue 'turns;
                }
                (source, target) = (source - *at * axis.source, target - *at * axis.target);
                *at = 0;
            }
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shape::{DType, Order};

    fn into_contiguous(dims: &[usize], strides: &[usize]) -> (usize, Vec<[usize; 3]>) {
        let source = Shape::strided(DType::F32, dims, strides, Order::RowMajor).unwrap();
        let walk = Walk::between(&source, &Shape::new(DType::F32, dims).unwrap()).unwrap();
        assert_eq!(walk.extents(), (source.byte_len(), source.len() * 4));
        (walk.run, walk.axes.iter().map(|axis| [axis.count, axis.source, axis.target]).collect())
    }

    #[test]
    fn layouts_reduce_to_the_fewest_loops() {
        assert_eq!(into_contiguous(&[2, 1, 3], &[3, 99, 1]), (24, vec![]));
        assert_eq!(into_contiguous(&[2, 0], &[5, 7]), (0, vec![]));
        assert_eq!(into_contiguous(&[2, 3, 4], &[4, 8, 1]), (16, vec![[3, 32, 16], [2, 16, 48]]));
        assert_eq!(into_contiguous(&[2, 3, 4], &[30, 10, 1]), (16, vec![[6, 40, 16]]));
        assert_eq!(into_contiguous(&[2, 3, 4], &[0, 0, 1]), (16, vec![[6, 0, 16]]));
        assert_eq!(into_contiguous(&[2, 3], &[1, 2]), (4, vec![[3, 8, 4], [2, 4, 12]]));
    }
}
