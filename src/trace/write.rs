//! Writing a trace as CSV.

use std::io::Write;

use super::Trace;
use super::columns::escape;
use crate::error::{Result, error};

impl Trace {
    /// Writes CSV that [`Trace::read`] reads back as an equal trace. The `alignment` and `offset`
    /// columns appear if any block has one.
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
        let aligned = self.blocks.iter().any(|block| block.alignment().is_some());
        let placed =
            self.blocks.is_empty() || self.blocks.iter().any(|block| block.offset().is_some());
        let optional = [aligned.then_some("alignment"), placed.then_some("offset")];
        writer.write_record(
            ["id", "lower", "upper", "size"].into_iter().chain(optional.into_iter().flatten()),
        )?;
        for block in &self.blocks {
            writer.write_field(&*escape(block.id()))?;
            let numbers = [
                Some(block.lower().to_string()),
                Some(block.upper().to_string()),
                Some(block.size().to_string()),
                aligned
                    .then(|| block.alignment().map_or_else(String::new, |bytes| bytes.to_string())),
                placed
                    .then(|| block.offset().map_or_else(String::new, |offset| offset.to_string())),
            ];
            writer.write_record(numbers.into_iter().flatten())?;
        }
        Ok(writer.flush()?)
    }
}
