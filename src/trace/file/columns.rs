//! What a file's header and cells mean.

use std::borrow::Cow;

use csv::StringRecord;

use super::number::{self, Number};
use crate::align::Alignment;
use crate::error::{Result, error};
use crate::trace::excerpt::excerpt;
use crate::trace::{Lifetime, Piece};

/// The headers of each field, its own name first. The first four fields are required.
const HEADERS: [&[&str]; 10] = [
    &["id", "buffer", "buffer_id"],
    &["lower", "start", "begin"],
    &["upper", "end"],
    &["size"],
    &["alignment"],
    &["offset"],
    &["alias"],
    &["gaps"],
    &["optional"],
    &["plan_alignment"],
];
const ID: usize = 0;
const LOWER: usize = 1;
const UPPER: usize = 2;
const SIZE: usize = 3;
const ALIGNMENT: usize = 4;
const OFFSET: usize = 5;
const ALIAS: usize = 6;
const GAPS: usize = 7;
const OPTIONAL: usize = 8;
const PLAN_ALIGNMENT: usize = 9;

pub(super) struct Columns {
    header: Vec<String>,
    /// The column of each field.
    places: [Option<usize>; HEADERS.len()],
    /// The columns that no field uses, and whether there is anything in them to lose.
    unused: Vec<(usize, bool)>,
    /// The greatest in the rows so far.
    pub plan_alignment: Option<Alignment>,
    /// The first number that has fewer digits than places.
    pub rounded: Option<String>,
}

fn field(name: &str) -> Option<usize> {
    HEADERS.iter().position(|names| names.iter().any(|known| known.eq_ignore_ascii_case(name)))
}

impl Columns {
    /// How many of the required fields a row lacks, to be a header.
    pub fn missing(row: &StringRecord) -> usize {
        let fields: Vec<_> = row.iter().filter_map(|name| field(bare(name))).collect();
        (ID..=SIZE).filter(|field| !fields.contains(field)).count()
    }

    pub fn new(header: &StringRecord) -> Result<Self> {
        let header: Vec<_> = header.iter().map(|name| bare(name).to_owned()).collect();
        let (mut places, mut unused) = ([None; HEADERS.len()], Vec::new());
        for (column, name) in header.iter().enumerate() {
            match field(name) {
                None => unused.push((column, !name.is_empty())),
                Some(field) => {
                    if let Some(first) = places[field].replace(column) {
                        let (first, field) = (&header[first], HEADERS[field][0]);
                        return Err(error!(
                            InvalidInput,
                            "columns {first:?} and {name:?} both give `{field}`; keep one"
                        ));
                    }
                }
            }
        }
        if let Some(missing) = (ID..=SIZE).find(|&field| places[field].is_none()) {
            let (missing, found) = (HEADERS[missing][0], excerpt(&header.join(",")));
            return Err(error!(
                InvalidInput,
                "the header {found} has no `{missing}` column; a trace starts with id,lower,upper,size, separated by commas, semicolons or tabs"
            ));
        }
        Ok(Self { header, places, unused, plan_alignment: None, rounded: None })
    }

    fn cell<'a>(&self, row: &'a StringRecord, field: usize) -> &'a str {
        self.places[field].and_then(|column| row.get(column)).unwrap_or("")
    }

    fn name(&self, field: usize) -> &str {
        self.places[field].map_or("", |column| &self.header[column])
    }

    pub fn id<'a>(&self, row: &'a StringRecord) -> &'a str {
        unescape(self.cell(row, ID).trim())
    }

    /// Whether the size has the `+` that marks the row as no sum.
    pub fn is_marked(&self, row: &StringRecord) -> bool {
        bare(self.cell(row, SIZE)).starts_with('+')
    }

    /// What to add to the end of a lifetime or a gap, so that it is exclusive.
    pub fn end_addend(&self) -> u64 {
        self.name(UPPER).eq_ignore_ascii_case("end").into()
    }

    fn optional(&mut self, row: &StringRecord, field: usize) -> Result<Option<u64>> {
        let text = bare(self.cell(row, field));
        if text.is_empty() {
            return Ok(None);
        }
        let Number { value, may_be_rounded } = number::parse(self.name(field), text)?;
        if may_be_rounded && self.rounded.is_none() {
            let (name, text) = (self.name(field), excerpt(text));
            self.rounded = Some(format!("`{name}` {text} is read as exactly {value}"));
        }
        Ok(Some(value))
    }

    fn required(&mut self, row: &StringRecord, field: usize) -> Result<u64> {
        let number = self.optional(row, field)?;
        number.ok_or_else(|| error!(InvalidInput, "`{}` is missing", self.name(field)))
    }

    fn alignment(&mut self, row: &StringRecord, field: usize) -> Result<Option<Alignment>> {
        self.optional(row, field)?.map(|bytes| Alignment::new(bytes as usize)).transpose()
    }

    pub fn lifetime(&mut self, row: &StringRecord) -> Result<Lifetime> {
        if row.iter().skip(self.header.len()).any(|cell| !cell.trim().is_empty()) {
            return Err(error!(
                InvalidInput,
                "{} cells, but the header has {}; is there a separator in a number or an unquoted id?",
                row.len(),
                self.header.len()
            ));
        }
        for (column, filled) in self.unused.iter_mut().take_while(|(at, _)| *at < row.len()) {
            *filled |= !row[*column].trim().is_empty();
        }
        let (lower, mut upper) = (self.required(row, LOWER)?, self.required(row, UPPER)?);
        if self.end_addend() > 0 {
            if upper < lower {
                return Err(error!(
                    InvalidInput,
                    "`end` ({upper}) is before `{}` ({lower})",
                    self.name(LOWER)
                ));
            }
            upper =
                upper.checked_add(1).ok_or_else(|| error!(Overflow, "`end` {upper} overflows"))?;
        }
        let size = self.required(row, SIZE)? as usize;
        let mut block = Lifetime::new(self.id(row), lower..upper, size);
        block.alignment = self.alignment(row, ALIGNMENT)?;
        block.offset = self.optional(row, OFFSET)?.map(|offset| offset as usize);
        block.optional = self.optional(row, OPTIONAL)?.is_some_and(|flag| flag != 0);
        self.plan_alignment = self.alignment(row, PLAN_ALIGNMENT)?.max(self.plan_alignment);
        match unescape(self.cell(row, ALIAS).trim()) {
            "" => {}
            id => block = block.with_alias(id),
        }
        let gaps = bare(self.cell(row, GAPS)).split_whitespace().map(|text| {
            gap(text, self.end_addend()).ok_or_else(|| {
                error!(
                    InvalidInput,
                    "`gaps` has {}; a gap is written 3-6, or 3-6@0:1024 if those bytes stay in use",
                    excerpt(text)
                )
            })
        });
        Ok(block.with_gaps(gaps.collect::<Result<_>>()?))
    }

    pub fn ignored(self) -> Vec<String> {
        let name = |column: usize| match &*self.header[column] {
            "" => format!("unnamed column {}", column + 1),
            name => name.to_owned(),
        };
        self.unused.iter().filter(|(_, filled)| *filled).map(|&(column, _)| name(column)).collect()
    }
}

/// A cell without its white space, or the quotes that a space before them hid from the parser.
fn bare(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).map_or(cell, str::trim)
}

fn gap(text: &str, end_addend: u64) -> Option<Piece> {
    let (time, used) = text.split_once('@').unwrap_or((text, "0:0"));
    let ((lower, upper), (first, end)) = (time.split_once('-')?, used.split_once(':')?);
    let upper = upper.parse::<u64>().ok()?.checked_add(end_addend)?;
    Some((lower.parse().ok()?..upper, first.parse().ok()?..end.parse().ok()?))
}

/// Whether a spreadsheet would run `id`, or a shorter escape of it, as a formula.
fn is_formula(id: &str) -> bool {
    let rest = id.trim_start_matches('\'');
    rest.starts_with(['=', '+', '-', '@']) && rest.parse::<i64>().is_err()
}

/// An id as a cell that stays text.
pub(super) fn escape(id: &str) -> Cow<'_, str> {
    if is_formula(id) { format!("'{id}").into() } else { id.into() }
}

fn unescape(cell: &str) -> &str {
    cell.strip_prefix('\'').filter(|id| is_formula(id)).unwrap_or(cell)
}
