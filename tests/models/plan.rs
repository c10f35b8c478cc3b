//! Plans against an obvious validator, and serving against requests that stray.

use std::time::Duration;

use arbitrary::{Result, Unstructured};
use device_arena::{
    Alignment, CpuDevice, ErrorKind, Lifetime, Plan, PlannedArena, PlannedBlock, Planner, Trace,
};

/// Compares every pair of blocks.
pub fn validate(trace: &Trace, plan: &Plan, least: usize) {
    let placed = plan.trace().blocks();
    assert_eq!(placed.len(), trace.blocks().len());
    let bytes =
        |block: &Lifetime| (block.offset().unwrap(), block.offset().unwrap() + block.size());
    for (at, (asked, a)) in trace.blocks().iter().zip(placed).enumerate() {
        assert_eq!(&asked.clone().with_offset(asked.offset().unwrap_or(bytes(a).0)), a);
        assert!(bytes(a).0.is_multiple_of(a.alignment().map_or(1, Alignment::get).max(least)));
        for b in &placed[..at] {
            let together = a.lower().max(b.lower()) < a.upper().min(b.upper());
            assert!(
                !together || bytes(a).0.max(bytes(b).0) >= bytes(a).1.min(bytes(b).1),
                "{a:?} {b:?}"
            );
        }
    }
    let ends = placed.iter().filter(|block| block.size() > 0).map(|block| bytes(block).1);
    assert_eq!(plan.height(), ends.max().unwrap_or(0));
    let live_at = |time| {
        placed.iter().filter(|b| (b.lower()..b.upper()).contains(&time)).map(Lifetime::size).sum()
    };
    assert_eq!(
        plan.lower_bound(),
        placed.iter().map(|block| live_at(block.lower())).max().unwrap_or(0)
    );
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let least = Alignment::new(1 << input.int_in_range(0..=4)?).unwrap();
    let mut blocks = Vec::new();
    for id in 0..input.int_in_range(0..=24)? {
        let lower = input.int_in_range(0..=15)?;
        let block = Lifetime::new(
            id.to_string(),
            lower..lower + input.int_in_range(1..=8)?,
            input.int_in_range(0..=100)?,
        );
        blocks.push(match input.int_in_range(0..=15)? {
            14 => block.with_alignment(Alignment::new(1 << input.int_in_range(0..=7)?).unwrap()),
            15 => block.with_offset(input.int_in_range(0..=20)? * least.get()),
            _ => block,
        });
    }
    let Ok(trace) = Trace::new(blocks) else { return Ok(()) };
    let planner = Planner::new().alignment(least).timeout(Duration::from_millis(2));
    let plan = planner.plan(&trace).unwrap();
    validate(&trace, &plan, least.get());
    if plan.is_optimal() && plan.height() > 0 {
        assert!(planner.capacity(plan.height() - 1).plan(&trace).is_err());
    }
    assert!(
        !planner
            .capacity(plan.height())
            .plan(&trace)
            .is_err_and(|error| error.kind() == ErrorKind::CannotFit)
    );

    let device = CpuDevice::builder().capacity(1 << 20).alignment(least).build().unwrap();
    let arena = PlannedArena::new(device, &plan).unwrap();
    let mut live: Vec<PlannedBlock<'_>> = Vec::new();
    for _ in 0..60 {
        if !live.is_empty() && input.ratio(2, 5)? {
            live.swap_remove(input.choose_index(live.len())?);
        }
        match arena.alloc(input.int_in_range(0..=60)?) {
            Ok(mut new) => {
                let apart = |old: &PlannedBlock<'_>| {
                    old.offset().max(new.offset())
                        >= (old.offset() + old.len()).min(new.offset() + new.len())
                };
                assert!(live.iter().all(apart));
                new.zero().unwrap();
                live.push(new);
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::OffPlan),
        }
    }
    Ok(())
}
