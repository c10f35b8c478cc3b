//! The version, for the preprocessor and at run time.

pub const DA_VERSION_MAJOR: u32 = 0;
pub const DA_VERSION_MINOR: u32 = 4;
pub const DA_VERSION_PATCH: u32 = 0;

/// This header's version as one number that only grows: 1.2.3 is 1002003.
pub const DA_VERSION: u32 = (DA_VERSION_MAJOR * 1000 + DA_VERSION_MINOR) * 1000 + DA_VERSION_PATCH;

/// The DA_VERSION of the library that is loaded.
#[unsafe(no_mangle)]
pub extern "C" fn da_version() -> u32 {
    DA_VERSION
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_header_has_the_crates_version() {
        let header = format!("{DA_VERSION_MAJOR}.{DA_VERSION_MINOR}.{DA_VERSION_PATCH}");
        let manifest = include_str!("../../../Cargo.toml");
        let version = manifest.lines().find(|line| line.starts_with("version = "));
        assert_eq!(version, Some(&*format!("version = {header:?}")));
    }
}
