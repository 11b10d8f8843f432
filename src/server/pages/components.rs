//! Small pieces that several pages have.

use jiff::Timestamp;
use maud::{Markup, html};

use crate::error::Error;
use crate::model::text;

#[derive(Clone, Copy)]
pub enum Tone {
    Plain,
    Busy,
    Good,
    Warning,
    Bad,
}

impl Tone {
    pub fn css_class(self) -> &'static str {
        match self {
            Self::Plain => "",
            Self::Busy => "busy",
            Self::Good => "good",
            Self::Warning => "warning",
            Self::Bad => "bad",
        }
    }
}

pub fn badge(tone: Tone, text: &str) -> Markup {
    html! { span class={ "badge " (tone.css_class()) } { (text) } }
}

/// `action` is the page's main button, or nothing.
pub fn heading(title: &str, lead: &str, action: Markup) -> Markup {
    html! {
        div.heading {
            h1 { bdi { (title) } } (action) @if !lead.is_empty() { p.muted { (render_inline_code(lead)) } }
        }
    }
}

pub fn empty_state(title: &str, text: &str, commands: &[String]) -> Markup {
    html! {
        div.empty {
            h2 { (title) }
            p.muted { (render_inline_code(text)) }
            @if !commands.is_empty() { pre { (commands.join("\n")) } }
        }
    }
}

/// A secret that is shown this once.
pub fn secret_card(title: &str, text: &str, secret: &str) -> Markup {
    html! {
        section.card.reveal role="status" {
            h2 { (title) } p { (render_inline_code(text)) } pre.secret { (secret) }
        }
    }
}

pub fn error_alert(error: Option<&Error>) -> Markup {
    html! {
        @if let Some(error) = error {
            div.error role="alert" {
                @for sentence in [&error.message].into_iter().chain(&error.hint) {
                    p { (render_inline_code(sentence)) "." }
                }
            }
        }
    }
}

/// What stands between backticks becomes code.
pub fn render_inline_code(text: &str) -> Markup {
    html! {
        @for (index, part) in text.split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// As in `5 min ago` or `in 3 h`. The exact time is in its title.
pub fn relative_time(time: Timestamp) -> Markup {
    let seconds = Timestamp::now().duration_since(time).as_secs();
    let span = match seconds.abs() {
        0..60 => None,
        minutes @ 60..3600 => Some(format!("{} min", minutes / 60)),
        hours @ 3600..172_800 => Some(format!("{} h", hours / 3600)),
        days => Some(format!("{} days", days / 86_400)),
    };
    let words = span.map_or("just now".to_owned(), |span| {
        if seconds > 0 { format!("{span} ago") } else { format!("in {span}") }
    });
    html! { time datetime=(time.strftime("%FT%TZ")) title=(text::format_time(time)) { (words) } }
}

/// A bar that changes colour as it fills.
pub fn progress_bar(label: &str, percent: f64) -> Markup {
    let tone = if percent >= 90.0 {
        Tone::Bad
    } else if percent >= 70.0 {
        Tone::Warning
    } else {
        Tone::Busy
    };
    html! {
        progress class=(tone.css_class()) max="100" value=(format!(
            "{:.0}",
            percent.min(100.0),
        )) aria-label=(label) {}
    }
}

pub fn select_option(value: &str, label: &str, chosen: &str) -> Markup {
    html! { option value=(value) selected[value == chosen] { (label) } }
}

/// A parser drops the first newline in a text area, so one of ours goes before the user's.
pub fn text_area(name: &str, rows: u8, text: &str) -> Markup {
    html! { textarea name=(name) rows=(rows) { "\n" (text) } }
}

/// The path with this query, less what is empty.
pub fn url_with_query(path: &str, query: &[(&str, &str)]) -> String {
    let pairs = query.iter().filter(|(_, value)| !value.is_empty());
    let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}
