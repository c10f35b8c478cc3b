//! A trace from a file, with its warnings told.

use std::fs::File;
use std::io::Seek;
use std::path::Path;

use device_arena::Trace;

use crate::arguments::Files;
use crate::formats::{self, Contents, Format};
use crate::messages::{Result, tell};

/// A warning names no more columns than this.
const NAMED_COLUMNS: usize = 20;

pub struct Input<'a> {
    pub path: &'a Path,
    pub trace: Trace,
    /// Whether the file is CSV that is not packed, as `--output` writes it.
    pub is_csv: bool,
    /// As in [`Contents`].
    pub pytorch_reserved: Option<usize>,
}

impl<'a> Input<'a> {
    /// Reads the file, and prints its warnings.
    pub fn load(path: &'a Path, files: &Files) -> Result<Self> {
        let (name, device) = (path.display(), files.trace_device.as_deref());
        let named = |cause: &dyn std::error::Error| format!("{name}: {cause}");
        let file = File::open(path).map_err(|cause| named(&cause))?;
        let head = formats::head(&file).map_err(|cause| named(&cause))?;
        let is_csv = Format::of(&head) == Format::Csv;
        let Contents { trace, pytorch_reserved, warnings } = if is_csv && path.is_file() {
            // The library reads such a file twice, and so needs no copy of it. Where opening it
            // again shares the position, as for `/dev/stdin`, that must be the start.
            (&file).rewind().map_err(|cause| named(&cause))?;
            Contents::of_csv(Trace::load(path)?, device)
        } else {
            formats::read(&head, file, device).map_err(|cause| named(&*cause))?
        };

        let ignored = trace.ignored_columns();
        if !ignored.is_empty() {
            let (first, rest) = ignored.split_at(ignored.len().min(NAMED_COLUMNS));
            let more =
                if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            tell("warning", format_args!("{name}: ignoring the columns {first:?}{more}"));
        }
        for warning in warnings.iter().chain(trace.warnings()) {
            tell("warning", format_args!("{name}: {warning}"));
        }
        Ok(Self { path, trace, is_csv, pytorch_reserved })
    }
}
