//! How much work the longest tests do.

/// `count` if `FULL_TESTS` is set, as it is in CI, and otherwise a tenth of it.
pub fn scaled(count: usize) -> usize {
    if std::env::var_os("FULL_TESTS").is_some() { count } else { count / 10 }
}
