//! Reads a trace in any format. The first bytes tell the format, so a file can have any name.
//!
//! ```text
//!                       ┌─ CSV ───────────────────────────────────────► the library
//! bytes ─► gzip, if ────┼─ `json` ───► `profiler` ─┐
//!          it is packed └─ `pickle` ─► `snapshot` ─┴─► `changes` ─────► a trace
//! ```
//!
//! `json` and `pickle` know only their syntax. `profiler` and `snapshot` find PyTorch's allocations
//! and frees on the device that `device` chooses, and `changes` pairs them into blocks.
//!
//! This folder uses nothing else of the command, so that a fuzz target can include it.

mod changes;
mod device;
mod error;
mod json;
mod pickle;
mod profiler;
mod snapshot;

use std::io::{self, Read};

use device_arena::Trace;
use flate2::read::MultiGzDecoder;

use self::error::Result;

/// Enough of a file to tell its format.
const HEAD_BYTES: u64 = 4096;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Csv,
    Gzip,
    /// The JSON that PyTorch's profiler exports.
    Profile,
    /// The pickle that `torch.cuda.memory._dump_snapshot` writes.
    Snapshot,
}

impl Format {
    pub fn of(head: &[u8]) -> Self {
        let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head);
        let members = text.trim_ascii_start().strip_prefix(b"{").map(<[u8]>::trim_ascii_start);
        match (head, members) {
            ([0x1f, 0x8b, ..], _) => Self::Gzip,
            ([0x80, 2..=5, ..], _) => Self::Snapshot,
            (_, Some([] | [b'"' | b'}', ..])) => Self::Profile,
            _ => Self::Csv,
        }
    }
}

/// What a file holds.
#[derive(Default)]
pub struct Contents {
    pub trace: Trace,
    /// The most bytes that PyTorch's allocator had reserved. Only a snapshot has this.
    pub pytorch_reserved: Option<usize>,
    /// Those that the trace does not carry itself.
    pub warnings: Vec<String>,
}

impl Contents {
    pub fn of_csv(trace: Trace, device: Option<&str>) -> Self {
        let warning = device.map(|_| "ignoring --trace-device: CSV names no devices".to_owned());
        Self { trace, pytorch_reserved: None, warnings: Vec::from_iter(warning) }
    }
}

/// Reads the start of `source`.
pub fn head(source: impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    source.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head)
}

/// Reads the blocks of the device called `device`, or of the file's only one. `head` is the file's
/// [`head`], and `rest` is what follows it.
pub fn read(head: &[u8], rest: impl Read, device: Option<&str>) -> Result<Contents> {
    if Format::of(head) != Format::Gzip {
        return read_unpacked(head, rest, device);
    }
    let mut unpacked = Unpacked(MultiGzDecoder::new(head.chain(rest)));
    read_unpacked(&self::head(&mut unpacked)?, unpacked, device)
}

fn read_unpacked(head: &[u8], rest: impl Read, device: Option<&str>) -> Result<Contents> {
    match Format::of(head) {
        Format::Csv => Ok(Contents::of_csv(Trace::read(head.chain(rest))?, device)),
        Format::Gzip => Err("the file was packed with gzip twice; unpack it once".into()),
        Format::Profile => {
            let text = head.strip_prefix(BYTE_ORDER_MARK).unwrap_or(head).chain(rest);
            Ok(Contents { trace: profiler::read(text, device)?, ..Contents::default() })
        }
        Format::Snapshot => {
            let (trace, reserved, warnings) = snapshot::read(head.chain(rest), device)?;
            Ok(Contents { trace, pytorch_reserved: Some(reserved), warnings })
        }
    }
}

/// Says in each error that it is the packing that failed, and not the text inside.
struct Unpacked<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|cause| {
            io::Error::new(cause.kind(), format!("the gzip file is cut short or damaged: {cause}"))
        })
    }
}
