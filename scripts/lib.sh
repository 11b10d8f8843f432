# shellcheck shell=bash
# Defines the functions that the other scripts share. They source it from the top of the checkout.

# Tools and build output are kept outside the checkout, so that a fresh clone can reuse them.
cache_dir=${CYBORGY_BUILD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/cyborgy-build}
mkdir -p "$cache_dir"
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache_dir/target}

# Prints a progress heading to stderr.
log_step() {
    printf '\n==> %s\n' "$*" >&2
}

# Prints an error and exits.
die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Prints a short hash of stdin, for use in the name of a cache directory.
short_hash() {
    sha256sum | cut -c1-12
}

# The prefix that runs a command as root.
as_root=()
if ((EUID != 0)); then
    as_root=(sudo)
fi

# Asks for the user's password now, and keeps sudo from asking again until this script exits.
keep_sudo_alive() {
    if ((EUID == 0)); then
        return 0
    fi
    sudo true || die "the tests need sudo, to install packages and to make network namespaces"
    while sleep 60 && kill -0 $$ && sudo --non-interactive true; do :; done &>/dev/null &
}

# Takes arguments of the form COMMAND:PACKAGE, and installs the Debian package of each command that
# is missing.
require_commands() {
    local pair missing=()
    for pair in "$@"; do
        PATH=$PATH:/usr/sbin command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    if ((${#missing[@]} > 0)); then
        install_from_apt "${missing[@]}"
    fi
}

install_from_apt() {
    command -v apt-get >/dev/null || die "install these first: $*"
    log_step "Installing $*"
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --yes --no-install-recommends "$@"
}

# Installs conda-forge packages, each given as NAME=VERSION, into a cached environment of their own.
# Prints the environment's bin directory.
install_from_conda() {
    local prefix installer_venv
    prefix=$cache_dir/conda-$(printf '%s\n' "$@" | short_hash)
    if [[ ! -e $prefix/installed ]]; then
        installer_venv=$(install_from_pypi py-rattler==0.30.0) || exit
        log_step "Installing $*"
        rm -rf "$prefix"
        "$installer_venv/bin/python" scripts/install_from_conda.py "$prefix" "$@" >&2 ||
            die "cannot install $*"
        touch "$prefix/installed"
    fi
    echo "$prefix/bin"
}

# Installs PyPI packages, each given as NAME==VERSION, into a cached virtual environment of their
# own. Prints the environment's top directory, and not its bin directory.
install_from_pypi() {
    local venv
    venv=$cache_dir/python-$(printf '%s\n' "$@" | short_hash)
    if [[ ! -e $venv/installed ]]; then
        # Debian's Python cannot make a virtual environment without this package.
        python3 -c 'import ensurepip' 2>/dev/null || install_from_apt python3-venv >&2
        log_step "Installing $*"
        python3 -m venv --clear "$venv" >&2 || die "cannot install $*"
        "$venv/bin/pip" install --quiet "$@" >&2 || die "cannot install $*"
        touch "$venv/installed"
    fi
    echo "$venv"
}

# Downloads the default sentence model into the cache, and exports its folder as CYBORGY_TEST_MODEL.
# A test checks these files against the digests that Cyborgy pins.
install_sentence_model() {
    local file
    export CYBORGY_TEST_MODEL=$cache_dir/all-MiniLM-L6-v2
    for file in config.json sentence_bert_config.json 1_Pooling/config.json tokenizer.json \
        model.safetensors; do
        download_model_file "sentence-transformers/all-MiniLM-L6-v2/resolve/$sentence_model_commit/$file" \
            "$CYBORGY_TEST_MODEL/$file"
    done
}
sentence_model_commit=1110a243fdf4706b3f48f1d95db1a4f5529b4d41

# Downloads the path $1 from Hugging Face to the file $2, unless that exists.
download_model_file() {
    [[ -e $2 ]] && return
    require_commands curl:curl
    log_step "Downloading $1"
    curl --fail --silent --show-error --location --retry 3 --create-dirs --output "$2.part" \
        "${HF_ENDPOINT:-https://huggingface.co}/$1" || die "cannot download $1"
    mv "$2.part" "$2"
}

# The version of Node to install if this machine has none that is recent enough.
fallback_node_version=22.22.3

# Succeeds if the Node on PATH is version 22.19 or later.
has_recent_node() {
    node -e '
        const [major, minor] = process.versions.node.split(".");
        const isRecent = major > 22 || (major == 22 && minor >= 19);
        process.exit(isRecent ? 0 : 1);
    ' 2>/dev/null
}

# Installs the pinned agents into `agents_dir`. Exports CYBORGY_TEST_PATH, a search path that has
# the agents and a Node that can run them.
install_agents() {
    local node_bin_dir
    if has_recent_node; then
        node_bin_dir=$(dirname "$(node -p process.execPath)")
    else
        node_bin_dir=$(install_from_conda "nodejs=$fallback_node_version")
    fi

    agents_dir=$cache_dir/agents-$(short_hash <tests/agents/package-lock.json)
    if [[ ! -e $agents_dir/installed ]]; then
        log_step "Installing the pinned agents"
        mkdir -p "$agents_dir"
        cp tests/agents/package*.json "$agents_dir"
        (
            cd "$agents_dir" || exit
            PATH=$node_bin_dir:$PATH npm ci --ignore-scripts --no-audit --no-fund
            # Only these two packages get their install scripts run, to link their native binaries
            # into place. Grok's install script is skipped, because it would write to HOME.
            run_offline setpriv --reuid "$EUID" --regid "$(id --group)" --clear-groups \
                env -i HOME="$agents_dir/home" PATH="$node_bin_dir:/usr/bin:/bin" \
                npm rebuild @anthropic-ai/claude-code opencode-ai
            # Both PI packages provide a command named `pi`, so link each one explicitly.
            ln -sf ../@earendil-works/pi-coding-agent/dist/bundle/cli.js node_modules/.bin/pi
            ln -sf ../pi-0.73/dist/cli.js node_modules/.bin/pi-0.73
            chmod +x node_modules/.bin/pi*
        )
        touch "$agents_dir/installed"
    fi
    export CYBORGY_TEST_PATH=$agents_dir/node_modules/.bin:$node_bin_dir:/usr/bin:/bin
}

# Installs Prism, a mock server that validates requests, and GitHub's OpenAPI document. Exports their
# folder as CYBORGY_TEST_VALIDATOR. It uses the Node that `install_agents` has chosen.
install_api_validator() {
    local github_document=@octokit/openapi@24.0.0 dir
    dir=$cache_dir/validator-$(cat tests/validator/package-lock.json - <<<"$github_document" | short_hash)
    if [[ ! -e $dir/installed ]]; then
        log_step "Installing Prism and $github_document"
        mkdir -p "$dir"
        cp tests/validator/package*.json "$dir"
        (
            cd "$dir" || exit
            PATH=$CYBORGY_TEST_PATH npm ci --ignore-scripts --no-audit --no-fund
            # The package has many large documents, of which only one is needed.
            archive=$(PATH=$CYBORGY_TEST_PATH npm pack --silent "$github_document")
            tar --extract --to-stdout --file "$archive" \
                package/generated/api.github.com.json >github.json
        )
        touch "$dir/installed"
    fi
    export CYBORGY_TEST_VALIDATOR=$dir
}

# Installs the tools with which the tests build small projects in the sandbox. Exports
# CYBORGY_TEST_BUILD_TOOLS, a search path that has them and Cargo.
install_build_tools() {
    local python_dir go_bin_dir
    python_dir=$(install_from_pypi pytest==9.2.0 uv==0.14.0)
    go_bin_dir=$(install_from_conda go-nocgo=1.26.3)
    CYBORGY_TEST_BUILD_TOOLS=$(rustc --print sysroot)/bin:$python_dir/bin:$go_bin_dir
    export CYBORGY_TEST_BUILD_TOOLS
}

# Builds the static binary for the architecture $1, which defaults to this machine's. Sets
# `static_binary` to the binary's path.
build_static() {
    local target=${1:-$HOSTTYPE}-unknown-linux-musl
    local cargo_subcommand=build
    local search_path=$PATH
    local mapping encoded_rust_flags rust_flags=() c_flags=()

    require_commands musl-gcc:musl-tools file:file
    if [[ ! -d $(rustc --print target-libdir --target "$target") ]]; then
        rustup target add "$target"
    fi
    if [[ $target != "$HOSTTYPE"-* ]]; then
        # Zig provides the C compiler and the linker for another architecture.
        search_path=$(install_from_pypi cargo-zigbuild==0.24.1 ziglang==0.17.1)/bin:$PATH
        cargo_subcommand=zigbuild
    else
        # The binary reads its relocations at every start. Packing cuts them from 740 KB to 10 KB.
        rust_flags+=("-Clink-arg=-Wl,-z,pack-relative-relocs")
        rust_flags+=("-Clink-arg=-Wl,-T,packaging/no-unwind-tables.ld")
    fi

    # Keep this machine's paths out of the binary, so that another machine can reproduce the build.
    for mapping in "${CARGO_HOME:-$HOME/.cargo}=/cargo" "$CARGO_TARGET_DIR=/target"; do
        rust_flags+=("--remap-path-prefix=$mapping")
        c_flags+=("'-ffile-prefix-map=$mapping'")
    done
    # Cargo expects these flags to be joined by the ASCII unit separator.
    encoded_rust_flags=$(IFS=$'\x1f' && echo "${rust_flags[*]}")

    log_step "Building the static binary for $target"
    env PATH="$search_path" \
        CARGO_ENCODED_RUSTFLAGS="$encoded_rust_flags" \
        CC_SHELL_ESCAPED_FLAGS=1 \
        "CFLAGS_${target//-/_}=${c_flags[*]}" \
        cargo "$cargo_subcommand" --locked --profile dist --target "$target"
    static_binary=$CARGO_TARGET_DIR/$target/dist/cyborgy
    [[ $(file --brief "$static_binary") == *static*linked* ]] || die "the binary is not static"
}

# Exports the variables that make scripts/release sign with a key that is meant only for tests.
# Generates the key on first use.
use_throwaway_key() {
    require_commands minisign:minisign
    if [[ ! -e $cache_dir/throwaway.pub ]]; then
        minisign -G -W -f -p "$cache_dir/throwaway.pub" -s "$cache_dir/throwaway.key" >/dev/null
    fi
    CYBORGY_RELEASE_KEY=$(tail -n 1 "$cache_dir/throwaway.pub")
    export CYBORGY_RELEASE_KEY
    export CYBORGY_SIGNING_KEY=$cache_dir/throwaway.key
    export CYBORGY_RELEASE_URL=''
}

# Builds and signs a release for this machine, and tells the tests to use its binary.
build_test_release() {
    export CYBORGY_TEST_DIST=$cache_dir/test-dist
    export CYBORGY_TEST_KEYS=$cache_dir/throwaway
    export CYBORGY_TEST_BINARY=$CARGO_TARGET_DIR/$HOSTTYPE-unknown-linux-musl/dist/cyborgy
    rm -rf "$CYBORGY_TEST_DIST"
    # The subshell keeps the key's variables from being compiled into later debug builds.
    (use_throwaway_key && CYBORGY_DIST=$CYBORGY_TEST_DIST scripts/release "$HOSTTYPE")
}

# Starts a PostgreSQL that runs until the calling script exits, and exports its directory as
# CYBORGY_TEST_POSTGRES. It listens only on a Unix socket in that directory, so it can be reached
# from every network namespace.
start_postgres() {
    local database_user as_postgres=() newest_pg_ctl initdb_options server_options
    require_commands pg_ctlcluster:postgresql createdb:postgresql
    # PostgreSQL refuses to run as root.
    database_user=$(id --user --name)
    if ((EUID == 0)); then
        database_user=postgres
        as_postgres=(runuser --user postgres --)
    fi
    newest_pg_ctl=$(find /usr/lib/postgresql -name pg_ctl | sort --version-sort | tail -n 1)
    CYBORGY_TEST_POSTGRES=$("${as_postgres[@]}" mktemp --directory /tmp/cyborgy-postgres.XXXXXX)
    export CYBORGY_TEST_POSTGRES

    # This array is global, because the trap uses it after the function has returned.
    pg_ctl=("${as_postgres[@]}" "$newest_pg_ctl" --silent --pgdata "$CYBORGY_TEST_POSTGRES/data")
    trap '(cd / && "${pg_ctl[@]}" stop --mode immediate); rm -rf "$CYBORGY_TEST_POSTGRES"' EXIT

    # Write the script that the tests run, as root, to simulate a crash.
    printf '%q ' /usr/sbin/runuser --user "$database_user" -- "$newest_pg_ctl" --silent \
        --pgdata "$CYBORGY_TEST_POSTGRES/data" restart --mode immediate \
        --log "$CYBORGY_TEST_POSTGRES/log" >"$CYBORGY_TEST_POSTGRES/crash"

    initdb_options='--username postgres --auth trust --no-sync --encoding UTF8'
    # Like most real databases, this one has a locale that does not sort by bytes.
    initdb_options+=' --locale C --locale-provider icu --icu-locale en-u-ka-shifted'
    server_options="-c listen_addresses= -c max_connections=300 -k $CYBORGY_TEST_POSTGRES"
    (
        cd / &&
            "${pg_ctl[@]}" initdb --options "$initdb_options" &&
            "${pg_ctl[@]}" start --log "$CYBORGY_TEST_POSTGRES/log" --options "$server_options"
    )
}

# Sets `offline_prefix` to the words that run a command as root, in a new network namespace whose
# only interface is loopback.
set_offline_prefix() {
    # Cargo sets these two when it runs a suite, which finds the checkout and the debug build by them.
    local kept_variables=(CARGO_MANIFEST_DIR CARGO_BIN_EXE_cyborgy)
    kept_variables+=(HOME "${!CYBORGY_TEST_@}" "${!CYBORGY_BENCH_@}")
    require_commands ip:iproute2 unshare:util-linux
    offline_prefix=(env "PATH=$PATH:/usr/sbin:/sbin" unshare --net "$scripts_dir/with-loopback")
    if ((EUID != 0)); then
        offline_prefix=(sudo "--preserve-env=$(IFS=, && echo "${kept_variables[*]}")" "${offline_prefix[@]}")
    fi
}
scripts_dir=$PWD/scripts

run_offline() {
    set_offline_prefix
    "${offline_prefix[@]}" "$@"
}

# Builds the test suite $1, and runs it offline with the other arguments. Only the suite itself runs
# as root, so that Cargo's files stay the user's own.
run_suite_offline() {
    local runner
    set_offline_prefix
    runner=$(printf "'''%s''', " "${offline_prefix[@]}")
    cargo test --locked --config "target.'cfg(unix)'.runner = [$runner]" --test "$1" -- "${@:2}"
}
