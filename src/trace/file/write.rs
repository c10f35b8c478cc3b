//! Writing a trace as CSV.

use std::fmt::{self, Write as _};
use std::io::Write;

use super::columns::escape;
use super::totals::{self, Verdict};
use crate::error::{Result, error};
use crate::trace::{Lifetime, Trace};

/// Writes a block's cell in one column.
type Cell<'a> = &'a dyn Fn(&mut String, &Lifetime) -> fmt::Result;

impl Trace {
    /// Writes CSV that [`Trace::read`] reads back as an equal trace. An optional column appears if
    /// any block has a value in it.
    ///
    /// An id that a spreadsheet would run as a formula gets a `'` before it, which reading removes.
    ///
    /// # Errors
    /// `Io` if `target` fails.
    pub fn write(&self, target: impl Write) -> Result<()> {
        self.write_rows(&mut csv::Writer::from_writer(target))
            .map_err(|cause| error!(Io, "cannot write the trace: {cause}"))
    }

    fn write_rows(&self, writer: &mut csv::Writer<impl Write>) -> csv::Result<()> {
        let any = |has: fn(&Lifetime) -> bool| self.blocks.iter().any(has);
        let is_like_sums = totals::judge(&self.blocks, 0) == Verdict::Sums;
        let size = |cell: &mut String, block: &Lifetime| {
            let is_last = self.blocks.last().is_some_and(|last| std::ptr::eq(last, block));
            write!(cell, "{}{}", if is_like_sums && is_last { "+" } else { "" }, block.size())
        };
        let columns: [(&str, bool, Cell); 10] = [
            ("id", true, &|cell, block| cell.write_str(&escape(block.id()))),
            ("lower", true, &|cell, block| given(cell, Some(block.lower()))),
            ("upper", true, &|cell, block| given(cell, Some(block.upper()))),
            ("size", true, &size),
            ("alignment", any(|b| b.alignment.is_some()), &|cell, b| given(cell, b.alignment)),
            ("offset", self.blocks.is_empty() || any(|b| b.offset.is_some()), &|cell, block| {
                given(cell, block.offset)
            }),
            ("alias", any(|b| b.alias().is_some()), &|cell, b| given(cell, b.alias().map(escape))),
            ("gaps", self.has_gaps(), &gaps),
            ("optional", any(|b| b.optional), &|cell, b| given(cell, b.optional.then_some(1))),
            ("plan_alignment", self.plan_alignment.is_some(), &|cell, _| {
                given(cell, self.plan_alignment)
            }),
        ];
        let columns: Vec<_> = columns.iter().filter(|(_, is_used, _)| *is_used).collect();
        writer.write_record(columns.iter().map(|(name, ..)| name))?;
        let (mut row, mut cell) = (csv::ByteRecord::new(), String::new());
        for block in &self.blocks {
            row.clear();
            for (.., write) in &columns {
                cell.clear();
                write(&mut cell, block).map_err(std::io::Error::other)?;
                row.push_field(cell.as_bytes());
            }
            writer.write_byte_record(&row)?;
        }
        Ok(writer.flush()?)
    }
}

fn given(cell: &mut String, value: Option<impl fmt::Display>) -> fmt::Result {
    value.map_or(Ok(()), |value| write!(cell, "{value}"))
}

fn gaps(cell: &mut String, block: &Lifetime) -> fmt::Result {
    for (time, used) in block.gaps() {
        let space = if cell.is_empty() { "" } else { " " };
        write!(cell, "{space}{}-{}", time.start, time.end)?;
        if !used.is_empty() {
            write!(cell, "@{}:{}", used.start, used.end)?;
        }
    }
    Ok(())
}
