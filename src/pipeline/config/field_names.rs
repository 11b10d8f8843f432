//! Derives the keys and the placeholder names by which an artifact's fields are looked up. An
//! artifact is a stage's YAML result file.

/// The placeholder for the status of the most recent artifact.
pub const LATEST_STATUS_PLACEHOLDER: &str = "latest_contract_status";

/// The placeholder for the whole text of the most recent artifact.
pub const LATEST_YAML_PLACEHOLDER: &str = "latest_contract_yaml";

/// Returns the normalized form of a field's name, as placeholders spell it. Names with the same
/// key, such as `Next Steps` and `next_steps`, refer to the same field.
pub fn field_key(field: &str) -> String {
    let is_separator = |c: char| c.is_whitespace() || (c.is_ascii() && !c.is_alphanumeric());
    let lowercase = field.to_lowercase();
    let words: Vec<_> = lowercase.split(is_separator).filter(|word| !word.is_empty()).collect();
    if words.is_empty() {
        return "field".to_owned();
    }
    words.join("_")
}

/// Returns the prefix of the placeholders for a stage's artifact, such as `code_review_contract_`.
pub fn placeholder_prefix(stage: &str) -> String {
    format!("{}_contract_", stage.to_lowercase().replace(' ', "_"))
}

/// Returns the name of the placeholder for the most recently injected value of `field`.
pub fn latest_placeholder(field: &str) -> String {
    format!("latest_contract_{}", field_key(field))
}
