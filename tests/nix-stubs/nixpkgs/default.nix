# Stands in for nixpkgs. A stub's derivation holds all that it was given, so evaluating one evaluates that.
{ system, overlays }:
let
  stub = name: given: derivation { inherit name system; builder = "/bin/false"; given = builtins.toJSON given; };
  tools = builtins.mapAttrs stub { actionlint = 0; cargo-deny = 0; minisign = 0; nodejs_22 = 0; shellcheck = 0; };
  base = tools // {
    inherit stub;
    lib.licenses.mit = "MIT";
    pkgsStatic.stdenv.cc = stub "cc" 0 // { targetPrefix = "musl-"; };
    dockerTools.buildLayeredImage = stub "image";
    runCommand = name: given: script: stub name [ given script ];
  };
in
builtins.foldl' (pkgs: overlay: pkgs // overlay pkgs pkgs) base overlays
