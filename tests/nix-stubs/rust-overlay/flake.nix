{ inputs.nixpkgs.follows = ""; outputs = _: { }; }
