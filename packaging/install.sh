#!/bin/sh
# Installs a release of Cyborgy. Nothing is unpacked or run before it has been verified.
set -eu

# scripts/release fills in these two values when it signs a release.
default_url=''
default_key=''

usage() {
    cat <<'END'
Usage: install.sh [OPTIONS]

  --from URL       The address or path of a release's folder
  --prefix FOLDER  The folder above bin (default: ~/.local)
  --key KEY        The minisign public key that has to have signed the release
  --sha256 HEX     The SHA-256 that the tarball has to have. Without --key, it is checked alone
  --allow-downgrade
END
}

# Prints the error $1 and the hint $2, and exits.
die() {
    printf 'error: %s\n' "$1" >&2
    printf 'hint: %s\n' "$2" >&2
    exit 1
}

has_command() {
    command -v "$1" >/dev/null 2>&1
}

# Sets `release_url`, `prefix`, `public_key`, `pinned_digest` and `downgrade_flag` from the command
# line. An option with a value can be written as `--name value` or as `--name=value`.
parse_options() {
    release_url=$default_url
    prefix=''
    public_key=''
    pinned_digest=''
    downgrade_flag=''
    while [ $# -gt 0 ]; do
        case $1 in
        -h | --help)
            usage
            exit
            ;;
        --allow-downgrade)
            downgrade_flag=$1
            shift
            continue
            ;;
        --*=*)
            option=${1%%=*}
            value=${1#*=}
            ;;
        *)
            option=$1
            value=${2:-}
            if [ $# -ge 2 ]; then
                shift
            fi
            ;;
        esac
        shift

        case $option in
        --from) release_url=${value%/} ;;
        --prefix) prefix=$value ;;
        --key) public_key=$value ;;
        --sha256) pinned_digest=$(printf %s "$value" | tr A-F a-f) ;;
        *) usage_error ;;
        esac
        [ -n "$value" ] || usage_error
    done
}

usage_error() {
    usage >&2
    exit 2
}

# Downloads or copies the release's file with this name into `temp_dir`.
fetch() {
    case $release_url in
    http://* | https://*)
        if has_command curl; then
            curl --fail --silent --show-error --location \
                --connect-timeout 30 --speed-limit 1 --speed-time 120 \
                --output "$temp_dir/$1" "$release_url/$1"
        else
            wget -q -T 120 -O "$temp_dir/$1" "$release_url/$1"
        fi
        ;;
    *) cp -- "${release_url#file://}/$1" "$temp_dir/$1" ;;
    esac || die "cannot fetch $1" \
        "check that --from names the folder of a release, and that curl or wget is installed"
}

# Verifies the signature of the index (SHA256SUMS), and sets `signed_version` to the version that
# the index was signed for.
verify_index() {
    has_command minisign ||
        die "minisign is needed to check the signature" \
            "install it (apt install minisign), or give --sha256 HEX"
    fetch SHA256SUMS.minisig
    trusted_comment=$(minisign -V -Q -P "$public_key" -m "$temp_dir/SHA256SUMS") ||
        die "the release is not signed by the key $public_key" "get it again from its maintainer"
    signed_version=$(
        printf '%s\n' "$trusted_comment" | sed -n 's/^cyborgy \([^ ]*\) SHA256SUMS$/\1/p'
    )
    [ -n "$signed_version" ] ||
        die "the signature was made for something else" "get the release again from its maintainer"
}

# Finds this machine's tarball in the index. Sets `tarball` to its name, `index_digest` to its
# SHA-256, and `top_dir` to the name of the directory that it unpacks to.
find_tarball() {
    entry_pattern="^[0-9a-f]{64}  cyborgy-[0-9A-Za-z.+-]+$target_suffix\\.tar\\.gz\$"
    entry=$(grep -E "$entry_pattern" "$temp_dir/SHA256SUMS" | head -n 1)
    index_digest=${entry%% *}
    tarball=${entry##* }
    top_dir=${tarball%.tar.gz}
    if [ -z "$entry" ] || differs_from_signed_version; then
        die "the release has no tarball for $(uname -m)" "check --from"
    fi
}

# Succeeds if the index was signed for another version than the one in the tarball's name.
differs_from_signed_version() {
    [ -n "$signed_version" ] && [ "$top_dir" != "cyborgy-$signed_version$target_suffix" ]
}

# Checks the tarball's digest against the index and against --sha256. Also checks that all of its
# entries unpack inside `top_dir`.
verify_tarball() {
    digest=$(sha256sum <"$temp_dir/$tarball" | cut -c1-64)
    for expected_digest in "$index_digest" ${pinned_digest:+"$pinned_digest"}; do
        [ "$digest" = "$expected_digest" ] ||
            die "$tarball has the SHA-256 $digest, and not $expected_digest" \
                "try again, and tell its maintainer if the error remains"
    done
    if list_escaping_entries | grep -q .; then
        die "$tarball has an entry that leaves its folder" "tell its maintainer"
    fi
}

# Prints the tarball's entries that do not start with `top_dir`, or that have a `..` component.
list_escaping_entries() {
    tar -tzf "$temp_dir/$tarball" |
        awk -v top="$top_dir/" 'index($0, top) != 1 || /(^|\/)\.\.(\/|$)/'
}

# All the work happens in this function, which only the last line calls. A script that is cut short
# while it is piped into the shell therefore does nothing.
main() {
    parse_options "$@"
    if [ -z "$public_key" ] && [ -z "$pinned_digest" ]; then
        public_key=$default_key
        [ -n "$public_key" ] ||
            die "this script trusts no signing key" \
                "give --key KEY, or pin the tarball with --sha256 HEX"
    fi
    [ -n "$release_url" ] || die "this script has no address to download releases from" "give --from URL"
    case $(uname -sm) in
    'Linux x86_64' | 'Linux aarch64') target_suffix=-$(uname -m)-unknown-linux-musl ;;
    *) die "there are releases only for Linux on x86_64 and aarch64" "use the container image" ;;
    esac

    temp_dir=$(mktemp -d)
    trap 'rm -rf "$temp_dir"' EXIT
    trap 'exit 130' HUP INT TERM

    fetch SHA256SUMS
    signed_version=''
    if [ -n "$public_key" ]; then
        verify_index
    fi
    find_tarball
    fetch "$tarball"
    verify_tarball

    tar -xzf "$temp_dir/$tarball" -C "$temp_dir"
    binary=$temp_dir/$top_dir/bin/cyborgy
    # The pin is cleared for this check, so that a failure can only mean that the binary cannot run.
    CYBORGY_PIN_SHA256='' "$binary" --version >/dev/null ||
        die "the binary does not run here" \
            "if $temp_dir forbids programs, set TMPDIR to another folder"
    "$binary" self install ${prefix:+--prefix "$prefix"} ${downgrade_flag:+"$downgrade_flag"}
}

main "$@"
