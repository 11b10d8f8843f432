//! Parses and renders text with `{placeholders}`, in the syntax of Python's `str.format`.
//!
//! Where Python would raise an error, the braces are literal text instead. So JSON, `{}`, a lone
//! `{` and `${HOME}` all stay as they were typed.

const BRACES: [char; 2] = ['{', '}'];

/// A parsed template.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Template {
    /// The literal texts and the placeholders, in order.
    pub parts: Vec<TemplatePart>,
    /// The names that look like placeholders but are not known. They stay in the literal text.
    pub unknown_placeholders: Vec<String>,
}

/// One part of a [`Template`].
#[derive(Debug, Clone, PartialEq)]
pub enum TemplatePart {
    /// Literal text, in which `{{` and `}}` have already been unescaped.
    Text(String),
    /// A placeholder with a known name.
    Placeholder(Placeholder),
}

/// A placeholder's name, and the options with which its value is formatted.
#[derive(Debug, Clone, PartialEq)]
pub struct Placeholder {
    /// The name of the value that replaces the placeholder.
    pub name: String,
    /// Whether the value is put in quotes, which the conversions `!r` and `!a` ask for.
    is_quoted: bool,
    /// The character with which the value is padded.
    fill: char,
    /// The alignment within `width`: `<` for left, `>` for right or `^` for centered.
    align: char,
    /// The minimum number of characters. A shorter value is padded.
    width: u16,
    /// The maximum number of characters. A longer value is truncated.
    precision: Option<u16>,
}

impl Template {
    /// Parses `source`. Only a name for which `is_known` returns true becomes a placeholder.
    pub fn parse(source: &str, is_known: impl Fn(&str) -> bool) -> Self {
        let mut template = Self::default();
        let mut text = String::new();
        let mut rest = source;
        // This counts the literal braces that are still open. Inside them, as in JSON, `}}` closes
        // two braces and is not an escape.
        let mut open_braces: usize = 0;
        while let Some(brace_index) = rest.find(BRACES) {
            text += &rest[..brace_index];
            let (brace, after_brace) = rest[brace_index..].split_at(1);
            rest = after_brace;

            if brace == "{"
                && let Some((content, after_placeholder)) = split_at_closing_brace(rest)
                && let Some(placeholder) = Placeholder::parse(content)
            {
                if is_known(&placeholder.name) {
                    template.parts.push(TemplatePart::Text(std::mem::take(&mut text)));
                    template.parts.push(TemplatePart::Placeholder(placeholder));
                    rest = after_placeholder;
                    continue;
                }
                let is_shell_variable = text.ends_with('$');
                if is_identifier(&placeholder.name) && !is_shell_variable {
                    template.unknown_placeholders.push(placeholder.name);
                }
            }

            if open_braces == 0
                && let Some(after_escape) = rest.strip_prefix(brace)
            {
                // A doubled brace is an escape for a single one.
                rest = after_escape;
            } else if brace == "{" {
                open_braces += 1;
            } else {
                open_braces = open_braces.saturating_sub(1);
            }
            text += brace;
        }
        text += rest;
        template.parts.push(TemplatePart::Text(text));
        template
    }

    /// Returns the known placeholders, in order.
    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.parts.iter().filter_map(|part| match part {
            TemplatePart::Placeholder(placeholder) => Some(placeholder),
            TemplatePart::Text(_) => None,
        })
    }

    /// Returns the rendered text, one part at a time. `value_of` returns the value for a
    /// placeholder's name. Placeholders inside a value are not expanded.
    pub fn render(&self, value_of: impl Fn(&str) -> String) -> impl Iterator<Item = String> {
        self.parts.iter().map(move |part| match part {
            TemplatePart::Text(text) => text.clone(),
            TemplatePart::Placeholder(placeholder) => {
                placeholder.format(value_of(&placeholder.name))
            }
        })
    }
}

/// Returns the text before and after the first brace in `text`, if that brace is a closing one.
fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let brace_index = text.find(BRACES)?;
    let after_brace = text[brace_index..].strip_prefix('}')?;
    Some((&text[..brace_index], after_brace))
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-')
}

impl Placeholder {
    /// Parses the text between a placeholder's braces. Returns `None` unless it has the form
    /// `name[!conversion][:[[fill]align][width][.precision][s]]`.
    fn parse(content: &str) -> Option<Self> {
        let (field, format_spec) = content.split_once(':').unwrap_or((content, ""));
        let (name, conversion) = field.split_once('!').unwrap_or((field, "s"));
        let is_quoted = match conversion {
            "s" => false,
            "r" | "a" => true,
            _ => return None,
        };
        let (fill, align, size_spec) = match format_spec.split_once(['<', '>', '^']) {
            Some(("", size_spec)) => (' ', format_spec.chars().next()?, size_spec),
            Some((fill, size_spec)) => (fill.parse().ok()?, format_spec.chars().nth(1)?, size_spec),
            None => (' ', '<', format_spec),
        };
        // A final `s` is Python's presentation type for strings, and has no effect.
        let size_spec = size_spec.strip_suffix('s').unwrap_or(size_spec);
        let (width, precision) = match size_spec.split_once('.') {
            Some((width, precision)) => (width, Some(precision.parse().ok()?)),
            None => (size_spec, None),
        };
        let width = if width.is_empty() { 0 } else { width.parse().ok()? };
        Some(Self { name: name.to_owned(), is_quoted, fill, align, width, precision })
    }

    /// Quotes, truncates and pads `value`, as the placeholder's options ask.
    pub fn format(&self, mut value: String) -> String {
        if self.is_quoted {
            let escaped = value.replace('\\', "\\\\").replace('\'', "\\'").replace('\n', "\\n");
            value = format!("'{escaped}'");
        }
        if let Some(precision) = self.precision {
            value = value.chars().take(precision.into()).collect();
        }
        let total_padding = usize::from(self.width).saturating_sub(value.chars().count());
        let left_padding = match self.align {
            '>' => total_padding,
            '^' => total_padding / 2,
            _ => 0,
        };
        let right_padding = total_padding - left_padding;
        let fill = self.fill.to_string();
        fill.repeat(left_padding) + &value + &fill.repeat(right_padding)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Renders `source` with `{a}` as the value of `objective`, the only known placeholder.
    /// Returns the text and the unknown placeholders.
    fn render(source: &str) -> (String, Vec<String>) {
        let template = Template::parse(source, |name| name == "objective");
        let rendered = template.render(|_| "{a}".to_owned()).collect();
        (rendered, template.unknown_placeholders)
    }

    #[test]
    fn python_placeholders_are_replaced_and_other_braces_stay_literal() {
        for (source, expected) in [
            ("Do {objective}.", "Do {a}."),
            ("{{objective}} {{{objective}}}", "{objective} {{a}}"),
            (
                "{objective!r}|{objective:>5}|{objective:é^6}|{objective:.2}",
                "'{a}'|  {a}|é{a}éé|{a",
            ),
            (r#"{"a": {"b": "{objective}"}} {{x}}"#, r#"{"a": {"b": "{a}"}} {x}"#),
            (
                "{} } ${HOME} ${A:-${B}} ${objective} {1,2} {",
                "{} } ${HOME} ${A:-${B}} ${a} {1,2} {",
            ),
        ] {
            assert_eq!(render(source), (expected.to_owned(), Vec::new()));
        }
        assert_eq!(render("{objectve}"), ("{objectve}".to_owned(), vec!["objectve".to_owned()]));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn escaped_text_round_trips_and_literal_text_is_preserved(
            text in "([{}$:!é> ]|objective){0,12}",
        ) {
            let escaped = text.replace('{', "{{").replace('}', "}}");
            let (rendered, _unknown) = render(&escaped);
            prop_assert_eq!(rendered, text.as_str());

            // If there is no known placeholder, rendering may change only the braces.
            let literal_text = |text: &str| text.replace(BRACES, "").replace("objective", "");
            let source = text.replace("objective", "other");
            let (rendered, _unknown) = render(&source);
            prop_assert_eq!(literal_text(&rendered), literal_text(&source));
        }
    }
}
