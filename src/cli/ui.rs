//! Prints the output of commands: data on stdout, and everything else on stderr.
//!
//! Control characters in text are escaped, so that stored text cannot send commands to a terminal.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{ColumnConstraint, ContentArrangement, Table, presets};
use serde::Serialize;

use super::Exit;
use crate::error::{Error, Result};
use crate::model::profile::Profile;
use crate::model::text::escape_control;
use crate::sys::env::Env;
use crate::sys::terminal;

/// The width, in characters, that a table may use even on a terminal that is narrower.
const MIN_TABLE_WIDTH: u16 = 80;
/// The number of spaces between the columns of a table.
const COLUMN_GAP: u16 = 2;
/// The exit status for a command line that clap rejects.
const USAGE_EXIT_CODE: u8 = 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Args)]
pub struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// The handle through which commands print.
#[derive(Debug, Clone)]
pub struct Ui {
    /// Whether the labels of warnings, errors and hints are coloured.
    use_colour: bool,
    /// The profile whose program name appears in suggested commands.
    profile: Profile,
}

impl Ui {
    /// Creates a `Ui` for the default profile. It uses colour if stderr is a terminal and
    /// `NO_COLOR` is not set.
    pub fn new(env: &Env) -> Self {
        let use_colour = env.var("NO_COLOR").is_none() && io::stderr().is_terminal();
        Self { use_colour, profile: Profile::Prod }
    }

    /// Returns a copy whose suggested commands act on `profile`.
    pub fn for_profile(&self, profile: Profile) -> Self {
        Self { profile, ..*self }
    }

    /// Prints `value` as JSON if `--json` was given, and otherwise calls `print_text` with it.
    pub fn show<T: Serialize>(
        &self,
        format: OutputFormat,
        value: &T,
        print_text: impl FnOnce(&T) -> Result<()>,
    ) -> Result<()> {
        if format.json {
            write_stdout_line(&serde_json::to_string_pretty(value)?)
        } else {
            print_text(value)
        }
    }

    /// Prints `value` as JSON if `--json` was given, and otherwise prints nothing. This suits a
    /// command whose only other output is a status message on stderr.
    pub fn json_if_requested(&self, format: OutputFormat, value: &impl Serialize) -> Result<()> {
        self.show(format, value, |_| Ok(()))
    }

    /// Prints a line on stdout, with control characters escaped.
    pub fn line(&self, text: impl Display) -> Result<()> {
        write_stdout_line(&escape_control(&text.to_string()))
    }

    /// Prints a line on stdout without escaping it. The text must already be safe, as JSON is.
    pub fn raw_line(&self, text: &str) -> Result<()> {
        write_stdout_line(text)
    }

    /// Prints `value` on stdout as a single line of JSON.
    pub fn json_line(&self, value: &impl Serialize) -> Result<()> {
        write_stdout_line(&serde_json::to_string(value)?)
    }

    /// Writes a file's contents to stdout. A terminal gets them as escaped text, and anything else
    /// gets the exact bytes.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        if io::stdout().is_terminal() {
            self.stream(&String::from_utf8_lossy(bytes))
        } else {
            write_stdout(bytes)
        }
    }

    /// Prints a piece of streamed text, such as an agent's reply, on stdout. It is flushed at once,
    /// and no newline is added.
    pub fn stream(&self, text: &str) -> Result<()> {
        write_stdout(escape_control(text).as_bytes())
    }

    /// Prints a question, or a piece of an agent's output, on stderr. No newline is added.
    pub fn write_stderr(&self, text: &str) {
        let _ = io::stderr().write_all(escape_control(text).as_bytes());
    }

    /// Does the same for a text that may have a diff, whose added and removed lines are coloured.
    pub fn write_stderr_as_diff(&self, text: &str) {
        for line in escape_control(text).lines() {
            let style = match line.chars().next().filter(|_| self.use_colour) {
                Some('+') => AnsiColor::Green.on_default(),
                Some('-') => AnsiColor::Red.on_default(),
                _ => Style::new(),
            };
            write_stderr_line(&format!("{style}{line}{style:#}"));
        }
    }

    /// Waits up to `timeout` until a few KiB can be written to stderr without blocking, and returns
    /// whether they can. A closed stderr counts as writable, because a write to it does not block.
    pub fn is_stderr_writable_within(&self, timeout: Duration) -> bool {
        terminal::is_writable_within(io::stderr(), timeout)
    }

    /// Returns whether stdout still has a reader. A command that would otherwise print forever uses
    /// this to know when to stop.
    pub fn is_stdout_open(&self) -> bool {
        terminal::has_reader(io::stdout())
    }

    /// Prints one labelled value on each line, with the values aligned. Empty values are left out.
    pub fn fields(&self, fields: &[(&str, String)]) -> Result<()> {
        let width = fields.iter().map(|(label, _)| label.len()).max().unwrap_or_default();
        for (label, value) in fields {
            if !value.is_empty() {
                self.line(format!("{label:width$}  {value}"))?;
            }
        }
        Ok(())
    }

    /// Prints a table on stdout. On a terminal, its last column wraps. If there are no rows, prints
    /// `when_empty` on stderr instead.
    pub fn table<const N: usize>(
        &self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
        when_empty: &str,
    ) -> Result<()> {
        let mut table = build_table(&header, rows);
        if table.is_empty() {
            self.status(when_empty);
            return Ok(());
        }
        if let Some((terminal_width, _)) = terminal_size::terminal_size_of(io::stdout()) {
            table.set_content_arrangement(ContentArrangement::Dynamic);
            table.set_width(terminal_width.0.max(MIN_TABLE_WIDTH));
        }
        write_stdout_line(&table.trim_fmt())
    }

    /// Returns a table as text without printing it, for a summary that does not belong on stdout.
    pub fn format_table(header: &[&str], rows: &[Vec<String>]) -> String {
        build_table(header, rows).trim_fmt()
    }

    /// Returns whether someone can answer [`Self::confirm`].
    pub fn can_ask(&self) -> bool {
        io::stdin().is_terminal()
    }

    /// Asks a question, and returns whether the answer is yes. Without a terminal, it is no.
    pub fn confirm(&self, question: &str) -> bool {
        if !self.can_ask() {
            return false;
        }
        self.write_stderr(&format!("{question} [y/N] "));
        let line = io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
        ["y", "yes"].iter().any(|answer| line.trim().eq_ignore_ascii_case(answer))
    }

    /// Prints a status message on stderr.
    pub fn status(&self, text: impl Display) {
        let text = self.rewrite_commands(&text.to_string());
        write_stderr_line(&escape_control(&text));
    }

    /// Prints a warning on stderr.
    pub fn warn(&self, text: impl Display) {
        let text = self.rewrite_commands(&text.to_string());
        self.print_labelled("warning", AnsiColor::Yellow, &text);
    }

    /// Prints an error on stderr, followed by a line for each of its hints.
    pub fn error(&self, error: &Error) {
        self.print_labelled("error", AnsiColor::Red, &error.message);
        for hint in &error.hints {
            self.print_labelled("hint", AnsiColor::Cyan, &self.rewrite_commands(hint));
        }
    }

    /// Prints a usage error from clap, and returns the exit status for it. clap also reports
    /// `--help` and `--version` as errors, and those exit with success.
    pub fn print_clap_error(&self, error: &clap::Error) -> Exit {
        let _ = error.print();
        if error.use_stderr() { Exit::Code(USAGE_EXIT_CODE) } else { Exit::SUCCESS }
    }

    /// Applies [`Self::rewrite_commands`] to an error's hints.
    pub fn rewrite_hint_commands(&self, error: Error) -> Error {
        let hints = error.hints.iter().map(|hint| self.rewrite_commands(hint)).collect();
        Error { hints, ..error }
    }

    /// Rewrites the commands that `text` suggests, so that they act on the current profile.
    pub fn rewrite_commands(&self, text: &str) -> String {
        self.profile.rewrite_commands(text)
    }

    /// Prints `label: text` on stderr. If colour is in use, the label is bold and in `colour`.
    fn print_labelled(&self, label: &str, colour: AnsiColor, text: &str) {
        let style = if self.use_colour { colour.on_default().bold() } else { Style::new() };
        write_stderr_line(&format!("{style}{label}:{style:#} {}", escape_control(text)));
    }
}

/// Builds a table without borders, in which only the last column is allowed to wrap.
fn build_table(header: &[&str], rows: impl IntoIterator<Item = impl AsRef<[String]>>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.to_vec());
    let escape_row = |row: &[String]| -> Vec<String> {
        row.iter().map(|cell| escape_control(cell).into_owned()).collect()
    };
    let escaped_rows = rows.into_iter().map(|row| escape_row(row.as_ref()));
    table.add_rows(escaped_rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        let left_padding = 0;
        column.set_padding((left_padding, COLUMN_GAP));
        let is_last_column = index + 1 >= header.len();
        if !is_last_column {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    table
}

fn write_stdout_line(text: &str) -> Result<()> {
    write_stdout(format!("{text}\n").as_bytes())
}

/// Writes to stdout, and flushes it.
///
/// A closed pipe is not a failure. It means that the reader wants no more output, and the command
/// should still finish its work.
fn write_stdout(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout();
    let result = stdout.write_all(bytes).and_then(|()| stdout.flush());
    match result {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) => {
            Err(Error::failed(format!("cannot write the output: {error}")).with_source(error))
        }
    }
}

fn write_stderr_line(text: &str) {
    // If stderr fails, there is nowhere left to report it.
    let _ = writeln!(io::stderr(), "{text}");
}
