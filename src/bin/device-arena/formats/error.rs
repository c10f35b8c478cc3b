//! A reader fails with a message, or with the error of the library that it called.

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
