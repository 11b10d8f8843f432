//! Markdown from an agent or a skill. Its own HTML is shown as text, and it loads nothing.

use maud::{Markup, PreEscaped, html};
use pulldown_cmark::{Alignment, CodeBlockKind, Event, HeadingLevel, Options, Parser, Tag, TagEnd};

#[derive(Clone, Copy, PartialEq)]
pub enum LineBreaks {
    /// As in a chat, or a command's output.
    Kept,
    Reflowed,
}

pub fn render(text: &str, lines: LineBreaks) -> Markup {
    let mut links = Vec::new();
    let events = Parser::new_ext(text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH)
        .filter_map(|event| {
            Some(match event {
                Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
                Event::Start(Tag::HtmlBlock | Tag::CodeBlock(_)) => {
                    Event::Start(Tag::CodeBlock(CodeBlockKind::Indented))
                }
                Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::CodeBlock),
                // An image becomes a link, as fetching it would tell its host what the agent chose to.
                Event::Start(
                    Tag::Link { link_type, dest_url, title, id }
                    | Tag::Image { link_type, dest_url, title, id },
                ) => {
                    let is_web =
                        ["https://", "http://"].iter().any(|start| dest_url.starts_with(start));
                    links.push(is_web);
                    return is_web.then_some(Event::Start(Tag::Link {
                        link_type,
                        dest_url,
                        title,
                        id,
                    }));
                }
                Event::End(TagEnd::Link | TagEnd::Image) => {
                    return links.pop()?.then_some(Event::End(TagEnd::Link));
                }
                // Alignment would be an inline style, which our policy forbids.
                Event::Start(Tag::Table(columns)) => {
                    Event::Start(Tag::Table(vec![Alignment::None; columns.len()]))
                }
                Event::Start(Tag::Heading { level, id, classes, attrs }) => {
                    Event::Start(Tag::Heading { level: below_ours(level), id, classes, attrs })
                }
                Event::End(TagEnd::Heading(level)) => {
                    Event::End(TagEnd::Heading(below_ours(level)))
                }
                Event::SoftBreak if lines == LineBreaks::Kept => Event::HardBreak,
                event => event,
            })
        });
    let mut rendered = String::new();
    pulldown_cmark::html::push_html(&mut rendered, events);
    html! { div.markdown { (PreEscaped(rendered)) } }
}

fn below_ours(level: HeadingLevel) -> HeadingLevel {
    if level <= HeadingLevel::H2 { HeadingLevel::H3 } else { HeadingLevel::H4 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    const PIECES: [&str; 20] = [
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
    const TAGS: [&str; 21] = [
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

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_text_makes_a_tag_or_a_link_that_is_not_ours(pieces in prop::collection::vec(
            prop::sample::select(&PIECES[..]),
            0..30,
        )) {
            let html = super::render(&pieces.concat(), super::LineBreaks::Kept).into_string();
            for tag in html.split('<').skip(1).filter_map(|rest| rest.split('>').next()) {
                let is_link = tag.starts_with("a href=\"https://") && tag.split('"').step_by(2).all(|part| ["a href=", " title=", ""].contains(&part));
                prop_assert!(is_link || TAGS.contains(&tag.trim_start_matches('/')), "{tag}");
            }
            prop_assert_eq!(html.matches("</div>").count(), 1);
        }
    }
}
