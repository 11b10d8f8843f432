//! Parses and expands the texts of a server's definition, in which `${NAME}` and `${NAME:-default}`
//! stand for the value of an environment variable.

use crate::error::{Error, Result};

/// One piece of a template.
pub enum Part<'a> {
    Text(&'a str),
    Variable(Reference<'a>),
}

pub struct Reference<'a> {
    pub name: &'a str,
    /// The text to use if the variable is not set.
    pub default: Option<&'a str>,
}

/// Splits a template into its parts.
pub fn parse(template: &str) -> Result<Vec<Part<'_>>> {
    let mut parts = Vec::new();
    let mut rest = template;
    while let Some((text, after_opening)) = rest.split_once("${") {
        let (inside, after_closing) = after_opening.split_once('}').ok_or_else(syntax_error)?;
        let reference = match inside.split_once(":-") {
            Some((name, default)) => Reference { name, default: Some(default) },
            None => Reference { name: inside, default: None },
        };
        if !is_variable_name(reference.name) {
            return Err(syntax_error());
        }
        parts.extend([Part::Text(text), Part::Variable(reference)]);
        rest = after_closing;
    }
    parts.push(Part::Text(rest));
    Ok(parts)
}

/// Returns the references in a template. One that is not valid has none.
pub fn references(template: &str) -> impl Iterator<Item = Reference<'_>> {
    parse(template).into_iter().flatten().filter_map(|part| match part {
        Part::Text(_) => None,
        Part::Variable(reference) => Some(reference),
    })
}

/// Fills in a template. `value_of` returns the value of a variable, if it is set.
pub fn expand(template: &str, value_of: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut expanded = String::new();
    for part in parse(template)? {
        match part {
            Part::Text(text) => expanded += text,
            Part::Variable(Reference { name, default }) => {
                let value = value_of(name).or(default.map(str::to_owned));
                let unset_error =
                    || Error::not_found(format!("{name} is not set")).hint("export it");
                expanded += &value.ok_or_else(unset_error)?;
            }
        }
    }
    Ok(expanded)
}

/// Returns a template with the text that `text_for` gives in the place of each reference. One that is
/// not valid is returned as it is.
pub fn fill<'a>(template: &'a str, text_for: impl Fn(&Reference<'a>) -> &'a str) -> String {
    let Ok(parts) = parse(template) else { return template.to_owned() };
    let texts = parts.iter().map(|part| match part {
        Part::Text(text) => *text,
        Part::Variable(reference) => text_for(reference),
    });
    texts.collect()
}

/// Rewrites the other ways to refer to a variable: Cursor's `${env:NAME}`, OpenCode's `{env:NAME}`,
/// and the `$NAME` of Gemini and of shells.
pub fn normalize(text: &str) -> String {
    let (before, last_word) = text.split_at(text.rfind(' ').map_or(0, |space| space + 1));
    if let Some(name) = last_word.strip_prefix('$')
        && is_variable_name(name)
        && name == name.to_uppercase()
    {
        return format!("{before}{}", reference_to(name));
    }
    text.replace("${env:", "${")
        .replace("{env:", "${")
        .replace("${userHome}", "${HOME}")
        .replace("${workspaceFolder}", ".")
}

/// Returns the template that stands for the variable `name`.
pub fn reference_to(name: &str) -> String {
    format!("${{{name}}}")
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn syntax_error() -> Error {
    Error::invalid("a `${` does not start the name of a variable")
        .hint("write `${NAME}` or `${NAME:-default}`")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn a_value_is_inserted_as_it_is(before in "[a-z}{ é]{0,5}", value in "[A${}:-]{0,9}") {
            let template = format!("{before}${{A}}${{B:-b}}");
            let expanded = expand(&template, |name| (name == "A").then(|| value.clone()));
            prop_assert_eq!(expanded, Ok(format!("{before}{value}b")));
        }

        #[test]
        fn a_valid_template_has_one_reference_for_each_insertion(template in "[A${}:é-]{0,12}") {
            if let Ok(expanded) = expand(&template, |_| Some("#".to_owned())) {
                prop_assert_eq!(expanded.matches('#').count(), references(&template).count());
            }
        }
    }
}
