# Builds the flake and the images on every push, so that a release is not their first build.
name: Packages

on:
  push:
    branches: ["**"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: packages-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nix:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: cachix/install-nix-action@v31
      - run: nix flake check --print-build-logs --no-update-lock-file

  docker:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Build and start both images
        run: |
          for target in minimal worker; do
            docker build --target "$target" --tag "cyborgy-$target" .
            docker run --rm --entrypoint cyborgy "cyborgy-$target" --version
          done
