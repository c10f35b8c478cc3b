//! Weights by name, from safetensors files.
//!
//! ```text
//! `checkpoint` ─► `folder`: which file? ─► `shards`, for an index ─► `stored`, for each file
//!                                              └──────► `header`: the JSON ◄──────┘
//! ```

mod checkpoint;
mod folder;
mod header;
mod shards;
mod stored;
mod tensor;
#[cfg(feature = "cuda")]
mod upload;

pub use checkpoint::Checkpoint;
pub use tensor::{CheckpointTensor, Mapped};
