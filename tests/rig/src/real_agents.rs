//! Points the real agents at a scripted model, where they can reach nothing else.

use std::fs;

use serde_json::json;

use crate::{MockModel, World};

impl World {
    /// Puts the pinned agents on PATH, configured for the model that this returns.
    pub fn with_real_agents(&mut self) -> MockModel {
        Self::assert_offline();
        self.append_to_path(
            std::env::var_os("CYBORGY_TEST_PATH").expect("scripts/test installs the agents"),
        );
        let model = MockModel::start();
        let url = model.url();

        self.set_env("ANTHROPIC_BASE_URL", &url);
        self.set_env("ANTHROPIC_API_KEY", "sk-dummy");
        self.set_env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
        self.set_env("CLAUDE_CODE_MAX_RETRIES", "1");

        self.set_env("SCRIPTED_KEY", "dummy");
        self.write(
            "home/.codex/config.toml",
            format!(
                "model = 'scripted'\nmodel_provider = 'scripted'\ncheck_for_update_on_startup = false\n\
                 analytics.enabled = false\nmodel_providers.scripted = {{ name = 'scripted', base_url = '{url}/v1', \
                 env_key = 'SCRIPTED_KEY', wire_api = 'responses' }}\n"
            ),
        );

        self.set_env("GOOGLE_GEMINI_BASE_URL", &url);
        self.set_env("GEMINI_API_KEY", "dummy");
        self.set_env("GEMINI_CLI_TRUST_WORKSPACE", "true");
        self.set_env("GEMINI_CLI_NO_RELAUNCH", "true");
        let settings = json!({
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "model": {"name": "gemini-2.5-pro"},
            "privacy": {"usageStatisticsEnabled": false},
            "general": {"enableAutoUpdate": false, "enableAutoUpdateNotification": false},
        });
        self.write("home/.gemini/settings.json", settings.to_string());

        let url = format!("{url}/v1");
        for part in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"] {
            self.set_env(&format!("OPENCODE_DISABLE_{part}"), "1");
        }
        let provider = json!({
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": url, "apiKey": "dummy"},
            "models": {
                "scripted": {"limit": {"context": 1_000_000, "output": 4096}},
                "other-model": {},
            },
        });
        let config = json!({
            "model": "lab/scripted",
            "enabled_providers": ["lab"],
            "provider": {"lab": provider},
        });
        self.write("home/.config/opencode/opencode.json", config.to_string());

        self.set_env("COPILOT_OFFLINE", "true");
        self.set_env("COPILOT_AUTO_UPDATE", "false");
        self.set_env("COPILOT_PROVIDER_BASE_URL", &url);
        self.set_env("COPILOT_PROVIDER_API_KEY", "dummy");
        self.set_env("COPILOT_PROVIDER_MAX_PROMPT_TOKENS", "900000");
        self.set_env("COPILOT_MODEL", "scripted");

        self.set_env("GROK_DISABLE_AUTOUPDATER", "1");
        self.set_env("GROK_TELEMETRY_ENABLED", "0");
        self.write(
            "home/.grok/config.toml",
            format!(
                "[models]\ndefault = 'scripted'\n[features]\nremote_fetch = false\n[model.scripted]\nmodel = 'scripted'\n\
                 base_url = '{url}'\nenv_key = 'SCRIPTED_KEY'\napi_backend = 'chat_completions'\ncontext_window = 1000000\n"
            ),
        );

        self.set_env("PI_OFFLINE", "1");
        let models = json!([
            {"id": "scripted", "contextWindow": 500_000},
            {"id": "other-model", "reasoning": true},
        ]);
        let provider = json!({
            "baseUrl": url,
            "api": "openai-completions",
            "apiKey": "dummy",
            "models": models,
        });
        self.write(
            "home/.pi/agent/models.json",
            json!({"providers": {"lab": provider}}).to_string(),
        );
        self.write(
            "home/.pi/agent/settings.json",
            json!({"defaultProvider": "lab", "defaultModel": "scripted"}).to_string(),
        );
        model
    }

    /// Makes `pi` the last release of the package that it had before 1.0.
    pub fn use_old_pi(&self) {
        self.symlink("bin/pi", self.run_ok("sh -c 'command -v pi-0.73'"));
    }

    /// Other people's programs run only in a network namespace that has nothing but loopback.
    pub fn assert_offline() {
        let devices = fs::read_to_string("/proc/self/net/dev").unwrap();
        let mut names = devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
        assert!(
            names.all(|name| name == "lo"),
            "run this through scripts/test, which cuts off the network"
        );
    }
}
