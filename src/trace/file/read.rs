//! Reading a trace from CSV. The rows are counted before any is kept, so that a file with too many
//! is refused in little memory.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use csv::StringRecord;

use super::columns::Columns;
use super::header;
use super::locate::{on_line, within};
use super::rows::{Rows, Start, check_len, failed};
use super::totals::{self, Verdict};
use crate::error::{Error, Result, error};
use crate::trace::Trace;
use crate::trace::excerpt::excerpt;

impl Trace {
    /// Reads the file at `path`.
    ///
    /// # Errors
    /// As [`Trace::read`], with the path in the message.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            let file = File::open(path).map_err(failed)?;
            let about = file.metadata().map_err(failed)?;
            if !about.is_file() {
                return Self::read(file);
            }
            let start = header::find(&header::head(&file)?)?;
            check_len(about.len() as usize)?;
            let again = || (&file).rewind().map(|()| &file).map_err(failed);
            let blocks = count(again()?, start)?;
            parse(again()?, start, blocks)?.validated()
        };
        open().map_err(|error| within(path.display(), &error))
    }

    /// Reads CSV in UTF-8, with the columns `id,lower,upper,size`, and if wanted `alignment`,
    /// `offset`, `alias` and `gaps`. `docs/planning.md` has the whole format.
    ///
    /// Columns come in any order and letter case. `buffer` or `buffer_id` may stand for `id`,
    /// `start` or `begin` for `lower`, and `end`, which is inclusive, for `upper`. Other columns
    /// are [ignored](Self::ignored_columns), as are a title, blank rows and spaces around cells.
    ///
    /// # Errors
    /// `InvalidInput` or `Overflow`, with the line and the cause; see also [`Trace::new`]. More
    /// than 1 GiB of text is refused. `Io` if `source` fails.
    pub fn read(mut source: impl Read) -> Result<Self> {
        let head = header::head(&mut source)?;
        let start = header::find(&head)?;
        let mut copied = Copied { source: head.chain(source), text: Pieces::default() };
        let blocks = count(&mut copied, start)?;
        parse(copied.text, start, blocks)?.validated()
    }
}

/// Keeps what is read from a source that cannot be read again.
struct Copied<R> {
    source: R,
    text: Pieces,
}

impl<R: Read> Read for Copied<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(buffer)?;
        self.text.push(&buffer[..len])?;
        Ok(len)
    }
}

/// Text that frees its memory as it is read, to make room for the blocks.
#[derive(Default)]
struct Pieces(VecDeque<VecDeque<u8>>);

impl Pieces {
    fn push(&mut self, text: &[u8]) -> io::Result<()> {
        const PIECE_BYTES: usize = 1 << 20;
        match self.0.back_mut() {
            Some(last) if last.len() + text.len() <= last.capacity() => last.extend(text),
            _ => {
                let mut piece = VecDeque::new();
                piece.try_reserve_exact(PIECE_BYTES.max(text.len()))?;
                piece.extend(text);
                self.0.push_back(piece);
            }
        }
        Ok(())
    }
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.0.front().is_some_and(VecDeque::is_empty) {
            self.0.pop_front();
        }
        self.0.front_mut().map_or(Ok(0), |piece| piece.read(buffer))
    }
}

fn count(source: impl Read, start: Start) -> Result<usize> {
    let (mut rows, mut row, mut blocks) = (Rows::new(source, start)?, StringRecord::new(), 0);
    rows.next(&mut row)?;
    while rows.next(&mut row)?.is_some() {
        blocks += 1;
        Trace::check_count(blocks)?;
    }
    Ok(blocks)
}

fn parse(source: impl Read, start: Start, blocks: usize) -> Result<Trace> {
    let (mut rows, mut row) = (Rows::new(source, start)?, StringRecord::new());
    rows.next(&mut row)?;
    let mut columns = Columns::new(&row).map_err(on_line(start.line))?;
    let mut trace = Trace::default();
    (trace.blocks.try_reserve_exact(blocks).and(trace.lines.try_reserve_exact(blocks)))
        .map_err(|_| error!(OutOfMemory, "there is not enough memory to read {blocks} blocks"))?;
    let (mut is_marked, mut gaps) = (false, 0);
    while let Some(line) = rows.next(&mut row)? {
        let block = columns.lifetime(&row).map_err(|error| {
            let hint = match trace.blocks.len() {
                0 if !row.as_slice().contains(char::is_numeric) => "; delete a row of units",
                at if at + 1 == blocks && totals::is_label(columns.id(&row)) => {
                    "; delete a row of totals"
                }
                _ => "",
            };
            Error::new(error.kind(), format!("line {line}: {error}{hint}"))
        })?;
        if let Some(number) = columns.rounded.as_ref().filter(|_| trace.warnings.is_empty()) {
            trace.warnings.push(format!(
                "line {line}: {number}; if such numbers were rounded, save them with all their digits"
            ));
        }
        gaps += block.gaps().len();
        Trace::check_gap_count(gaps).map_err(on_line(line))?;
        is_marked = columns.is_marked(&row);
        trace.blocks.push(block);
        trace.lines.push(line);
    }
    if !is_marked {
        check_last_row(&mut trace, columns.end_addend())?;
    }
    trace.plan_alignment = columns.plan_alignment;
    trace.ignored_columns = columns.ignored();
    Ok(trace)
}

fn check_last_row(trace: &mut Trace, end_addend: u64) -> Result<()> {
    let (Some(last), Some(line)) = (trace.blocks.last(), trace.lines.last()) else { return Ok(()) };
    let (id, size) = (excerpt(last.id()), last.size());
    let advice = format!("delete a row of totals, or write the size of a real block as +{size}");
    match totals::judge(&trace.blocks, end_addend) {
        Verdict::Block => {}
        Verdict::Doubtful => trace.warnings.push(format!(
            "line {line}: {id} is read as a block, though its size is the sum of those above; {advice}"
        )),
        Verdict::Sums => {
            return Err(error!(
                InvalidInput,
                "line {line}: {id} holds the sums of the columns above; {advice}"
            ));
        }
    }
    Ok(())
}
