//! Every plan is checked by an obvious validator, and small problems against brute force.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::bound::lower_bound;
use super::fuse::Fusion;
use super::meter::Meter;
use super::random::{Random, luby};
use super::search::{Outcome, Search};
use super::{Failure, Goal, Item, Pieces, Solution, part, solve, sweep};

/// The side of the square that [`cut_square`] cuts up.
const SIDE: u64 = 1000;

fn item(lower: u64, upper: u64, size: u64) -> Item {
    Item { lower, upper, size, alignment: 1, fixed: None }
}

fn plan(
    items: &[Item],
    capacity: Option<u64>,
    deadline: Option<Instant>,
) -> Result<Solution, Failure> {
    let result = solve(items, &Pieces::default(), &Goal { capacity, deadline }, &mut |_| ());
    if let Ok(solution) = &result {
        assert_eq!(validate(items, &solution.offsets), solution.height);
        assert!(solution.height <= capacity.unwrap_or(u64::MAX));
    }
    result
}

fn lowest(items: &[Item]) -> Solution {
    plan(items, None, None).unwrap()
}

fn clash(a: &Item, a_offset: u64, b: &Item, b_offset: u64) -> bool {
    a.lower.max(b.lower) < a.upper.min(b.upper)
        && a_offset.max(b_offset) < (a_offset + a.size).min(b_offset + b.size)
}

/// Panics unless the plan is valid, and returns its height.
fn validate(items: &[Item], offsets: &[u64]) -> u64 {
    assert_eq!(items.len(), offsets.len());
    let mut height = 0;
    for (index, (item, &offset)) in items.iter().zip(offsets).enumerate() {
        assert_eq!(offset % item.alignment, 0, "{item:?} is misaligned");
        assert_eq!(item.fixed.unwrap_or(offset), offset, "{item:?} has moved");
        for (other, &other_offset) in items[..index].iter().zip(offsets) {
            assert!(!clash(item, offset, other, other_offset), "{item:?} overlaps {other:?}");
        }
        if item.size > 0 {
            height = height.max(offset + item.size);
        }
    }
    height
}

/// The lowest height, by trying every order of putting each item at its lowest free offset.
fn brute_force(items: &[Item]) -> u64 {
    fn extend(placed: &mut Vec<(Item, u64)>, rest: &mut [Item], best: &mut u64) {
        let height = placed.iter().map(|(item, at)| at + item.size).max().unwrap_or(0);
        if height >= *best {
            return;
        }
        if rest.is_empty() {
            *best = height;
        }
        for index in 0..rest.len() {
            rest.swap(0, index);
            let item = rest[0];
            let mut offset = 0;
            while let Some((other, at)) =
                placed.iter().find(|(other, at)| clash(&item, offset, other, *at))
            {
                offset = (at + other.size).next_multiple_of(item.alignment);
            }
            placed.push((item, offset));
            extend(placed, &mut rest[1..], best);
            placed.pop();
            rest.swap(0, index);
        }
    }
    let sized = || items.iter().copied().filter(|item| item.size > 0);
    let mut placed = sized().filter_map(|item| Some((item, item.fixed?))).collect();
    let mut rest: Vec<Item> = sized().filter(|item| item.fixed.is_none()).collect();
    let mut best = u64::MAX;
    extend(&mut placed, &mut rest, &mut best);
    best
}

/// A problem that may have one alignment or several, fixed offsets, twins and empty items.
fn random_problem(rng: &mut Rng, count: usize) -> Vec<Item> {
    let finest = rng.u32(0..3);
    let coarsest = finest + rng.u32(0..2) * rng.u32(1..4);
    let (times, sizes, fixed_in_ten) =
        (rng.u64(1..=count as u64 + 1), rng.u64(2..20), rng.u8(0..2) * 3);
    let mut items: Vec<Item> = Vec::new();
    for _ in 0..count {
        let lower = rng.u64(0..times);
        let mut new = item(lower, lower + rng.u64(1..5), rng.u64(0..=sizes));
        new.alignment = 1 << rng.u32(finest..=coarsest);
        let offset = rng.u64(0..3 * sizes).next_multiple_of(new.alignment);
        let is_free = |other: &Item| other.fixed.is_none_or(|at| !clash(&new, offset, other, at));
        if rng.u8(0..10) < fixed_in_ten && items.iter().all(is_free) {
            new.fixed = Some(offset);
        } else if let Some(&twin) = items.last().filter(|_| rng.u8(0..8) == 0) {
            new = Item { fixed: None, ..twin };
        }
        items.push(new);
    }
    items
}

/// `count` seeds if `FULL_TESTS` is set, as it is in CI, and otherwise a tenth of them.
fn seeds(count: u64) -> std::ops::Range<u64> {
    0..if std::env::var_os("FULL_TESTS").is_some() { count } else { count / 10 }
}

fn small_problems() -> impl Iterator<Item = (Vec<Item>, u64)> {
    seeds(1600).map(|seed| {
        let items = random_problem(&mut Rng::with_seed(seed), 1 + seed as usize % 8);
        let height = brute_force(&items);
        (items, height)
    })
}

/// A square cut into pieces, so that a plan without any gap exists.
fn cut_square(rng: &mut Rng, pieces: usize) -> Vec<Item> {
    let mut items = vec![item(0, SIDE, SIDE)];
    while items.len() < pieces {
        let index = rng.usize(..items.len());
        let Item { lower, upper, size, .. } = items[index];
        if rng.bool() && upper - lower > 1 {
            let cut = rng.u64(lower + 1..upper);
            items[index].upper = cut;
            items.push(item(cut, upper, size));
        } else if size > 1 {
            let cut = rng.u64(1..size);
            items[index].size = cut;
            items.push(item(lower, upper, size - cut));
        }
    }
    rng.shuffle(&mut items);
    items
}

/// Short items thrown at a low strip until it is nearly full, and the strip's height.
fn tight_problem(rng: &mut Rng) -> (Vec<Item>, u64) {
    let (height, coarsest, fixed_in_ten) = (rng.u64(8..16), rng.u32(0..3), rng.u8(0..2));
    let mut placed: Vec<(Item, u64)> = Vec::new();
    for _ in 0..400 {
        let lower = rng.u64(0..20);
        let mut new = item(lower, lower + rng.u64(2..6), rng.u64(1..6));
        new.alignment = 1 << rng.u32(0..=coarsest);
        let offset = rng.u64(0..=height - new.size) / new.alignment * new.alignment;
        new.fixed = (rng.u8(0..10) < fixed_in_ten).then_some(offset);
        if !placed.iter().any(|(other, at)| clash(&new, offset, other, *at)) {
            placed.push((new, offset));
        }
    }
    (placed.into_iter().map(|(item, _)| item).collect(), height)
}

/// Far too many overlapping odd blocks for any plan to be proven lowest.
fn hard_problem() -> Vec<Item> {
    let mut rng = Rng::with_seed(1);
    let mut next = || {
        let lower = rng.u64(0..500);
        Item {
            alignment: 1 << rng.u32(0..8),
            ..item(lower, lower + rng.u64(1..100), rng.u64(1..1000))
        }
    };
    (0..1000).map(|_| next()).collect()
}

#[test]
fn small_problems_get_the_lowest_plan_and_a_proof() {
    for (items, height) in small_problems() {
        let solution = lowest(&items);
        assert_eq!((solution.height, solution.optimal), (height, true), "{items:?}");
    }
}

#[test]
fn a_capacity_is_refused_exactly_when_no_plan_fits() {
    for (items, height) in small_problems() {
        for capacity in [height, height + 3, u64::MAX] {
            let solution = plan(&items, Some(capacity), None).unwrap();
            assert!(!solution.optimal || solution.height == height, "{items:?}");
        }
        if let Some(too_low) = height.checked_sub(1) {
            assert_eq!(plan(&items, Some(too_low), None), Err(Failure::CannotFit), "{items:?}");
        }
    }
}

/// The other methods often reach the lowest plan first, which would hide a search that misses it.
#[test]
fn the_search_alone_finds_a_plan_whenever_there_is_one() {
    let mut ignore = |_| ();
    let mut meter = Meter::new(None, &mut ignore);
    let mut random = Random::default();
    for (items, height) in small_problems() {
        let mut blocks = part::blocks(&items);
        for part in part::split(&mut blocks) {
            assert!(lower_bound(part) <= height, "{items:?}");
            let mut search = Search::new(part);
            let offsets = loop {
                match search.attempt(height, &mut random, &mut meter) {
                    Ok(Outcome::Found(offsets)) => break offsets,
                    Ok(Outcome::GaveUp) => {}
                    _ => panic!("no plan of height {height} for {items:?}"),
                }
            };
            let planned: Vec<Item> = part.blocks.iter().map(|block| items[block.item]).collect();
            assert!(validate(&planned, &offsets) <= height, "{items:?}");
        }
    }
}

/// Long problems, unlike those that brute force can solve, make the search jump over many steps.
#[test]
fn the_search_never_refuses_a_height_that_a_known_plan_has() {
    let mut ignore = |_| ();
    let mut meter = Meter::new(None, &mut ignore);
    let mut random = Random::default();
    for seed in seeds(3000) {
        let (items, height) = tight_problem(&mut Rng::with_seed(seed));
        let mut blocks = part::blocks(&items);
        for part in part::split(&mut blocks) {
            let mut search = Search::new(part);
            for _ in 0..4 {
                let outcome = search.attempt(height, &mut random, &mut meter);
                assert!(!matches!(outcome, Ok(Outcome::Impossible)), "{items:?}");
            }
        }
    }
}

#[test]
fn a_cut_square_is_put_together_without_a_gap() {
    for seed in 0..20 {
        let items = cut_square(&mut Rng::with_seed(seed), 150);
        assert!(plan(&items, Some(SIDE), None).unwrap().optimal);
        assert_eq!(lowest(&items).height, SIDE);
    }
}

#[test]
fn fusion_alone_puts_a_finely_cut_square_together() {
    let mut ignore = |_| ();
    let (mut meter, mut random) = (Meter::new(None, &mut ignore), Random::default());
    for seed in 0..4 {
        let items = cut_square(&mut Rng::with_seed(seed), 800);
        let mut blocks = part::blocks(&items);
        for part in part::split(&mut blocks) {
            let Ok(mut fusion) = Fusion::new(part, &mut random, &mut meter) else { panic!() };
            let mut turns = (0..200).map(|_| fusion.take_turn(SIDE, &mut random, &mut meter));
            let offsets = turns.find_map(|turn| turn.ok()?).expect("a plan");
            let planned: Vec<Item> = part.blocks.iter().map(|block| items[block.item]).collect();
            assert_eq!(validate(&planned, &offsets), SIDE);
        }
    }
}

#[test]
fn fused_plans_keep_alignments_and_fixed_offsets() {
    let mut ignore = |_| ();
    let (mut meter, mut random) = (Meter::new(None, &mut ignore), Random::default());
    let mut found = 0;
    for seed in 0..300 {
        let (items, height) = tight_problem(&mut Rng::with_seed(seed));
        let mut blocks = part::blocks(&items);
        for part in part::split(&mut blocks) {
            let Ok(mut fusion) = Fusion::new(part, &mut random, &mut meter) else { panic!() };
            if let Ok(Some(offsets)) = fusion.take_turn(height + 4, &mut random, &mut meter) {
                let planned: Vec<Item> = part.blocks.iter().map(|b| items[b.item]).collect();
                assert!(validate(&planned, &offsets) <= height + 4);
                found += 1;
            }
        }
    }
    assert!(found > 100, "{found}");
}

#[test]
fn the_gaps_between_fixed_blocks_are_filled() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let mut items = cut_square(&mut rng, 60);
        let offsets = lowest(&items).offsets;
        for (item, offset) in items.iter_mut().zip(offsets) {
            item.fixed = rng.bool().then_some(offset);
        }
        assert_eq!(lowest(&items).height, SIDE);
    }
}

#[test]
fn a_plan_is_valid_wherever_the_deadline_cuts_in() {
    for seed in 0..60 {
        let items = random_problem(&mut Rng::with_seed(seed), 300);
        let deadline = Instant::now() + Duration::from_micros(300 * seed);
        plan(&items, None, Some(deadline)).unwrap();
    }
}

#[test]
fn a_sweep_makes_a_valid_plan() {
    for seed in 0..300 {
        let items = random_problem(&mut Rng::with_seed(seed), 1 + seed as usize);
        let mut blocks = part::blocks(&items);
        for part in part::split(&mut blocks) {
            let planned: Vec<Item> = part.blocks.iter().map(|block| items[block.item]).collect();
            validate(&planned, &sweep::pack(part));
        }
    }
}

#[test]
fn the_first_plan_uses_the_room_under_fixed_blocks() {
    let mut items: Vec<Item> = (0..5000).map(|at| item(at, at + 50, 8)).collect();
    items.extend((0..50).map(|at| Item { fixed: Some(400), ..item(100 * at, 100 * at + 100, 8) }));
    assert_eq!(plan(&items, None, Some(Instant::now())).unwrap().height, 408);
}

#[test]
fn a_passed_deadline_still_gives_the_first_plan() {
    let solution = plan(&hard_problem(), None, Some(Instant::now())).unwrap();
    assert!(!solution.optimal);
}

#[test]
fn running_out_of_time_is_not_a_proof() {
    let (items, now) = (hard_problem(), Some(Instant::now()));
    let best_height = plan(&items, None, now).unwrap().height;
    assert!(plan(&items, Some(best_height), now).is_ok());
    assert_eq!(plan(&items, Some(best_height - 1), now), Err(Failure::OutOfTime { best_height }));
    assert_eq!(plan(&items, Some(1000), now), Err(Failure::CannotFit));
}

#[test]
fn the_same_items_give_the_same_plan_whatever_the_deadline() {
    let items = cut_square(&mut Rng::with_seed(3), 150);
    let tomorrow = Instant::now() + Duration::from_secs(24 * 3600);
    assert_eq!(plan(&items, None, Some(tomorrow)), Ok(lowest(&items)));
}

#[test]
fn progress_never_rises_and_ends_at_the_height() {
    for seed in 0..10 {
        let items = cut_square(&mut Rng::with_seed(seed), 100);
        let mut heights = Vec::new();
        let goal = Goal { capacity: None, deadline: None };
        let solution =
            solve(&items, &Pieces::default(), &goal, &mut |height| heights.push(height)).unwrap();
        assert!(heights.is_sorted_by(|earlier, later| earlier >= later));
        assert_eq!(heights.last(), Some(&solution.height));
    }
}

#[test]
fn empty_items_add_no_height() {
    let empty = Item { fixed: Some(64), ..item(0, 1, 0) };
    for items in [&[][..], &[empty, item(0, 1, 0)]] {
        let solution = plan(items, Some(0), None).unwrap();
        assert_eq!((solution.height, solution.optimal), (0, true));
    }
}

#[test]
fn the_block_with_most_padding_goes_on_top() {
    let items = [300, 257, 500].map(|size| Item { alignment: 256, ..item(0, 1, size) });
    let solution = lowest(&items);
    assert_eq!((solution.height, solution.optimal), (512 + 512 + 257, true));
}

#[test]
fn the_largest_times_and_sizes_do_not_overflow() {
    for (items, height) in small_problems().take(500) {
        let fixed = items.iter().filter_map(|item| item.fixed).max().unwrap_or(0);
        let total = fixed + items.iter().map(|item| item.size + item.alignment).sum::<u64>();
        let shift = total.leading_zeros() - 1;
        let scale = |item: &Item| Item {
            lower: u64::MAX - item.upper,
            upper: u64::MAX - item.lower,
            size: item.size << shift,
            alignment: item.alignment << shift,
            fixed: item.fixed.map(|offset| offset << shift),
        };
        let items: Vec<Item> = items.iter().map(scale).collect();
        assert_eq!(lowest(&items).height, height << shift);
    }
}

/// Too many blocks for quadratic work to finish, and so for the validator too.
#[test]
fn large_regular_problems_are_solved_by_the_first_plan() {
    const COUNT: u64 = 100_000;
    let all_at_once = |_| item(0, 1, 8);
    let one_by_one = |i| item(i, i + 1, 8);
    let nested = |i| item(i, 2 * COUNT - i, 8);
    let staircase = |i| item(i, i + COUNT / 2, 8);
    let shapes: [(&dyn Fn(u64) -> Item, u64); 4] =
        [(&all_at_once, COUNT), (&one_by_one, 1), (&nested, COUNT), (&staircase, COUNT / 2)];
    for (shape, live) in shapes {
        let items: Vec<Item> = (0..COUNT).map(shape).collect();
        let goal = Goal { capacity: None, deadline: Some(Instant::now()) };
        let solution = solve(&items, &Pieces::default(), &goal, &mut |_| ()).unwrap();
        assert_eq!((solution.height, solution.optimal), (8 * live, true));
    }
}

#[test]
fn attempts_grow_by_lubys_sequence() {
    let lengths: Vec<u64> = (0..15).map(luby).collect();
    assert_eq!(lengths, [1, 1, 2, 1, 1, 2, 4, 1, 1, 2, 1, 1, 2, 4, 8]);
}
