//! The memory limits of a Linux container: the process's cgroup, and each group above it.
//!
//! ```text
//! /proc/self/cgroup      the process is in /pod/app    ─┐   /sys/fs/cgroup/app   its own group
//! /proc/self/mountinfo   /pod is at /sys/fs/cgroup     ─┴►  /sys/fs/cgroup       the one above
//! ```
//!
//! No small library does this. `sysinfo` reads neither `memory.high` nor
//! `hierarchical_memory_limit`, and `cgroups-rs` brings a D-Bus client.

#![forbid(unsafe_code)]

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

#[derive(Clone, Copy, PartialEq)]
enum Version {
    One,
    Two,
}

/// The group `root`, with all that is below it, is at the folder `place`.
struct Mount {
    version: Version,
    root: PathBuf,
    place: PathBuf,
}

/// The least limit on the process's memory, or `usize::MAX`.
pub(super) fn memory_limit() -> usize {
    least_limit(&own_groups())
}

/// What the process can still use before a group or the machine runs out. `None` without `/proc`.
pub(super) fn free_memory(machine_memory: usize) -> Option<usize> {
    let mut groups = own_groups();
    groups.retain(|(folder, version)| limit_of(folder, *version) < machine_memory);
    let resident = kibibytes(&read("/proc/self/status"), "RssAnon:").unwrap_or(0);
    let of_groups = groups.iter().map(|(folder, version)| room_in(folder, *version, resident));
    of_groups.chain(kibibytes(&read("/proc/meminfo"), "MemAvailable:")).min()
}

/// What the limit of the group in `folder` leaves. The kernel drops cached files before it kills, so
/// those count as room. A group that shows no usage has at least what is `resident` in the process.
fn room_in(folder: &Path, version: Version, resident: usize) -> usize {
    let (usage, files) = match version {
        Version::One => ("memory.usage_in_bytes", ["total_inactive_file", "total_active_file"]),
        Version::Two => ("memory.current", ["inactive_file", "active_file"]),
    };
    let statistics = read(folder.join("memory.stat"));
    let files = files.iter().filter_map(|name| field(&statistics, name)).sum();
    let usage: usize = read(folder.join(usage)).trim().parse().unwrap_or(0);
    limit_of(folder, version).saturating_sub(usage.saturating_sub(files).max(resident))
}

/// The bytes on the line `name number kB`.
fn kibibytes(text: &str, name: &str) -> Option<usize> {
    let number = text.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"))?;
    number.trim().parse::<usize>().ok()?.checked_mul(1024)
}

fn own_groups() -> Vec<(PathBuf, Version)> {
    groups(&read("/proc/self/cgroup"), &mounts(&read("/proc/self/mountinfo")))
}

fn least_limit(groups: &[(PathBuf, Version)]) -> usize {
    groups.iter().map(|(folder, version)| limit_of(folder, *version)).fold(usize::MAX, usize::min)
}

/// The folders of the groups that the process is in. `memberships` has a line for each hierarchy.
fn groups(memberships: &str, mounts: &[Mount]) -> Vec<(PathBuf, Version)> {
    let mut groups = Vec::new();
    for (version, path) in memberships.lines().filter_map(membership) {
        for mount in mounts.iter().filter(|mount| mount.version == version) {
            let Ok(below_root) = path.strip_prefix(&mount.root) else { continue };
            // A group outside the process's cgroup namespace has a path like `/../other`.
            if below_root.components().any(|part| part == Component::ParentDir) {
                continue;
            }
            for level in below_root.ancestors() {
                let group = (mount.place.join(level), version);
                if !groups.contains(&group) {
                    groups.push(group);
                }
            }
        }
    }
    groups
}

/// The limit of the group in `folder`, or `usize::MAX`.
fn limit_of(folder: &Path, version: Version) -> usize {
    // Where there is no limit, the file is missing, or says `max` or a vast number.
    let number = |file| read(folder.join(file)).trim().parse().ok();
    let limits = match version {
        // The second is the only sign of a parent's limit where the parent is not mounted.
        Version::One => [
            number("memory.limit_in_bytes"),
            field(&read(folder.join("memory.stat")), "hierarchical_memory_limit"),
        ],
        // Above `high` the kernel slows the group to a crawl.
        Version::Two => [number("memory.max"), number("memory.high")],
    };
    limits.into_iter().flatten().fold(usize::MAX, usize::min)
}

/// The text of a file, or none if it cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// The number on the line `name number`.
fn field(statistics: &str, name: &str) -> Option<usize> {
    statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

fn names_memory(list: &str) -> bool {
    list.split(',').any(|name| name == "memory")
}

/// Reads `number:controllers:path`, if that hierarchy can limit memory. Version 2 names no
/// controller.
fn membership(line: &str) -> Option<(Version, &Path)> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    if controllers.is_empty() {
        Some((Version::Two, Path::new(path)))
    } else if names_memory(controllers) {
        Some((Version::One, Path::new(path)))
    } else {
        None
    }
}

/// The mounts in `mountinfo` that can limit memory, and the two usual ones. A sandbox may provide
/// those without listing them, or list them by a root that is outside the cgroup namespace.
fn mounts(mountinfo: &str) -> Vec<Mount> {
    let mut mounts: Vec<_> = mountinfo.lines().filter_map(mount).collect();
    for (version, place) in
        [(Version::One, "/sys/fs/cgroup/memory"), (Version::Two, "/sys/fs/cgroup")]
    {
        mounts.push(Mount { version, root: "/".into(), place: place.into() });
    }
    mounts
}

/// Reads `id parent device root place options... - type source options`.
fn mount(line: &str) -> Option<Mount> {
    let (location, file_system) = line.split_once(" - ")?;
    let version = match file_system.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => Version::Two,
        ["cgroup", _, options] if names_memory(options) => Version::One,
        _ => return None,
    };
    let mut paths = location.split(' ').skip(3).map(unescape);
    Some(Mount { version, root: paths.next()?, place: paths.next()? })
}

/// The kernel writes a space or a backslash in a mount's path as `\` and three octal digits.
fn unescape(path: &str) -> PathBuf {
    let mut parts = path.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let (digits, rest) = part.split_at_checked(3).unwrap_or(("", part));
        bytes.extend(u8::from_str_radix(digits, 8));
        bytes.extend(rest.bytes());
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: usize = 1_000_000;
    /// What version 1 shows where there is no limit.
    const NONE: &str = "9223372036854771712\n";

    /// The limit among these files. `@` in `mountinfo` stands for their folder.
    fn limit(groups: &str, mountinfo: &str, files: &[(&str, &str)]) -> usize {
        let folder = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let path = folder.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let mountinfo = mountinfo.replace('@', folder.path().to_str().unwrap());
        let mounts: Vec<_> = mountinfo.lines().filter_map(mount).collect();
        least_limit(&super::groups(groups, &mounts)).min(MACHINE)
    }

    const TWO: &str = "30 25 0:26 / @ rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
    const ONE: &str = "31 25 0:27 / @/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                       32 25 0:28 / @/memory rw - cgroup cgroup rw,memory\n";

    #[test]
    fn the_least_limit_above_the_process_counts() {
        let files = [
            ("pod/memory.max", "3000\n"),
            ("pod/app/memory.max", "5000\n"),
            ("pod/app/task/memory.max", "max\n"),
            ("other/memory.max", "10\n"),
        ];
        assert_eq!(limit("0::/pod/app/task\n", TWO, &files), 3000);
        assert_eq!(limit("0::/\n", TWO, &files), MACHINE);
        assert_eq!(limit("", TWO, &files), MACHINE);
        assert_eq!(limit("0::/pod\n", "", &files), MACHINE);
    }

    #[test]
    fn the_room_in_a_group_counts_other_processes_and_not_cached_files() {
        let folder = tempfile::tempdir().unwrap();
        let write = |file, text| fs::write(folder.path().join(file), text).unwrap();
        write("memory.max", "5000\n");
        assert_eq!(room_in(folder.path(), Version::Two, 1000), 4000);
        write("memory.current", "4500\n");
        write("memory.stat", "anon 3000\ninactive_file 900\nactive_file 600\n");
        assert_eq!(room_in(folder.path(), Version::Two, 1000), 2000);
        assert_eq!(kibibytes("RssFile:\t 1 kB\nRssAnon:\t 3 kB\n", "RssAnon:"), Some(3072));
    }

    #[test]
    fn memory_high_is_a_limit() {
        let files = [("app/memory.max", "5000\n"), ("app/memory.high", "4000\n")];
        assert_eq!(limit("0::/app\n", TWO, &files), 4000);
        let files = [("app/memory.max", "5000\n"), ("app/memory.high", "max\n")];
        assert_eq!(limit("0::/app\n", TWO, &files), 5000);
        let files = [("memory.high", "2000\n"), ("app/memory.max", "max\n")];
        assert_eq!(limit("0::/app\n", TWO, &files), 2000);
    }

    #[test]
    fn in_version_1_a_parent_that_is_not_mounted_counts() {
        let mountinfo = "32 25 0:28 /pod/app @ ro - cgroup cgroup rw,memory\n";
        let statistics = "cache 9\nhierarchical_memory_limit 2000\nhierarchical_memsw_limit 7\n";
        let files = [("memory.limit_in_bytes", NONE), ("memory.stat", statistics)];
        assert_eq!(limit("4:memory:/pod/app\n", mountinfo, &files), 2000);
    }

    #[test]
    fn a_group_can_be_mounted_as_the_root() {
        let mountinfo = "30 25 0:26 /docker/c1 @ ro - cgroup2 cgroup2 rw\n";
        let files = [
            ("memory.max", "3000\n"),
            ("worker/memory.max", "2000\n"),
            ("docker/c1/memory.max", "10\n"),
        ];
        assert_eq!(limit("0::/docker/c1\n", mountinfo, &files), 3000);
        assert_eq!(limit("0::/docker/c1/worker\n", mountinfo, &files), 2000);
        assert_eq!(limit("0::/docker/c12\n", mountinfo, &files), MACHINE);

        // In a cgroup namespace the group is called `/`.
        assert_eq!(limit("0::/\n", TWO, &files), 3000);
        assert_eq!(limit("0::/../c2\n", TWO, &files), MACHINE);
        // Some sandboxes give the host's path, and mount the group as if it were the root.
        let files = [("memory/memory.limit_in_bytes", "2000\n")];
        assert_eq!(limit("4:memory:/docker/c1\n", ONE, &files), 2000);
    }

    #[test]
    fn a_hierarchy_can_be_mounted_anywhere() {
        let mountinfo = "22 1 8:1 / @ rw - ext4 /dev/sda1 rw\n\
            32 25 0:28 /a\\134x2db @/my\\040groups rw master:1 - cgroup none rw,cpu,memory\n\
            33 25 0:29 / @/unified rw - cgroup2 cgroup2 rw\n";
        let files = [("my groups/job:1/memory.limit_in_bytes", "2000\n"), ("memory.max", "10\n")];
        assert_eq!(limit("3:cpu,memory:/a\\x2db/job:1\n0::/\n", mountinfo, &files), 2000);
    }

    #[test]
    fn only_the_hierarchy_that_has_memory_counts() {
        let files = [
            ("memory/memory.limit_in_bytes", NONE),
            ("memory/pod/memory.limit_in_bytes", "10\n"),
            ("cpu/pod/memory.limit_in_bytes", "10\n"),
        ];
        assert_eq!(limit("5:cpu,cpuacct:/pod\n4:memory:/\n", ONE, &files), MACHINE);
    }
}
