//! Finds the header below any title. The separator is the one that splits it into known names, so
//! nothing is guessed.

use std::io::Read;

use csv::StringRecord;

use super::columns::Columns;
use super::locate::on_line;
use super::rows::{Rows, Start, failed, line_ends};
use crate::error::{Error, Result, error};

/// The header is looked for in this much of a file, and in this many of its lines.
const HEAD_BYTES: u64 = 256 << 10;
const HEAD_LINES: usize = 100;

const SEPARATORS: [u8; 4] = *b",;\t|";

const FORMATS: &str = "a trace is CSV with the columns id,lower,upper,size; the command also reads gzip, and PyTorch's profiler exports and memory snapshots";

/// The start of a file.
pub(super) fn head(source: impl Read) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    source.take(HEAD_BYTES).read_to_end(&mut head).map_err(failed)?;
    Ok(head)
}

pub(super) fn find(head: &[u8]) -> Result<Start> {
    let mut best: Option<(usize, Start, StringRecord)> = None;
    let mut fault = None;
    'lines: for start in line_starts(head) {
        for separator in SEPARATORS {
            let start = Start { separator, ..start };
            let row = first_row(head, start).unwrap_or_else(|error| {
                fault.get_or_insert(error);
                StringRecord::new()
            });
            let missing = Columns::missing(&row);
            if !row.is_empty() && best.as_ref().is_none_or(|(fewest, ..)| missing < *fewest) {
                best = Some((missing, start, row));
            }
            if missing == 0 {
                break 'lines;
            }
        }
    }
    if best.as_ref().is_none_or(|(missing, ..)| *missing > 0)
        && let Some(error) = other_format(head).or(fault)
    {
        return Err(error);
    }
    let (_, start, header) = best.ok_or_else(|| {
        error!(InvalidInput, "the file is empty, or has only blank rows at its start; a trace starts with id,lower,upper,size")
    })?;
    let mut columns = Columns::new(&header).map_err(on_line(start.line))?;

    // A sheet that was sorted with its header has blocks above that, which are no title.
    for above in line_starts(&head[..start.byte]) {
        let row = first_row(&head[..start.byte], Start { separator: start.separator, ..above });
        if row.is_ok_and(|row| columns.lifetime(&row).is_ok()) {
            return Err(on_line(above.line)(error!(
                InvalidInput,
                "a block stands above the header, which is on line {}; move the header up",
                start.line
            )));
        }
    }
    Ok(start)
}

/// The first lines that hold more than separators and white space, or are long enough to be
/// refused.
fn line_starts(head: &[u8]) -> impl Iterator<Item = Start> {
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head);
    let mut next = Start { byte: head.len() - text.len(), line: 1, separator: b',' };
    let mut after_return = false;
    let lines = text.split_inclusive(|byte| matches!(byte, b'\r' | b'\n'));
    let starts = lines.filter_map(move |line| {
        let start = next;
        next.byte += line.len();
        next.line += line_ends(line, &mut after_return);
        let is_blank = |byte: &u8| byte.is_ascii_whitespace() || SEPARATORS.contains(byte);
        (!line.iter().all(is_blank) || line.len() as u64 > HEAD_BYTES / 8).then_some(start)
    });
    starts.take(HEAD_LINES)
}

/// The row that begins on the line of `start`. It has no cells if that line is blank.
fn first_row(head: &[u8], start: Start) -> Result<StringRecord> {
    let mut row = StringRecord::new();
    let line = Rows::new(head, start)?.next(&mut row)?;
    Ok(if line == Some(start.line) { row } else { StringRecord::new() })
}

/// Says what a file without a header is, if it is not CSV at all.
fn other_format(head: &[u8]) -> Option<Error> {
    let is_binary = |byte: &u8| matches!(byte, 0..=8 | 14..=26 | 28..=31);
    if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") {
        Some(error!(InvalidInput, "the text is UTF-16, not UTF-8; save the file as CSV in UTF-8"))
    } else if head.iter().any(is_binary) {
        Some(error!(InvalidInput, "this is a binary or compressed file, but {FORMATS}"))
    } else if matches!(head.trim_ascii_start(), [b'{' | b'[', ..]) {
        Some(error!(InvalidInput, "this JSON cannot be read here: {FORMATS}"))
    } else {
        None
    }
}
