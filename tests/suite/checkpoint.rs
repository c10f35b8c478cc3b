//! Weights by name.

use std::path::Path;

use device_arena::ErrorKind::{InvalidInput, Io, OutOfMemory, Overflow};
use device_arena::{Checkpoint, Result};
use serde_json::json;

use crate::{MIB, cpu_pool, refused};

fn file(header: &str, data: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header.as_bytes(), data].concat()
}

/// A file of `u8` tensors of one element each.
fn bytes(tensors: &[(&str, u8)]) -> Vec<u8> {
    let entry = |(at, &(name, _)): (usize, &(&str, u8))| {
        (name.into(), json!({"dtype": "U8", "shape": [1], "data_offsets": [at, at + 1]}))
    };
    let header = serde_json::Value::Object(tensors.iter().enumerate().map(entry).collect());
    file(&header.to_string(), &Vec::from_iter(tensors.iter().map(|tensor| tensor.1)))
}

/// Writes `files` to a folder, and maps the first.
fn map_files(files: &[(&str, &[u8])]) -> Result<Checkpoint> {
    map_in_folder(files[0].0, files)
}

fn map_in_folder(path: &str, files: &[(&str, &[u8])]) -> Result<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let file = folder.path().join(name);
        std::fs::create_dir_all(file.parent().unwrap()).unwrap();
        std::fs::write(file, bytes).unwrap();
    }
    // SAFETY: nothing else has the files, and removing a mapped one leaves its bytes as they are.
    unsafe { Checkpoint::map(folder.path().join(path)) }
}

fn map(bytes: &[u8]) -> Result<Checkpoint> {
    map_files(&[("model.safetensors", bytes)])
}

#[test]
fn every_type_opens_at_every_alignment_and_is_copied_only_if_misaligned() {
    let types = [
        (4, "F4"),
        (6, "F6_E2M3 F6_E3M2"),
        (8, "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ"),
        (16, "I16 U16 F16 BF16"),
        (32, "I32 U32 F32"),
        (64, "C64 F64 I64 U64"),
    ];
    let pool = cpu_pool(MIB);
    for (bits, name) in
        types.iter().flat_map(|&(bits, names)| names.split(' ').map(move |name| (bits, name)))
    {
        let data = Vec::from_iter(0..bits);
        let header = json!({
            "__metadata__": {"format": "pt"},
            "x": {"dtype": name, "shape": [2, 4], "data_offsets": [0, bits]},
            "none": {"dtype": "F64", "shape": [0, 3], "data_offsets": [bits, bits]},
        });
        for padding in 0..8 {
            let checkpoint =
                map(&file(&format!("{:1$}", header.to_string(), 200 + padding), &data)).unwrap();
            let (x, again) = (checkpoint.tensor("x").unwrap(), checkpoint.tensor("x").unwrap());
            let dtype = x.shape().dtype();
            assert_eq!(dtype.to_string(), name.replace('_', "").to_lowercase());
            assert_eq!(x.data() == again.data(), padding % dtype.size() == 0);
            assert_eq!(checkpoint.tensor("none").unwrap().dims(), [0, 3]);
            assert_eq!(checkpoint.load("none", &pool).unwrap().dims(), [0, 3]);

            let loaded = checkpoint.load("x", &pool).unwrap();
            assert_eq!((checkpoint.shape("x").unwrap(), x.dims()), (loaded.shape(), &[2, 4][..]));
            drop((checkpoint, again));
            assert_eq!(x.block().unwrap().as_slice().unwrap(), data);
            assert_eq!(loaded.block().unwrap().as_slice().unwrap(), data);
        }
    }
}

#[test]
fn a_missing_tensor_or_a_full_pool_is_an_error() {
    let (checkpoint, pool) = (map(&bytes(&[("a", 1)])).unwrap(), cpu_pool(MIB));
    refused(checkpoint.tensor("b"), InvalidInput, &["model.safetensors", "no tensor \"b\""]);
    let _all = pool.alloc(MIB).unwrap();
    refused(checkpoint.load("a", &pool), OutOfMemory, &[]);
}

#[test]
fn an_empty_file_is_refused() {
    refused(map(&[]), InvalidInput, &["model.safetensors", "cut short"]);
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let whole = bytes(&[("a", 1), ("b", 2)]);
    for len in 1..whole.len() {
        refused(map(&whole[..len]), InvalidInput, &["model.safetensors", "cut short"]);
    }
}

#[test]
fn a_header_that_contradicts_itself_is_refused_by_tensor() {
    let entry = |name: &str, dtype: &str, dims: &[usize], start: usize, end: usize| {
        format!(r#""{name}":{{"dtype":"{dtype}","shape":{dims:?},"data_offsets":[{start},{end}]}}"#)
    };
    let map = |entries: &[String]| map(&file(&format!("{{{}}}", entries.join(",")), &[0; 8]));
    let first = || entry("a", "F32", &[1], 0, 4);
    let cases = [
        (entry("b", "F32", &[2], 4, 8), "takes 8 bytes"),
        (entry("b", "F32", &[1], 8, 4), "8..4"),
        (entry("b", "F16", &[3], 2, 8), "overlap"),
        (entry("b", "F16", &[1], 6, 8), "gap"),
        (entry("b", "F4", &[7], 4, 8), "whole bytes"),
        (entry("b", "F33", &[1], 4, 8), "F33"),
        (entry("b", "F32", &[1; 33], 4, 8), "rank 33"),
        (entry("b", "U8", &[4], usize::MAX - 4, usize::MAX), "cut short"),
    ];
    for (second, cause) in cases {
        let text = map(&[first(), second]).unwrap_err().to_string();
        assert!(text.contains(cause) && (text.contains("\"b\"") || text.contains("`b`")), "{text}");
    }
    refused(map(&[entry("b", "U8", &[1 << 32, 1 << 32], 0, 8)]), Overflow, &["\"b\""]);
    refused(map(&[first(), first()]), InvalidInput, &["\"a\" is listed twice"]);
    refused(map(&[first()]), InvalidInput, &["4 bytes after its last tensor"]);
}

#[test]
fn what_is_no_checkpoint_is_named_for_what_it_is() {
    refused(map(&[0xff; 64]), InvalidInput, &["not a safetensors file", "100000000"]);
    refused(map(b"version https://git-lfs.github.com/spec/v1\n"), InvalidInput, &["git lfs pull"]);
    refused(map(b"GGUF\x03\0\0\0"), InvalidInput, &["a GGUF file"]);
    refused(map(b"PK\x03\x04\0\0\x08\x08"), InvalidInput, &["torch.save"]);
    refused(map_shards("version https://git-lfs.github.com/spec/v1\n"), InvalidInput, &["LFS"]);
    refused(map(&file("[1]", &[])), InvalidInput, &["header is malformed"]);
    // SAFETY: these are not files.
    unsafe {
        refused(Checkpoint::map("no-such-file"), Io, &["no-such-file"]);
        refused(Checkpoint::map(env!("CARGO_MANIFEST_DIR")), Io, &["folder"]);
    }
}

#[test]
fn damage_to_any_byte_gives_an_error_or_tensors_that_can_be_read() {
    let (whole, mut random) = (bytes(&[("a", 1), ("b", 2)]), fastrand::Rng::with_seed(1));
    let mut opened = 0;
    for at in (0..whole.len()).cycle().take(1000) {
        let mut damaged = whole.clone();
        damaged[at] = *random.choice(b"\x00\xff01289-e,:\"[]{} ").unwrap();
        let Ok(checkpoint) = map(&damaged) else { continue };
        let read = |name| checkpoint.tensor(name).unwrap().typed::<u8>().unwrap().to_vec().unwrap();
        let mut elements = Vec::from_iter(checkpoint.names().flat_map(read));
        let data = &mut damaged[whole.len() - 2..];
        elements.sort();
        data.sort();
        assert_eq!(elements, data);
        opened += 1;
    }
    assert!(opened > 10);
}

fn map_shards(index: &str) -> Result<Checkpoint> {
    map_files(&[
        ("model.safetensors.index.json", index.as_bytes()),
        ("1.safetensors", &bytes(&[("a", 1), ("both", 2)])),
        ("2.safetensors", &bytes(&[("both", 3), ("unlisted", 4)])),
    ])
}

#[test]
fn shards_open_through_their_index() {
    let index =
        r#"{"metadata": {}, "weight_map": {"a": "1.safetensors", "both": "2.safetensors"}}"#;
    for index in [index, &format!("\u{feff}{index}\r\n")] {
        let checkpoint = map_shards(index).unwrap();
        let read =
            |name| (name, checkpoint.tensor(name).unwrap().block().unwrap().as_slice().unwrap()[0]);
        assert_eq!(
            Vec::from_iter(checkpoint.names().map(read)),
            [("a", 1), ("both", 3), ("unlisted", 4)]
        );
    }
}

#[test]
fn an_index_that_contradicts_its_shards_is_refused() {
    let cases = [
        (r#""a": "3.safetensors""#, Io, "3.safetensors"),
        (r#""a": "2.safetensors""#, InvalidInput, "has no tensor \"a\""),
        (r#""a": "1.safetensors", "unlisted": "2.safetensors""#, InvalidInput, "two shards"),
        (r#""a": "1.safetensors", "a": "2.safetensors""#, InvalidInput, "twice"),
        (r#""a": "../1.safetensors""#, InvalidInput, "outside"),
        (r#""a": "/1.safetensors""#, InvalidInput, "outside"),
    ];
    for (entries, kind, cause) in cases {
        refused(map_shards(&format!(r#"{{"weight_map": {{{entries}}}}}"#)), kind, &[cause]);
    }
    refused(map_shards(r#"{"vocab_size": 3}"#), InvalidInput, &["index.json", "weight_map"]);
}

#[test]
fn a_shard_that_is_spelled_in_many_ways_is_mapped_once() {
    let names = Vec::from_iter((0..200).map(|at| at.to_string()));
    let shard = bytes(&Vec::from_iter(names.iter().map(|name| (&**name, 7))));
    let entry = |(at, name)| format!(r#""{name}": "{}1.safetensors""#, "./".repeat(at));
    let entries = Vec::from_iter(names.iter().enumerate().map(entry)).join(",");
    let index = format!(r#"{{"weight_map": {{{entries}}}}}"#);
    let checkpoint = map_files(&[("i.json", index.as_bytes()), ("1.safetensors", &shard)]).unwrap();
    let address = |name| checkpoint.tensor(name).unwrap().data().address().unwrap();
    assert_eq!(address("199") - address("0"), 199);
}

#[test]
fn a_models_folder_opens_the_weights_that_it_has() {
    let (wanted, other) = (&bytes(&[("a", 1)])[..], &bytes(&[("b", 2)])[..]);
    let index = &br#"{"weight_map": {"a": "model-00001-of-00001.safetensors"}}"#[..];
    let shard = ("model-00001-of-00001.safetensors", wanted);
    for files in [
        &[("model.safetensors", wanted), ("model.fp16.safetensors", other), ("config.json", b"{}")]
            [..],
        &[("model.safetensors.index.json", index), shard, ("consolidated.safetensors", other)],
        &[("model.fp16.safetensors.index.json", index), shard],
        &[("adapter_model.safetensors", wanted), ("._adapter_model.safetensors", b"")],
        &[
            ("refs/main", b"b2\n"),
            ("snapshots/a1/model.safetensors", other),
            ("snapshots/b2/model.safetensors", wanted),
        ],
    ] {
        assert_eq!(
            Vec::from_iter(map_in_folder("", files).unwrap().names()),
            ["a"],
            "{}",
            files[0].0
        );
    }
    for (files, words) in [
        (&[shard][..], "not its index"),
        (&[("a.safetensors", wanted), ("b.safetensors", other)], "\"a.safetensors\", \"b."),
        (&[("model-Q4_K_M.gguf", b"GGUF")], "only GGUF"),
        (&[("pytorch_model.bin", b"")], "convert \"pytorch_model.bin\""),
    ] {
        refused(map_in_folder("", files), Io, &[words]);
    }
    let pointer = ("model.safetensors", &b"version https://git-lfs.github.com/spec/v1\n"[..]);
    refused(map_in_folder("", &[pointer]), InvalidInput, &["model.safetensors", "git lfs pull"]);
}

/// GPT-2's header is not padded, so none of its tensors is aligned.
#[test]
#[ignore = "needs GPT2_SAFETENSORS, the path of openai-community/gpt2's model.safetensors"]
fn every_tensor_of_a_real_file_is_what_its_own_library_reads() {
    let path = std::env::var("GPT2_SAFETENSORS").unwrap();
    let path = Path::new(&path);
    // SAFETY: nothing changes the file.
    let (checkpoint, file) =
        unsafe { (Checkpoint::map(path).unwrap(), device_arena::Weights::map(path).unwrap()) };
    let reference =
        safetensors::SafeTensors::deserialize(file.block().into_slice().unwrap()).unwrap();
    assert_eq!((checkpoint.names().len(), reference.len()), (160, 160));
    let pool = cpu_pool(256 * MIB);
    for (name, expected) in reference.iter() {
        let tensor = checkpoint.tensor(name).unwrap().typed::<f32>().unwrap();
        let loaded = checkpoint.load(name, &pool).unwrap();
        assert_eq!(tensor.dims(), expected.shape());
        assert!(bytemuck::cast_slice::<_, u8>(tensor.as_slice().unwrap()) == expected.data());
        assert!(loaded.block().unwrap().as_slice().unwrap() == expected.data());
    }
}
