//! What a file's header and cells mean.

use std::borrow::Cow;
use std::num::IntErrorKind;

use csv::StringRecord;

use super::Lifetime;
use crate::align::Alignment;
use crate::error::{Result, error};

/// The headers of each field, its own name first. The first four fields are required.
const HEADERS: [&[&str]; 6] = [
    &["id", "buffer", "buffer_id"],
    &["lower", "start", "begin"],
    &["upper", "end"],
    &["size"],
    &["alignment"],
    &["offset"],
];
const ID: usize = 0;
const LOWER: usize = 1;
const UPPER: usize = 2;
const SIZE: usize = 3;
const ALIGNMENT: usize = 4;
const OFFSET: usize = 5;

pub(super) struct Columns {
    header: Vec<String>,
    /// The column of each field.
    places: [Option<usize>; HEADERS.len()],
    /// The columns that no field uses, and whether there is anything in them to lose.
    unused: Vec<(usize, bool)>,
}

impl Columns {
    pub fn new(header: &StringRecord) -> Result<Self> {
        let header: Vec<_> = header.iter().map(|name| bare(name).to_owned()).collect();
        let (mut places, mut unused) = ([None; HEADERS.len()], Vec::new());
        for (column, name) in header.iter().enumerate() {
            let known =
                |names: &&[&str]| names.iter().any(|known| known.eq_ignore_ascii_case(name));
            match HEADERS.iter().position(known) {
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
                "the header {found} has no `{missing}` column; a trace starts with id,lower,upper,size, separated by commas"
            ));
        }
        Ok(Self { header, places, unused })
    }

    pub fn lifetime(&mut self, row: &StringRecord) -> Result<Lifetime> {
        if row.iter().skip(self.header.len()).any(|cell| !cell.trim().is_empty()) {
            return Err(error!(
                InvalidInput,
                "{} cells, but the header has {}; is there a comma in a number or an unquoted id?",
                row.len(),
                self.header.len()
            ));
        }
        for (column, filled) in &mut self.unused {
            *filled |= row.get(*column).is_some_and(|cell| !cell.trim().is_empty());
        }
        let cell =
            |field: usize| self.places[field].and_then(|column| row.get(column)).unwrap_or("");
        let name = |field: usize| self.places[field].map_or("", |column| &self.header[column]);
        let optional = |field| number(name(field), bare(cell(field)));
        let required = |field| {
            optional(field)?.ok_or_else(|| error!(InvalidInput, "`{}` is missing", name(field)))
        };

        let (lower, mut upper) = (required(LOWER)?, required(UPPER)?);
        if name(UPPER).eq_ignore_ascii_case("end") {
            if upper < lower {
                return Err(error!(
                    InvalidInput,
                    "`end` ({upper}) is before `{}` ({lower})",
                    name(LOWER)
                ));
            }
            upper =
                upper.checked_add(1).ok_or_else(|| error!(Overflow, "`end` {upper} overflows"))?;
        }
        let mut block =
            Lifetime::new(unescape(cell(ID).trim()), lower..upper, required(SIZE)? as usize);
        block.alignment =
            optional(ALIGNMENT)?.map(|bytes| Alignment::new(bytes as usize)).transpose()?;
        block.offset = optional(OFFSET)?.map(|offset| offset as usize);
        Ok(block)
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

fn number(column: &str, text: &str) -> Result<Option<u64>> {
    text.parse().map(Some).or_else(|cause: std::num::ParseIntError| match cause.kind() {
        IntErrorKind::Empty => Ok(None),
        IntErrorKind::PosOverflow => {
            Err(error!(Overflow, "`{column}` {} overflows 64 bits", excerpt(text)))
        }
        _ => Err(error!(
            InvalidInput,
            "`{column}` is {}; it must be a whole number, 0 or more, in digits only",
            excerpt(text)
        )),
    })
}

/// The start of a user's text, quoted for a message.
fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(80).collect::<String>())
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
