//! A request's side of the cache: a [`Sequence`], its table of blocks, and all that it can do.

mod growth;
mod handle;
mod lookup;
mod moving;
mod publish;
mod table;
mod tokens;

pub(super) use growth::{demand, grow};
pub use handle::Sequence;
pub use lookup::Prompt;
pub(super) use table::NO_BLOCK;
