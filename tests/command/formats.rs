//! The files that people have: packed ones, PyTorch's exports and snapshots, and broken ones.

use std::io::Write;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::Value;

use crate::{EXPORT, Folder, TRACE};

/// What PyTorch 2.16 wrote for `record_snapshot.py FILE --late --short-paths`.
const SNAPSHOT: &[u8] = include_bytes!("../data/torch-snapshot.pickle");

fn packed(bytes: &[u8]) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

/// `start`, `times` copies of `middle`, and `end`, as `cat` would join their packed files.
fn packed_with_repeats(start: &str, middle: &str, times: usize, end: &str) -> Vec<u8> {
    let [start, middle, end] = [start, middle, end].map(|text| packed(text.as_bytes()));
    [start, middle.repeat(times), end].concat()
}

fn with_file(bytes: impl AsRef<[u8]>) -> Folder {
    let folder = Folder::with_trace("");
    folder.write("in", bytes);
    folder
}

fn plan_of(bytes: impl AsRef<[u8]>) -> String {
    let folder = with_file(bytes);
    folder.json("plan in --output out.csv");
    folder.read("out.csv")
}

#[track_caller]
fn refused(bytes: impl AsRef<[u8]>, words: &[&str]) {
    let (status, _, err) = with_file(bytes).run("plan in");
    assert!(status == 1 && words.iter().all(|word| err.contains(word)), "{err}");
    assert!(err.len() < 2000 && err.starts_with("error: in: "), "{err}");
}

#[test]
fn a_packed_file_gives_the_same_plan() {
    for file in [TRACE.as_bytes(), format!("\u{feff}{EXPORT}").as_bytes(), SNAPSHOT] {
        let (first, second) = file.split_at(30);
        assert_eq!(plan_of(packed(file)), plan_of(file));
        assert_eq!(plan_of([packed(first), packed(second)].concat()), plan_of(file));
    }
}

#[test]
fn a_packed_file_that_is_cut_or_damaged_is_refused() {
    for file in [TRACE.as_bytes(), EXPORT.as_bytes(), SNAPSHOT] {
        let mut file = packed(file);
        refused(&file[..file.len() / 2], &["gzip file is cut short"]);
        refused(packed(&file), &["twice"]);
        let checksum = file.len() - 8;
        file[checksum] ^= 1;
        refused(file, &["gzip file", "checksum"]);
    }
}

#[test]
fn a_packed_trace_is_not_replaced_by_its_plan() {
    let (status, _, err) = with_file(packed(TRACE.as_bytes())).run("plan in --output in");
    assert!(status == 1 && err.contains("a file of its own"), "{err}");
}

#[test]
fn the_limits_apply_to_what_is_unpacked() {
    let mib = |text: &str| text.repeat((1 << 20) / text.len());
    refused(packed_with_repeats(TRACE, &mib("a,0,1,1\n"), 2000, ""), &["4000000 blocks"]);
    refused(packed_with_repeats(TRACE, &mib("\n"), 2000, ""), &["blank rows"]);
    refused(packed_with_repeats(r#"{"a": ""#, &mib("\\\""), 2000, ""), &["at most 64 MiB"]);
    refused(packed_with_repeats(r#"{"a": "#, &mib("["), 2000, ""), &["nested"]);
}

#[test]
fn an_operators_name_need_not_be_utf_8() {
    let (before, after) = EXPORT.split_once("aten::linear").unwrap();
    let file = [before.as_bytes(), b"\xe9\xff\xc3", after.as_bytes()].concat();
    assert_eq!(plan_of(file), plan_of(EXPORT));
}

#[test]
fn broken_json_gets_its_line_and_the_likely_cause() {
    let line = 1 + EXPORT.lines().position(|line| line.contains("aten::linear")).unwrap();
    for (name, line, cause) in [
        (r#""C:\Users\model.py(3): forward""#, line, "backslash"),
        (r#""say "hello"""#, line, "a quote that PyTorch did not escape"),
        ("\"two\nlines\"", line + 1, "line break"),
        ("", line, "a value there is missing"),
    ] {
        refused(EXPORT.replacen("\"aten::linear\"", name, 1), &[&format!("line {line} "), cause]);
    }
    refused(&EXPORT[..2000], &["line ", "cut short"]);
    refused(EXPORT.repeat(2), &["line ", "two processes"]);
}

#[test]
fn an_export_without_addresses_is_told_that_it_is_too_old() {
    refused(EXPORT.replace("\"Addr\"", "\"Other\""), &["2021", "`Addr`", "newer PyTorch"]);
}

#[test]
fn a_message_stays_short_whatever_the_file_has() {
    let event = |id| {
        format!(
            r#"{{"name":"[memory]","ts":0,"args":{{"Bytes":8,"Addr":1,"Device Type":1,"Device Id":{id}}}}}"#
        )
    };
    let events = Vec::from_iter((0..200_000).map(event)).join(",");
    let export = format!(r#"{{"traceEvents":[{events}]}}"#);
    refused(&export, &["cuda:15 and more; choose one"]);
    assert_eq!(with_file(export).json("plan in --trace-device cuda:199999")["blocks"], 1);
    refused(format!(r#"{{"traceEvents":"{}"}}"#, "x".repeat(1 << 20)), &["a list of events"]);
}

#[test]
#[cfg(target_os = "linux")]
#[cfg_attr(
    asan,
    ignore = "needs a build without the sanitizer, which takes terabytes of addresses"
)]
fn huge_values_and_many_gaps_take_bounded_memory() {
    let run = |file: Vec<u8>, arguments| {
        with_file(file).shell(&format!(r#"ulimit -v 400000; "$0" {arguments}"#))
    };
    let (before, after) = EXPORT.split_once(r#""name": "python""#).unwrap();
    let (before, after) = (format!(r#"{before}"Bytes": ["#), format!("0]{after}"));
    let objects = packed_with_repeats(&before, &r#"{"a":1},"#.repeat(100_000), 60, &after);
    assert_eq!(run(objects, "plan in"), (0, String::new()));

    let gaps = String::from_iter((0..200_000).map(|at| format!("{}-{} ", 2 * at + 1, 2 * at + 2)));
    let (header, row) = ("id,lower,upper,size,gaps\n", format!("a,0,400001,1024,{gaps}\n"));
    let too_many = packed_with_repeats(header, &row, 25, "");
    for command in ["plan in", "replay in"] {
        let (status, err) = run(too_many.clone(), command);
        assert!(status == 1 && err.contains("at most 4000000 gaps"), "{err}");
    }

    // Every piece of this block has a long id, and is live beside every other block.
    let solid = String::from_iter((0..300).map(|at| format!("{at},0,400001,1000,\n")));
    let crowded = format!("{header}{}{}{solid}", "a".repeat(100_000), row.replace(",1024,", ",1,"));
    let arguments = "plan in --timeout 4 --picture out.svg";
    assert_eq!(run(crowded.into(), arguments), (0, String::new()));
}

#[test]
fn a_snapshot_gives_the_figures_that_pytorch_counted() {
    let figures = with_file(SNAPSHOT).json("replay in --verify --trace-device cuda:0");
    assert_eq!(
        [&figures["blocks"], &figures["live_peak"], &figures["pytorch_reserved"]],
        [64, 177_032_196, 289_406_976]
    );
    assert!(figures["held_peak"].as_u64().unwrap() >= 177_032_196);
    assert_eq!(with_file(EXPORT).json("replay in").get("pytorch_reserved"), None);
}

#[test]
fn a_pickle_that_is_no_snapshot_is_refused_and_not_run() {
    // Python's pickles of a call of `os.mkdir("ran")`, of `{"a": 1}`, and of `[]`.
    let folder = with_file(b"\x80\x02cos\nmkdir\nX\x03\0\0\0ran\x85R.");
    let (status, _, err) = folder.run("plan in");
    assert!(status == 1 && err.contains("nothing in it was run"), "{err}");
    assert!(!folder.0.path().join("ran").exists());
    refused(b"\x80\x04}\x94\x8c\x01a\x94K\x01s.", &["no `segments`"]);
    refused(b"\x80\x04]\x94.", &["no memory on any device"]);
    refused(&SNAPSHOT[..SNAPSHOT.len() - 1], &["cut short"]);
}

#[test]
fn a_pickle_that_nests_or_shares_without_end_is_refused() {
    let deep = [&b"\x80\x04"[..], &[b']'; 1_000_000], &[b'a'; 999_999], b"."].concat();
    refused(deep, &["an entry of the snapshot has no"]);
    // Each list has the one before it twice.
    let doubling = (0..200).flat_map(|at| [b']', 0x94, b'(', b'h', at, b'h', at, b'e']);
    let shared = [b"\x80\x04]\x94", &Vec::from_iter(doubling)[..], b"."].concat();
    refused(shared, &["an entry of the snapshot has no"]);
}

/// The figures that PyTorch's allocator counted, and a folder with its snapshot.
fn record(options: &[&str], configuration: &str) -> (Value, Folder) {
    let (root, folder) = (env!("CARGO_MANIFEST_DIR"), Folder::with_trace(""));
    let output = Command::new(format!("{root}/tests/cuda/runtime/run"))
        .arg(std::env::var_os("TORCH_CUDA_PYTHON").unwrap())
        .arg(format!("{root}/tests/data/record_snapshot.py"))
        .arg(folder.0.path().join("in"))
        .args(options)
        .env("PYTORCH_CUDA_ALLOC_CONF", configuration)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (serde_json::from_slice(&output.stdout).unwrap(), folder)
}

#[test]
#[ignore = "needs TORCH_CUDA_PYTHON, a Python that has PyTorch's CUDA wheel"]
fn snapshots_that_pytorch_writes_now_give_its_own_figures() {
    for (options, configuration) in [
        (&[][..], "expandable_segments:False"),
        (&["--late", "--second-gpu"], "expandable_segments:True"),
        // The history loses its start, but not the peak.
        (&["--max-entries", "150"], "expandable_segments:False"),
    ] {
        let (counted, folder) = record(options, configuration);
        let figures = folder.json("replay in --trace-device cuda:0");
        for name in ["live_peak", "pytorch_reserved"] {
            assert_eq!(figures[name], counted[name], "{name} with {options:?}");
        }
        let is_whole = !options.contains(&"--max-entries");
        assert_eq!(figures["blocks"] == counted["blocks"], is_whole, "{options:?}");
        if options.contains(&"--second-gpu") {
            assert_eq!(folder.json("replay in --trace-device cuda:1")["live_peak"], 4 * 1234);
        }
    }
    let (counted, folder) = record(&["--max-entries", "0"], "expandable_segments:False");
    let (status, out, err) = folder.run("replay in --json");
    assert!(status == 0 && err.contains("no history"), "{err}");
    assert_eq!(serde_json::from_str::<Value>(&out).unwrap()["live_peak"], counted["live_at_end"]);
}
