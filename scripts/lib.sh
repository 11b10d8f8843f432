# shellcheck shell=bash
# What scripts/test and scripts/bench share. Sourced from the top of the checkout.

# Tools and build output live outside the checkout, so that a fresh clone starts warm.
cache=${CYBORGY_BUILD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cyborgy-build}
mkdir -p "$cache"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target}

step() {
    printf '\n==> %s\n' "$*" >&2
}

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Installs Debian packages, each given as COMMAND:PACKAGE, where the command is missing.
need() {
    local pair missing=() as_root=()
    for pair in "$@"; do
        command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null || die "install these first: ${missing[*]}"
    ((EUID == 0)) || as_root=(sudo)
    step "Installing ${missing[*]}"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${missing[@]}"
}

# Builds the static release binary, and makes it the one that the test rig runs.
build_static() {
    local target
    target=$(uname -m)-unknown-linux-musl
    need musl-gcc:musl-tools file:file
    [[ -d $(rustc --print target-libdir --target "$target") ]] || rustup target add "$target"
    step "Building the static binary"
    cargo build --locked --release --target "$target"
    export CYBORGY_TEST_BINARY=$CARGO_TARGET_DIR/$target/release/cyborgy
    [[ $(file --brief "$CYBORGY_TEST_BINARY") == *static*linked* ]] || die "the binary is not static"
}

# Runs a command in a network namespace that has nothing but loopback.
offline() {
    local as_root=()
    need ip:iproute2 unshare:util-linux
    ((EUID == 0)) || as_root=(--map-root-user)
    unshare --net "${as_root[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
}
