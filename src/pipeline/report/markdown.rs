//! Writes a report as Markdown, in which no text of a user or an agent can become markup.

use super::document::Block;
use crate::model::text;

/// The characters that could start markup in the middle of a line.
const MARKUP_CHARS: [char; 11] = ['\\', '`', '*', '_', '[', ']', '<', '&', '|', '~', '$'];
const MIN_FENCE_LENGTH: usize = 3;

/// Returns the Markdown for `blocks`.
pub fn render(blocks: &[Block]) -> String {
    let mut parts = vec!["# Cybervisor report".to_owned()];
    parts.extend(blocks.iter().map(render_block));
    parts.join("\n\n") + "\n"
}

fn render_block(block: &Block) -> String {
    let join_lines = |lines: Vec<String>| lines.join("\n");
    match block {
        Block::Heading(title) => format!("## {}", render_inline(title)),
        Block::Paragraph(sentence) => render_inline(sentence),
        Block::Fields(fields) => join_lines(
            fields
                .iter()
                .map(|(label, value)| format!("- **{label}:** {}", render_inline(value)))
                .collect(),
        ),
        Block::List(items) => {
            join_lines(items.iter().map(|item| format!("- {}", render_inline(item))).collect())
        }
        Block::Table { header, rows } => {
            let mut lines = vec![
                format!("| {} |", header.join(" | ")),
                format!("|{}", "---|".repeat(header.len())),
            ];
            for row in rows {
                let cells: Vec<String> = row.iter().map(|cell| escape(cell)).collect();
                lines.push(format!("| {} |", cells.join(" | ")));
            }
            join_lines(lines)
        }
        Block::Quote(quoted) => {
            // Only a fence that is at least as long as this one could end the block.
            let longest_run = quoted.split(|c| c != '`').map(str::len).max().unwrap_or(0);
            let fence = "`".repeat(MIN_FENCE_LENGTH.max(longest_run + 1));
            format!("{fence}text\n{}\n{fence}", text::escape_control(&text::unix_newlines(quoted)))
        }
    }
}

/// Renders one line, in which a pair of backticks around some text stays a code span.
fn render_inline(line: &str) -> String {
    let line = text::escape_control(&text::one_line(line)).into_owned();
    let is_well_paired = line.matches('`').count().is_multiple_of(2) && !line.contains("``");
    if !is_well_paired {
        return escape(&line);
    }
    let render_part =
        |(index, part): (usize, &str)| if index % 2 == 0 { escape(part) } else { part.to_owned() };
    let parts: Vec<String> = line.split('`').enumerate().map(render_part).collect();
    parts.join("`")
}

fn escape(plain: &str) -> String {
    let mut escaped = String::new();
    for c in text::escape_control(&plain.replace(['\n', '\r'], " ")).chars() {
        if MARKUP_CHARS.contains(&c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use pulldown_cmark::{Event, Options, Parser, Tag};

    use super::*;

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn no_text_becomes_a_link_an_image_html_or_a_heading(
            pieces in prop::collection::vec(
                prop::sample::select(vec!["`", "```", "\n", "\r", "\\", "<b>", "![a](b)", "# a", "|", " "]),
                0..12,
            ),
        ) {
            let hostile = format!("added {}", pieces.concat());
            let markdown = render(&[
                Block::Paragraph(hostile.clone()),
                Block::List(vec![hostile.clone()]),
                Block::Table { header: &["A"], rows: vec![vec![hostile.clone()]] },
                Block::Quote(hostile),
            ]);
            // The first event starts the report's own heading.
            for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES).skip(1) {
                let is_markup = matches!(
                    event,
                    Event::Html(_)
                        | Event::InlineHtml(_)
                        | Event::Start(Tag::Link { .. } | Tag::Image { .. } | Tag::Heading { .. })
                );
                prop_assert!(!is_markup, "{}", markdown);
            }
        }
    }
}
