//! A cybo: a reusable identity, and the one prompt that is built from it.

use serde::{Deserialize, Serialize};

use super::name::Name;

/// With its soul as text, wherever that came from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cybo {
    pub slug: Name,
    pub name: String,
    pub role: Option<String>,
    pub description: Option<String>,
    pub avatar: Option<String>,
    #[serde(flatten)]
    pub model: ModelChoice,
    /// The agent that runs it, if not PI.
    pub engine: Option<String>,
    pub soul: Option<String>,
    /// Who put it in the store, if it comes from there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub author: Option<String>,
}

impl Cybo {
    /// Returns a digest of all that an edit can overwrite, by which it notices another edit.
    pub fn digest(&self) -> String {
        super::text::short_digest([format!("{self:?}")])
    }

    /// Whether they differ in nothing but their author.
    pub fn eq_ignoring_author(&self, other: &Self) -> bool {
        *self == Self { author: self.author.clone(), ..other.clone() }
    }

    pub fn prompt(&self) -> String {
        let part = |before: &str, text: &Option<String>| {
            text.as_ref().map(|text| format!("{before}{text}")).unwrap_or_default()
        };
        format!(
            "You are {}{}.{}{}",
            self.name,
            part(", a ", &self.role),
            part("\n", &self.description),
            part("\n\n", &self.soul)
        )
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelChoice {
    pub provider: Option<String>,
    pub model: Option<String>,
}

impl ModelChoice {
    /// Reads `provider` or `provider/model`. A model's id may hold slashes of its own.
    pub fn parse(text: &str) -> Option<Self> {
        let (provider, model) =
            text.split_once('/').map_or((text, None), |(provider, model)| (provider, Some(model)));
        let is_valid =
            !provider.is_empty() && model != Some("") && !text.contains(char::is_whitespace);
        is_valid
            .then(|| Self { provider: Some(provider.to_owned()), model: model.map(str::to_owned) })
    }

    pub fn label(&self) -> String {
        match (&self.provider, &self.model) {
            (None, None) => "default".to_owned(),
            (Some(one), None) | (None, Some(one)) => one.clone(),
            (Some(provider), Some(model)) => format!("{provider}/{model}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_prompt_leaves_out_what_is_absent() {
        let prompt = |role: Option<&str>, description: Option<&str>, soul: Option<&str>| {
            let [role, description, soul] =
                [role, description, soul].map(|text| text.map(str::to_owned));
            let (slug, name) = ("a".parse().unwrap(), "A".to_owned());
            Cybo {
                slug,
                name,
                role,
                description,
                soul,
                avatar: None,
                model: ModelChoice::default(),
                engine: None,
                author: None,
            }
            .prompt()
        };
        assert_eq!(prompt(Some("R"), Some("D"), Some(" S\n")), "You are A, a R.\nD\n\n S\n");
        assert_eq!(prompt(Some("R"), None, Some("S")), "You are A, a R.\n\nS");
        assert_eq!(prompt(None, Some("D"), Some("S")), "You are A.\nD\n\nS");
        assert_eq!(prompt(None, None, None), "You are A.");
    }
}
