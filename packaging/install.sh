#!/bin/sh
# Installs a release of Cyborgy. Nothing is unpacked or run before it has been verified.
set -eu

# scripts/release fills these in.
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

die() {
    printf 'error: %s\n' "$1" >&2
    printf 'hint: %s\n' "$2" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null 2>&1
}

fetch() {
    case $from in
    http://* | https://*)
        if has curl; then
            curl --fail --silent --show-error --location --connect-timeout 30 --speed-limit 1 --speed-time 120 --output "$work/$1" "$from/$1"
        else
            wget -q -T 120 -O "$work/$1" "$from/$1"
        fi
        ;;
    *) cp -- "${from#file://}/$1" "$work/$1" ;;
    esac || die "cannot fetch $1" "check that --from names the folder of a release, and that curl or wget is installed"
}

# Sets `version` to the one that the index was signed for.
verify_index() {
    has minisign || die "minisign is needed to check the signature" "install it (apt install minisign), or give --sha256 HEX"
    fetch SHA256SUMS.minisig
    comment=$(minisign -V -Q -P "$key" -m "$work/SHA256SUMS") || die "the release is not signed by the key $key" "get it again from its maintainer"
    version=$(printf '%s\n' "$comment" | sed -n 's/^cyborgy \([^ ]*\) SHA256SUMS$/\1/p')
    [ -n "$version" ] || die "the signature was made for something else" "get the release again from its maintainer"
}

# In a function, so that a script which is cut short as it is piped in does nothing.
main() {
    from=$default_url prefix='' key='' pin='' version='' downgrade=''
    while [ $# -gt 0 ]; do
        case $1 in
        -h | --help) usage && exit ;;
        --allow-downgrade) downgrade=$1 && shift && continue ;;
        --*=*) option=${1%%=*} value=${1#*=} ;;
        *) option=$1 value=${2:-} && { [ $# -lt 2 ] || shift; } ;;
        esac
        shift
        case $option in
        --from) from=${value%/} ;;
        --prefix) prefix=$value ;;
        --key) key=$value ;;
        --sha256) pin=$(printf %s "$value" | tr A-F a-f) ;;
        *) value='' ;;
        esac
        [ -n "$value" ] || { usage >&2 && exit 2; }
    done
    [ -n "$key$pin" ] || key=$default_key
    [ -n "$key$pin" ] || die "this script trusts no signing key" "give --key KEY, or pin the tarball with --sha256 HEX"
    [ -n "$from" ] || die "this script knows no place for releases" "give --from URL"
    case $(uname -sm) in
    'Linux x86_64' | 'Linux aarch64') suffix=-$(uname -m)-unknown-linux-musl ;;
    *) die "there are releases only for Linux on x86_64 and aarch64" "use the container image" ;;
    esac

    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    trap 'exit 130' HUP INT TERM
    fetch SHA256SUMS
    [ -z "$key" ] || verify_index
    entry=$(grep -E "^[0-9a-f]{64}  cyborgy-[0-9A-Za-z.+-]+$suffix\\.tar\\.gz\$" "$work/SHA256SUMS" | head -n 1)
    tarball=${entry##* }
    tree=${tarball%.tar.gz}
    if [ -z "$entry" ] || { [ -n "$version" ] && [ "$tree" != "cyborgy-$version$suffix" ]; }; then
        die "the release has no tarball for $(uname -m)" "check --from"
    fi

    fetch "$tarball"
    digest=$(sha256sum <"$work/$tarball" | cut -c1-64)
    for wanted in "${entry%% *}" ${pin:+"$pin"}; do
        [ "$digest" = "$wanted" ] || die "$tarball has the SHA-256 $digest, and not $wanted" "try again, and tell its maintainer if it stays so"
    done
    if tar -tzf "$work/$tarball" | awk -v top="$tree/" 'index($0, top) != 1 || /(^|\/)\.\.(\/|$)/' | grep -q .; then
        die "$tarball has an entry that leaves its folder" "tell its maintainer"
    fi
    tar -xzf "$work/$tarball" -C "$work"
    CYBORGY_PIN_SHA256='' "$work/$tree/bin/cyborgy" --version >/dev/null || die "the binary does not run here" "if $work forbids programs, set TMPDIR to another folder"
    "$work/$tree/bin/cyborgy" self install ${prefix:+--prefix "$prefix"} ${downgrade:+"$downgrade"}
}

main "$@"
