# The pinned rust-overlay has Rust up to 1.97.1. A newer `rust-version` needs a newer pin.
final: _: { rust-bin.stable."1.95.0".minimal.override = final.stub "rust"; }
