//! Renders untrusted Markdown, from an agent or a skill, as HTML.
//!
//! Any HTML in the Markdown is shown as text, and the result never makes the browser load anything.

use linkify::{LinkFinder, LinkKind};
use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{
    Alignment, CodeBlockKind, Event, HeadingLevel, LinkType, Options, Parser, Tag, TagEnd,
    TextMergeStream,
};

/// How a line break inside a paragraph is rendered.
#[derive(Clone, Copy, PartialEq)]
pub enum LineBreaks {
    /// The break starts a new line, as in a chat message or a command's output.
    Kept,
    /// The break counts as a space, as in a Markdown document.
    Reflowed,
}

/// Renders `text` as HTML that is safe to include in a page.
pub fn render(text: &str, line_breaks: LineBreaks) -> Markup {
    let options =
        Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TASKLISTS;
    let events =
        SanitizedEvents { parser: Parser::new_ext(text, options), line_breaks, open_links: vec![] };
    let mut rendered = String::new();
    pulldown_cmark::html::push_html(&mut rendered, add_links_and_frames(events).into_iter());
    html! { div.markdown { (PreEscaped(rendered)) } }
}

/// Makes a link of each bare URL, and puts each table in a frame that can be scrolled sideways.
fn add_links_and_frames(sanitized: SanitizedEvents<'_>) -> Vec<Event<'_>> {
    let mut events = Vec::new();
    let mut open_links_and_code = 0;
    for event in TextMergeStream::new(sanitized) {
        match &event {
            Event::Start(Tag::Link { .. } | Tag::CodeBlock(_)) => open_links_and_code += 1,
            Event::End(TagEnd::Link | TagEnd::CodeBlock) => open_links_and_code -= 1,
            _ => {}
        }
        match event {
            Event::Text(text) if open_links_and_code == 0 => push_with_links(&mut events, &text),
            Event::Start(Tag::Table(_)) => {
                events.extend([Event::Html("<figure tabindex=\"0\">".into()), event])
            }
            Event::End(TagEnd::Table) => events.extend([event, Event::Html("</figure>".into())]),
            event => events.push(event),
        }
    }
    events
}

fn push_with_links(events: &mut Vec<Event<'_>>, text: &str) {
    for span in LinkFinder::new().kinds(&[LinkKind::Url]).spans(text) {
        let part = span.as_str().to_owned();
        if span.kind().is_none() || !is_web_url(&part) {
            events.push(Event::Text(part.into()));
            continue;
        }
        let link = Tag::Link {
            link_type: LinkType::Autolink,
            dest_url: part.clone().into(),
            title: "".into(),
            id: "".into(),
        };
        events.extend([Event::Start(link), Event::Text(part.into()), Event::End(TagEnd::Link)]);
    }
}

fn is_web_url(url: &str) -> bool {
    url.starts_with("https://") || url.starts_with("http://")
}

/// An iterator over a Markdown parser's events, which rewrites or drops those that are not safe.
struct SanitizedEvents<'a> {
    parser: Parser<'a>,
    line_breaks: LineBreaks,
    /// Whether the start tag was kept, for each link or image that has not ended yet.
    open_links: Vec<bool>,
}

impl<'a> Iterator for SanitizedEvents<'a> {
    type Item = Event<'a>;

    fn next(&mut self) -> Option<Event<'a>> {
        loop {
            let event = self.parser.next()?;
            if let Some(event) = self.sanitize(event) {
                return Some(event);
            }
        }
    }
}

impl<'a> SanitizedEvents<'a> {
    /// Returns the event to render in place of `event`, or `None` to drop it.
    fn sanitize(&mut self, event: Event<'a>) -> Option<Event<'a>> {
        match event {
            Event::Html(text) | Event::InlineHtml(text) => Some(Event::Text(text)),
            Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => {
                Some(Event::Start(Tag::CodeBlock(CodeBlockKind::Indented)))
            }
            Event::End(TagEnd::HtmlBlock) => Some(Event::End(TagEnd::CodeBlock)),
            // An image becomes a link. The browser would fetch an image without being asked, so an
            // agent could leak data to any host by putting it in the image's URL.
            Event::Start(
                Tag::Link { link_type, dest_url, title, id }
                | Tag::Image { link_type, dest_url, title, id },
            ) => {
                let is_web_url = is_web_url(&dest_url);
                self.open_links.push(is_web_url);
                is_web_url.then_some(Event::Start(Tag::Link { link_type, dest_url, title, id }))
            }
            Event::End(TagEnd::Link | TagEnd::Image) => {
                let was_start_kept = self.open_links.pop()?;
                was_start_kept.then_some(Event::End(TagEnd::Link))
            }
            // Column alignment needs an inline style, which the Content Security Policy forbids.
            Event::Start(Tag::Table(columns)) => {
                Some(Event::Start(Tag::Table(vec![Alignment::None; columns.len()])))
            }
            Event::Start(Tag::Heading { level, id, classes, attrs }) => {
                let level = demote_heading(level);
                Some(Event::Start(Tag::Heading { level, id, classes, attrs }))
            }
            Event::End(TagEnd::Heading(level)) => {
                Some(Event::End(TagEnd::Heading(demote_heading(level))))
            }
            Event::TaskListMarker(is_done) => {
                Some(Event::Text(if is_done { "☑ " } else { "☐ " }.into()))
            }
            Event::SoftBreak if self.line_breaks == LineBreaks::Kept => Some(Event::HardBreak),
            event => Some(event),
        }
    }
}

/// Maps a heading's level to `h3` or `h4`, so that it ranks below the page's own `h1` and `h2`.
fn demote_heading(level: HeadingLevel) -> HeadingLevel {
    if level <= HeadingLevel::H2 { HeadingLevel::H3 } else { HeadingLevel::H4 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{LineBreaks, render};

    /// The fragments of Markdown and HTML from which the test builds hostile input.
    const INPUT_FRAGMENTS: [&str; 20] = [
        "<script>",
        "<img src=x onerror=y>",
        "</div>",
        "[a](",
        "![a](",
        "javascript:x",
        "https://a/\"b",
        ")",
        "<",
        ">",
        "`",
        "```",
        "\n",
        "\n\n",
        "# ",
        "|a|\n|:-:|\n",
        " \"t\"",
        "&#60;",
        "a@b.c",
        "[r]: /sign-out\n[r]",
    ];
    /// The tags that the output may contain besides links, without their angle brackets.
    const ALLOWED_TAGS: [&str; 23] = [
        "figure tabindex=\"0\"",
        "figure",
        "div class=\"markdown\"",
        "div",
        "p",
        "a",
        "pre",
        "code",
        "h3",
        "h4",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "blockquote",
        "em",
        "strong",
        "ul",
        "li",
        "br /",
        "hr /",
    ];

    /// Returns whether `tag` starts an HTTPS link, and has no attribute but `href` and `title`.
    fn is_safe_link(tag: &str) -> bool {
        let mut parts_outside_quotes = tag.split('"').step_by(2);
        tag.starts_with("a href=\"https://")
            && parts_outside_quotes.all(|part| ["a href=", " title=", ""].contains(&part))
    }

    #[test]
    fn a_bare_url_is_a_link_and_a_task_list_has_boxes() {
        let html =
            render("- [x] See https://a.example/x_y.\n- [ ] `https://b.example`", LineBreaks::Kept)
                .0;
        assert!(
            html.contains("☑ See <a href=\"https://a.example/x_y\">https://a.example/x_y</a>."),
            "{html}"
        );
        assert!(html.contains("☐ <code>https://b.example</code>"), "{html}");
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_text_makes_a_tag_or_a_link_that_is_not_ours(
            fragments in prop::collection::vec(prop::sample::select(&INPUT_FRAGMENTS[..]), 0..30),
        ) {
            let html = render(&fragments.concat(), LineBreaks::Kept).into_string();
            let tags = html.split('<').skip(1).filter_map(|rest| rest.split('>').next());
            for tag in tags {
                let is_allowed_tag = ALLOWED_TAGS.contains(&tag.trim_start_matches('/'));
                prop_assert!(is_safe_link(tag) || is_allowed_tag, "{tag}");
            }
            prop_assert_eq!(html.matches("</div>").count(), 1);
        }
    }
}
