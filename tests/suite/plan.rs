use std::time::Duration;

use device_arena::ErrorKind::{CannotFit, InvalidInput, OffPlan, OutOfMemory, TimedOut};
use device_arena::trace::Step;
use device_arena::{
    Alignment, Allocator, CpuDevice, Device, Lifetime, Plan, PlannedArena, Planner, Pool, Trace,
    WrappedDevice,
};

use crate::plan_model::validate;
use crate::{cpu, refused};

fn read(text: &str) -> device_arena::Result<Plan> {
    Plan::from_trace(Trace::read(format!("id,lower,upper,size,offset\n{text}").as_bytes())?)
}

/// `c` reuses the memory of `a`.
fn three_blocks() -> PlannedArena {
    PlannedArena::new(cpu(), &read("a,0,2,256,0\nb,1,4,256,256\nc,2,4,256,0").unwrap()).unwrap()
}

fn random_trace(blocks: usize) -> Trace {
    let mut random = fastrand::Rng::with_seed(1);
    let block = |id: usize| {
        let lower = random.u64(..blocks as u64);
        Lifetime::new(id.to_string(), lower..lower + random.u64(1..60), random.usize(1..100_000))
    };
    Trace::new((0..blocks).map(block)).unwrap()
}

#[test]
fn a_real_trace_is_planned_the_same_way_twice_and_served() {
    let trace = Trace::read(&include_bytes!("../../benches/traces/pass-resnet50.csv")[..]).unwrap();
    let planner = Planner::new().capacity(trace.live_peak() * 101 / 100).timeout(Duration::MAX);
    let plan = planner.plan(&trace).unwrap();
    validate(&trace, &plan, 256);
    assert_eq!(planner.plan(&trace).as_ref(), Ok(&plan));

    let mut arena = PlannedArena::new(cpu(), &plan).unwrap();
    for _request in 0..2 {
        let mut live = std::collections::HashMap::new();
        for step in trace.steps() {
            match step {
                Step::Alloc(at) => {
                    drop(live.insert(at, arena.alloc(trace.blocks()[at].size()).unwrap()))
                }
                Step::Free(at) => assert_eq!(
                    Some(live.remove(&at).unwrap().offset()),
                    plan.trace().blocks()[at].offset()
                ),
            }
        }
        drop(live);
        arena.finish().unwrap();
    }
}

#[test]
fn cannot_fit_and_not_found_in_time_are_different_answers() {
    let trace = random_trace(2000);
    let planner = Planner::new().alignment(Alignment::new(1).unwrap()).timeout(Duration::ZERO);
    validate(&trace, &planner.plan(&trace).unwrap(), 1);
    refused(planner.capacity(trace.live_peak() - 1).plan(&trace), CannotFit, &["cannot fit"]);
    refused(planner.capacity(trace.live_peak()).plan(&trace), TimedOut, &["not found in time"]);
}

#[test]
fn padding_can_put_the_proven_optimum_above_the_lower_bound() {
    let trace = Trace::new(["a", "b"].map(|id| Lifetime::new(id, 0..1, 100))).unwrap();
    let plan = Planner::new().plan(&trace).unwrap();
    assert_eq!((plan.lower_bound(), plan.height(), plan.is_optimal()), (200, 356, true));
}

#[test]
fn a_plan_from_a_file_is_validated_first() {
    refused(read("a,0,2,256,0\nb,1,3,256,128"), InvalidInput, &["line 3", "clashes"]);
    refused(read("a,0,2,256,0\nb,1,3,256,"), InvalidInput, &["line 3", "no offset"]);
    let unaligned = read("a,0,2,8,0\nb,1,3,8,8").unwrap();
    refused(PlannedArena::new(cpu(), &unaligned), InvalidInput, &["line 3", "alignment"]);
    refused(Planner::new().plan(unaligned.trace()), InvalidInput, &["line 3", "alignment"]);
}

#[test]
fn a_plan_larger_than_the_device_is_refused_with_both_sizes() {
    let device = WrappedDevice::from_vec(vec![0; 1000]);
    let size = device.size().to_string();
    refused(
        PlannedArena::new(device, &read("a,0,1,5000,0").unwrap()),
        OutOfMemory,
        &["5000", &size],
    );
}

#[test]
fn a_larger_block_an_extra_one_and_one_kept_too_long_are_refused() {
    let arena = three_blocks();
    refused(arena.alloc(257), OffPlan, &["\"a\"", "256 bytes", "257 bytes"]);
    let (a, _b) = (arena.alloc(1).unwrap(), arena.alloc(256).unwrap());
    refused(arena.alloc(256), OffPlan, &["\"c\" needs the memory of block \"a\""]);
    std::thread::scope(|threads| drop(threads.spawn(move || drop(a))));
    assert_eq!(arena.alloc(256).unwrap().offset(), 0);
    refused(arena.alloc(1), OffPlan, &["3 blocks"]);
}

#[test]
fn a_forgotten_block_or_an_early_end_is_reported_and_the_next_request_works() {
    let mut arena = three_blocks();
    std::mem::forget(arena.alloc(256).unwrap());
    arena.alloc(256).unwrap();
    refused(arena.alloc(256), OffPlan, &["not been released"]);
    refused(arena.finish(), OffPlan, &["\"a\" was never released"]);
    arena.alloc(256).unwrap();
    refused(arena.finish(), OffPlan, &["after 1 of its 3"]);
    arena.alloc(256).unwrap();
    arena.reset().unwrap();
    (0..3).for_each(|_| drop(arena.alloc(256).unwrap()));
    arena.finish().unwrap();
}

/// Stored plans must open in every later release: this text is never edited.
#[test]
fn a_plan_stored_by_0_1_0_opens_whole() {
    let stored = "id,lower,upper,size,alignment,offset\n0 kv,0,5,1000,4096,0\n'=x,1,3,10,,1024\n";
    let plan = Plan::from_trace(Trace::read(stored.as_bytes()).unwrap()).unwrap();
    assert_eq!(plan.alignment().get(), 4096);
    let kv = Lifetime::new("0 kv", 0..5, 1000).with_alignment(Alignment::new(4096).unwrap());
    assert_eq!(
        plan.trace().blocks(),
        [kv.with_offset(0), Lifetime::new("=x", 1..3, 10).with_offset(1024)]
    );
}

fn saved_and_loaded(plan: &Plan) -> Plan {
    let mut text = Vec::new();
    plan.trace().write(&mut text).unwrap();
    Plan::from_trace(Trace::read(&text[..]).unwrap()).unwrap()
}

#[test]
fn a_saved_plan_keeps_its_alignment_and_the_advice_for_serving_it_works() {
    let trace = Trace::new(["a", "b"].map(|id| Lifetime::new(id, 0..1, 60))).unwrap();
    let at = |bytes| {
        let plan = Planner::new().alignment(Alignment::new(bytes).unwrap()).plan(&trace).unwrap();
        saved_and_loaded(&plan)
    };
    assert_eq!([1, 64, 4096].map(|bytes| at(bytes).alignment().get()), [1, 64, 4096]);
    // The second is a plan whose file does not say what it was made for.
    for plan in [at(64), read("a,0,1,60,0\nb,0,1,60,64").unwrap()] {
        let advice = ["Alignment::new(64)", "again at alignment 256"];
        refused(PlannedArena::new(cpu(), &plan), InvalidInput, &advice);
        let device = CpuDevice::builder().alignment(Alignment::new(64).unwrap()).build().unwrap();
        PlannedArena::new(device, &plan).unwrap().alloc(60).unwrap();
    }
    PlannedArena::new(cpu(), &at(256)).unwrap();
}

#[test]
fn a_tensor_that_cannot_be_made_does_not_use_up_its_block() {
    let device = CpuDevice::builder().alignment(Alignment::new(1).unwrap()).build().unwrap();
    let mut arena = PlannedArena::new(device, &read("a,0,1,8,1").unwrap()).unwrap();
    refused(arena.empty::<f32>(&[2]), InvalidInput, &["not aligned"]);
    refused(arena.zeros::<f32>(&[2]), InvalidInput, &["not aligned"]);
    assert_eq!(arena.zeros::<u8>(&[8]).unwrap().offset(), 1);
    arena.finish().unwrap();
}

#[test]
fn zeroed_padding_stops_at_the_end_of_wrapped_memory() {
    let mut buffer = vec![7u8; 2048];
    let start = buffer.as_ptr().align_offset(256);
    let device = WrappedDevice::from_slice(&mut buffer[start..][..1000]);
    let arena = PlannedArena::new(device, &read("a,0,1,999,0").unwrap()).unwrap();
    arena.zeros::<u8>(&[999]).unwrap();
    drop(arena);
    assert!(buffer[start..][..1000] == [0; 1000] && buffer[start + 1000] == 7);
}

/// Its shape decides how large its blocks are, how many there are, and when they are freed.
fn request(memory: &impl Allocator, batch: usize, tokens: usize) -> device_arena::Result<()> {
    let mut input = Some(memory.alloc(batch * 4096)?);
    let _scores = memory.alloc(tokens * tokens * 256)?;
    input.take_if(|_| batch > 1);
    (0..tokens).try_for_each(|token| memory.alloc(batch * 1024 + token).map(drop))
}

#[test]
fn one_plan_serves_several_recordings_and_every_smaller_request() {
    let recordings = [(8, 2), (1, 9)].map(|(batch, tokens)| {
        let pool = Pool::new(cpu()).unwrap();
        pool.start_recording();
        request(&pool, batch, tokens).unwrap();
        pool.finish_recording().unwrap()
    });
    let plan = Planner::new().plan(&Trace::covering(&recordings).unwrap()).unwrap();
    let mut arena = PlannedArena::new(cpu(), &saved_and_loaded(&plan)).unwrap();
    for (batch, tokens) in [(8, 2), (1, 9), (5, 2), (1, 4)] {
        request(&arena, batch, tokens).unwrap();
        arena.finish().unwrap();
    }
    refused(request(&arena, 9, 2), OffPlan, &["is planned at"]);
    refused(arena.finish(), OffPlan, &["after 0 of its 4"]);
    refused(Trace::covering([plan.trace()]), InvalidInput, &["recording 1", "fixed offset"]);
}

#[test]
fn aliases_share_an_offset_and_are_served_as_one_block() {
    let trace = Trace::new([
        Lifetime::new("conv", 0..2, 1024),
        Lifetime::new("relu", 1..4, 1024).with_alias("conv"),
        Lifetime::new("view", 3..6, 256).with_alias("relu"),
        Lifetime::new("out", 5..7, 512),
    ]);
    let plan = saved_and_loaded(&Planner::new().plan(&trace.unwrap()).unwrap());
    let offsets: Vec<_> = plan.trace().blocks().iter().map(|b| b.offset().unwrap()).collect();
    assert_eq!((&offsets[1..3], plan.height()), (&[offsets[0]; 2][..], 1536));

    let mut arena = PlannedArena::new(cpu(), &plan).unwrap();
    let served = [1024, 512].map(|len| arena.alloc(len).unwrap()).map(|block| block.offset());
    assert_eq!(served, [offsets[0], offsets[3]]);
    arena.finish().unwrap();
}

#[test]
fn gaps_are_used_and_prove_nothing_false() {
    // The steps interlock only if `b` starts halfway up `a`.
    let trace = Trace::new([
        Lifetime::new("a", 0..4, 512).with_gap(2..4, 0..256),
        Lifetime::new("b", 0..4, 512).with_gap(0..2, 256..512),
        Lifetime::new("c", 3..9, 256).with_gap(3..7, 0..0),
        Lifetime::new("d", 5..7, 768),
    ])
    .unwrap();
    let plan = Planner::new().capacity(768).timeout(Duration::MAX).plan(&trace).unwrap();
    validate(&trace, &plan, 256);
    assert!(
        plan.is_optimal()
            && saved_and_loaded(&plan) == Plan::from_trace(plan.trace().clone()).unwrap()
    );
    refused(Planner::new().capacity(767).plan(&trace), CannotFit, &["cannot fit"]);
    refused(PlannedArena::new(cpu(), &plan), InvalidInput, &["gaps"]);
}
