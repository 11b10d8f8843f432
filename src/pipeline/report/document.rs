//! Lays a report out as blocks of text, which are then shown on a terminal or written as Markdown.

use std::time::Duration;

use super::{CheckReport, Report};
use crate::model::{budget, duration, text};
use crate::pipeline::checks::CheckResult;
use crate::pipeline::run_dir::AUDIT_LOG;
use crate::pipeline::run_dir::record::{StageStats, Verdict};

const STAGE_HEADER: [&str; 8] =
    ["STAGE", "AGENT", "RESULT", "ATTEMPTS", "TIME", "TOKENS IN", "OUT", "COST"];
/// The length to which the task and a check's command are shortened to fit a line.
const MAX_LINE_CHARS: usize = 100;

/// One part of a document. Backticks in a text mark code, except in a [`Block::Quote`].
pub enum Block {
    Heading(String),
    Paragraph(String),
    /// Values, each with its label.
    Fields(Vec<(&'static str, String)>),
    List(Vec<String>),
    Table {
        header: &'static [&'static str],
        rows: Vec<Vec<String>>,
    },
    /// Text that an agent or a command has written.
    Quote(String),
}

/// How much of a report is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// The report leaves out the stages' findings and the checks' output, and lists few files.
    Brief,
    Full,
}

impl Detail {
    fn max_listed_files(self) -> usize {
        match self {
            Self::Brief => 20,
            Self::Full => 500,
        }
    }
}

impl Report {
    /// Returns the parts of the report in order, starting with the verdict.
    pub fn to_blocks(&self, detail: Detail) -> Vec<Block> {
        let mut blocks = Vec::new();
        for sentence in &self.summary {
            // Any further lines are an agent's own words, such as why it is blocked.
            let (first_line, quoted) = sentence.split_once('\n').unwrap_or((sentence, ""));
            blocks.push(Block::Paragraph(first_line.to_owned()));
            blocks.extend((!quoted.is_empty()).then(|| Block::Quote(quoted.to_owned())));
        }
        blocks.push(self.overview());
        blocks.extend(self.check_blocks(detail));
        blocks.extend(self.changed_file_blocks(detail));
        if !self.sandbox_notices.is_empty() {
            blocks.push(Block::Heading("Sandbox".to_owned()));
            blocks.push(Block::List(self.sandbox_notices.clone()));
        }
        let rows = self.stages.iter().chain([&self.total]).map(stage_row).collect();
        blocks.push(Block::Table { header: &STAGE_HEADER, rows });
        if detail == Detail::Full {
            blocks.extend(self.finding_blocks());
        }
        if !self.next_steps.is_empty() {
            blocks
                .extend([Block::Heading("Next".to_owned()), Block::List(self.next_steps.clone())]);
        }
        blocks
    }

    fn overview(&self) -> Block {
        let worktree = self.branch.as_ref().map(|_| self.folder.to_string_lossy().into_owned());
        let no_checks = self.checks.is_empty() && self.verdict != Verdict::Unfinished;
        let check_source = self.check_source.map(|source| format!("from {}", source.describe()));
        let mut fields = vec![
            ("Run", self.id.clone()),
            ("Task", shorten(&self.objective)),
            ("Branch", self.branch.clone().unwrap_or_default()),
            ("Worktree", worktree.unwrap_or_default()),
            ("Budget", self.budget.describe()),
            (
                "Checks",
                check_source.or(no_checks.then(|| "none ran".to_owned())).unwrap_or_default(),
            ),
            ("Sandbox", self.sandbox.clone().unwrap_or_default()),
            ("Log", self.log_path()),
        ];
        fields.retain(|(_, value)| !value.is_empty());
        Block::Fields(fields)
    }

    /// Returns the path of the run's log, as seen from where the user has started the run.
    fn log_path(&self) -> String {
        match self.branch {
            Some(_) => self.folder.join(AUDIT_LOG).display().to_string(),
            None => AUDIT_LOG.to_owned(),
        }
    }

    fn check_blocks(&self, detail: Detail) -> Vec<Block> {
        if self.checks.is_empty() {
            return Vec::new();
        }
        let describe = |result: &Option<CheckResult>| {
            result.as_ref().map_or("not run".to_owned(), CheckResult::describe)
        };
        let to_row = |check: &CheckReport| {
            vec![shorten(&check.command), describe(&check.baseline), describe(&check.result)]
        };
        let rows = self.checks.iter().map(to_row).collect();
        let mut blocks = vec![Block::Table { header: &["CHECK", "BEFORE", "AFTER"], rows }];
        for check in self.checks.iter().filter(|_| detail == Detail::Full) {
            let latest = check.result.as_ref().or(check.baseline.as_ref());
            if let Some(result) = latest.filter(|result| !result.output.is_empty()) {
                blocks.push(Block::Heading(format!(
                    "The end of the output of `{}`",
                    shorten(&check.command)
                )));
                blocks.push(Block::Quote(result.output.clone()));
            }
        }
        blocks
    }

    fn changed_file_blocks(&self, detail: Detail) -> Vec<Block> {
        let Some(files) = &self.changed_files else { return Vec::new() };
        if files.is_empty() {
            return vec![Block::Paragraph("No file was changed.".to_owned())];
        }
        let listed = files.iter().take(detail.max_listed_files());
        let mut items: Vec<String> =
            listed.map(|file| format!("{} {}", <&str>::from(file.change), file.path)).collect();
        if files.len() > items.len() {
            items.push(format!("and {} more", files.len() - items.len()));
        }
        vec![Block::Heading(text::plural(files.len(), "changed file")), Block::List(items)]
    }

    fn finding_blocks(&self) -> Vec<Block> {
        let mut blocks = Vec::new();
        for findings in self.findings.iter().filter(|findings| !findings.fields.is_empty()) {
            let visit = if findings.visit > 1 {
                format!(", visit {}", findings.visit)
            } else {
                String::new()
            };
            blocks.push(Block::Heading(format!("{}{visit} ({})", findings.stage, findings.status)));
            let fields: Vec<String> =
                findings.fields.iter().map(|(name, value)| format!("{name}:\n{value}")).collect();
            blocks.push(Block::Quote(fields.join("\n\n")));
        }
        blocks
    }
}

fn shorten(value: &str) -> String {
    text::truncate(&text::one_line(value), MAX_LINE_CHARS).into_owned()
}

/// Formats one row of the table of stages. A figure that is unknown is shown as a dash.
fn stage_row(stats: &StageStats) -> Vec<String> {
    let format_tokens =
        |tokens: Option<u64>| tokens.map_or("-".to_owned(), |count| count.to_string());
    let elapsed = Duration::try_from_secs_f64(stats.seconds).unwrap_or_default();
    vec![
        stats.name.clone(),
        stats.agent.clone(),
        stats.result.clone(),
        stats.attempts.to_string(),
        duration::describe(elapsed),
        format_tokens(stats.usage.input_tokens),
        format_tokens(stats.usage.output_tokens),
        stats.usage.cost_usd.map_or("-".to_owned(), budget::format_cost),
    ]
}
