//! Points the real agents at a scripted model, where they can reach nothing else.

use std::fs;

use crate::{Model, World};

impl World {
    /// Puts the pinned agents on PATH, configured for the model that this returns.
    pub fn with_real_agents(&mut self) -> Model {
        Self::assert_offline();
        self.append_to_path(
            std::env::var_os("CYBORGY_TEST_PATH").expect("scripts/test installs the agents"),
        );
        let model = Model::start();
        let url = model.url();

        self.set("ANTHROPIC_BASE_URL", &url);
        self.set("ANTHROPIC_API_KEY", "sk-dummy");
        self.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
        self.set("CLAUDE_CODE_MAX_RETRIES", "1");

        self.set("SCRIPTED_KEY", "dummy");
        self.write(
            "home/.codex/config.toml",
            format!(
                "model = 'scripted'\nmodel_provider = 'scripted'\ncheck_for_update_on_startup = false\n\
                 analytics.enabled = false\nmodel_providers.scripted = {{ name = 'scripted', base_url = '{url}/v1', \
                 env_key = 'SCRIPTED_KEY', wire_api = 'responses' }}\n"
            ),
        );
        model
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
