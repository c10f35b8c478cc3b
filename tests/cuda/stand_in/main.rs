//! A stand-in for `libcuda`, with two GPUs, for testing unchanged code on a machine that has none.
//!
//! It is strict where `cuda.h` is. It runs a stream's work only when something waits for it, so a
//! missing wait shows as wrong bytes, and `races` reports it whatever the order. Its GPU addresses
//! mean nothing to the host.
//!
//! `build` makes it a shared library, and `tests/cuda/support` controls it. Cargo sees this folder
//! as a test without cases, which keeps it formatted and linted.

// Each exported function asks of its pointers what `cuda.h` does.
#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

mod capture;
mod contexts;
mod control;
mod driver;
mod foreign;
mod graph;
mod implicit;
mod kernels;
mod memory;
mod races;
mod streams;
mod strided;
mod user_objects;
mod work;
