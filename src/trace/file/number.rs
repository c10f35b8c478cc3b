//! Whole numbers as programs and spreadsheets write them. No float is involved, so no digit is
//! lost.

use crate::error::{Result, error};
use crate::trace::excerpt::excerpt;

/// A spreadsheet shortens numbers from here on to six digits when it saves them.
const SHORTENED: u64 = 100_000_000_000;

/// What may stand between thousands without also being a decimal mark.
const SPACES: [char; 4] = [' ', '\u{a0}', '\u{2009}', '\u{202f}'];

pub(super) struct Number {
    pub value: u64,
    /// Whether the digits stop short of the units, as in `1.02E+3`.
    pub may_be_rounded: bool,
}

pub(super) fn parse(column: &str, text: &str) -> Result<Number> {
    match text.parse() {
        Ok(value) => Ok(Number { value, may_be_rounded: false }),
        Err(_) => decimal(column, text),
    }
}

fn decimal(column: &str, text: &str) -> Result<Number> {
    let refuse = |why: &str| Err(error!(InvalidInput, "`{column}` is {}; {why}", excerpt(text)));
    if is_grouped(text, &['.', ',']) {
        return refuse(
            "a point or comma before three digits may be a thousands separator or a decimal mark, so write the number in digits only",
        );
    }
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let whole = if is_grouped(whole, &SPACES) { whole.replace(SPACES, "") } else { whole.into() };
    let digits = whole + fraction;
    let (true, Ok(exponent)) = (is_digits(&digits), exponent.parse::<i32>()) else {
        return refuse(
            "it must be a whole number, 0 or more, in the ASCII digits 0-9 and with no unit or thousands separator",
        );
    };

    // The value is `significant` times ten to the `power`.
    let last_place = i64::from(exponent) - fraction.len() as i64;
    let significant = digits.trim_end_matches('0');
    if significant.is_empty() {
        return Ok(Number { value: 0, may_be_rounded: false });
    }
    let Ok(power) = u32::try_from(last_place + (digits.len() - significant.len()) as i64) else {
        return refuse("it must be a whole number");
    };
    let scaled = || significant.parse::<u64>().ok()?.checked_mul(10u64.checked_pow(power)?);
    let value = scaled()
        .ok_or_else(|| error!(Overflow, "`{column}` {} overflows 64 bits", excerpt(text)))?;
    if last_place > 0 && value >= SHORTENED {
        return refuse(
            "a spreadsheet rounds numbers this large when it writes them so: save them with all their digits",
        );
    }
    Ok(Number { value, may_be_rounded: last_place > 0 })
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Whether `text` reads as thousands with `marks` between them.
fn is_grouped(text: &str, marks: &[char]) -> bool {
    text.split_once(marks).is_some_and(|(first, rest)| {
        is_digits(first)
            && first.len() <= 3
            && !first.starts_with('0')
            && rest.split(marks).all(|group| group.len() == 3 && is_digits(group))
    })
}
