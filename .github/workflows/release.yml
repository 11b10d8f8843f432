# Publishes the release that a tag names. docs/development/releasing.md lists the variable and the secret that it needs.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  # Part of what makes a release reproducible.
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --component clippy,rustfmt
      - run: .ci/run

  nix:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: cachix/install-nix-action@v31
      - run: nix build --print-build-logs --no-update-lock-file . .#image
      - run: nix flake check --print-build-logs --no-update-lock-file

  # Dependencies run code as they are built, so this job never sees the secret key.
  build:
    runs-on: ubuntu-24.04
    env:
      CYBORGY_RELEASE_KEY: ${{ vars.CYBORGY_RELEASE_KEY }}
      CYBORGY_RELEASE_URL: ${{ github.server_url }}/${{ github.repository }}/releases/latest/download
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Check the tag and the key
        run: |
          test "$GITHUB_REF_NAME" = "v$(cargo pkgid | sed 's/.*[#@]//')"
          test -n "$CYBORGY_RELEASE_KEY"
      - run: scripts/release build
      # An artifact would lose the links and the modes.
      - run: tar --create --file trees.tar --directory dist .
      - uses: actions/upload-artifact@v4
        with:
          name: trees
          path: trees.tar

  publish:
    needs: [test, nix, build]
    runs-on: ubuntu-24.04
    environment: release
    env:
      CYBORGY_RELEASE_KEY: ${{ vars.CYBORGY_RELEASE_KEY }}
      # Each release's install.sh installs that release.
      CYBORGY_RELEASE_URL: ${{ github.server_url }}/${{ github.repository }}/releases/download/${{ github.ref_name }}
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          name: trees
          path: ${{ runner.temp }}
      # Into dist/ alone, so that nothing from the build can replace the script that gets the key.
      - run: mkdir dist && tar --extract --file "$RUNNER_TEMP/trees.tar" --directory dist
      - name: Sign the tarballs
        env:
          SECRET_KEY: ${{ secrets.CYBORGY_SIGNING_KEY }}
        run: |
          CYBORGY_SIGNING_KEY=$(mktemp) && export CYBORGY_SIGNING_KEY
          trap 'rm "$CYBORGY_SIGNING_KEY"' EXIT
          printenv SECRET_KEY >"$CYBORGY_SIGNING_KEY"
          scripts/release sign

      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Push the images
        run: |
          for target in minimal worker; do
            image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
            [[ $target == minimal ]] || image+=-$target
            docker buildx build --target "$target" --platform linux/amd64,linux/arm64 \
              --build-arg BINARY=release --build-arg "RELEASE_KEY=$CYBORGY_RELEASE_KEY" \
              --tag "$image" --metadata-file pushed.json --push .
            pinned=$image@$(jq --raw-output '."containerimage.digest"' pushed.json)
            docker run --rm --entrypoint cyborgy "$pinned" self verify
            echo "$pinned" >>images
          done

      # The tarballs come out the same again, so the images hold what the index lists.
      - name: Sign the index, with the images
        env:
          SECRET_KEY: ${{ secrets.CYBORGY_SIGNING_KEY }}
        run: |
          CYBORGY_SIGNING_KEY=$(mktemp) && export CYBORGY_SIGNING_KEY
          trap 'rm "$CYBORGY_SIGNING_KEY"' EXIT
          printenv SECRET_KEY >"$CYBORGY_SIGNING_KEY"
          xargs --arg-file images scripts/release sign
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          prerelease=false
          [[ $GITHUB_REF_NAME != *-* ]] || prerelease=true
          gh release create "$GITHUB_REF_NAME" --verify-tag --prerelease="$prerelease" --notes-file CHANGELOG.md \
            dist/*.tar.gz dist/*.minisig dist/SHA256SUMS dist/install.sh
