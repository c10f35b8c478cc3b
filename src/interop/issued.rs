//! Pool blocks for callers that free by address.

pub(super) use crate::pool::Issued;
