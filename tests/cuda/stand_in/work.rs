//! The work that a stream can hold, and the fills and copies that queue it.

use std::ops::Range;
use std::slice;

use crate::driver::*;
use crate::kernels::Launch;
use crate::strided::Strided;

#[derive(Clone)]
pub enum Work {
    Wait {
        stream: usize,
        count: usize,
    },
    Fill {
        target: usize,
        len: usize,
        value: u8,
    },
    Copy {
        target: usize,
        source: usize,
        len: usize,
    },
    /// Needs no peer access: the driver can go through the host.
    Peer {
        target: usize,
        source: usize,
        len: usize,
    },
    /// From pageable memory, which the driver reads before it returns.
    Staged {
        target: usize,
        bytes: Vec<u8>,
    },
    Upload {
        target: usize,
        host: usize,
        len: usize,
    },
    Download {
        host: usize,
        source: usize,
        len: usize,
    },
    Kernel(Launch),
    Strided(Strided),
    /// Another program's kernel, with the addresses among its arguments.
    Foreign(Vec<usize>),
    Free(usize),
}

impl Work {
    /// The GPU and host memory that the work uses. It writes the first range, and reads the others.
    pub fn ranges(&self) -> Vec<Range<usize>> {
        let spans = match *self {
            Self::Wait { .. } | Self::Free(_) => vec![],
            Self::Fill { target, len, .. } => vec![(target, len)],
            Self::Staged { target, ref bytes } => vec![(target, bytes.len())],
            Self::Copy { target: one, source: other, len }
            | Self::Peer { target: one, source: other, len }
            | Self::Upload { target: one, host: other, len }
            | Self::Download { host: one, source: other, len } => vec![(one, len), (other, len)],
            Self::Kernel(ref launch) => launch.spans(),
            Self::Strided(ref copy) => copy.spans(),
            Self::Foreign(ref addresses) => {
                [(0, 0)].into_iter().chain(addresses.iter().map(|&address| (address, 1))).collect()
            }
        };
        spans.into_iter().map(|(start, len)| start..start + len).collect()
    }

    pub fn touches(&self, range: Range<usize>) -> bool {
        self.ranges().iter().any(|used| used.start < range.end && range.start < used.end)
    }
}

impl Driver {
    pub fn perform(&mut self, gpu: usize, work: &Work) -> Outcome {
        let memory = &mut self.memory;
        match *work {
            Work::Wait { stream, count } => self.run(stream, count),
            Work::Fill { target, len, value } => memory.write(gpu, target, &vec![value; len])?,
            Work::Copy { target, source, len } => {
                memory.write(gpu, target, &memory.read(gpu, source, len)?)?;
            }
            Work::Peer { target, source, len } => {
                let bytes = memory.read(memory.owner_at(source)?, source, len)?;
                memory.write(memory.owner_at(target)?, target, &bytes)?;
            }
            Work::Staged { target, ref bytes } => memory.write(gpu, target, bytes)?,
            Work::Upload { target, host, len } => {
                // SAFETY: whoever queued the copy keeps the host memory until it has run.
                let bytes = unsafe { slice::from_raw_parts(host as *const u8, len) };
                memory.write(gpu, target, bytes)?;
            }
            Work::Download { host, source, len } => {
                let bytes = memory.read(gpu, source, len)?;
                // SAFETY: as for an upload.
                unsafe { (host as *mut u8).copy_from(bytes.as_ptr(), len) };
            }
            Work::Kernel(ref launch) => launch.run(gpu, memory)?,
            Work::Strided(ref copy) => copy.run(gpu, memory)?,
            Work::Foreign(ref addresses) => {
                addresses.iter().try_for_each(|&address| memory.read(gpu, address, 1).map(drop))?;
            }
            Work::Free(address) => memory.unmap(address),
        }
        Ok(())
    }

    fn require_usable(&self, address: usize, len: usize) -> Outcome {
        self.memory.pieces(self.current()?, address..address + len).map(drop)
    }

    /// Whether a copy of this host memory is left for later: a graph keeps even a pageable pointer.
    fn defers(&mut self, stream: usize, host: usize, len: usize) -> Outcome<bool> {
        let key = self.stream(stream)?;
        Ok(self.streams[&key].capture.is_some() || self.memory.is_pinned(host, len))
    }
}

export! {
    fn cuMemsetD8Async(driver, target: usize, value: u8, len: usize, stream: usize) {
        driver.require_usable(target, len)?;
        driver.queue(stream, Work::Fill { target, len, value })?;
    }

    fn cuMemcpyDtoDAsync_v2(driver, target: usize, source: usize, len: usize, stream: usize) {
        // What `cuMemAlloc` gave can be copied between GPUs without peer access.
        if [target, source].iter().all(|&address| driver.memory.is_plain(address, len)) {
            return driver.queue(stream, Work::Peer { target, source, len });
        }
        driver.require_usable(target, len)?;
        driver.require_usable(source, len)?;
        driver.queue(stream, Work::Copy { target, source, len })?;
    }

    fn cuMemcpyPeerAsync(
        driver, target: usize, _into: usize, source: usize, _from: usize, len: usize, stream: usize,
    ) {
        for address in [target, source] {
            driver.memory.pieces(driver.memory.owner_at(address)?, address..address + len)?;
        }
        driver.queue(stream, Work::Peer { target, source, len })?;
    }

    fn cuMemcpyHtoDAsync_v2(driver, target: usize, host: usize, len: usize, stream: usize) {
        driver.require_usable(target, len)?;
        let work = match driver.defers(stream, host, len)? {
            true => Work::Upload { target, host, len },
            false => Work::Staged { target, bytes: slice::from_raw_parts(host as *const u8, len).to_vec() },
        };
        driver.queue(stream, work)?;
    }

    fn cuMemcpyDtoHAsync_v2(driver, host: usize, source: usize, len: usize, stream: usize) {
        driver.require_usable(source, len)?;
        driver.queue(stream, Work::Download { host, source, len })?;
        if !driver.defers(stream, host, len)? {
            let key = driver.stream(stream)?;
            driver.finish(key);
        }
    }
}
