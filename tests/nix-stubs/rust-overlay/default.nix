# A stub of rust-overlay that provides only the Rust version in the project's `rust-version`.
#
# The real rust-overlay that `flake.lock` pins has Rust up to 1.97.1. To raise `rust-version` above
# that, update the pin as well as the version here.
final: _prev: {
  rust-bin.stable."1.95.0".minimal.override = final.stub "rust";
}
