//! The bytes of the pages that live blocks touch: what a cache cannot give back.

#![forbid(unsafe_code)]

use crate::align::Alignment;

/// Counts as blocks come and go, so that asking takes no time however many there are.
#[derive(Default)]
pub struct Footprint {
    stride: usize,
    page: Alignment,
    /// For each page that a block covers only in part, the live blocks that touch it.
    sharers: Vec<u32>,
    pub bytes: usize,
}

impl Footprint {
    pub fn new(stride: usize, page: Alignment) -> Self {
        Self { stride, page, ..Self::default() }
    }

    /// Notes that `block` has become live, or has stopped being so.
    pub fn set_live(&mut self, block: u32, is_live: bool) {
        let (page, start) = (self.page.get(), block as usize * self.stride);
        let touched = self.page.outward(start..start + self.stride);
        let mut bytes = self.page.inward(start..start + self.stride).len();
        let first = (touched.start < start || self.stride < page).then_some(touched.start);
        let last = (touched.end > start + self.stride).then(|| touched.end - page);
        for shared in [first, last.filter(|_| last != first)].into_iter().flatten() {
            // Shared pages lie at least this far apart, so each gets a place of its own.
            let at = shared / self.page.round_down(self.stride).max(page);
            if self.sharers.len() <= at {
                self.sharers.resize(at + 1, 0);
            }
            let others = self.sharers[at] - u32::from(!is_live);
            self.sharers[at] = others + u32::from(is_live);
            bytes += if others == 0 { page } else { 0 };
        }
        self.bytes = if is_live { self.bytes + bytes } else { self.bytes - bytes };
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_counts_each_touched_page_once() {
        let mut random = fastrand::Rng::with_seed(1);
        for stride in 1..70 {
            let mut footprint = Footprint::new(stride, Alignment::new(16).unwrap());
            let mut live = BTreeSet::new();
            for block in std::iter::repeat_with(|| random.usize(..20)).take(200) {
                footprint.set_live(block as u32, !live.remove(&block) && live.insert(block));
                let bytes = live.iter().flat_map(|block| block * stride..(block + 1) * stride);
                let pages: BTreeSet<_> = bytes.map(|byte| byte / 16).collect();
                assert_eq!(footprint.bytes, 16 * pages.len(), "stride {stride}");
            }
        }
    }
}
