//! How much memory the process may really use.

#![forbid(unsafe_code)]

use std::fs::read_to_string;
use std::path::Path;

use super::system;

/// The machine's memory, or the least limit of the process's cgroups if that is less.
pub(super) fn usable_memory() -> usize {
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    system::machine_memory().min(cgroup_limit(&groups, Path::new("/sys/fs/cgroup")))
}

/// `groups` has a line `number:controllers:path` for each hierarchy. Version 2 names no controller.
/// A group is bound by those above it too, and in a container its own may be mounted as the root.
fn cgroup_limit(groups: &str, mounts: &Path) -> usize {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => (mounts.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mounts.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let limit =
            |group: &Path| read_to_string(mount.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(path.trim_start_matches('/')).ancestors().filter_map(limit).min()
    });
    limits.min().unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_above_the_process_counts_in_either_version() {
        let mounts = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("memory.max", "max\n"),
            ("pod/memory.max", "3000\n"),
            ("pod/app/memory.max", "5000\n"),
            ("memory/memory.limit_in_bytes", "2000\n"),
        ] {
            let path = mounts.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let limit = |groups| cgroup_limit(groups, mounts.path());
        assert_eq!(limit("0::/pod/app\n"), 3000);
        assert_eq!(limit("0::/\n"), usize::MAX);
        assert_eq!(limit("5:cpu,cpuacct:/pod\n4:memory:/docker/not-mounted\n"), 2000);
        assert_eq!(limit(""), usize::MAX);
    }
}
