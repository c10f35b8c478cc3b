//! The kernels of other programs, such as candle's. They compute nothing, and count as reading one byte
//! at each address among their arguments. So one that is given unmapped memory faults.

use std::collections::BTreeMap;

use crate::driver::Driver;
use crate::memory::Memory;
use crate::work::Work;

pub struct Module {
    /// By name, which of each kernel's arguments have 64 bits.
    pub kernels: BTreeMap<String, Vec<usize>>,
}

impl Module {
    pub fn read(ptx: &str) -> Self {
        let kernel = |entry: &str| {
            let (name, rest) = entry.split_once('(')?;
            let arguments = rest.split_once(')')?.0.split(',').enumerate();
            let wide = arguments.filter(|(_, it)| it.contains(".u64") || it.contains(".b64"));
            Some((name.to_owned(), wide.map(|(index, _)| index).collect()))
        };
        Self { kernels: ptx.split(".entry ").skip(1).filter_map(kernel).collect() }
    }
}

impl Driver {
    /// The handle of a kernel with these `wide` arguments.
    pub fn foreign_kernel(&mut self, wide: Vec<usize>) -> usize {
        if let Some((&known, _)) = self.foreign_kernels.iter().find(|(_, it)| **it == wide) {
            return known;
        }
        let handle = self.new_handle();
        self.foreign_kernels.insert(handle, wide);
        handle
    }
}

pub unsafe fn launch(wide: &[usize], arguments: *const *const usize, memory: &Memory) -> Work {
    let values = wide.iter().map(|&index| (*arguments.add(index)).read_unaligned());
    Work::Foreign(values.filter(|&value| memory.is_address(value)).collect())
}
