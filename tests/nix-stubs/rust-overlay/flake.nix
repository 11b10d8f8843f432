# A stub of the rust-overlay flake. It needs no outputs, because the project's flake imports
# `default.nix` directly.
{
  # The project's flake overrides this input, so the stub declares it too.
  inputs.nixpkgs.follows = "";

  outputs = _: { };
}
