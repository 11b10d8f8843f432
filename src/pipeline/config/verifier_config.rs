//! Reads and merges the verifier's settings, so that a project never receives the user's API key.
//!
//! The verifier is the model that judges the work of an agent's stage that has no contract.

use url::Url;

use super::agent_preferences::AgentPreferences;
use super::yaml_reader::{Severity, YamlField};
use crate::error::{Error, Result};
use crate::sys::env::Env;

/// The default model name, which leaves the choice of model to the endpoint or the agent.
pub const AUTO_MODEL: &str = "auto";
/// The endpoint that is used if no `base_url` is set.
pub const DEFAULT_BASE_URL: &str = "https://api.openai.com/v1";
/// The hint for an error that the verifier's settings may have caused.
pub const CHECK_CONFIG_HINT: &str = "check `llm:` in ~/.cybervisor/config.yaml and any \
                                    CYBERVISOR_LLM_ variable, then run `cybervisor resume`";

/// The keys of the `llm:` section in a settings file.
const KEYS: [&str; 4] = ["api_key", "base_url", "model", "agent"];

/// The verifier's settings, either from one source or merged from all sources.
///
/// It does not derive `Debug`, which would print the API key.
#[derive(Clone, Default, PartialEq)]
pub struct VerifierConfig {
    /// The API key for the chat endpoint.
    pub api_key: Option<String>,
    /// The base URL of an OpenAI-compatible chat endpoint.
    pub base_url: Option<String>,
    /// The model that judges the work.
    pub model: Option<String>,
    /// The agent that acts as the verifier instead of a chat endpoint.
    pub agent: Option<String>,
    /// Whether `base_url` comes from the project's settings file.
    pub is_url_from_project: bool,
}

impl VerifierConfig {
    /// Parses the `llm:` section of a settings file. Reports an unknown agent or an invalid URL.
    pub fn parse(field: YamlField<'_>) -> Self {
        let map = field.map_with_keys(&KEYS);
        if let Some(agent_field) = map.get("agent") {
            // This call is only for its diagnostics. The value is read below, like the others.
            AgentPreferences::parse_agent(agent_field);
        }
        if let Some(url_field) = map.get("base_url")
            && let Some(url) = url_field.node.text()
            && let Err(error) = parse_base_url(url)
        {
            url_field.report(Severity::Suspect, error);
        }
        Self::from_lookup(|key| map.get(key)?.text().map(str::to_owned))
    }

    /// Reads the settings from the `CYBERVISOR_LLM_*` environment variables.
    pub fn from_env(env: &Env) -> Self {
        Self::from_lookup(|key| env.var_string(&format!("CYBERVISOR_LLM_{}", key.to_uppercase())))
    }

    /// Builds the settings from a function that returns the value of a key. Values are trimmed, and
    /// a blank value counts as unset.
    fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let non_blank_value = |key| {
            let value = lookup(key)?.trim().to_owned();
            if value.is_empty() { None } else { Some(value) }
        };
        Self {
            api_key: non_blank_value("api_key"),
            base_url: non_blank_value("base_url"),
            model: non_blank_value("model"),
            agent: non_blank_value("agent"),
            is_url_from_project: false,
        }
    }

    /// Merges the three sources of settings. Environment variables take precedence over the
    /// project's file, which takes precedence over the user's file.
    ///
    /// If the project chose the URL, the result has the project's own API key or none, so that the
    /// user's key is never sent there.
    pub fn merge(env_vars: Self, project: Option<&Self>, user: Self) -> Self {
        let project = project.cloned().unwrap_or_default();
        // The first source that selects a verifier decides between an agent and an endpoint.
        let agent = [&env_vars, &project, &user]
            .into_iter()
            .find(|source| source.selects_verifier())
            .and_then(|source| source.agent.clone());
        let model = env_vars
            .model
            .or_else(|| project.model_for(agent.as_deref()))
            .or_else(|| user.model_for(agent.as_deref()));

        let user_url = user.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL).trim_end_matches('/');
        let project_has_other_url =
            project.base_url.as_ref().is_some_and(|url| url.trim_end_matches('/') != user_url);
        if env_vars.base_url.is_none() && project_has_other_url {
            return Self {
                api_key: project.api_key,
                base_url: project.base_url,
                model,
                agent,
                is_url_from_project: true,
            };
        }
        Self {
            api_key: env_vars.api_key.or(project.api_key).or(user.api_key),
            base_url: env_vars.base_url.or(user.base_url),
            model,
            agent,
            is_url_from_project: false,
        }
    }

    /// Returns whether this source selects a verifier, by naming an agent or by giving an API key.
    fn selects_verifier(&self) -> bool {
        self.agent.is_some() || self.api_key.is_some()
    }

    /// Returns this source's model, or `None` if the source selects a different verifier than
    /// `chosen_agent`, because the model is then meant for that other verifier. `chosen_agent` is
    /// `None` if the chosen verifier is an endpoint.
    fn model_for(&self, chosen_agent: Option<&str>) -> Option<String> {
        if self.selects_verifier() && self.agent.as_deref() != chosen_agent {
            return None;
        }
        self.model.clone()
    }
}

/// Parses the verifier's `base_url`, which has to be an HTTP or HTTPS URL.
pub fn parse_base_url(base_url: &str) -> Result<Url> {
    if let Ok(url) = Url::parse(base_url)
        && matches!(url.scheme(), "http" | "https")
    {
        return Ok(url);
    }
    let error = Error::invalid("the verifier's `base_url` is not a web address");
    Err(error.hint(format!("write it like {DEFAULT_BASE_URL}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Generates settings in which any subset of the keys is set. Every value is `source_name`, so
    /// that a merged value shows which source it came from.
    fn any_config(source_name: &'static str) -> impl Strategy<Value = VerifierConfig> {
        let any_keys = prop::sample::subsequence(KEYS.to_vec(), 0..=KEYS.len());
        any_keys.prop_map(move |keys| {
            VerifierConfig::from_lookup(|key| keys.contains(&key).then(|| source_name.to_owned()))
        })
    }

    // Proptest needs `Debug` to print a failing case.
    impl std::fmt::Debug for VerifierConfig {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            [&self.api_key, &self.base_url, &self.model, &self.agent].fmt(f)
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_url_from_the_project_gets_only_the_projects_api_key(
            env_vars in any_config("variables"),
            project in any_config("project"),
            user in any_config("user"),
        ) {
            let merged = VerifierConfig::merge(env_vars.clone(), Some(&project), user);
            if merged.base_url.as_deref() == Some("project") {
                prop_assert_eq!(merged.api_key, project.api_key);
                prop_assert_eq!(env_vars.base_url, None);
            } else if env_vars.api_key.is_some() {
                prop_assert_eq!(merged.api_key, env_vars.api_key);
                prop_assert_eq!(merged.agent, env_vars.agent);
            }
        }
    }
}
