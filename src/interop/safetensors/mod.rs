//! Weights by name, from safetensors files.

mod checkpoint;
mod header;
mod tensor;
#[cfg(feature = "cuda")]
mod upload;

pub use checkpoint::Checkpoint;
pub use tensor::{CheckpointTensor, Mapped};
