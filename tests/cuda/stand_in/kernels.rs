//! The tests' kernels and the crate's own, found by name and run on the host.

use std::ffi::{CStr, c_char};

use crate::driver::*;
use crate::foreign::{self, Module};
use crate::memory::Memory;
use crate::strided::Strided;
use crate::work::Work;

const NAMES: [&str; 5] = ["fill", "copy", "gather", "paged", "strided"];

/// A test kernel. Each takes four 64-bit arguments, and the first is its output.
#[derive(Clone)]
pub struct Launch {
    name: &'static str,
    arguments: [usize; 4],
}

impl Launch {
    /// The starts and lengths of the memory that is known to be used.
    pub fn spans(&self) -> Vec<(usize, usize)> {
        match (self.name, self.arguments) {
            ("fill", [target, _, len, _]) => vec![(target, len)],
            ("copy", [target, source, len, _]) => vec![(target, len), (source, len)],
            ("paged", [target, _, table, sizes]) => vec![(target, 1), (table, 4), (sizes, 24)],
            (_, [target, source, len, shape]) => vec![(target, 4 * len), (source, 4), (shape, 8)],
        }
    }

    pub fn run(&self, gpu: usize, memory: &mut Memory) -> Outcome {
        let bytes = match (self.name, self.arguments) {
            ("fill", [_, value, len, _]) => vec![value as u8; len],
            ("copy", [_, source, len, _]) => memory.read(gpu, source, len)?,
            ("paged", [_, plane, table, sizes]) => paged(gpu, memory, plane, table, sizes)?,
            (_, [_, source, len, shape]) => gather(gpu, memory, source, len, shape)?,
        };
        memory.write(gpu, self.arguments[0], &bytes)
    }
}

fn gather(
    gpu: usize,
    memory: &Memory,
    source: usize,
    len: usize,
    shape: usize,
) -> Outcome<Vec<u8>> {
    let word = |index: usize| {
        let bytes = memory.read(gpu, shape + 8 * index, 8)?;
        Outcome::Ok(usize::from_ne_bytes(bytes.try_into().unwrap()))
    };
    let (rank, mut bytes) = (word(0)?, Vec::new());
    require(rank <= 32, INVALID_VALUE)?;
    for index in 0..len {
        let (mut rest, mut offset) = (index, 0);
        for axis in (1..=rank).rev() {
            let dim = word(axis)?;
            offset += rest.checked_rem(dim).ok_or(INVALID_VALUE)? * word(rank + axis)?;
            rest /= dim;
        }
        bytes.extend(memory.read(gpu, source + 4 * offset, 4)?);
    }
    Ok(bytes)
}

fn paged(
    gpu: usize,
    memory: &Memory,
    plane: usize,
    table: usize,
    sizes: usize,
) -> Outcome<Vec<u8>> {
    let sizes = memory.read(gpu, sizes, 24)?;
    let size = |at: usize| usize::from_ne_bytes(sizes[8 * at..][..8].try_into().unwrap());
    let ([len, plane_bytes, stride], mut bytes) = ([0, 1, 2].map(size), Vec::new());
    for index in 0..len.div_ceil(plane_bytes) {
        let block = u32::from_ne_bytes(memory.read(gpu, table + 4 * index, 4)?.try_into().unwrap());
        let count = plane_bytes.min(len - bytes.len());
        bytes.extend(memory.read(gpu, plane + block as usize * stride, count)?);
    }
    Ok(bytes)
}

impl Driver {
    fn load(&mut self, ptx: &str) -> Outcome<usize> {
        self.current()?;
        self.unsafe_during_capture()?;
        let module = self.new_handle();
        self.modules.insert(module, Module::read(ptx));
        Ok(module)
    }
}

export! {
    fn cuModuleLoadData(driver, module: *mut usize, image: *const c_char) {
        *module = driver.load(&CStr::from_ptr(image).to_string_lossy())?;
    }

    fn cuModuleLoad(driver, module: *mut usize, path: *const c_char) {
        let ptx = std::fs::read_to_string(&*CStr::from_ptr(path).to_string_lossy());
        *module = driver.load(&ptx.map_err(|_| NOT_FOUND)?)?;
    }

    fn cuModuleUnload(driver, module: usize) {
        driver.modules.remove(&module).ok_or(INVALID_HANDLE)?;
    }

    fn cuModuleGetFunction(driver, function: *mut usize, module: usize, name: *const c_char) {
        let name = CStr::from_ptr(name).to_string_lossy();
        let kernels = &driver.modules.get(&module).ok_or(INVALID_HANDLE)?.kernels;
        let wide = kernels.get(&*name).ok_or(NOT_FOUND)?.clone();
        *function = match NAMES.iter().position(|known| *known == name) {
            Some(index) => 1 + index,
            None => driver.foreign_kernel(wide),
        };
    }

    fn cuLaunchKernel(
        driver, function: usize,
        grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _shared: u32, stream: usize, arguments: *const *const usize, _extra: usize,
    ) {
        require(![grid_x, grid_y, grid_z, block_x, block_y, block_z].contains(&0), INVALID_VALUE)?;
        if let Some(wide) = driver.foreign_kernels.get(&function) {
            return driver.queue(stream, foreign::launch(wide, arguments, &driver.memory));
        }
        let name = NAMES.get(function.wrapping_sub(1)).ok_or(INVALID_HANDLE)?;
        require(!driver.modules.is_empty(), INVALID_HANDLE)?;
        let work = match *name {
            "strided" => Work::Strided(Strided::from_arguments(arguments)?),
            _ => Work::Kernel(Launch { name, arguments: [0, 1, 2, 3].map(|n| **arguments.add(n)) }),
        };
        driver.queue(stream, work)?;
    }
}
