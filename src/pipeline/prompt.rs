//! What an agent is told at a stage.

use std::path::Path;

use super::context::Handoff;
use super::definition::{Pipeline, Stage};
use crate::error::Result;
use crate::model::{brief, limits};

const UNATTENDED: &str = "Nobody is watching this run, and nobody can answer a question or \
                          approve a plan. Where something is unclear, take the most reasonable \
                          choice and say that you did. Do the work now, and report only what is \
                          true of it.";

/// What the stage is to achieve. `pieces` are those of its own prompt.
pub fn render_task(
    pipeline: &Pipeline,
    pieces: impl Iterator<Item = String>,
    handoff: Option<&Handoff>,
) -> Result<String> {
    let mut own = String::new();
    for piece in pieces {
        own += &piece;
        limits::PROMPT_BYTES.check(own.len())?;
    }
    let handoff = handoff.map(|Handoff { from_stage: from, status, fields }| {
        let fields: String =
            fields.iter().map(|(name, value)| format!("\n\n## {name}\n{value}")).collect();
        format!(
            "The stage \"{from}\" ended with the status `{status}`, and hands you this:{fields}"
        )
    });
    Ok(brief::join_sections([
        &*block("instructions", &pipeline.instructions),
        &own,
        &block("handoff", &handoff.unwrap_or_default()),
    ]))
}

/// The task, and the rules under which it is done.
pub fn render_full(
    task: &str,
    root: &Path,
    stage: &Stage,
    disabled_skills: &[&str],
    feedback: Option<&str>,
    guidance: &str,
) -> String {
    let rule = |text: &str, items: &[&str]| {
        if items.is_empty() { String::new() } else { format!("{text} `{}`", items.join("`, `")) }
    };
    let [read_only, kept] = [&stage.read_only_paths, &stage.keep_artifacts]
        .map(|patterns| patterns.iter().map(|pattern| &*pattern.text).collect::<Vec<_>>());
    let rules = brief::join_sections([
        UNATTENDED,
        &format!("Relative paths in this prompt start from `{}`.", root.display()),
        &rule(
            "These paths are read-only. If you change, add or remove a file there, that is undone \
             and the attempt fails:",
            &read_only,
        ),
        &rule("These files have to exist when you finish:", &kept),
        &rule("Do not use these skills:", disabled_skills),
    ]);
    let feedback = feedback.map(|reason| {
        format!(
            "An earlier attempt at this stage did not pass: {reason}\nPart of its work may be in \
             place, so look before you redo it."
        )
    });
    brief::join_sections([
        task,
        &block("rules", &rules),
        &block("earlier_attempt", &feedback.unwrap_or_default()),
        &block("contract_guidance", guidance),
    ])
}

/// Continues a conversation whose last turn did not pass.
pub fn render_repair(reason: &str) -> String {
    format!(
        "The stage cannot pass yet: {reason}\n\nPut that right, and finish the stage. Nobody can \
         answer a question."
    )
}

fn block(tag: &str, text: &str) -> String {
    if text.trim().is_empty() {
        String::new()
    } else {
        format!("<{tag}>\n{}\n</{tag}>", text.trim())
    }
}
