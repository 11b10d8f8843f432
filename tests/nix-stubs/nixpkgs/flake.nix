{
  outputs = _: {
    lib.genAttrs = names: value: builtins.listToAttrs (map (name: { inherit name; value = value name; }) names);
  };
}
