use std::process::ExitCode;

// musl's own allocator is several times slower. This one also serves SQLite.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cyborgy::main()
}
