//! Writing a trace as CSV.

use std::borrow::Borrow;
use std::fmt::{self, Write as _};
use std::io::Write;

use super::columns::escape;
use super::totals::{self, Verdict};
use crate::align::Alignment;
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
        let any = |has: fn(&Lifetime) -> bool| self.blocks.iter().any(has);
        let is_like_sums = totals::judge(&self.blocks, 0) == Verdict::Sums;
        let used = Used {
            alignment: any(|block| block.alignment.is_some()),
            offset: self.blocks.is_empty() || any(|block| block.offset.is_some()),
            alias: any(|block| block.alias().is_some()),
            gaps: self.has_gaps(),
            optional: any(|block| block.optional),
            plan_alignment: self.plan_alignment,
            marked: self.blocks.last().filter(|_| is_like_sums).map(Lifetime::id),
        };
        write_blocks(&self.blocks, &used, target)
    }
}

/// Which of the optional columns a file needs.
#[derive(Default)]
pub(in crate::trace) struct Used<'a> {
    pub alignment: bool,
    pub offset: bool,
    pub alias: bool,
    pub gaps: bool,
    pub optional: bool,
    pub plan_alignment: Option<Alignment>,
    /// The id of a block whose size gets a `+`, because its row would be taken for the totals.
    pub marked: Option<&'a str>,
}

pub(in crate::trace) fn write_blocks(
    blocks: impl IntoIterator<Item: Borrow<Lifetime>>,
    used: &Used,
    target: impl Write,
) -> Result<()> {
    let size = |cell: &mut String, block: &Lifetime| {
        write!(cell, "{}{}", if used.marked == Some(block.id()) { "+" } else { "" }, block.size())
    };
    let columns: [(&str, bool, Cell); 10] = [
        ("id", true, &|cell, block| cell.write_str(&escape(block.id()))),
        ("lower", true, &|cell, block| given(cell, Some(block.lower()))),
        ("upper", true, &|cell, block| given(cell, Some(block.upper()))),
        ("size", true, &size),
        ("alignment", used.alignment, &|cell, block| given(cell, block.alignment)),
        ("offset", used.offset, &|cell, block| given(cell, block.offset)),
        ("alias", used.alias, &|cell, block| given(cell, block.alias().map(escape))),
        ("gaps", used.gaps, &gaps),
        ("optional", used.optional, &|cell, block| given(cell, block.optional.then_some(1))),
        ("plan_alignment", used.plan_alignment.is_some(), &|cell, _| {
            given(cell, used.plan_alignment)
        }),
    ];
    let columns: Vec<_> = columns.iter().filter(|(_, is_used, _)| *is_used).collect();
    let write_rows = || -> csv::Result<()> {
        let mut writer = csv::Writer::from_writer(target);
        writer.write_record(columns.iter().map(|(name, ..)| name))?;
        let (mut row, mut cell) = (csv::ByteRecord::new(), String::new());
        for block in blocks {
            row.clear();
            for (.., write) in &columns {
                cell.clear();
                write(&mut cell, block.borrow()).map_err(std::io::Error::other)?;
                row.push_field(cell.as_bytes());
            }
            writer.write_byte_record(&row)?;
        }
        Ok(writer.flush()?)
    };
    write_rows().map_err(|cause| error!(Io, "cannot write the trace: {cause}"))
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
