//! Gives every part a first plan, then gives turns to the highest until it is time to stop.

use std::collections::BinaryHeap;

use super::bound::lower_bound;
use super::improver::{Aim, Improver};
use super::meter::{Expired, Meter};
use super::part::{self, Part};
use super::random::Random;
use super::{Failure, Goal, Item, Solution};

pub(super) fn run(
    items: &[Item],
    goal: &Goal,
    progress: &mut dyn FnMut(u64),
) -> Result<Solution, Failure> {
    let mut blocks = part::blocks(items);
    let parts = part::split(&mut blocks);
    let mut aim = Aim {
        bound: parts.iter().copied().map(lower_bound).max().unwrap_or(0),
        capacity: goal.capacity,
    };
    if aim.is_out_of_reach() {
        return Err(Failure::CannotFit);
    }

    // Most parts are low enough at once. Only the others keep their improver.
    let mut offsets: Vec<u64> = items.iter().map(|item| item.fixed.unwrap_or(0)).collect();
    let mut finished_height = 0;
    let mut improvers = Vec::new();
    for improver in parts.into_iter().map(first_plan) {
        if improver.height() > aim.floor() {
            improvers.push(improver);
        } else {
            finished_height = finished_height.max(improver.height());
            improver.write(&mut offsets);
        }
    }

    let mut meter = Meter::new(goal.deadline, progress);
    // Whether or not the deadline cuts it short, the best plans stand.
    let _ = improve(&mut improvers, &mut aim, &mut meter);
    if aim.is_out_of_reach() {
        return Err(Failure::CannotFit);
    }
    let height = improvers.iter().map(Improver::height).fold(finished_height, u64::max);
    meter.report(height);
    if goal.capacity.is_some_and(|capacity| height > capacity) {
        return Err(Failure::OutOfTime { best_height: height });
    }
    for improver in &improvers {
        improver.write(&mut offsets);
    }
    Ok(Solution { offsets, height, optimal: height == aim.bound })
}

fn first_plan(part: Part) -> Improver {
    match Improver::new(part, &mut Meter::new(None, &mut |_| ())) {
        Ok(improver) => improver,
        Err(Expired) => unreachable!("there is no deadline"),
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
