# A stub of the nixpkgs package set, with only the attributes that the project's flake uses.
{ system, overlays }:
let
  # Returns a derivation that cannot be built. It stores its arguments as JSON in `given`, so
  # evaluating the derivation also evaluates every argument.
  stub = name: args: derivation {
    inherit name system;
    builder = "/bin/false";
    given = builtins.toJSON args;
  };

  # Returns a stub for a package that takes no arguments. The 0 is only a placeholder.
  stubPackage = name: stub name 0;

  basePackages = {
    inherit stub;

    actionlint = stubPackage "actionlint";
    cargo-deny = stubPackage "cargo-deny";
    minisign = stubPackage "minisign";
    nodejs_22 = stubPackage "nodejs_22";
    shellcheck = stubPackage "shellcheck";

    lib.licenses.mit = "MIT";
    pkgsStatic.stdenv.cc = stubPackage "cc" // { targetPrefix = "musl-"; };
    dockerTools.buildLayeredImage = stub "image";
    runCommand = name: attrs: script: stub name [ attrs script ];
  };

  # The real nixpkgs gives an overlay the final and the previous package set. Here both are the
  # previous one.
  applyOverlay = pkgs: overlay: pkgs // overlay pkgs pkgs;
in
builtins.foldl' applyOverlay basePackages overlays
