//! Shakes a plan so that its small gaps gather into larger ones.

use super::meter::{Expired, Meter, depth};
use super::part::{Part, align_down, align_up};
use super::profile::Profile;

/// The work of levelling one span, for each level of the profile's tree.
const LEVEL_WORK: usize = 8;

/// Lifts every block as far as it goes under the plan's height, then drops every block as far as
/// it goes. The plan stays valid and gets no higher.
pub(super) fn settle(part: Part, offsets: &mut [u64], meter: &mut Meter) -> Result<(), Expired> {
    let work = LEVEL_WORK * depth(offsets.len());
    let mut ceiling = Profile::flat(part.height(offsets));
    for index in bottom_up(offsets).rev() {
        meter.spend(work)?;
        let block = &part.blocks[index];
        ceiling.level(block.span, |lowest, _| {
            offsets[index] =
                block.fixed.unwrap_or(align_down(lowest - block.size, block.alignment));
            offsets[index]
        });
    }
    let mut floor = Profile::flat(0);
    for index in bottom_up(offsets) {
        meter.spend(work)?;
        let block = &part.blocks[index];
        floor.level(block.span, |_, highest| {
            offsets[index] = block.fixed.unwrap_or(align_up(highest, block.alignment));
            offsets[index] + block.size
        });
    }
    Ok(())
}

fn bottom_up(offsets: &[u64]) -> impl DoubleEndedIterator<Item = usize> + use<> {
    let mut order: Vec<(u64, usize)> = offsets.iter().copied().zip(0..).collect();
    order.sort_unstable_by_key(|&(offset, _)| offset);
    order.into_iter().map(|(_, index)| index)
}
