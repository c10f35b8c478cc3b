//! The C interface. cbindgen turns this folder, comments included, into `include/device_arena.h`.
//!
//! Every function has the same contract, which the head of that header states: a pointer is null
//! or valid for what it points to.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arena;
mod blocks;
mod boundary;
mod captures;
mod children;
mod device;
mod dtypes;
mod gpus;
mod kv_batches;
mod kv_cache;
mod kv_prompts;
mod onnxruntime;
mod plan;
mod pool;
mod resizable;
mod sequences;
mod shapes;
mod status;
mod streams;
mod text;
mod version;
mod watch;
