//! The fuzz targets' models, on seeded random input.

#[allow(dead_code)]
#[path = "../src/align.rs"]
mod align;
#[allow(dead_code)]
#[path = "../src/error.rs"]
mod error;
mod scale;

mod models {
    pub mod alignment;
    pub mod arena;
    pub mod checkpoint;
    pub mod children;
    pub mod descriptor;
    #[cfg(feature = "cli")]
    pub mod formats;
    pub mod host_devices;
    pub mod kv_cache;
    pub mod plan;
    pub mod pool;
    pub mod sleep;
    pub mod trace;
    pub mod views;
}

use arbitrary::Unstructured;

fn seeded(cases: usize, bytes: usize, check: fn(&mut Unstructured) -> arbitrary::Result<()>) {
    let mut input = vec![0; bytes];
    for seed in 0..scale::scaled(cases) as u64 {
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let outcome = std::panic::catch_unwind(|| check(&mut Unstructured::new(&input)));
        assert!(matches!(outcome, Ok(Ok(()))), "seed {seed}");
    }
}

#[test]
fn alignment_math_agrees_with_128_bit_arithmetic() {
    seeded(200_000, 64, models::alignment::check);
}

#[test]
fn a_descriptor_that_parses_is_consistent() {
    seeded(100_000, 128, models::descriptor::check);
}

#[test]
fn views_reach_the_elements_that_their_indices_name() {
    seeded(5000, 64, models::views::check);
}

#[test]
fn the_hosts_devices_keep_the_contract() {
    seeded(500, 1024, models::host_devices::check);
}

#[test]
fn the_arena_follows_its_model() {
    seeded(1500, 2048, models::arena::check);
}

#[test]
fn the_pool_never_overlaps_and_refuses_only_what_cannot_fit() {
    seeded(500, 3200, models::pool::check);
}

#[test]
fn child_pools_refuse_only_what_their_limits_and_others_reservations_leave_no_room_for() {
    seeded(300, 3000, models::children::check);
}

#[test]
fn the_kv_cache_keeps_every_token_and_says_exactly_what_fits() {
    seeded(400, 2000, models::kv_cache::check);
}

#[test]
fn a_trace_that_is_read_survives_being_written() {
    seeded(30_000, 32, models::trace::check);
}

#[test]
#[cfg(feature = "cli")]
fn damaged_profiles_and_snapshots_are_read_or_refused_alike_when_packed() {
    seeded(5000, 64, models::formats::check);
}

#[test]
fn a_damaged_checkpoint_is_refused_or_can_be_read() {
    seeded(500, 64, models::checkpoint::check);
}

#[test]
fn plans_are_valid_and_never_serve_overlapping_blocks() {
    seeded(500, 512, models::plan::check);
}

#[test]
fn pools_that_sleep_and_wake_at_random_keep_every_byte() {
    seeded(100, 1700, models::sleep::check);
}
