//! Gives every part a first plan, then gives turns to the highest until it is time to stop.

use std::collections::BinaryHeap;

use super::bound::lower_bound;
use super::meter::{Expired, Meter};
use super::part::{self, Part};
use super::planner::{Aim, Planner};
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

    // Most parts are low enough at once. Only the others keep their planner.
    let mut offsets: Vec<u64> = items.iter().map(|item| item.fixed.unwrap_or(0)).collect();
    let mut finished_height = 0;
    let mut planners = Vec::new();
    for planner in parts.into_iter().map(first_plan) {
        if planner.height() > aim.floor() {
            planners.push(planner);
        } else {
            finished_height = finished_height.max(planner.height());
            planner.write(&mut offsets);
        }
    }

    let mut meter = Meter::new(goal.deadline, progress);
    // Whether or not the deadline cuts it short, the best plans stand.
    let _ = improve(&mut planners, &mut aim, &mut meter);
    if aim.is_out_of_reach() {
        return Err(Failure::CannotFit);
    }
    let height = planners.iter().map(Planner::height).fold(finished_height, u64::max);
    meter.report(height);
    if goal.capacity.is_some_and(|capacity| height > capacity) {
        return Err(Failure::OutOfTime { best_height: height });
    }
    for planner in &planners {
        planner.write(&mut offsets);
    }
    Ok(Solution { offsets, height, optimal: height == aim.bound })
}

fn first_plan(part: Part) -> Planner {
    match Planner::new(part, &mut Meter::new(None, &mut |_| ())) {
        Ok(planner) => planner,
        Err(Expired) => unreachable!("there is no deadline"),
    }
}

/// Works on the highest part until that is at the floor, or is proven unable to reach it.
fn improve(planners: &mut [Planner], aim: &mut Aim, meter: &mut Meter) -> Result<(), Expired> {
    let mut random = Random::default();
    let mut queue: BinaryHeap<_> = planners.iter().map(Planner::height).zip(0..).collect();
    while let Some((height, index)) = queue.pop()
        && height > aim.floor()
        && !aim.is_out_of_reach()
    {
        meter.report(height);
        planners[index].take_turn(aim, &mut random, meter)?;
        queue.push((planners[index].height(), index));
    }
    Ok(())
}
