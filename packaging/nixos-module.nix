# Defines the NixOS module `services.cyborgy`, which runs the team server. The flake's
# `nixosModules.default` imports it, and makes the flake's package the default for `package`.
{ config, lib, ... }:
let
  inherit (lib) mkOption types;
  cfg = config.services.cyborgy;
  home = "/var/lib/cyborgy";
  serveCommand = [
    "${cfg.package}/bin/cyborgy"
    "serve"
    "--listen"
    cfg.listen
    "--public-url"
    cfg.publicUrl
  ];
in
{
  options.services.cyborgy = {
    enable = lib.mkEnableOption "the Cyborgy team server";
    package = mkOption {
      type = types.package;
      description = "The package to run.";
    };
    publicUrl = mkOption {
      type = types.str;
      example = "https://cyborgy.example.com";
      description = "The https address of the reverse proxy before it.";
    };
    listen = mkOption {
      type = types.str;
      default = "127.0.0.1:7420";
      description = "The address and port to listen on.";
    };
    environmentFile = mkOption {
      type = types.nullOr types.str;
      default = null;
      description = "A file outside the Nix store that sets CYBORGY_DATABASE_URL, to use PostgreSQL.";
    };
  };

  config = lib.mkIf cfg.enable {
    environment.systemPackages = [ cfg.package ];
    users.groups.cyborgy = { };
    users.users.cyborgy = {
      inherit home;
      isSystemUser = true;
      group = "cyborgy";
    };

    # This unit mirrors packaging/cyborgy.service, whose comments explain the settings.
    systemd.services.cyborgy = {
      description = "Cyborgy team server";
      wantedBy = [ "multi-user.target" ];
      after = [ "network.target" "postgresql.service" ];
      environment.HOME = home;
      serviceConfig = {
        Type = "exec";
        ExecStart = lib.escapeShellArgs serveCommand;
        EnvironmentFile = lib.mkIf (cfg.environmentFile != null) cfg.environmentFile;
        Restart = "on-failure";
        StandardOutput = "null";
        StandardError = "journal";
        User = "cyborgy";
        StateDirectory = "cyborgy";
        StateDirectoryMode = "0700";
        CapabilityBoundingSet = "";
        NoNewPrivileges = true;
        PrivateDevices = true;
        PrivateTmp = true;
        ProtectHome = true;
        ProtectSystem = "strict";
        RestrictAddressFamilies = [ "AF_INET" "AF_INET6" "AF_UNIX" ];
        RestrictNamespaces = true;
        SystemCallFilter = "@system-service";
      };
    };
  };
}
