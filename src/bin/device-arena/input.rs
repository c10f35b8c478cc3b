//! A trace from a file in either format.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use device_arena::Trace;

use crate::arguments::Files;
use crate::output::tell;
use crate::{Result, profiler};

/// Enough of a file to see whether it is JSON.
const HEAD_BYTES: u64 = 4096;

/// A warning names no more columns than this.
const NAMED_COLUMNS: usize = 20;

pub struct Input<'a> {
    pub path: &'a Path,
    pub trace: Trace,
    pub is_csv: bool,
}

impl<'a> Input<'a> {
    /// Reads the file, and prints its warnings.
    pub fn load(path: &'a Path, files: &Files) -> Result<Self> {
        let name = path.display();
        let named = |cause: &dyn std::error::Error| format!("{name}: {cause}");
        let (file, head) = open(path).map_err(|cause| named(&cause))?;
        let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);
        let is_csv = !is_json_object(text);
        let trace = if !is_csv {
            let device = files.trace_device.as_deref();
            profiler::read(text.chain(file), device).map_err(|cause| named(&*cause))?
        } else if path.is_file() {
            // Where opening it again shares the position, as for `/dev/stdin`, that must be the
            // start.
            (&file).rewind().map_err(|cause| named(&cause))?;
            Trace::load(path)?
        } else {
            Trace::read(head.chain(file)).map_err(|cause| named(&cause))?
        };

        if is_csv && files.trace_device.is_some() {
            tell("warning", format_args!("{name}: ignoring --trace-device: CSV names no devices"));
        }
        let ignored = trace.ignored_columns();
        if !ignored.is_empty() {
            let (first, rest) = ignored.split_at(ignored.len().min(NAMED_COLUMNS));
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            tell("warning", format_args!("{name}: ignoring the columns {first:?}{more}"));
        }
        for warning in trace.warnings() {
            tell("warning", format_args!("{name}: {warning}"));
        }
        Ok(Self { path, trace, is_csv })
    }
}

/// The file, and the start of it, which has been read.
fn open(path: &Path) -> std::io::Result<(File, Vec<u8>)> {
    let (file, mut head) = (File::open(path)?, Vec::new());
    (&file).take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((file, head))
}

fn is_json_object(text: &[u8]) -> bool {
    let members = text.trim_ascii_start().strip_prefix(b"{");
    members.is_some_and(|members| matches!(members.trim_ascii_start(), [] | [b'"' | b'}', ..]))
}
