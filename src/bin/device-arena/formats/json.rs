//! JSON as PyTorch really writes it, read as a stream in bounded memory.

use std::fmt;
use std::io::{self, BufReader, Read};

use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::error::Category;

/// The parser holds a whole string in memory, and a byte for each open bracket.
const MAX_STRING_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 1_000_000;

/// An error has the line and the likely cause.
pub fn read<T: DeserializeOwned>(source: impl Read) -> Result<T, String> {
    let text = Screened { source, string_bytes: None, is_escaped: false, depth: 0 };
    serde_json::from_reader(BufReader::new(text)).map_err(|error| {
        let message = error.to_string();
        let says = |words| message.contains(words);
        let cause = match error.classify() {
            Category::Io => return io::Error::from(error).to_string(),
            Category::Data => {
                return format!("cannot read this JSON as an export of PyTorch's profiler: {error}");
            }
            Category::Eof => "the file is cut short, as when an export or a copy is interrupted",
            Category::Syntax if says("trailing characters") => {
                "two processes may have exported to one file; give each its own"
            }
            Category::Syntax if says("escape") => {
                "a name or a Windows path there probably has a backslash that PyTorch did not escape; double it"
            }
            Category::Syntax if says("control character") => {
                "a name there probably has a line break, a tab or a quote that PyTorch did not escape; remove it"
            }
            Category::Syntax if says("expected value") => {
                "a value there is missing, or is not in quotes; write one, such as null"
            }
            Category::Syntax => {
                "a name there probably has a quote that PyTorch did not escape, or a comma is missing or left over"
            }
        };
        format!("the JSON is broken: {message}: {cause}")
    })
}

/// Passes text to the parser, unless that would take too much memory.
///
/// Every byte that is not ASCII becomes `?`. PyTorch writes names in whatever encoding they have,
/// which the parser would refuse, and no text that a trace needs has such a byte.
struct Screened<R> {
    source: R,
    /// The length so far of the string that is open, if one is.
    string_bytes: Option<usize>,
    /// Whether the last byte was a backslash that escapes the next.
    is_escaped: bool,
    depth: usize,
}

impl<R: Read> Read for Screened<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(buffer)?;
        for byte in &mut buffer[..len] {
            match (&mut self.string_bytes, *byte) {
                (None, b'"') => self.string_bytes = Some(0),
                (None, b'[' | b'{') => self.depth += 1,
                (None, b']' | b'}') => self.depth = self.depth.saturating_sub(1),
                (None, _) => {}
                (Some(_), b'"') if !self.is_escaped => self.string_bytes = None,
                (Some(bytes), _) => *bytes += 1,
            }
            self.is_escaped = *byte == b'\\' && !self.is_escaped;
            if !byte.is_ascii() {
                *byte = b'?';
            }
        }
        if self.string_bytes.is_some_and(|bytes| bytes > MAX_STRING_BYTES) {
            let most = MAX_STRING_BYTES >> 20;
            return Err(io::Error::other(format!(
                "a string in the JSON can be at most {most} MiB"
            )));
        }
        if self.depth > MAX_DEPTH {
            return Err(io::Error::other(format!("JSON can be nested at most {MAX_DEPTH} deep")));
        }
        Ok(len)
    }
}

/// Any value, of which only a number or a short string is kept. Unlike `serde_json::Value`, it
/// takes no memory for a list or an object, however large.
#[derive(Default)]
pub enum Scalar {
    #[default]
    Missing,
    Number(serde_json::Number),
    Text(String),
    Other,
}

impl Scalar {
    pub fn number(&self) -> Option<&serde_json::Number> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        source.deserialize_any(ScalarVisitor)
    }
}

struct ScalarVisitor;

impl<'de> Visitor<'de> for ScalarVisitor {
    type Value = Scalar;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_i64<E>(self, number: i64) -> Result<Scalar, E> {
        Ok(Scalar::Number(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Scalar, E> {
        Ok(Scalar::Number(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Scalar, E> {
        Ok(serde_json::Number::from_f64(number).map_or(Scalar::Other, Scalar::Number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Scalar, E> {
        const SHORT: usize = 32;
        Ok(if text.len() <= SHORT { Scalar::Text(text.into()) } else { Scalar::Other })
    }

    fn visit_bool<E>(self, _: bool) -> Result<Scalar, E> {
        Ok(Scalar::Other)
    }

    fn visit_unit<E>(self) -> Result<Scalar, E> {
        Ok(Scalar::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Scalar, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Scalar::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Scalar, A::Error> {
        IgnoredAny.visit_map(members).map(|_| Scalar::Other)
    }
}
