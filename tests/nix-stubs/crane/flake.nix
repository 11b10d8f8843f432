{
  outputs = _: {
    mkLib = pkgs: {
      overrideToolchain = toolchain: builtins.mapAttrs (name: _: given: pkgs.stub name [ (toolchain pkgs) given ]) {
        buildDepsOnly = 0; buildPackage = 0; cargoClippy = 0; cargoFmt = 0; cargoTest = 0; devShell = 0;
      };
    };
  };
}
