//! What a heap counts. The pool's peaks are exact without a counter that all threads write: each
//! heap has an *allowance* of live bytes, and the allowances add up to the live peak. Within its
//! allowance a heap cannot raise that peak, so it need tell nobody.

#![forbid(unsafe_code)]

/// No two fields that the fast path changes are neighbours. The compiler would change both with one
/// wide load and store, which stalls after a narrow store to either.
#[derive(Default)]
#[repr(C)]
pub struct Counts {
    /// The allowance less the live bytes.
    pub headroom: usize,
    pub allowance: usize,
    pub allocations: u64,
    /// The most live bytes that have been seen when the allowance ran out.
    pub most_live: usize,
    /// A block that ends by this offset sets no high-water mark, and is within the device.
    pub reach: usize,
    /// The blocks that someone owns, and one for the pool. They keep the heap alive.
    pub owners: usize,
    /// Live blocks that are not among those: a graph's, or a KV cache's.
    pub kept: usize,
}

impl Counts {
    pub fn live_bytes(&self) -> usize {
        self.allowance - self.headroom
    }

    /// While the pool exists.
    pub fn live_blocks(&self) -> usize {
        self.owners - 1 + self.kept
    }

    /// Counts a block that the headroom has room for.
    #[inline(always)]
    pub fn allocated(&mut self, len: usize) {
        self.headroom -= len;
        self.allocations += 1;
        self.owners += 1;
    }

    pub fn grant(&mut self, bytes: usize) {
        self.allowance += bytes;
        self.headroom += bytes;
    }

    /// Gives up as much of `bytes` as the headroom has.
    pub fn spare(&mut self, bytes: usize) -> usize {
        let bytes = bytes.min(self.headroom);
        self.allowance -= bytes;
        self.headroom -= bytes;
        bytes
    }
}
