{
  description = "The same memory, skills and roles for every coding agent";

  inputs = {
    nixpkgs.url = "github:NixOS/nixpkgs/nixpkgs-unstable";
    crane.url = "github:ipetkov/crane";
    rust-overlay = {
      url = "github:oxalica/rust-overlay";
      inputs.nixpkgs.follows = "nixpkgs";
    };
  };

  outputs = { self, nixpkgs, crane, rust-overlay }:
    let
      inherit (nixpkgs.lib) genAttrs;
      manifest = (builtins.fromTOML (builtins.readFile ./Cargo.toml)).package;
      entryPoints = [ "cybervisor" "cybo" "cyborgy" "cyborgy-dev" "cyborgy-mcp" "cyborgy-mcp-dev" ];

      outputsFor = system:
        let
          pkgs = import nixpkgs { inherit system; overlays = [ (import rust-overlay) ]; };
          target = builtins.replaceStrings [ "-linux" ] [ "-unknown-linux-musl" ] system;
          craneLib = (crane.mkLib pkgs).overrideToolchain (pkgs:
            pkgs.rust-bin.stable."${manifest.rust-version}.0".minimal.override {
              targets = [ target ];
              extensions = [ "clippy" "rustfmt" ];
            });

          # A musl compiler for the C parts only. As the linker it would give a dynamic binary.
          cc = pkgs.pkgsStatic.stdenv.cc;
          musl."CC_${builtins.replaceStrings [ "-" ] [ "_" ] target}" = "${cc}/bin/${cc.targetPrefix}cc";
          # Fortification turns on the optimizer, which AWS-LC's entropy source has to be built without.
          hardeningDisable = [ "fortify" ];
          source = { inherit (manifest) version; pname = manifest.name; src = import ./packaging/source.nix; };
          common = source // musl // {
            inherit hardeningDisable;
            strictDeps = true;
            CARGO_BUILD_TARGET = target;
            CARGO_BUILD_RUSTFLAGS = "-C target-feature=+crt-static";
          };
          withDependencies = common // { cargoArtifacts = craneLib.buildDepsOnly common; };

          cyborgy = craneLib.buildPackage (withDependencies // {
            doCheck = false;
            postInstall = ''
              mv $out/bin/cyborgy "$TMPDIR/cyborgy"
              "$TMPDIR/cyborgy" self stage $out
            '';
            meta = {
              inherit (manifest) description;
              license = pkgs.lib.licenses.mit;
              mainProgram = "cyborgy";
            };
          });

          image = pkgs.dockerTools.buildLayeredImage {
            name = "cyborgy";
            tag = manifest.version;
            contents = [ cyborgy ];
            fakeRootCommands = "sh ${./packaging/image-root.sh} .";
            config = {
              Entrypoint = [ "/bin/cyborgy" ];
              Env = [ "HOME=/home/cyborgy" "PATH=/bin" ];
              User = "65532:65532";
              WorkingDir = "/work";
            };
          };

          app = name: { type = "app"; program = "${cyborgy}/bin/${name}"; meta.description = "Run ${name}"; };
        in
        {
          packages = { inherit cyborgy image; default = cyborgy; };
          apps = genAttrs entryPoints app // { default = app "cyborgy"; };
          # The other tests need /usr/bin, real agents or root, and so are left to scripts/test.
          checks = {
            clippy = craneLib.cargoClippy (withDependencies // { cargoClippyExtraArgs = "--all-targets -- -D warnings"; });
            format = craneLib.cargoFmt source;
            unit = craneLib.cargoTest (withDependencies // { cargoTestExtraArgs = "--lib"; });
            smoke = pkgs.runCommand "cyborgy-smoke" { nativeBuildInputs = [ cyborgy ]; } ''
              sh ${./packaging/smoke.sh}
              touch $out
            '';
          };
          devShells.default = craneLib.devShell (musl // {
            inherit hardeningDisable;
            packages = with pkgs; [ actionlint cargo-deny minisign nodejs_22 shellcheck ];
          });
        };

      bySystem = genAttrs [ "x86_64-linux" "aarch64-linux" ] outputsFor;
    in
    genAttrs [ "packages" "apps" "checks" "devShells" ] (kind: builtins.mapAttrs (_: outputs: outputs.${kind}) bySystem) // {
      nixosModules.default = { lib, pkgs, ... }: {
        imports = [ ./packaging/nixos-module.nix ./packaging/nixos-worker.nix ];
        services.cyborgy.package = lib.mkDefault self.packages.${pkgs.stdenv.hostPlatform.system}.default;
      };
      overlays.default = final: _prev: { inherit (self.packages.${final.stdenv.hostPlatform.system}) cyborgy; };
    };
}
