//! Renders the small pieces of HTML that several pages share.

use jiff::Timestamp;
use maud::{Markup, html};
use strum::IntoStaticStr;

use crate::error::Error;
use crate::model::workspace_id::local_folder;
use crate::model::{age, text};

/// The percentage from which a progress bar has the colour of [`Tone::Warning`].
const WARNING_PERCENT: f64 = 70.0;
/// The percentage from which a progress bar has the colour of [`Tone::Bad`].
const CRITICAL_PERCENT: f64 = 90.0;

/// The kind of status that a badge or a progress bar shows, which determines its colour.
#[derive(Clone, Copy, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Tone {
    #[strum(serialize = "")]
    Plain,
    Busy,
    Good,
    Warning,
    Bad,
}

impl Tone {
    /// Returns the class that gives an element this tone's colour in `style.css`.
    pub fn css_class(self) -> &'static str {
        self.into()
    }
}

/// Renders a short status label in the colour of `tone`.
pub fn badge(tone: Tone, text: &str) -> Markup {
    html! { span class={ "badge " (tone.css_class()) } { (text) } }
}

/// Renders a page's heading. `description` and `main_button` may be empty.
pub fn heading(title: &str, description: &str, main_button: Markup) -> Markup {
    html! {
        div.heading {
            h1 { bdi { (title) } }
            (main_button)
            @if !description.is_empty() {
                p.muted { (render_inline_code(description)) }
            }
        }
    }
}

/// Renders the placeholder for an empty list, with any `commands` that the user could run next.
pub fn empty_state(title: &str, text: &str, commands: &[String]) -> Markup {
    html! {
        div.empty {
            h2 { (title) }
            p.muted { (render_inline_code(text)) }
            @if !commands.is_empty() {
                pre { (commands.join("\n")) }
            }
        }
    }
}

/// Renders a card with a secret that the user is shown only once.
pub fn secret_card(title: &str, text: &str, secret: &str) -> Markup {
    html! {
        section.card.reveal role="status" {
            h2 { (title) }
            p { (render_inline_code(text)) }
            pre.secret { (secret) }
        }
    }
}

/// Renders a card that says what a form has done, with a paragraph for each line of `details`.
pub fn result_card(title: &str, details: &[String]) -> Markup {
    html! {
        section.card.reveal role="status" {
            h2 { (title) }
            @for detail in details { p.text { (render_inline_code(detail)) } }
        }
    }
}

/// Renders a field for a name, a path or a number, with its label.
pub fn text_field(name: &str, label: &str, placeholder: &str) -> Markup {
    html! {
        label {
            (label)
            input name=(name) placeholder=(placeholder) autocapitalize="none" spellcheck="false";
        }
    }
}

/// Renders a checkbox with its label.
pub fn checkbox(name: &str, label: &str) -> Markup {
    html! { label.check { input type="checkbox" name=(name); (label) } }
}

/// Renders an error's message and hints as an alert. Renders nothing if there is no error.
///
/// A hint that names an option of the user's command line is left out, as a form has no options.
pub fn error_alert(error: Option<&Error>) -> Markup {
    html! {
        @if let Some(error) = error {
            div.error role="alert" {
                p.text { (render_inline_code(error.message.trim_end_matches('.'))) "." }
                @for hint in error.hints.iter().filter(|hint| !hint.contains("`--")) {
                    p { (render_inline_code(hint)) "." }
                }
            }
        }
    }
}

/// Renders `text`, with each part between backticks as a `code` element.
pub fn render_inline_code(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @let is_between_backticks = index % 2 == 1;
            @if is_between_backticks { code { (part) } } @else { (part) }
        }
    }
}

/// Renders a time relative to now, such as `5 min ago` or `in 3 h`, with the exact time as its
/// tooltip.
pub fn relative_time(time: Timestamp) -> Markup {
    let label = age::describe(time);
    html! {
        time datetime=(time.strftime("%FT%TZ")) title=(text::format_time(time)) { (label) }
    }
}

/// Renders a bar that changes colour as it fills. `label` is its name for screen readers.
pub fn progress_bar(label: &str, percent: f64) -> Markup {
    let tone = if percent >= CRITICAL_PERCENT {
        Tone::Bad
    } else if percent >= WARNING_PERCENT {
        Tone::Warning
    } else {
        Tone::Busy
    };
    let value = format!("{:.0}", percent.min(100.0));
    html! {
        progress class=(tone.css_class()) max="100" value=(value) aria-label=(label) {}
    }
}

/// Renders an option of a `select` element. It is selected if `value` equals `selected_value`.
pub fn select_option(value: &str, label: &str, selected_value: &str) -> Markup {
    html! { option value=(value) selected[value == selected_value] { (label) } }
}

/// Renders a `textarea` element that contains `text`.
pub fn text_area(name: &str, rows: u8, text: &str) -> Markup {
    // An HTML parser drops a newline at the start of a text area. The extra newline is dropped in
    // place of one that belongs to `text`.
    html! { textarea name=(name) rows=(rows) { "\n" (text) } }
}

/// Returns `path` with `params` as its query string. Parameters with an empty value are omitted.
pub fn url_with_query(path: &str, params: &[(&str, &str)]) -> String {
    let non_empty_params = params.iter().filter(|(_, value)| !value.is_empty());
    let query = url::form_urlencoded::Serializer::new(String::new())
        .extend_pairs(non_empty_params)
        .finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

/// Renders a search box and its button, for a form with the class `search`.
pub fn search_box(label: &str, words: &str) -> Markup {
    html! {
        input type="search" name="q" value=(words) aria-label=(label) placeholder=(label);
        button.quiet { "Search" }
    }
}

/// Renders a hidden field of a form.
pub fn hidden_field(name: &str, value: &str) -> Markup {
    html! { input type="hidden" name=(name) value=(value); }
}

/// Returns the name to show for a project: its folder if it has no Git origin, and otherwise its id.
pub fn project_label(id: &str) -> &str {
    local_folder(id).unwrap_or(id)
}

pub fn project_url(id: &str) -> String {
    url_with_query("/project", &[("id", id)])
}
