//! Reads lines from the controlling terminal, which is available even when stdin is a pipe.

use std::fs::File;
use std::io;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::mpsc;

use crate::sys::terminal::{self, TerminalSettings};

/// The length of the longest line that Linux lets a user type into a terminal in canonical mode.
const MAX_CANONICAL_LINE_BYTES: usize = 4096;

/// The result of asking the user for a line.
pub enum LineInput {
    Line(String),
    /// The user pressed Ctrl-C.
    Interrupt,
    /// The input has ended, or the terminal could not be read.
    Eof,
}

/// The controlling terminal, with a line editor that runs on a thread of its own.
pub struct TerminalInput {
    terminal: File,
    /// The terminal's settings from before the editor took over. This is `Some` only while a line
    /// is being edited.
    saved_settings: Option<TerminalSettings>,
    /// The channel that asks the editor's thread to show a prompt and read a line.
    prompt_sender: std::sync::mpsc::Sender<String>,
    /// The channel on which the editor's thread returns what it has read.
    input_receiver: mpsc::UnboundedReceiver<LineInput>,
}

impl TerminalInput {
    /// Opens the controlling terminal. Returns `None` if this process has none.
    pub fn open() -> Option<Self> {
        let terminal = terminal::open().ok()?;
        let (prompt_sender, prompt_receiver) = std::sync::mpsc::channel();
        let (input_sender, input_receiver) = mpsc::unbounded_channel();
        std::thread::spawn(move || run_line_editor(prompt_receiver, input_sender));
        Some(Self { terminal, saved_settings: None, prompt_sender, input_receiver })
    }

    /// Returns whether this process is in the terminal's foreground job. A background job would be
    /// stopped if it tried to read from the terminal.
    pub fn is_foreground(&self) -> bool {
        terminal::is_foreground(&self.terminal)
    }

    /// Discards input that has not been read yet, so that keys that were pressed before a question
    /// are not taken as its answer.
    pub fn discard_typeahead(&self) {
        terminal::discard_input(&self.terminal);
    }

    /// Reads a line in the terminal's canonical mode, without the line editor or its history.
    /// Returns an empty string on failure.
    ///
    /// Unlike with [`Self::read_line`], dropping the future stops the read.
    pub async fn read_plain_line(&self) -> String {
        let mut buffer = [0; MAX_CANONICAL_LINE_BYTES];
        let length = self.read_into(&mut buffer).await.unwrap_or(0);
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    }

    /// Waits for input from the terminal, and returns the number of bytes that were read.
    async fn read_into(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut reader = Receiver::from_file_unchecked(self.terminal.try_clone()?)?;
        reader.read(buffer).await
    }

    /// Shows `prompt`, and reads a line with the line editor, which keeps a history.
    pub async fn read_line(&mut self, prompt: &str) -> LineInput {
        self.saved_settings = terminal::read_settings(&self.terminal);
        let _ = self.prompt_sender.send(prompt.to_owned());
        let input = self.input_receiver.recv().await.unwrap_or(LineInput::Eof);
        self.saved_settings = None;
        input
    }
}

impl Drop for TerminalInput {
    /// Restores the terminal's settings, because a signal may end the command while the editor has
    /// the terminal in raw mode.
    fn drop(&mut self) {
        if let Some(settings) = &self.saved_settings {
            terminal::restore_settings(&self.terminal, settings);
        }
    }
}

/// Reads one line for each prompt that arrives, until either channel is closed.
///
/// The terminal is read only on request, so that a pager later in the pipeline gets its input.
fn run_line_editor(
    prompt_receiver: std::sync::mpsc::Receiver<String>,
    input_sender: mpsc::UnboundedSender<LineInput>,
) {
    let config = Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
    let Ok(mut editor) = DefaultEditor::with_config(config) else {
        return;
    };
    while let Ok(prompt) = prompt_receiver.recv() {
        let input = match editor.readline(&prompt) {
            Ok(line) => LineInput::Line(line),
            Err(ReadlineError::Interrupted) => LineInput::Interrupt,
            Err(_) => LineInput::Eof,
        };
        if input_sender.send(input).is_err() {
            return;
        }
    }
}
