//! Defines a cybo, which is a saved persona for an agent, and builds the cybo's prompt.

use serde::{Deserialize, Serialize};

use super::name::Name;

/// A saved persona for an agent, loaded from a folder or from the store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cybo {
    /// The short name by which commands refer to the cybo.
    pub slug: Name,
    /// The name that the prompt gives the cybo.
    pub name: String,
    /// The job title that follows the name in the prompt. This is free text, not a workspace role.
    pub role: Option<String>,
    pub description: Option<String>,
    pub avatar: Option<String>,
    #[serde(flatten)]
    pub model: ModelChoice,
    /// The name of the agent CLI that runs the cybo. The default is PI.
    pub engine: Option<String>,
    /// The cybo's free-form instructions. After loading, this is their text, even if the manifest
    /// gives the path of a file.
    pub soul: Option<String>,
    /// The user who saved the cybo, if the cybo was loaded from the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub author: Option<String>,
}

impl Cybo {
    /// Returns a digest of everything that an edit can overwrite. An edit compares digests to
    /// detect a concurrent edit.
    pub fn digest(&self) -> String {
        super::text::short_digest([format!("{self:?}")])
    }

    /// Returns whether the two cybos are equal in every field except `author`.
    pub fn eq_ignoring_author(&self, other: &Self) -> bool {
        *self == Self { author: self.author.clone(), ..other.clone() }
    }

    /// Returns the prompt that gives an agent this persona. Fields that are not set are left out.
    pub fn prompt(&self) -> String {
        let mut prompt = format!("You are {}", self.name);
        if let Some(role) = &self.role {
            prompt.push_str(", a ");
            prompt.push_str(role);
        }
        prompt.push('.');
        if let Some(description) = &self.description {
            prompt.push('\n');
            prompt.push_str(description);
        }
        if let Some(soul) = &self.soul {
            prompt.push_str("\n\n");
            prompt.push_str(soul);
        }
        prompt
    }
}

/// The provider and the model that a cybo asks for. Where one is `None`, the default applies.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelChoice {
    pub provider: Option<String>,
    pub model: Option<String>,
}

impl ModelChoice {
    /// Parses `provider` or `provider/model`. The model's id may itself contain slashes. Returns
    /// `None` if a part is empty or the text contains whitespace.
    pub fn parse(text: &str) -> Option<Self> {
        let (provider, model) = match text.split_once('/') {
            Some((provider, model)) => (provider, Some(model)),
            None => (text, None),
        };
        if provider.is_empty() || model == Some("") || text.contains(char::is_whitespace) {
            return None;
        }
        Some(Self { provider: Some(provider.to_owned()), model: model.map(str::to_owned) })
    }

    /// Returns `provider/model`, or the one of the two that is set, or `default` if neither is.
    pub fn label(&self) -> String {
        match (&self.provider, &self.model) {
            (None, None) => "default".to_owned(),
            (Some(name), None) | (None, Some(name)) => name.clone(),
            (Some(provider), Some(model)) => format!("{provider}/{model}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompt(role: Option<&str>, description: Option<&str>, soul: Option<&str>) -> String {
        let cybo = Cybo {
            slug: "a".parse().unwrap(),
            name: "A".to_owned(),
            role: role.map(str::to_owned),
            description: description.map(str::to_owned),
            soul: soul.map(str::to_owned),
            avatar: None,
            model: ModelChoice::default(),
            engine: None,
            author: None,
        };
        cybo.prompt()
    }

    #[test]
    fn the_prompt_omits_fields_that_are_not_set() {
        assert_eq!(prompt(Some("R"), Some("D"), Some(" S\n")), "You are A, a R.\nD\n\n S\n");
        assert_eq!(prompt(Some("R"), None, Some("S")), "You are A, a R.\n\nS");
        assert_eq!(prompt(None, Some("D"), Some("S")), "You are A.\nD\n\nS");
        assert_eq!(prompt(None, None, None), "You are A.");
    }
}
