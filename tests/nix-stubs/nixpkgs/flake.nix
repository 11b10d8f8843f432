# A stub of the nixpkgs flake, with the one library function that the project's flake takes from it.
{
  outputs = _: {
    # Returns an attribute set that maps each of `names` to `valueFor name`.
    lib.genAttrs = names: valueFor:
      builtins.listToAttrs (map (name: { inherit name; value = valueFor name; }) names);
  };
}
