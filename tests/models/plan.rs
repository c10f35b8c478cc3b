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
    for (asked, a) in trace.blocks().iter().zip(placed) {
        assert_eq!(&asked.clone().with_offset(asked.offset().unwrap_or(bytes(a).0)), a);
        assert!(bytes(a).0.is_multiple_of(a.alignment().map_or(1, Alignment::get).max(least)));
    }
    let allocations = plan.trace().allocations().blocks();
    for (at, block) in placed.iter().enumerate() {
        let whole = &allocations[trace.allocation_of(at)];
        assert!(whole.offset() == block.offset() && whole.size() >= block.size());
        assert!(whole.lower() <= block.lower() && whole.upper() >= block.upper());
        let target = placed.iter().find(|other| block.alias() == Some(other.id()));
        assert!(target.is_none_or(|target| target.offset() == block.offset()));
    }
    let mut pieces = Vec::new();
    for block in allocations {
        let start = bytes(block).0;
        pieces.extend(
            block.pieces().map(|(time, used)| (time, start + used.start..start + used.end)),
        );
    }
    for (at, a) in pieces.iter().enumerate() {
        for b in &pieces[..at] {
            let together = a.0.start.max(b.0.start) < a.0.end.min(b.0.end);
            assert!(!together || a.1.start.max(b.1.start) >= a.1.end.min(b.1.end), "{a:?} {b:?}");
        }
    }
    let ends = placed.iter().filter(|block| block.size() > 0).map(|block| bytes(block).1);
    assert_eq!(plan.height(), ends.max().unwrap_or(0));
    let live_at = |now| {
        pieces.iter().filter(|(time, _)| time.contains(&now)).map(|(_, used)| used.len()).sum()
    };
    let peak = pieces.iter().map(|(time, _)| live_at(time.start)).max();
    assert_eq!(plan.lower_bound(), peak.unwrap_or(0));
}

pub fn check(input: &mut Unstructured) -> Result<()> {
    let least = Alignment::new(1 << input.int_in_range(0..=4)?).unwrap();
    let mut blocks = Vec::new();
    let kinds = if input.arbitrary()? { 15 } else { 19 };
    for id in 0..input.int_in_range(0..=24)? {
        let lower = input.int_in_range(0..=15)?;
        let block = Lifetime::new(
            id.to_string(),
            lower..lower + input.int_in_range(1..=8)?,
            input.int_in_range(0..=100)?,
        );
        blocks.push(match input.int_in_range(0..=kinds)? {
            16 => block.with_alias(input.int_in_range(0..=id)?.to_string()),
            17.. => {
                let end = input.int_in_range(lower..=block.upper())?;
                let top = input.int_in_range(0..=block.size())?;
                let time = input.int_in_range(lower..=end)?..end;
                let block = block.with_gap(time, input.int_in_range(0..=top)?..top);
                if input.ratio(1, 8)? { block.with_offset(64) } else { block }
            }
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
    let arena = match PlannedArena::new(device, &plan) {
        Err(_) if trace.blocks().iter().any(|block| !block.gaps().is_empty()) => return Ok(()),
        arena => arena.unwrap(),
    };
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
