# What the checks share, most of it to install what they need. Source it.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/device-arena-ci
mkdir -p "$cache"
export PATH=$cache/bin:$PATH

# Plain `cargo test` is unoptimised, and its longest tests do a tenth of their work.
export CARGO_PROFILE_TEST_OPT_LEVEL=${CARGO_PROFILE_TEST_OPT_LEVEL:-1} FULL_TESTS=1

# Installs these Debian packages, unless they are all there.
debian() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# Installs these packages of conda-forge in the cache's folder $1, unless it is there.
conda() {
    [ -e "$cache/$1/complete" ] && return
    micromamba create --quiet --yes --prefix "$cache/$1" -c conda-forge "${@:2}"
    touch "$cache/$1/complete"
}

# Installs conda-forge's PyTorch in the cache's folder `torch`, unless it is there.
torch_for_cpu() {
    conda torch python=3.13 pytorch-cpu=2.14.1 numpy
}

# Installs PyPI's CUDA wheel of PyTorch $1 in the cache's torch-cuda-$1, unless it is there, and
# makes sure that it has the other packages that are named.
torch_for_cuda() {
    local venv=$cache/torch-cuda-$1
    if [ ! -e "$venv/complete" ]; then
        python3 -m venv "$venv"
        "$venv/bin/pip" install --quiet "torch==$1" numpy
        touch "$venv/complete"
    fi
    "$venv/bin/pip" install --quiet --disable-pip-version-check "torch==$1" "${@:2}"
}

# Installs version $2 of the Cargo tool $1. Optimising it would cost more time than it saves.
tool() {
    "$1" --version 2>/dev/null | grep -qF "$2" ||
        cargo install --quiet --debug --locked --config 'profile.dev.package."*".opt-level=0' \
            --root "$cache" "$1" --version "$2"
}

# Makes `cargo` and `rustc` those of conda-forge's Rust $1, with the other packages that are named.
use_rust() {
    conda "rust-$1" "rust=$1" "${@:2}"
    export PATH=$cache/rust-$1/bin:$PATH CARGO_TARGET_DIR=$PWD/target/rust-$1
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
    export CARGO_PROFILE_DEV_DEBUG=0
}

# The newest Rust for which conda-forge has the standard library of each of these systems.
use_cross_rust() {
    use_rust 1.94.0 rust-src rust-std-{aarch64-unknown-linux-gnu,aarch64-apple-darwin} \
        rust-std-{x86_64-pc-windows-msvc,wasm32-unknown-unknown}
}

# `cargo test` under AddressSanitizer. PoCL's LLVM gives a thread a signal stack from the heap, and
# the sanitizer would try to unmap that as its own when the thread ends.
sanitized_test() {
    RUSTFLAGS=-Zsanitizer=address RUSTDOCFLAGS=-Zsanitizer=address ASAN_OPTIONS=use_sigaltstack=0 \
        CARGO_PROFILE_DEV_DEBUG=0 cargo +nightly test --target "$(rustc --print host-tuple)" \
        --features allocator-api2,capi,cli,cuda,opencl "$@"
}
