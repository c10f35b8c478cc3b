//! What users of release 0.1.0 have: its files, its flags and its JSON keys.
//!
//! That release's command wrote `plan.csv`, `plan-64.csv` and `replay.csv` from `trace.csv`.
//! They never change.

use std::path::PathBuf;

use device_arena::{CpuDevice, Plan, PlannedArena, Trace};

fn file(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/released", name].iter().collect()
}

#[test]
fn released_traces_and_plans_load_whole() {
    let rows = [
        ("input", 0..2, 1000, None),
        ("layer 1, scores", 1..3, 5000, Some(4096)),
        ("say \"é\"", 2..4, 1000, None),
        ("empty", 2..3, 0, None),
        ("=1+1", 3..5, 70_000, None),
        ("Total", 0..5, 300, None),
    ];
    let files = [
        ("trace.csv", [None; 6]),
        ("plan.csv", [5120, 0, 70_144, 0, 0, 71_168].map(Some)),
        ("plan-64.csv", [9152, 4096, 70_336, 0, 320, 0].map(Some)),
        ("replay.csv", [0, 4096, 0, 0, 1536, 1024].map(Some)),
    ];
    for (name, offsets) in files {
        let trace = Trace::load(file(name)).unwrap();
        let blocks = trace.blocks().iter();
        let loaded = blocks.clone().map(|block| {
            let alignment = block.alignment().map(|alignment| alignment.get());
            (block.id(), block.lower()..block.upper(), block.size(), alignment)
        });
        assert_eq!(loaded.collect::<Vec<_>>(), rows, "{name}");
        assert_eq!(blocks.map(|block| block.offset()).collect::<Vec<_>>(), offsets, "{name}");
    }
}

#[test]
fn a_released_plan_is_served() {
    let plan = Plan::load(file("plan.csv")).unwrap();
    let arena = PlannedArena::new(CpuDevice::new().unwrap(), &plan).unwrap();
    assert_eq!((plan.height(), arena.alloc(1000).unwrap().offset()), (71_468, 5120));
}

#[test]
#[cfg(feature = "cli")]
fn released_flags_and_json_keys_work() {
    let runs = [
        (
            "replay --device cpu --limit 1MiB --verify",
            "blocks live_peak high_water held_peak held_after_trim seconds",
        ),
        (
            "plan --capacity 1MiB --alignment 64 --timeout 1.5",
            "blocks lower_bound height optimal seconds",
        ),
    ];
    for (arguments, keys) in runs {
        let folder = tempfile::tempdir().unwrap();
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_device-arena"))
            .args(arguments.split(' '))
            .arg(file("trace.csv"))
            .args(["--output", "out.csv", "--picture", "out.svg", "--json"])
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let figures: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(keys.split(' ').all(|key| figures.get(key).is_some()), "{figures}");
        assert_eq!(figures["blocks"], 6);
        assert_eq!(Trace::load(folder.path().join("out.csv")).unwrap().blocks().len(), 6);
        assert!(folder.path().join("out.svg").exists());
    }
}
