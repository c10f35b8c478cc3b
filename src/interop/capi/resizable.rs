//! Blocks that have a `max_size`.

use foldhash::HashMap;

use crate::error::Result;
use crate::pool::GrowableBlock;
use crate::sync::Lock;

/// By address.
pub(super) type ResizableBlocks = Lock<HashMap<usize, Resizable>>;

pub(super) struct Resizable {
    pub block: GrowableBlock,
    pub zeroed: bool,
}

impl Resizable {
    pub fn resize(&mut self, size: usize) -> Result<()> {
        let old = self.block.len();
        self.block.resize(size)?;
        if self.zeroed
            && size > old
            && let Err(error) = self.block.view_mut().narrow(old..size)?.zero_sparingly_if_large()
        {
            return self.block.resize(old).and(Err(error));
        }
        Ok(())
    }
}
