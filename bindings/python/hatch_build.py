"""Puts the C library and the command into a wheel, and their crates into a source distribution.

DEVICE_ARENA_PROFILE names a Cargo profile to use in place of `release`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

HERE = Path(__file__).resolve().parent
CRATE = HERE / "crate" if (HERE / "PKG-INFO").exists() else HERE.parents[1]


def cargo(*arguments: str) -> str:
    if not shutil.which("cargo"):
        raise RuntimeError("building device-arena needs Rust 1.92 or later; cargo is not on PATH")
    # The wheel needs no CUDA toolkit, and cudarc stops the build if it finds one that it does not
    # know. The library looks up each function of the driver by name, so any version serves.
    environment = {"CUDARC_CUDA_VERSION": "13040", **os.environ}
    command = ["cargo", *arguments]
    return subprocess.check_output(command, cwd=CRATE, env=environment, encoding="utf-8")


def build_library_and_command() -> tuple[Path, Path]:
    output = cargo(
        "build",
        "--package=device-arena",
        "--package=device-arena-c",
        "--lib",
        "--bins",
        "--features=capi,cli,cuda,onnxruntime",
        f"--profile={os.environ.get('DEVICE_ARENA_PROFILE', 'release')}",
        "--message-format=json-render-diagnostics",
    )
    files = (name for line in output.splitlines() for name in json.loads(line).get("filenames", []))
    built = {Path(name).name: Path(name) for name in files}
    return built["libdevice_arena.so"], built["device-arena"]


def copy_crates(scratch: Path, version: str) -> Path:
    """Makes a workspace of the Rust crate and the C interface, laid out as in the repository."""
    cargo(
        "package",
        "--package=device-arena",
        "--no-verify",
        "--allow-dirty",
        f"--target-dir={scratch}",
    )
    crate = scratch / f"device-arena-{version}"
    shutil.unpack_archive(scratch / "package" / f"{crate.name}.crate", scratch, "gztar")
    for folder in ("bindings/c", "include"):
        shutil.copytree(CRATE / folder, crate / folder)
    with open(crate / "Cargo.toml", "a", encoding="utf-8") as manifest:
        manifest.write('\n[workspace]\nmembers = ["bindings/c"]\n')
    return crate


def compile_c(built: Path, *arguments: str | Path) -> Path:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run([*compiler, "-shared", "-fPIC", "-O3", *arguments, "-o", built], check=True)
    return built


def platform_tag(binaries: list[Path]) -> str:
    """manylinux, for the newest version of glibc that a symbol asks for (PEP 600).

    The binaries link to nothing but glibc and libgcc_s; drivers are loaded at run time.
    """
    platform = sysconfig.get_platform().replace("-", "_")
    wanted = (re.findall(rb"\0GLIBC_2\.(\d+)", file.read_bytes()) for file in binaries)
    minors = [int(minor) for found in wanted for minor in found]
    return platform.replace("linux", f"manylinux_2_{max(minors)}") if minors else platform


class Version(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        packages = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))["packages"]
        [package] = (package for package in packages if package["name"] == "device-arena")
        metadata["version"] = package["version"]


class Build(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        scratch = Path(self.scratch.name)
        if self.target_name == "sdist":
            crate = copy_crates(scratch, self.metadata.version)
            build_data["force_include"][str(crate)] = "crate"
            return

        platform = sysconfig.get_platform()
        if not platform.startswith("linux"):
            raise RuntimeError(f"the Python package is for Linux, and this is {platform}")
        library, command = build_library_and_command()
        probe = compile_c(scratch / "libonnxruntime_probe.so", HERE / "src/onnxruntime_probe.c")
        glue = compile_c(
            scratch / "libdevice_arena_python.so",
            *(file for file in sorted(HERE.glob("src/*.c")) if file.stem != "onnxruntime_probe"),
            *(f"-I{CRATE / 'include'}", "-pthread"),
            *(f"-L{library.parent}", "-ldevice_arena", "-Wl,-rpath,$ORIGIN"),
        )
        build_data["shared_scripts"][str(command)] = command.name
        for file in (library, probe, glue, CRATE / "include/device_arena.h"):
            # An editable install finds this folder too, since it is a package of its own.
            build_data["force_include"][str(file)] = f"device_arena_native/{Path(file).name}"
        build_data["extra_metadata"] = {
            str(file): f"licenses/{file.name}" for file in CRATE.glob("LICENSE-*")
        }
        # Python reaches the library through ctypes, so one wheel serves every version.
        tag = f"py3-none-{platform_tag([library, command, probe, glue])}"
        build_data.update(pure_python=False, tag=tag)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
