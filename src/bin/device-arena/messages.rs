//! Errors and warnings, on the standard error.

use std::fmt::Display;
use std::io::{self, Write};

/// Whatever fails, the command only tells its message.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A message may quote a file, in which a name can have any length. So only this many characters of
/// its start, which has the place, and of its end, which has the cause, are shown.
const SHOWN: usize = 500;

/// Writes a line to the standard error. If that fails, there is nowhere to say so.
pub fn tell(kind: &str, message: impl Display) {
    let mut text = message.to_string();
    let places = || text.char_indices().map(|(at, _)| at);
    if let (Some(start), Some(end)) = (places().nth(SHOWN), places().nth_back(SHOWN))
        && start < end
    {
        text.replace_range(start..end, " … ");
    }
    let _ = writeln!(io::stderr(), "{kind}: {text}");
}
