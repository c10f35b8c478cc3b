//! The C interface. cbindgen turns this folder, comments included, into `include/device_arena.h`.
//!
//! Every function has the same contract, which the head of that header states: a pointer is null
//! or valid for what it points to.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arena;
mod boundary;
mod device;
mod dtypes;
mod plan;
mod pool;
mod shapes;
mod status;
mod streams;
