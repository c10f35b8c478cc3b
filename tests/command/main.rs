//! The `device-arena` command, run as a user would.

#![cfg(feature = "cli")]

mod formats;

use std::fmt::Write;
use std::fs;
use std::process::Command;

use device_arena::{Plan, Trace};
use serde_json::Value;

const TRACE: &str = "id,lower,upper,size\na,0,2,1000\nb,1,3,5000\nc,2,4,1000\n";

/// What PyTorch 2.13's profiler exported for Linear(64, 256), ReLU, Linear(256, 8) on four rows.
const EXPORT: &str = include_str!("../data/torch-mlp.json");

struct Folder(tempfile::TempDir);

impl Folder {
    fn with_trace(text: &str) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.0.path().join("in.csv"), text).unwrap();
        folder
    }

    /// The exit status, standard output and standard error.
    fn run(&self, arguments: &str) -> (i32, String, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_device-arena"));
        let output =
            command.args(arguments.split_whitespace()).current_dir(&self.0).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    /// Runs a shell script in which `$0` is the command, and returns its status and standard error.
    #[cfg(unix)]
    fn shell(&self, script: &str) -> (i32, String) {
        let mut shell = Command::new("sh");
        shell.args(["-c", script, env!("CARGO_BIN_EXE_device-arena")]).current_dir(&self.0);
        let output = shell.output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn trace(&self, name: &str) -> Trace {
        Trace::load(self.0.path().join(name)).unwrap()
    }

    fn json(&self, arguments: &str) -> Value {
        let (status, out, err) = self.run(&format!("{arguments} --json"));
        assert_eq!((status, err.as_str()), (0, ""));
        serde_json::from_str(&out).unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn devices_lists_the_cpu() {
    let (status, out, _) = Folder::with_trace("").run("devices");
    assert!(status == 0 && out.starts_with("cpu "), "{out}");
}

#[test]
fn plan_reports_its_figures_and_writes_the_rows_with_offsets() {
    let folder = Folder::with_trace(TRACE);
    let figures = folder.json("plan in.csv --alignment 1 --output out.csv");
    assert_eq!([&figures["blocks"], &figures["lower_bound"], &figures["height"]], [3, 6000, 6000]);
    assert_eq!(figures["optimal"], true);
    let written = folder.read("out.csv");
    assert!(
        written.lines().zip(TRACE.lines()).all(|(out, row)| out.starts_with(&format!("{row},")))
    );
    assert_eq!(Plan::load(folder.0.path().join("out.csv")).unwrap().height(), 6000);
}

#[test]
#[cfg(unix)]
fn every_real_trace_replays_under_a_tight_limit() {
    let traces = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/traces")).unwrap();
    let paths = traces
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|end| end == "csv"));
    let replay = |path| {
        let (trace, folder) =
            (Trace::load(&path).unwrap(), Folder::with_trace(&fs::read_to_string(&path).unwrap()));
        let limit = (trace.live_peak() * 102 / 100 + (2 << 20)) as u64;
        let figures = folder.json(&format!("replay in.csv --limit {limit} --output out.csv"));
        assert!(figures["held_peak"].as_u64().unwrap() <= limit && figures["held_after_trim"] == 0);
        assert!(
            figures["live_peak"] == trace.live_peak() && figures["blocks"] == trace.blocks().len()
        );
        assert_eq!(
            figures["high_water"],
            Plan::load(folder.0.path().join("out.csv")).unwrap().height()
        );
    };
    assert_eq!(paths.map(replay).count(), 12);
}

#[test]
fn a_failed_run_exits_with_1_and_leaves_the_output_as_it_was() {
    let folder = Folder::with_trace(TRACE);
    fs::write(folder.0.path().join("out.csv"), "precious").unwrap();
    for (arguments, cause) in [
        ("plan in.csv --capacity 5KiB", "cannot fit"),
        ("replay in.csv --verify --limit 4096", "limit"),
        ("plan missing.csv", "missing.csv"),
        ("plan out.csv", "no `id` column"),
        ("plan in.csv --picture no/folder.svg", "folder.svg"),
        ("plan in.csv --picture in.csv", "a file of its own"),
        ("replay in.csv --device cpu:7", "cpu:7"),
    ] {
        let (status, out, err) = folder.run(&format!("{arguments} --output out.csv"));
        assert!(status == 1 && out.is_empty() && err.contains(cause), "{arguments}: {err}");
        assert_eq!(
            (folder.read("out.csv").as_str(), fs::read_dir(&folder.0).unwrap().count()),
            ("precious", 2)
        );
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    let folder = Folder::with_trace(TRACE);
    for arguments in [
        "",
        "plan",
        "plan in.csv --alignment 3",
        "plan in.csv --timeout nan",
        "replay in.csv --limit lots",
        "replay in.csv --limit 99999999EiB",
    ] {
        assert_eq!(folder.run(arguments).0, 2, "{arguments}");
    }
}

#[test]
fn ignored_columns_are_named_in_a_warning() {
    let (status, _, err) =
        Folder::with_trace("id,lower,upper,size,hint\na,0,1,1,x\n").run("plan in.csv");
    assert!(status == 0 && err.starts_with("warning") && err.contains("\"hint\""), "{err}");
}

#[test]
fn an_empty_trace_is_planned_replayed_and_drawn() {
    let folder = Folder::with_trace("id,lower,upper,size\n");
    assert_eq!(folder.json("plan in.csv --picture out.svg")["height"], 0);
    assert_eq!(folder.json("replay in.csv --picture out.svg --limit 0")["high_water"], 0);
    roxmltree::Document::parse(&folder.read("out.svg")).unwrap();
}

#[test]
fn ids_in_a_picture_stay_text() {
    let folder = Folder::with_trace("id,lower,upper,size\n</title><script>&x;]]>\u{1},0,2,1000\n");
    folder.json("replay in.csv --verify --limit 1MiB --picture out.svg");
    let svg = folder.read("out.svg");
    let picture = roxmltree::Document::parse(&svg).unwrap();
    let titles: Vec<_> = picture
        .descendants()
        .filter(|node| node.has_tag_name("title"))
        .map(|node| node.text())
        .collect();
    assert_eq!(titles, [Some("</title><script>&x;]]>\\u{1}: 1000 bytes")]);
    assert!(svg.contains("offset (MiB)") && svg.contains("limit 1.0 MiB"));
}

#[test]
fn a_picture_of_50_000_scattered_blocks_with_long_ids_is_under_2_mb() {
    let (mut text, mut random) =
        ("id,lower,upper,size,offset\n".to_owned(), fastrand::Rng::with_seed(1));
    for id in 0..50_000 {
        let lower = random.u32(..100_000);
        writeln!(text, "{id:&>60},{lower},{},256,{}", lower + 1, id * 256).unwrap();
    }
    let folder = Folder::with_trace(&text);
    folder.json("plan in.csv --picture out.svg");
    let svg = folder.read("out.svg");
    assert!(svg.len() < 2_000_000 && svg.contains("smallest in grey"), "{}", svg.len());
}

#[test]
#[cfg(unix)]
fn writing_to_a_redirected_standard_output_keeps_what_the_file_held() {
    let folder = Folder::with_trace(TRACE);
    let script = r#"echo earlier >log && "$0" plan in.csv --output /dev/stdout >>log"#;
    assert_eq!(folder.shell(script).0, 0);
    let log = folder.read("log");
    assert!(log.starts_with("earlier\nid,lower") && log.contains("height"), "{log}");
}

#[test]
fn a_profiler_export_is_planned_and_replayed() {
    let folder = Folder::with_trace(EXPORT);
    assert_eq!(folder.json("replay in.csv --verify --trace-device cpu")["live_peak"], 8192);
    assert_eq!(folder.json("plan in.csv --output out.csv")["height"], 8192);
    let trace = folder.trace("out.csv");
    let rows: Vec<_> = trace.blocks().iter().map(|b| (b.lower()..b.upper(), b.size())).collect();
    assert_eq!(rows, [(0..2, 4096), (1..4, 4096), (3..5, 128)]);
}

#[test]
fn an_export_that_is_ambiguous_or_unusable_says_why() {
    let on_gpu = r#""Bytes": 128, "Device Id": 1, "Device Type": 1"#;
    let mixed = EXPORT.replace(r#""Bytes": 128, "Device Id": -1, "Device Type": 0"#, on_gpu);
    let folder = Folder::with_trace(&mixed);
    assert_eq!(folder.json("plan in.csv --trace-device cuda:1")["height"], 128);
    assert_eq!(folder.json("plan in.csv --trace-device cpu")["blocks"], 2);
    folder.write("plain.json", EXPORT.replace("[memory]", "other"));
    folder.write("cut.json", &EXPORT[..EXPORT.len() / 2]);
    folder.write("other.json", "{}");
    for (arguments, cause) in [
        ("plan in.csv", "cpu, cuda:1; choose one with --trace-device"),
        ("replay in.csv --trace-device cuda:0", "only on cpu, cuda:1"),
        ("plan in.csv --trace-device cpu --output in.csv", "a file of its own"),
        ("plan plain.json", "profile_memory=True"),
        ("plan cut.json", "EOF"),
        ("plan other.json", "traceEvents"),
    ] {
        let (status, _, err) = folder.run(arguments);
        assert!(status == 1 && err.contains(cause), "{arguments}: {err}");
    }
}

#[test]
fn several_recordings_get_one_plan() {
    let folder = Folder::with_trace(TRACE);
    folder.write("other.csv", "id,lower,upper,size\nx,0,4,3000\ny,2,6,100\nz,5,7,10\n");
    assert_eq!(folder.json("plan in.csv other.csv --alignment 1 --output out.csv")["height"], 8000);
    let sizes: Vec<_> = folder.trace("out.csv").blocks().iter().map(|b| b.size()).collect();
    assert_eq!(sizes, [3000, 5000, 1000]);
}

#[test]
fn aliases_and_gaps_are_planned_replayed_and_drawn() {
    let rows = "a,0,2,512,,\nb,1,3,512,a,\nc,0,9,512,,0-3\n";
    let folder = Folder::with_trace(&format!("id,lower,upper,size,alias,gaps\n{rows}"));
    assert_eq!(folder.json("plan in.csv --picture out.svg")["height"], 512);
    assert_eq!(folder.read("out.svg").matches("<rect").count(), 2);
    let (status, out, err) = folder.run("replay in.csv --verify --output out.csv");
    assert!(status == 0 && out.contains("(1024 bytes)") && err.contains("gaps"), "{out}{err}");
    let placed = folder.trace("out.csv");
    assert_eq!(placed.blocks()[0].offset(), placed.blocks()[1].offset());
}

#[test]
#[cfg(unix)]
fn replay_writes_the_same_aligned_offsets_wherever_the_device_starts() {
    let rows = "a,0,2,1000,\nb,1,3,1000,67108864\nc,1,3,0,1073741824\n";
    let folder = Folder::with_trace(&format!("id,lower,upper,size,alignment\n{rows}"));
    let replay = |_| {
        let figures = folder.json("replay in.csv --limit 1MiB --output out.csv");
        let plan = Plan::from_trace(folder.trace("out.csv")).unwrap();
        assert_eq!(figures["high_water"], plan.height());
        plan
    };
    let plans = [(); 6].map(replay);
    assert!(plans.iter().all(|plan| *plan == plans[0]), "{plans:?}");
}

#[test]
fn two_spellings_of_one_new_file_are_not_both_written() {
    let folder = Folder::with_trace(TRACE);
    fs::create_dir(folder.0.path().join("d")).unwrap();
    let (status, _, err) = folder.run("plan in.csv --output a.csv --picture d/../a.csv");
    assert!(status == 1 && err.contains("a file of its own"), "{err}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_run_that_cannot_print_its_figures_replaces_nothing() {
    let folder = Folder::with_trace(TRACE);
    folder.write("out.csv", "precious");
    let (status, err) = folder.shell(r#""$0" plan in.csv --output out.csv >/dev/full"#);
    assert!(status == 1 && err.contains("standard output"), "{err}");
    assert_eq!(
        (&*folder.read("out.csv"), fs::read_dir(&folder.0).unwrap().count()),
        ("precious", 2)
    );
}

#[test]
#[cfg(unix)]
fn readers_that_have_left_change_no_exit_status() {
    let folder = Folder::with_trace("id,lower,upper,size,hint\na,0,1,1,x\n");
    let closed = || std::io::pipe().unwrap().1;
    for (arguments, status) in [("plan in.csv --output /dev/stdout", 0), ("plan missing.csv", 1)] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_device-arena"));
        command.args(arguments.split(' ')).current_dir(&folder.0).stdout(closed()).stderr(closed());
        assert_eq!(command.status().unwrap().code(), Some(status), "{arguments}");
    }
}

#[test]
#[cfg(unix)]
fn a_signal_leaves_no_draft_behind() {
    // Nobody reads the picture's pipe, so the command waits with the draft of its CSV written.
    let script = r#"mkfifo pipe; "$0" plan in.csv --output out.csv --picture pipe &
        until ls -A | grep -q tmp; do kill -0 $! || exit 9; sleep 0.01; done; kill -INT $!; wait $!"#;
    let folder = Folder::with_trace(TRACE);
    assert_eq!((folder.shell(script).0, fs::read_dir(&folder.0).unwrap().count()), (130, 2));
}

#[test]
#[cfg(target_os = "linux")]
#[cfg_attr(
    asan,
    ignore = "needs a build without the sanitizer, which takes terabytes of addresses"
)]
fn too_many_blocks_are_refused_in_little_memory() {
    let folder =
        Folder::with_trace(&format!("{TRACE}{}", "a,0,1,1\n".repeat(Trace::MAX_BLOCKS - 2)));
    let (status, err) = folder.shell(r#"ulimit -v 100000; "$0" plan in.csv"#);
    assert!(status == 1 && err.contains("at most 4000000 blocks"), "{err}");
}
