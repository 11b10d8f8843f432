//! Builds the prompts that an agent receives during a stage.

use std::path::Path;

use crate::error::Result;
use crate::model::limits;
use crate::pipeline::checks::{CheckSet, list_names};
use crate::pipeline::config::definition::{Pipeline, Stage};
use crate::pipeline::config::pattern::PathPattern;
use crate::pipeline::graph::context::Handoff;
use crate::prompt::brief;

/// The rule that tells the agent that no user is present.
const UNATTENDED_RULE: &str = "Nobody is watching this run, and nobody can answer a question or \
                               approve a plan. Where something is unclear, take the most \
                               reasonable choice and say that you did. Do the work now, and report \
                               only what is true of it.";

/// The rule for a stage with `read_only`.
const READ_ONLY_RULE: &str = "Change no file of the project in this stage. If you do, that is undone \
                              and the attempt fails. Put scratch files in a temporary folder.";

/// What an agent is told about the limits of its stage.
pub struct StageRules<'a> {
    pub root: &'a Path,
    pub stage: &'a Stage,
    pub disabled_skills: &'a [&'a str],
    /// The checks that the stage has to make pass, if there are any.
    pub checks: Option<&'a CheckSet>,
}

/// Renders a stage's task from the pipeline's instructions, the stage's own prompt, the handoff
/// (the fields that the previous stage passes on), and the user's `answers` to earlier stops.
///
/// `prompt_parts` are the rendered parts of the stage's prompt template. Fails as soon as they
/// exceed the size limit of a prompt.
pub fn render_task(
    pipeline: &Pipeline,
    prompt_parts: impl Iterator<Item = String>,
    handoff: Option<&Handoff>,
    answers: &[String],
) -> Result<String> {
    let mut stage_prompt = String::new();
    for part in prompt_parts {
        stage_prompt += &part;
        limits::PROMPT_BYTES.check(stage_prompt.len())?;
    }
    let handoff = handoff.map(render_handoff).unwrap_or_default();
    Ok(brief::join_sections([
        tagged_block("instructions", &pipeline.instructions).as_str(),
        &stage_prompt,
        &tagged_block("handoff", &handoff),
        &tagged_block("answers_from_the_user", &answers.join("\n\n")),
    ]))
}

fn render_handoff(handoff: &Handoff) -> String {
    let Handoff { from_stage, status, fields } = handoff;
    let sections: String =
        fields.iter().map(|(name, value)| format!("\n\n## {name}\n{value}")).collect();
    format!(
        "The stage \"{from_stage}\" ended with the status `{status}`, and hands you this:{sections}"
    )
}

/// Renders the first prompt of an attempt: the task, the rules that apply to it, the reason why the
/// previous attempt failed (`feedback`), and the guidance for the stage's contract.
pub fn render_full(
    task: &str,
    stage_rules: &StageRules<'_>,
    feedback: Option<&str>,
    guidance: &str,
) -> String {
    let StageRules { root, stage, disabled_skills, checks } = stage_rules;
    let rules = brief::join_sections([
        UNATTENDED_RULE,
        &format!("Relative paths in this prompt start from `{}`.", root.display()),
        if stage.is_read_only { READ_ONLY_RULE } else { "" },
        &checks.map(render_check_rule).unwrap_or_default(),
        &rule_with_list(
            "These paths are read-only. If you change, add or remove a file there, that is undone \
             and the attempt fails:",
            &pattern_texts(&stage.read_only_paths),
        ),
        &rule_with_list(
            "These files have to exist when you finish:",
            &pattern_texts(&stage.keep_artifacts),
        ),
        &rule_with_list("Do not use these skills:", disabled_skills),
    ]);
    let earlier_attempt = match feedback {
        Some(reason) => format!(
            "An earlier attempt at this stage did not pass: {reason}\nPart of its work may be in \
             place, so look before you redo it."
        ),
        None => String::new(),
    };
    brief::join_sections([
        task,
        &tagged_block("rules", &rules),
        &tagged_block("earlier_attempt", &earlier_attempt),
        &tagged_block("contract_guidance", guidance),
    ])
}

fn render_check_rule(checks: &CheckSet) -> String {
    let mut rule = format!(
        "When you finish, these checks are run, and have to pass: {}. The run is not accepted if you \
         change what they run, delete or empty a test file, or discard uncommitted work.",
        list_names(&Vec::from_iter(&checks.checks))
    );
    let failing: Vec<_> = checks.checks.iter().filter(|check| check.failed_at_baseline()).collect();
    if !failing.is_empty() {
        rule += &format!(" These failed before the work began: {}.", list_names(&failing));
    }
    rule
}

/// Renders the prompt that continues a conversation whose last turn did not pass.
pub fn render_repair(reason: &str) -> String {
    format!(
        "The stage cannot pass yet: {reason}\n\nPut that right, and finish the stage. Nobody can \
         answer a question."
    )
}

fn pattern_texts(patterns: &[PathPattern]) -> Vec<&str> {
    patterns.iter().map(|pattern| pattern.text.as_str()).collect()
}

/// Returns `rule` followed by `items` in backticks, or an empty string if there are no items.
fn rule_with_list(rule: &str, items: &[&str]) -> String {
    if items.is_empty() {
        return String::new();
    }
    format!("{rule} `{}`", items.join("`, `"))
}

/// Wraps `text` in an XML-style tag. Returns an empty string if the text is blank.
fn tagged_block(tag: &str, text: &str) -> String {
    let text = text.trim();
    if text.is_empty() {
        return String::new();
    }
    format!("<{tag}>\n{text}\n</{tag}>")
}
