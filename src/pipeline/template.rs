//! Text with `{placeholders}`, as Python's `str.format` writes them.
//!
//! Where Python would fail, the braces are text: JSON, `{}`, a lone `{` and `${HOME}` stay as typed.

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Template {
    pub parts: Vec<TemplatePart>,
    /// What looks like a placeholder, but names nothing. It stays in the text.
    pub unknown_placeholders: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TemplatePart {
    Text(String),
    Placeholder(Placeholder),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Placeholder {
    pub name: String,
    /// `!r`
    is_quoted: bool,
    fill: char,
    align: char,
    width: u16,
    precision: Option<u16>,
}

impl Template {
    pub fn parse(source: &str, is_known: impl Fn(&str) -> bool) -> Self {
        let (mut template, mut text, mut rest) = (Self::default(), String::new(), source);
        // Inside braces that are text, as in JSON, `}}` closes two of them.
        let mut open = 0;
        while let Some(at) = rest.find(['{', '}']) {
            text += &rest[..at];
            let (brace, after) = rest[at..].split_at(1);
            let inside = after.find(['{', '}']).filter(|end| after[*end..].starts_with('}'));
            let inside = inside.filter(|_| brace == "{").map(|end| &after[..end]);
            rest = after;
            match (inside, inside.and_then(Placeholder::parse)) {
                (Some(inside), Some(slot)) if is_known(&slot.name) => {
                    template.parts.extend([
                        TemplatePart::Text(std::mem::take(&mut text)),
                        TemplatePart::Placeholder(slot),
                    ]);
                    rest = &after[inside.len() + 1..];
                    continue;
                }
                (_, Some(slot)) if is_identifier(&slot.name) && !text.ends_with('$') => {
                    template.unknown_placeholders.push(slot.name)
                }
                _ => {}
            }
            match after.strip_prefix(brace).filter(|_| open == 0) {
                Some(after_pair) => rest = after_pair,
                None if brace == "{" => open += 1,
                None => open -= open.min(1),
            }
            text += brace;
        }
        template.parts.push(TemplatePart::Text(text + rest));
        template
    }

    pub fn placeholders(&self) -> impl Iterator<Item = &Placeholder> {
        self.parts.iter().filter_map(|part| {
            if let TemplatePart::Placeholder(slot) = part { Some(slot) } else { None }
        })
    }

    /// The pieces of the result. Values are not expanded again.
    pub fn render(&self, value: impl Fn(&str) -> String) -> impl Iterator<Item = String> {
        self.parts.iter().map(move |part| match part {
            TemplatePart::Text(text) => text.clone(),
            TemplatePart::Placeholder(slot) => slot.format(value(&slot.name)),
        })
    }
}

fn is_identifier(name: &str) -> bool {
    name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}

impl Placeholder {
    /// Reads `name[!r][:[[fill]align][width][.precision][s]]`.
    fn parse(inside: &str) -> Option<Self> {
        let (head, layout) = inside.split_once(':').unwrap_or((inside, ""));
        let (name, conversion) = head.split_once('!').unwrap_or((head, "s"));
        let is_quoted = ["s", "r", "a"].iter().position(|known| *known == conversion)? > 0;
        let (fill, align, size) = match layout.split_once(['<', '>', '^']) {
            Some(("", size)) => (' ', layout.chars().next()?, size),
            Some((fill, size)) => (fill.parse().ok()?, layout.chars().nth(1)?, size),
            None => (' ', '<', layout),
        };
        let size = size.strip_suffix('s').unwrap_or(size);
        let (width, precision) = match size.split_once('.') {
            Some((width, precision)) => (width, Some(precision.parse().ok()?)),
            None => (size, None),
        };
        let width = if width.is_empty() { 0 } else { width.parse().ok()? };
        Some(Self { name: name.to_owned(), is_quoted, fill, align, width, precision })
    }

    pub fn format(&self, mut value: String) -> String {
        if self.is_quoted {
            value = format!(
                "'{}'",
                value.replace('\\', "\\\\").replace('\'', "\\'").replace('\n', "\\n")
            );
        }
        if let Some(precision) = self.precision {
            value = value.chars().take(precision.into()).collect();
        }
        let room = usize::from(self.width).saturating_sub(value.chars().count());
        let before = match self.align {
            '>' => room,
            '^' => room / 2,
            _ => 0,
        };
        let pad = |count| self.fill.to_string().repeat(count);
        pad(before) + &value + &pad(room - before)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn render(source: &str) -> (String, Vec<String>) {
        let template = Template::parse(source, |name| name == "objective");
        (template.render(|_| "{a}".to_owned()).collect(), template.unknown_placeholders)
    }

    #[test]
    fn what_python_fills_is_filled_and_the_rest_is_text() {
        for (source, rendered) in [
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
            assert_eq!(render(source), (rendered.to_owned(), Vec::new()));
        }
        assert_eq!(render("{objectve}"), ("{objectve}".to_owned(), vec!["objectve".to_owned()]));
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn doubled_braces_always_give_the_text_back(text in "([{}$:!é> ]|objective){0,12}") {
            prop_assert_eq!(render(&text.replace('{', "{{").replace('}', "}}")).0, &*text);
            let outside = |text: &str| text.replace(['{', '}'], "").replace("objective", "");
            let source = text.replace("objective", "other");
            prop_assert_eq!(outside(&render(&source).0), outside(&source));
        }
    }
}
