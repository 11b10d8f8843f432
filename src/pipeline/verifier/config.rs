//! The verifier's settings, and the rule that a project never learns the user's key.

use url::Url;

use crate::error::{Error, Result};
use crate::pipeline::agent_selection::AgentPreferences;
use crate::pipeline::yaml_reader::{Severity, YamlField};
use crate::sys::env::Env;

pub const AUTO_MODEL: &str = "auto";
pub const DEFAULT_BASE_URL: &str = "https://api.openai.com/v1";
pub const CHECK_CONFIG_HINT: &str = "check `llm:` in ~/.cybervisor/config.yaml and any \
                                    CYBERVISOR_LLM_ variable, then run `cybervisor resume`";

/// It has no `Debug`, which would show the key.
#[derive(Clone, Default, PartialEq)]
pub struct VerifierConfig {
    pub api_key: Option<String>,
    pub base_url: Option<String>,
    pub model: Option<String>,
    pub agent: Option<String>,
    /// Whether a file in the project chose `base_url`.
    pub is_url_from_project: bool,
}

impl VerifierConfig {
    pub fn parse(field: YamlField<'_>) -> Self {
        let map = field.map_with_keys(&["api_key", "base_url", "model", "agent"]);
        map.get("agent").and_then(AgentPreferences::parse_agent);
        if let Some((field, Err(unusable))) =
            map.get("base_url").and_then(|field| Some((field, parse_base_url(field.node.text()?))))
        {
            field.report(Severity::Suspect, unusable);
        }
        Self::from(|key| map.get(key)?.text().map(str::to_owned))
    }

    pub fn from_env(env: &Env) -> Self {
        Self::from(|key| env.var_string(&format!("CYBERVISOR_LLM_{}", key.to_uppercase())))
    }

    fn from(value: impl Fn(&str) -> Option<String>) -> Self {
        let value =
            |key| value(key).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let [api_key, base_url, model, agent] =
            ["api_key", "base_url", "model", "agent"].map(value);
        Self { api_key, base_url, model, agent, is_url_from_project: false }
    }

    /// Variables outrank the project's file, and that the user's. An address that the project chose
    /// gets the project's own key, or none.
    pub fn merge(variables: Self, project: Option<&Self>, user: Self) -> Self {
        let project = project.cloned().unwrap_or_default();
        // The first place that says how to verify decides between an agent and an endpoint.
        let says_how = |place: &&Self| place.agent.is_some() || place.api_key.is_some();
        let agent = [&variables, &project, &user]
            .into_iter()
            .find(says_how)
            .and_then(|place| place.agent.clone());
        // A file's model is for that file's kind of verifier.
        let model_of = |place: &Self| {
            place.model.clone().filter(|_| !says_how(&place) || place.agent == agent)
        };
        let model = variables.model.or(model_of(&project)).or(model_of(&user));

        let users_url = user.base_url.as_deref().unwrap_or(DEFAULT_BASE_URL).trim_end_matches('/');
        let is_projects_url = variables.base_url.is_none()
            && project.base_url.as_ref().is_some_and(|url| url.trim_end_matches('/') != users_url);
        let (base_url, api_key) = match is_projects_url {
            true => (project.base_url, project.api_key),
            false => (
                variables.base_url.or(user.base_url),
                variables.api_key.or(project.api_key).or(user.api_key),
            ),
        };
        Self { api_key, base_url, model, agent, is_url_from_project: is_projects_url }
    }
}

pub fn parse_base_url(base_url: &str) -> Result<Url> {
    let url = Url::parse(base_url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| {
        Error::invalid("the verifier's `base_url` is not a web address")
            .hint(format!("write it like {DEFAULT_BASE_URL}"))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn place(name: &'static str) -> impl Strategy<Value = VerifierConfig> {
        prop::sample::subsequence(vec!["api_key", "base_url", "model", "agent"], 0..=4).prop_map(
            move |keys| VerifierConfig::from(|key| keys.contains(&key).then(|| name.to_owned())),
        )
    }

    impl std::fmt::Debug for VerifierConfig {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            [&self.api_key, &self.base_url, &self.model, &self.agent].fmt(f)
        }
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_projects_address_gets_no_key_but_its_own(
            variables in place("variables"),
            project in place("project"),
            user in place("user"),
        ) {
            let llm = VerifierConfig::merge(variables.clone(), Some(&project), user);
            if llm.base_url.as_deref() == Some("project") {
                prop_assert_eq!((llm.api_key, variables.base_url), (project.api_key, None));
            } else if variables.api_key.is_some() {
                prop_assert_eq!((llm.api_key, llm.agent), (variables.api_key, variables.agent));
            }
        }
    }
}
