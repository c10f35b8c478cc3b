//! Tensors: blocks with a shape.
//!
//! One type, [`TensorOf`] in `typed`, serves every allocator and element type. `views` and `transfer`
//! add its methods. `weights` makes tensors of bytes that no allocator owns.

mod allocator;
mod element;
mod transfer;
mod typed;
mod views;
mod weights;

pub use allocator::Allocator;
pub use element::{Bf16, Dyn, Element, F16};
#[cfg(feature = "safetensors")]
pub(crate) use transfer::reserved;
pub(crate) use typed::check_nested;
pub use typed::{Tensor, TensorOf, TensorView};
pub use weights::Weights;
#[cfg(feature = "safetensors")]
pub(crate) use weights::map_file;
