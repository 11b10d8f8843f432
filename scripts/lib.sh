# shellcheck shell=bash
# What the scripts share. Sourced from the top of the checkout.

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

# Puts conda-forge packages, each given as NAME=VERSION, in a folder of their own, and prints its bin.
from_conda() {
    local prefix
    prefix=$cache/conda-$(printf '%s\n' "$@" | sha256sum | cut -c1-12)
    if [[ ! -e $prefix/installed ]]; then
        command -v micromamba >/dev/null || die "install micromamba, to have these fetched: $*"
        step "Installing $*"
        rm -rf "$prefix"
        micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$@" >&2 || die "cannot install $*"
        touch "$prefix/installed"
    fi
    echo "$prefix/bin"
}

# Likewise for PyPI packages, each given as NAME==VERSION. It prints the folder itself.
from_pypi() {
    local venv
    venv=$cache/python-$(printf '%s\n' "$@" | sha256sum | cut -c1-12)
    if [[ ! -e $venv/installed ]]; then
        need python3:python3-venv >&2
        step "Installing $*"
        { python3 -m venv --clear "$venv" && "$venv/bin/pip" install --quiet "$@"; } >&2 || die "cannot install $*"
        touch "$venv/installed"
    fi
    echo "$venv"
}

# Builds the static binary for an architecture, by default this machine's, and sets `binary` to its path.
build_static() {
    local target=${1:-$HOSTTYPE}-unknown-linux-musl build=build path=$PATH folder rust_flags=() c_flags=()
    need musl-gcc:musl-tools file:file
    [[ -d $(rustc --print target-libdir --target "$target") ]] || rustup target add "$target"
    if [[ $target != "$HOSTTYPE"-* ]]; then
        path=$(from_pypi cargo-zigbuild==0.24.1 ziglang==0.17.1)/bin:$PATH
        build=zigbuild
    else
        # Every start reads the relocations, and packed they are 10 KB and not 740.
        rust_flags+=("-Clink-arg=-Wl,-z,pack-relative-relocs")
    fi
    # No folder of this machine may show in the binary, or another could not build the same one.
    for folder in "${CARGO_HOME:-$HOME/.cargo}=/cargo" "$CARGO_TARGET_DIR=/target"; do
        rust_flags+=("--remap-path-prefix=$folder")
        c_flags+=("'-ffile-prefix-map=$folder'")
    done
    step "Building the static binary for $target"
    env PATH="$path" CARGO_ENCODED_RUSTFLAGS="$(IFS=$'\x1f' && echo "${rust_flags[*]}")" \
        CC_SHELL_ESCAPED_FLAGS=1 "CFLAGS_${target//-/_}=${c_flags[*]}" cargo "$build" --locked --release --target "$target"
    binary=$CARGO_TARGET_DIR/$target/release/cyborgy
    [[ $(file --brief "$binary") == *static*linked* ]] || die "the binary is not static"
}

# Has scripts/release sign with a key that is good for nothing but tests.
use_throwaway_key() {
    need minisign:minisign
    [[ -e $cache/throwaway.pub ]] || minisign -G -W -f -p "$cache/throwaway.pub" -s "$cache/throwaway.key" >/dev/null
    CYBORGY_RELEASE_KEY=$(tail -n 1 "$cache/throwaway.pub")
    export CYBORGY_RELEASE_KEY CYBORGY_SIGNING_KEY=$cache/throwaway.key CYBORGY_RELEASE_URL=''
}

# Makes a release for this machine, and has the test rig run its binary. Debug builds stay without a key.
build_test_release() {
    export CYBORGY_TEST_DIST=$cache/test-dist CYBORGY_TEST_KEYS=$cache/throwaway
    export CYBORGY_TEST_BINARY=$CARGO_TARGET_DIR/$HOSTTYPE-unknown-linux-musl/release/cyborgy
    rm -rf "$CYBORGY_TEST_DIST"
    (use_throwaway_key && CYBORGY_DIST=$CYBORGY_TEST_DIST scripts/release "$HOSTTYPE")
}

# Starts a PostgreSQL that lasts as long as this script. It has a socket and no port, so every network namespace reaches it.
start_postgres() {
    local as_postgres=()
    need pg_ctlcluster:postgresql createdb:postgresql
    ((EUID != 0)) || as_postgres=(runuser --user postgres --)
    pg_ctl=("${as_postgres[@]}" "$(find /usr/lib/postgresql -name pg_ctl | sort --version-sort | tail -n 1)" --silent)
    CYBORGY_TEST_POSTGRES=$("${as_postgres[@]}" mktemp --directory /tmp/cyborgy-postgres.XXXXXX)
    export CYBORGY_TEST_POSTGRES
    pg_ctl+=(--pgdata "$CYBORGY_TEST_POSTGRES/data")
    trap '(cd / && "${pg_ctl[@]}" stop --mode immediate); rm -rf "$CYBORGY_TEST_POSTGRES"' EXIT
    printf '%q ' "${pg_ctl[@]}" restart --mode immediate --log "$CYBORGY_TEST_POSTGRES/log" >"$CYBORGY_TEST_POSTGRES/crash"
    # A locale that does not sort by bytes, as most have.
    (cd / && "${pg_ctl[@]}" initdb --options '--username postgres --auth trust --no-sync --encoding UTF8 --locale C --locale-provider icu --icu-locale en-u-ka-shifted' &&
        "${pg_ctl[@]}" start --log "$CYBORGY_TEST_POSTGRES/log" --options "-c listen_addresses= -c max_connections=300 -k $CYBORGY_TEST_POSTGRES")
}

# Runs a command in a network namespace that has nothing but loopback.
offline() {
    local as_root=()
    need ip:iproute2 unshare:util-linux
    ((EUID == 0)) || as_root=(--map-root-user)
    unshare --net "${as_root[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
}
