//! Gives every part a first plan, then gives turns to the highest until it is time to stop.

use std::collections::BinaryHeap;

use super::bound::lower_bound;
use super::greedy::Greedy;
use super::improver::{Aim, Improver};
use super::meter::{Expired, Meter};
use super::part::{self, Part};
use super::problem::{Item, Solution};
use super::random::Random;
use super::sweep;

/// With more blocks than this, greedy passes take seconds, so a sweep comes before them.
const MANY_BLOCKS: usize = 1 << 18;

/// A part of up to this many blocks is packed about as fast as it is swept.
const FEW_BLOCKS: usize = 64;

/// The work that the first greedy passes may do after the deadline: about a second of it.
const GRACE: u64 = 1 << 27;

/// The lowest plan that was found, within `capacity` or not. `None` if it is proven that none is.
pub(super) fn run(items: &[Item], capacity: Option<u64>, meter: &mut Meter) -> Option<Solution> {
    let mut blocks = part::blocks(items);
    let is_large = blocks.len() > MANY_BLOCKS;
    let parts = part::split(&mut blocks);
    let mut aim =
        Aim { bound: parts.iter().copied().map(lower_bound).max().unwrap_or(0), capacity };
    if aim.is_out_of_reach() {
        return None;
    }

    // Most parts are low enough at once. Only the others keep their improver.
    let mut offsets: Vec<u64> = items.iter().map(|item| item.fixed.unwrap_or(0)).collect();
    let mut finished_height = 0;
    let mut improvers = Vec::new();
    for part in parts {
        let improver = first_plan(part, is_large, meter);
        if improver.height() > aim.floor() {
            improvers.push(improver);
        } else {
            finished_height = finished_height.max(improver.height());
            improver.write(&mut offsets);
        }
    }
    meter.end_grace();
    if is_large {
        meter.save_time_to_finish();
    }

    // Whether or not the deadline cuts it short, the best plans stand.
    let _ = improve(&mut improvers, &mut aim, meter);
    if aim.is_out_of_reach() {
        return None;
    }
    let height = improvers.iter().map(Improver::height).fold(finished_height, u64::max);
    for improver in &improvers {
        improver.write(&mut offsets);
    }
    Some(Solution { offsets, height, optimal: height == aim.bound })
}

fn first_plan<'a>(part: Part<'a>, is_large: bool, meter: &mut Meter) -> Improver<'a> {
    let is_small = part.blocks.len() <= FEW_BLOCKS;
    meter.grace = if is_small { u64::MAX } else { GRACE };
    let mut greedy = Greedy::new(part);
    match (is_small || !is_large).then(|| greedy.pack(meter)) {
        Some(Ok(offsets)) => Improver::new(part, greedy, offsets),
        _ => Improver::new(part, Greedy::new(part), sweep::pack(part)),
    }
}

/// Works on the highest part until that is at the floor, or is proven unable to reach it.
fn improve(improvers: &mut [Improver], aim: &mut Aim, meter: &mut Meter) -> Result<(), Expired> {
    let mut random = Random::default();
    let mut queue: BinaryHeap<_> = improvers.iter().map(Improver::height).zip(0..).collect();
    while let Some((height, index)) = queue.pop()
        && height > aim.floor()
        && !aim.is_out_of_reach()
    {
        meter.report(height);
        improvers[index].take_turn(aim, &mut random, meter)?;
        queue.push((improvers[index].height(), index));
    }
    Ok(())
}
