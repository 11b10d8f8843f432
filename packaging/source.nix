# Selects the parts of the checkout that the build needs.
#
# Directories are included whole, because `src` also holds the SQL, prompts and scripts that the
# binary embeds. Crane's own source filter would drop those.
let
  root = toString ../.;
  includedPaths = [
    ".cargo"
    ".clippy.toml"
    ".rustfmt.toml"
    "Cargo.lock"
    "Cargo.toml"
    "LICENSE"
    "crates"
    "src"
    "tests"
  ];

  hasPrefix = prefix: text: builtins.substring 0 (builtins.stringLength prefix) text == prefix;

  # Returns whether the absolute `path` is `includedPath` itself or lies below it.
  isWithin = path: includedPath:
    path == "${root}/${includedPath}" || hasPrefix "${root}/${includedPath}/" path;
in
builtins.path {
  name = "cyborgy-source";
  path = ../.;
  filter = path: _type:
    builtins.any (isWithin path) includedPaths && baseNameOf path != "node_modules";
}
