//! Output: data on stdout, everything else on stderr, and stored text never as terminal commands.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::time::Duration;

use clap::Args;
use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{ColumnConstraint, ContentArrangement, Table, presets};
use rustix::event::{PollFd, PollFlags};
use serde::Serialize;

use super::Exit;
use crate::error::{Error, Result};
use crate::model::profile::Profile;
use crate::model::text::escape_control;
use crate::sys::env::Env;

#[derive(Debug, Clone, Copy, Default, PartialEq, Args)]
pub struct OutputFormat {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Clone)]
pub struct Ui {
    coloured: bool,
    profile: Profile,
}

impl Ui {
    pub fn new(env: &Env) -> Self {
        let coloured = env.var("NO_COLOR").is_none() && io::stderr().is_terminal();
        Self { coloured, profile: Profile::Prod }
    }

    pub fn for_profile(&self, profile: Profile) -> Self {
        Self { profile, ..*self }
    }

    /// Prints `value` as JSON if that was asked for, and otherwise leaves it to `for_people`.
    pub fn show<T: Serialize>(
        &self,
        format: OutputFormat,
        value: &T,
        for_people: impl FnOnce(&T) -> Result<()>,
    ) -> Result<()> {
        if format.json {
            write_out(&serde_json::to_string_pretty(value)?)
        } else {
            for_people(value)
        }
    }

    /// For a command whose news for people is on stderr.
    pub fn json_if_requested(&self, format: OutputFormat, value: &impl Serialize) -> Result<()> {
        self.show(format, value, |_| Ok(()))
    }

    pub fn line(&self, text: impl Display) -> Result<()> {
        write_out(&escape_control(&text.to_string()))
    }

    /// For text that is safe as it is, such as JSON.
    pub fn raw_line(&self, text: &str) -> Result<()> {
        write_out(text)
    }

    pub fn json_line(&self, value: &impl Serialize) -> Result<()> {
        write_out(&serde_json::to_string(value)?)
    }

    /// For a file's contents, which are kept from a terminal.
    pub fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        if io::stdout().is_terminal() {
            self.stream(&String::from_utf8_lossy(bytes))
        } else {
            write_piece(bytes)
        }
    }

    /// Prints a piece of an answer at once, with no newline.
    pub fn stream(&self, text: &str) -> Result<()> {
        write_piece(escape_control(text).as_bytes())
    }

    /// Prints on stderr with no newline: a question, or a piece of an agent's output.
    pub fn write_stderr(&self, text: &str) {
        let _ = io::stderr().write_all(escape_control(text).as_bytes());
    }

    /// Whether stderr comes to take a few KiB more without blocking. A closed one does.
    pub fn is_stderr_writable_within(&self, wait: Duration) -> bool {
        let (stderr, wait) = (io::stderr(), wait.try_into().ok());
        rustix::event::poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], wait.as_ref())
            .is_ok_and(|ready| ready > 0)
    }

    /// Whether stdout still has a reader. What would print for ever stops without one.
    pub fn is_stdout_open(&self) -> bool {
        let stdout = io::stdout();
        let mut polled = [PollFd::new(&stdout, PollFlags::empty())];
        !matches!(rustix::event::poll(&mut polled, Some(&Default::default())), Ok(1..))
    }

    /// Prints labelled values, leaving out the empty ones.
    pub fn fields(&self, fields: &[(&str, String)]) -> Result<()> {
        let width = fields.iter().map(|(label, _)| label.len()).max().unwrap_or_default();
        let mut fields = fields.iter().filter(|(_, value)| !value.is_empty());
        fields.try_for_each(|(label, value)| self.line(format!("{label:width$}  {value}")))
    }

    /// Prints rows, or says `when_empty`. On a terminal the last column wraps.
    pub fn table<const N: usize>(
        &self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
        when_empty: &str,
    ) -> Result<()> {
        let mut table = layout(header, rows);
        if table.is_empty() {
            self.status(when_empty);
            return Ok(());
        }
        if let Some((width, _)) = terminal_size::terminal_size_of(io::stdout()) {
            table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width.0.max(80));
        }
        write_out(&table.trim_fmt())
    }

    /// A table as text, for a summary that is no data.
    pub fn format_table<const N: usize>(
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> String {
        layout(header, rows).trim_fmt()
    }

    pub fn status(&self, text: impl Display) {
        write_err(&escape_control(&self.rewrite_commands(&text.to_string())));
    }

    pub fn warn(&self, text: impl Display) {
        self.labelled("warning", AnsiColor::Yellow, &self.rewrite_commands(&text.to_string()));
    }

    pub fn error(&self, error: &Error) {
        self.labelled("error", AnsiColor::Red, &error.message);
        if let Some(hint) = &error.hint {
            self.labelled("hint", AnsiColor::Cyan, &self.rewrite_commands(hint));
        }
    }

    /// Prints clap's help, version or complaint.
    pub fn print_clap_error(&self, usage: &clap::Error) -> Exit {
        let _ = usage.print();
        Exit::Code(if usage.use_stderr() { 2 } else { 0 })
    }

    pub fn rewrite_hint_commands(&self, error: Error) -> Error {
        Error { hint: error.hint.map(|hint| self.rewrite_commands(&hint)), ..error }
    }

    pub fn rewrite_commands(&self, text: &str) -> String {
        self.profile.rewrite_commands(text)
    }

    fn labelled(&self, label: &str, colour: AnsiColor, text: &str) {
        let style = if self.coloured { colour.on_default().bold() } else { Style::new() };
        write_err(&format!("{style}{label}:{style:#} {}", escape_control(text)));
    }
}

fn layout<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape_control(&cell).into_owned())));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index + 1 < N {
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    table
}

fn write_out(text: &str) -> Result<()> {
    write_piece(format!("{text}\n").as_bytes())
}

/// A closed pipe is no failure: the reader has had enough, and the command still does its work.
fn write_piece(bytes: &[u8]) -> Result<()> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::failed(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

fn write_err(text: &str) {
    // There is nowhere left to report a failure of stderr.
    let _ = writeln!(io::stderr(), "{text}");
}
