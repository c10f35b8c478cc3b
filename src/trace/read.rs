//! Reading a trace from CSV.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use csv::{ReaderBuilder, StringRecord};

use super::Trace;
use super::columns::Columns;
use crate::error::{Error, Result, Size, error};

/// Room for the most blocks, with long ids.
const MAX_BYTES: usize = 1 << 30;

impl Trace {
    /// Reads the file at `path`.
    ///
    /// # Errors
    /// As [`Trace::read`], with the path in the message.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            let file = File::open(path).map_err(|cause| error!(Io, "{cause}"))?;
            check_len(file.metadata().map_or(0, |about| about.len() as usize))?;
            Self::read(file)
        };
        open().map_err(|error| within(path.display(), &error))
    }

    /// Reads CSV in UTF-8, with the columns `id,lower,upper,size`, and `alignment` and `offset` if
    /// wanted.
    ///
    /// Columns come in any order and letter case. `buffer` or `buffer_id` may stand for `id`,
    /// `start` or `begin` for `lower`, and `end`, which is inclusive, for `upper`. Other columns
    /// are [ignored](Self::ignored_columns), as are blank rows and spaces around cells.
    ///
    /// # Errors
    /// `InvalidInput` or `Overflow`, with the line and the cause; see also [`Trace::new`]. More than
    /// 1 GiB of text is refused. `Io` if `source` fails.
    pub fn read(source: impl Read) -> Result<Self> {
        let mut bytes = Vec::new();
        source
            .take(MAX_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .map_err(|cause| error!(Io, "{cause}"))?;
        check_len(bytes.len())?;
        if let Err(cause) = str::from_utf8(&bytes) {
            let line = 1 + line_ends(&bytes[..cause.valid_up_to()]);
            return Err(error!(
                InvalidInput,
                "line {line}: the text is not UTF-8; save the file with that encoding"
            ));
        }
        let trace = parse(&bytes)?;
        drop(bytes);
        trace.validated()
    }
}

fn parse(text: &[u8]) -> Result<Trace> {
    let mut reader = ReaderBuilder::new().has_headers(false).flexible(true).from_reader(text);
    let (mut trace, mut columns, mut row) = (Trace::default(), None, StringRecord::new());
    // The parser's own line count is off after CRLF and blank lines.
    let (mut line, mut counted, mut end) = (1, 0, 0);
    while reader.read_record(&mut row).map_err(|cause| error!(InvalidInput, "{cause}"))? {
        let start =
            end + text[end..].iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        end = reader.position().byte() as usize;
        line += line_ends(&text[counted..start]);
        counted = start;
        if row.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        Trace::check_count(trace.blocks.len() + 1)?;
        let on_line = |error| within(format_args!("line {line}"), &error);
        check_quotes(&text[start..end]).map_err(on_line)?;
        match &mut columns {
            None => columns = Some(Columns::new(&row).map_err(on_line)?),
            Some(columns) => {
                trace.blocks.push(columns.lifetime(&row).map_err(on_line)?);
                trace.lines.push(line);
            }
        }
    }
    let columns = columns.ok_or_else(|| {
        error!(InvalidInput, "the file is empty; a trace starts with id,lower,upper,size")
    })?;
    trace.ignored_columns = columns.ignored();
    Ok(trace)
}

/// The parser lets a quote that is never closed swallow the rows after it.
fn check_quotes(row: &[u8]) -> Result<()> {
    if row.iter().filter(|&&byte| byte == b'"').count() % 2 == 1
        && line_ends(row.trim_ascii_end()) > 0
    {
        return Err(error!(InvalidInput, "a quote is not closed"));
    }
    Ok(())
}

fn line_ends(text: &[u8]) -> u32 {
    let ends_line =
        |at: &usize| text[*at] == b'\n' || (text[*at] == b'\r' && text.get(at + 1) != Some(&b'\n'));
    (0..text.len()).filter(ends_line).count() as u32
}

fn check_len(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(error!(InvalidInput, "a trace can be at most {} long", Size(MAX_BYTES)));
    }
    Ok(())
}

fn within(place: impl std::fmt::Display, error: &Error) -> Error {
    Error::new(error.kind(), format!("{place}: {error}"))
}
