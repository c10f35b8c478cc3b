//! The rows of a file with their line numbers, in memory that no row can blow up.

use std::io::{self, Read};

use csv::{Reader, ReaderBuilder, StringRecord};

use super::locate::on_line;
use crate::error::{Error, Result, Size, error};

/// Room for the most blocks, with long ids.
const MAX_BYTES: usize = 1 << 30;

/// As many as a spreadsheet has.
const MAX_COLUMNS: usize = 16_384;

const MAX_ROW_BYTES: usize = 16 << 20;

/// Several times the million rows of bare separators that a spreadsheet can add.
const MAX_BLANK_BYTES: usize = 32 << 20;

/// The parser keeps a word for each cell, so a row is stopped here before it is complete. This is
/// far above [`MAX_COLUMNS`], because separators within quotes are counted too.
const MAX_SEPARATORS: usize = 1 << 19;

/// Where rows start in a file, and what separates their cells.
#[derive(Clone, Copy)]
pub(super) struct Start {
    pub byte: usize,
    pub line: u32,
    pub separator: u8,
}

pub(super) struct Rows<R> {
    reader: Reader<Tape<R>>,
    /// The line of the first byte that is not yet parsed. The parser's own count is off after CRLF
    /// and blank lines.
    line: u32,
    after_return: bool,
    blank_bytes: usize,
}

impl<R: Read> Rows<R> {
    /// `source` is the whole file.
    pub fn new(mut source: R, start: Start) -> Result<Self> {
        io::copy(&mut source.by_ref().take(start.byte as u64), &mut io::sink()).map_err(failed)?;
        let tape = Tape {
            source,
            separator: start.separator,
            text: Vec::new(),
            parsed: 0,
            empty: 0,
            separators: 0,
            total: start.byte,
        };
        let mut builder = ReaderBuilder::new();
        builder.has_headers(false).flexible(true).delimiter(start.separator);
        Ok(Self {
            reader: builder.from_reader(tape),
            line: start.line,
            after_return: false,
            blank_bytes: 0,
        })
    }

    /// Reads the next row that is not blank, and returns its line.
    pub fn next(&mut self, row: &mut StringRecord) -> Result<Option<u32>> {
        loop {
            let before = self.reader.position().byte();
            let outcome = self.reader.read_record(row);
            let len = (self.reader.position().byte() - before) as usize;
            let text = self.reader.get_mut().advance(len);
            let breaks = breaks(text);
            let line = self.line + line_ends(&text[..breaks], &mut self.after_return);
            let ends = line_ends(&text[breaks..], &mut self.after_return);
            self.line = line + ends;
            let is_row = outcome.map_err(|cause| match cause.into_kind() {
                csv::ErrorKind::Io(cause) => failed(cause),
                _ => {
                    error!(InvalidInput, "the text is not UTF-8; save the file with that encoding")
                }
            });
            if !is_row.map_err(on_line(line))? {
                return Ok(None);
            }
            check_quotes(&text[breaks..]).map_err(on_line(line))?;
            if row.len() > MAX_COLUMNS {
                return Err(on_line(line)(too_wide()));
            }
            // Text that is copied from a page may end with the fence of its code block.
            if row.iter().any(|cell| !cell.trim().is_empty()) && row.as_slice().trim() != "```" {
                return Ok(Some(line));
            }
            self.blank_bytes += len;
            if self.blank_bytes > MAX_BLANK_BYTES {
                return Err(on_line(line)(too_blank()));
            }
        }
    }
}

/// Passes text to the parser, and keeps what that has not yet made into a row.
struct Tape<R> {
    source: R,
    separator: u8,
    text: Vec<u8>,
    /// The bytes of `text` that belong to finished rows.
    parsed: usize,
    /// The bytes of empty lines that follow those. The parser skips them as part of the next row.
    empty: usize,
    /// The separators that were read since a row was last finished.
    separators: usize,
    total: usize,
}

impl<R> Tape<R> {
    /// The text of a row that the parser has finished.
    fn advance(&mut self, len: usize) -> &[u8] {
        (self.separators, self.empty) = (0, 0);
        self.parsed += len;
        &self.text[self.parsed - len..self.parsed]
    }
}

impl<R: Read> Read for Tape<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.text.drain(..std::mem::take(&mut self.parsed));
        if self.separators > MAX_SEPARATORS {
            return Err(io::Error::other(too_wide()));
        }
        self.empty += breaks(&self.text[self.empty..]);
        if self.empty > MAX_BLANK_BYTES {
            return Err(io::Error::other(too_blank()));
        }
        if self.text.len() - self.empty > MAX_ROW_BYTES {
            let most = Size(MAX_ROW_BYTES);
            let error = error!(InvalidInput, "a row can be at most {most}; is a quote not closed?");
            return Err(io::Error::other(error));
        }
        let len = loop {
            match self.source.read(buffer) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                outcome => break outcome?,
            }
        };
        self.total += len;
        check_len(self.total).map_err(io::Error::other)?;
        self.separators += buffer[..len].iter().filter(|&&byte| byte == self.separator).count();
        self.text.extend(&buffer[..len]);
        Ok(len)
    }
}

/// The error of a source, or one of ours that has passed through the parser.
pub(super) fn failed(cause: io::Error) -> Error {
    cause.downcast().unwrap_or_else(|cause| error!(Io, "{cause}"))
}

fn too_wide() -> Error {
    error!(InvalidInput, "a trace can have at most {MAX_COLUMNS} columns, and this row has more")
}

fn too_blank() -> Error {
    error!(InvalidInput, "a trace can have at most {} of blank rows", Size(MAX_BLANK_BYTES))
}

/// The bytes of line breaks that `text` starts with.
fn breaks(text: &[u8]) -> usize {
    text.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count()
}

pub(super) fn check_len(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(error!(InvalidInput, "a trace can be at most {} long", Size(MAX_BYTES)));
    }
    Ok(())
}

/// The parser lets a quote that is never closed swallow the rows after it.
fn check_quotes(row: &[u8]) -> Result<()> {
    if row.contains(&b'"')
        && row.iter().filter(|&&byte| byte == b'"').count() % 2 == 1
        && line_ends(row.trim_ascii_end(), &mut false) > 0
    {
        return Err(error!(InvalidInput, "a quote is not closed"));
    }
    Ok(())
}

/// Counts CR, LF and CRLF. `after_return` says whether the text before ended with CR.
pub(super) fn line_ends(text: &[u8], after_return: &mut bool) -> u32 {
    let mut ends = 0;
    for &byte in text {
        ends += u32::from(byte == b'\r' || (byte == b'\n' && !*after_return));
        *after_return = byte == b'\r';
    }
    ends
}
