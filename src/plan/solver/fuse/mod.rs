//! Makes a tight problem smaller by fusing blocks that look made for each other.
//!
//! Where a stack of blocks ends just as another of the same size starts, the second can take over
//! the memory of the first without a hole. Together they are one solid block, which may fuse in
//! turn:
//!
//! ```text
//!   aaaccccc      ffffffff
//!   bbbccccc  ->  ffffffff
//! ```
//!
//! A *stack* is one or more blocks of the same span, and a *seam* is where two stacks are fused.
//! Every plan of the fused blocks is a plan of the original ones. The reverse is not true, so this
//! method proves nothing.
//!
//! - `seams` finds the stacks that match.
//! - `forest` records which blocks are fused, and takes them apart again.
//! - `climb` looks for the fusion that leaves least, and has that searched for a plan.

mod climb;
mod forest;
mod seams;

pub(super) use climb::Fusion;
