//! A request's side of the cache: a [`Sequence`], its table of blocks, and all that it can do.

mod admitting;
mod forgetting;
mod growth;
mod handle;
mod lookup;
mod moving;
mod publish;
mod table;
mod tokens;

pub(super) use admitting::Wish;
pub(super) use growth::blocks_needed;
pub use handle::Sequence;
pub use lookup::Prompt;
