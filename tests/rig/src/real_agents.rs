//! Configures the real agent CLIs to use a [`MockModel`], and checks that they cannot reach
//! anything else on the network.

use std::fs;

use serde_json::json;

use crate::{MockModel, World};

impl World {
    /// Puts the pinned agents on PATH. Starts a mock model, configures every agent to use it with a
    /// dummy key, and returns it. Unattended agents then run in the sandbox.
    pub fn with_real_agents(&mut self) -> MockModel {
        Self::assert_offline();
        let agents_path =
            std::env::var_os("CYBORGY_TEST_PATH").expect("scripts/test installs the agents");
        self.append_to_path(agents_path);
        self.enable_sandbox();

        let model = MockModel::start();
        let base_url = model.url();
        let openai_url = format!("{base_url}/v1");

        // The config files of Codex and Grok name this variable as the source of their API key.
        self.set_env("SCRIPTED_KEY", "dummy");
        self.configure_claude(&base_url);
        self.configure_codex(&openai_url);
        self.configure_gemini(&base_url);
        self.configure_opencode(&openai_url);
        self.configure_copilot(&openai_url);
        self.configure_grok(&openai_url);
        self.configure_pi(&openai_url);
        model
    }

    /// Makes `pi` run version 0.73, the last release under the npm package name that PI had before
    /// version 1.0.
    pub fn use_pi_0_73(&self) {
        let old_pi = self.run_ok("sh -c 'command -v pi-0.73'");
        self.symlink("bin/pi", old_pi);
    }

    /// Asserts that loopback is the only network interface. Third-party programs may run only in
    /// such a network namespace.
    pub fn assert_offline() {
        let devices = fs::read_to_string("/proc/self/net/dev").unwrap();
        let only_has_loopback = devices
            .lines()
            .filter_map(|line| line.split_once(':'))
            .all(|(interface, _)| interface.trim() == "lo");
        assert!(only_has_loopback, "run this through scripts/test, which cuts off the network");
    }

    fn configure_claude(&mut self, url: &str) {
        self.set_env("ANTHROPIC_BASE_URL", url);
        self.set_env("ANTHROPIC_API_KEY", "sk-dummy");
        self.set_env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
        self.set_env("CLAUDE_CODE_MAX_RETRIES", "1");
    }

    fn configure_codex(&self, url: &str) {
        let config = format!(
            "model = 'scripted'\n\
             model_provider = 'scripted'\n\
             check_for_update_on_startup = false\n\
             analytics.enabled = false\n\
             model_providers.scripted = {{ name = 'scripted', base_url = '{url}', \
             env_key = 'SCRIPTED_KEY', wire_api = 'responses' }}\n"
        );
        self.write("home/.codex/config.toml", config);
    }

    fn configure_gemini(&mut self, url: &str) {
        self.set_env("GOOGLE_GEMINI_BASE_URL", url);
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
    }

    fn configure_opencode(&mut self, url: &str) {
        for feature in ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"] {
            self.set_env(&format!("OPENCODE_DISABLE_{feature}"), "1");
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
    }

    fn configure_copilot(&mut self, url: &str) {
        self.set_env("COPILOT_OFFLINE", "true");
        self.set_env("COPILOT_AUTO_UPDATE", "false");
        self.set_env("COPILOT_PROVIDER_BASE_URL", url);
        self.set_env("COPILOT_PROVIDER_API_KEY", "dummy");
        self.set_env("COPILOT_PROVIDER_MAX_PROMPT_TOKENS", "900000");
        self.set_env("COPILOT_MODEL", "scripted");
    }

    fn configure_grok(&mut self, url: &str) {
        self.set_env("GROK_DISABLE_AUTOUPDATER", "1");
        self.set_env("GROK_TELEMETRY_ENABLED", "0");
        let config = format!(
            "[models]\n\
             default = 'scripted'\n\
             [features]\n\
             remote_fetch = false\n\
             [model.scripted]\n\
             model = 'scripted'\n\
             base_url = '{url}'\n\
             env_key = 'SCRIPTED_KEY'\n\
             api_backend = 'chat_completions'\n\
             context_window = 1000000\n"
        );
        self.write("home/.grok/config.toml", config);
    }

    fn configure_pi(&mut self, url: &str) {
        self.set_env("PI_OFFLINE", "1");
        let provider = json!({
            "baseUrl": url,
            "api": "openai-completions",
            "apiKey": "dummy",
            "models": [
                {"id": "scripted", "contextWindow": 500_000},
                {"id": "other-model", "reasoning": true},
            ],
        });
        let models = json!({"providers": {"lab": provider}});
        self.write("home/.pi/agent/models.json", models.to_string());

        let settings = json!({"defaultProvider": "lab", "defaultModel": "scripted"});
        self.write("home/.pi/agent/settings.json", settings.to_string());
    }
}
