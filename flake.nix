# Builds Cyborgy as a static binary and as a container image, and provides its NixOS modules.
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

      # Returns the packages, apps, checks and development shells for one system.
      outputsFor = system:
        let
          pkgs = import nixpkgs {
            inherit system;
            overlays = [ (import rust-overlay) ];
          };
          target = builtins.replaceStrings [ "-linux" ] [ "-unknown-linux-musl" ] system;
          craneLib = (crane.mkLib pkgs).overrideToolchain (pkgs:
            pkgs.rust-bin.stable."${manifest.rust-version}.0".minimal.override {
              targets = [ target ];
              extensions = [ "clippy" "rustfmt" ];
            });

          # The musl compiler builds only the C code. Using it as the linker too would produce a
          # dynamically linked binary.
          muslCompiler = pkgs.pkgsStatic.stdenv.cc;
          compilerVariable = "CC_${builtins.replaceStrings [ "-" ] [ "_" ] target}";
          compilerEnv = {
            ${compilerVariable} = "${muslCompiler}/bin/${muslCompiler.targetPrefix}cc";
          };

          # Fortification turns on the optimizer, and AWS-LC's entropy source must be built without
          # optimization.
          hardeningDisable = [ "fortify" ];

          # `sourceArgs` is what every use of crane needs, and `buildArgs` what a compilation does.
          sourceArgs = {
            inherit (manifest) version;
            pname = manifest.name;
            src = import ./packaging/source.nix;
          };
          buildArgs = sourceArgs // compilerEnv // {
            inherit hardeningDisable;
            strictDeps = true;
            CARGO_BUILD_TARGET = target;
            CARGO_BUILD_RUSTFLAGS = "-C target-feature=+crt-static";
          };

          # By default crane checks the dependencies, builds them, and builds them again for tests.
          # The package needs only the build.
          packageDeps = craneLib.buildDepsOnly (buildArgs // {
            doCheck = false;
            cargoCheckCommand = "true";
          });
          # The checks have dependencies of their own, in the profile that compiles fastest.
          debugArgs = buildArgs // { CARGO_PROFILE = "dev"; };
          checkArgs = debugArgs // { cargoArtifacts = craneLib.buildDepsOnly debugArgs; };

          cyborgy = craneLib.buildPackage (buildArgs // {
            cargoArtifacts = packageDeps;
            doCheck = false;
            # `self stage` lays out the binary with its entry points, manual pages and completions.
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

          mkApp = name: {
            type = "app";
            program = "${cyborgy}/bin/${name}";
            meta.description = "Run ${name}";
          };
        in
        {
          packages = {
            inherit cyborgy image;
            default = cyborgy;
          };
          apps = genAttrs entryPoints mkApp // { default = mkApp "cyborgy"; };

          # The other tests need /usr/bin, real agents or root, so only scripts/test runs them.
          checks = {
            clippy = craneLib.cargoClippy (checkArgs // {
              cargoClippyExtraArgs = "--all-targets -- -D warnings";
            });
            format = craneLib.cargoFmt sourceArgs;
            unit = craneLib.cargoTest (checkArgs // { cargoTestExtraArgs = "--lib"; });
            smoke = pkgs.runCommand "cyborgy-smoke" { nativeBuildInputs = [ cyborgy ]; } ''
              sh ${./packaging/smoke.sh}
              touch $out
            '';
          };

          devShells.default = craneLib.devShell (compilerEnv // {
            inherit hardeningDisable;
            packages = with pkgs; [ actionlint cargo-deny minisign nodejs_22 shellcheck ];
          });
        };

      # A flake's outputs are keyed by kind first and by system second, so swap the two levels.
      outputsBySystem = genAttrs [ "x86_64-linux" "aarch64-linux" ] outputsFor;
      outputsOfKind = kind: builtins.mapAttrs (_system: outputs: outputs.${kind}) outputsBySystem;
      outputsByKind = genAttrs [ "packages" "apps" "checks" "devShells" ] outputsOfKind;
    in
    outputsByKind // {
      nixosModules.default = { lib, pkgs, ... }: {
        imports = [ ./packaging/nixos-module.nix ./packaging/nixos-worker.nix ];
        services.cyborgy.package =
          lib.mkDefault self.packages.${pkgs.stdenv.hostPlatform.system}.default;
      };
      overlays.default = final: _prev: {
        inherit (self.packages.${final.stdenv.hostPlatform.system}) cyborgy;
      };
    };
}
