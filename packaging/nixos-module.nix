# services.cyborgy. The flake's `nixosModules.default` gives it the flake's package.
{ config, lib, ... }:
let
  inherit (lib) mkOption types;
  settings = config.services.cyborgy;
  home = "/var/lib/cyborgy";
  arguments = [ "${settings.package}/bin/cyborgy" "serve" "--listen" settings.listen "--public-url" settings.publicUrl ];
in
{
  options.services.cyborgy = {
    enable = lib.mkEnableOption "the Cyborgy team server";
    package = mkOption { type = types.package; description = "The package to run."; };
    publicUrl = mkOption {
      type = types.str;
      example = "https://cyborgy.example.com";
      description = "The https address of the reverse proxy before it.";
    };
    listen = mkOption { type = types.str; default = "127.0.0.1:7420"; description = "The address and port to listen on."; };
    environmentFile = mkOption {
      type = types.nullOr types.str;
      default = null;
      description = "A file outside the Nix store that sets CYBORGY_DATABASE_URL, to use PostgreSQL.";
    };
  };

  config = lib.mkIf settings.enable {
    environment.systemPackages = [ settings.package ];
    users.groups.cyborgy = { };
    users.users.cyborgy = { inherit home; isSystemUser = true; group = "cyborgy"; };

    # As in cyborgy.service, which gives the reasons.
    systemd.services.cyborgy = {
      description = "Cyborgy team server";
      wantedBy = [ "multi-user.target" ];
      after = [ "network.target" "postgresql.service" ];
      environment.HOME = home;
      serviceConfig = {
        Type = "exec";
        ExecStart = lib.escapeShellArgs arguments;
        EnvironmentFile = lib.mkIf (settings.environmentFile != null) settings.environmentFile;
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
