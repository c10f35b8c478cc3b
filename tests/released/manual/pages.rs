//! The Rust in the released manual, as tests. `check` puts this in target/released/examples.

#![cfg(doctest)]

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[doc = include_str!("../docs/finding-leaks.md")]
struct FindingLeaks;

#[doc = include_str!("../docs/gpus.md")]
struct Gpus;

#[doc = include_str!("../docs/gpus/graphs.md")]
struct Graphs;

#[doc = include_str!("../docs/gpus/memory.md")]
struct Memory;

#[doc = include_str!("../docs/gpus/opencl.md")]
struct Opencl;

#[doc = include_str!("../docs/gpus/streams.md")]
struct Streams;

#[doc = include_str!("../docs/kv-cache.md")]
struct KvCache;

#[doc = include_str!("../docs/limits.md")]
struct Limits;

#[doc = include_str!("../docs/onnxruntime.md")]
struct Onnxruntime;

#[doc = include_str!("../docs/planning.md")]
struct Planning;

#[doc = include_str!("../docs/safety.md")]
struct Safety;

#[doc = include_str!("../docs/wrapping.md")]
struct Wrapping;
