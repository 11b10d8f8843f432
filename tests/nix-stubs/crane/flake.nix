# A stub of crane, the Nix library that builds Rust projects. It lets `tests/release/flake.rs`
# evaluate the project's flake without a network.
{
  outputs = _: {
    mkLib = pkgs: {
      overrideToolchain = selectToolchain:
        let
          # Returns a fake crane function, whose result records the toolchain and the arguments.
          stubFunction = name: args: pkgs.stub name [ (selectToolchain pkgs) args ];
        in
        {
          buildDepsOnly = stubFunction "buildDepsOnly";
          buildPackage = stubFunction "buildPackage";
          cargoClippy = stubFunction "cargoClippy";
          cargoFmt = stubFunction "cargoFmt";
          cargoTest = stubFunction "cargoTest";
          devShell = stubFunction "devShell";
        };
    };
  };
}
