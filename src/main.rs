//! Sets the allocator of the `cyborgy` executable, and calls the library's entry point.

use std::process::ExitCode;

// musl's own allocator is several times slower than mimalloc. mimalloc also overrides C's `malloc`,
// so SQLite uses it too.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cyborgy::main()
}
