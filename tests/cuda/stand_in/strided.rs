//! The crate's kernel for strided copies, as `strided.ptx` describes it.

use std::slice;

use crate::driver::*;
use crate::memory::Memory;

#[derive(Clone)]
pub struct Strided {
    target: usize,
    /// Null for zeros.
    source: usize,
    unit: usize,
    units: usize,
    /// The count, the source step and the target step of each loop, the innermost first.
    loops: Vec<[usize; 3]>,
}

impl Strided {
    pub unsafe fn from_arguments(arguments: *const *const usize) -> Outcome<Self> {
        let [target, source, walk] = *arguments.cast::<[*const usize; 3]>();
        let [unit, units, depth] = *walk.cast::<[usize; 3]>();
        require((1..=33).contains(&depth) && [1, 2, 4, 8, 16].contains(&unit), INVALID_VALUE)?;
        let loops = slice::from_raw_parts(walk.add(3).cast(), depth).to_vec();
        Ok(Self { target: *target, source: *source, unit, units, loops })
    }

    /// Where the unit with this number lies in the source, and in the target.
    fn place(&self, mut number: usize) -> (usize, usize) {
        self.loops.iter().fold((self.source, self.target), |(from, to), [count, source, target]| {
            let turn = number % count;
            number /= count;
            (from + turn * source, to + turn * target)
        })
    }

    /// The starts and lengths of the memory that is used, with the gaps in it. The target is first.
    pub fn spans(&self) -> Vec<(usize, usize)> {
        let (from, to) = self.place(self.units - 1);
        [(self.target, to), (self.source, from)]
            .map(|(first, last)| (first, last - first + self.unit))
            .into()
    }

    pub fn run(&self, gpu: usize, memory: &mut Memory) -> Outcome {
        (0..self.units).map(|number| self.place(number)).try_for_each(|(from, to)| {
            // A GPU faults on a load or a store that is not aligned to its own width.
            require((from | to).is_multiple_of(self.unit), INVALID_VALUE)?;
            let bytes = match self.source {
                0 => vec![0; self.unit],
                _ => memory.read(gpu, from, self.unit)?,
            };
            memory.write(gpu, to, &bytes)
        })
    }
}
