//! Blocks that are freed by address, as C, Python and ONNX Runtime free theirs.

mod pointers;
mod table;

pub use table::RawBlock;
pub(super) use table::RawTable;
