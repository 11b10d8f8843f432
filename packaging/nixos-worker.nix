# Defines the NixOS module `services.cyborgy.worker`, which runs a worker. It uses the package in
# `services.cyborgy.package`, whether or not the server is enabled.
{ config, lib, pkgs, ... }:
let
  inherit (lib) mkOption types;
  inherit (config.services.cyborgy) package worker;
  startCommand = [ "${package}/bin/cyborgy" "worker" "start" "--foreground" "--name" worker.name ];
in
{
  options.services.cyborgy.worker = {
    enable = lib.mkEnableOption "a Cyborgy worker";
    user = mkOption {
      type = types.str;
      description = "The user whose agents, logins and files it uses.";
    };
    name = mkOption {
      type = types.str;
      default = config.networking.hostName;
      defaultText = "the host's name";
      description = "What `--worker` calls it.";
    };
    root = mkOption {
      type = types.str;
      default = "~";
      description = "The folder of sessions that name none.";
    };
    path = mkOption {
      type = types.listOf types.package;
      default = [ ];
      description = "The agents, Git, and the tools that they need.";
    };
    environmentFile = mkOption {
      type = types.nullOr types.str;
      default = null;
      description = "A file outside the Nix store that sets API keys, and CYBORGY_API_URL with CYBORGY_TOKEN.";
    };
  };

  config = lib.mkIf worker.enable {
    environment.systemPackages = [ package ];

    # This unit mirrors packaging/cyborgy-worker@.service, whose comments explain the settings.
    systemd.services.cyborgy-worker = {
      description = "Cyborgy worker";
      wantedBy = [ "multi-user.target" ];
      wants = [ "network-online.target" ];
      after = [ "network-online.target" ];
      # A service's default PATH has no shell, and agents run their commands in one.
      path = worker.path ++ [ pkgs.bash ];
      serviceConfig = {
        Type = "exec";
        User = worker.user;
        WorkingDirectory = worker.root;
        EnvironmentFile = lib.mkIf (worker.environmentFile != null) worker.environmentFile;
        ExecStart = lib.escapeShellArgs startCommand;
        Restart = "on-failure";
        RestartSec = 5;
        RestartPreventExitStatus = 78;
        KillMode = "mixed";
      };
    };
  };
}
