# What the build needs of the checkout. Folders go in whole: `src` also holds the SQL, prompts and
# scripts that the binary embeds, which crane's own filter would drop.
let
  root = toString ../.;
  kept = [ ".cargo" ".clippy.toml" ".rustfmt.toml" "Cargo.lock" "Cargo.toml" "LICENSE" "src" "tests" ];
  isUnder = path: top: path == "${root}/${top}" || isPrefix "${root}/${top}/" path;
  isPrefix = prefix: text: builtins.substring 0 (builtins.stringLength prefix) text == prefix;
in
builtins.path {
  name = "cyborgy-source";
  path = ../.;
  filter = path: _: builtins.any (isUnder path) kept && baseNameOf path != "node_modules";
}
