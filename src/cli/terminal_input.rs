//! Edited lines from the terminal, which is there even when stdin is a pipe.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use rustix::fs::OFlags;
use rustix::termios::{self, OptionalActions, QueueSelector, Termios};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::mpsc;

pub enum LineInput {
    Line(String),
    Interrupt,
    Eof,
}

pub struct TerminalInput {
    terminal: File,
    /// The terminal's settings from before a line that is still being edited.
    interrupted: Option<Termios>,
    prompts: std::sync::mpsc::Sender<String>,
    typed: mpsc::UnboundedReceiver<LineInput>,
}

impl TerminalInput {
    pub fn open() -> Option<Self> {
        let terminal = File::options()
            .read(true)
            .custom_flags(OFlags::NONBLOCK.bits() as i32)
            .open("/dev/tty")
            .ok()?;
        let (prompts, requests) = std::sync::mpsc::channel::<String>();
        let (sender, typed) = mpsc::unbounded_channel();
        // It reads only on request, so that a pager further down the pipe keeps its keys.
        std::thread::spawn(move || {
            let config =
                Config::builder().behavior(Behavior::PreferTerm).auto_add_history(true).build();
            let mut editor = DefaultEditor::with_config(config).ok()?;
            requests.iter().try_for_each(|prompt| {
                let typed = match editor.readline(&prompt) {
                    Ok(line) => LineInput::Line(line),
                    Err(ReadlineError::Interrupted) => LineInput::Interrupt,
                    Err(_) => LineInput::Eof,
                };
                sender.send(typed).ok()
            })
        });
        Some(Self { terminal, interrupted: None, prompts, typed })
    }

    /// A job in the background would be stopped if it asked anything.
    pub fn is_foreground(&self) -> bool {
        termios::tcgetpgrp(&self.terminal) == Ok(rustix::process::getpgrp())
    }

    /// What was typed before a question is no answer to it.
    pub fn discard_typeahead(&self) {
        let _ = termios::tcflush(&self.terminal, QueueSelector::IFlush);
    }

    /// A line as the terminal itself edits it. Unlike with [`Self::line`], dropping this future stops the reading.
    pub async fn read_plain_line(&self) -> String {
        let mut line = [0; 4096];
        let read = async {
            Receiver::from_file_unchecked(self.terminal.try_clone()?)?.read(&mut line).await
        };
        let length = read.await.unwrap_or(0);
        String::from_utf8_lossy(&line[..length]).into_owned()
    }

    pub async fn read_line(&mut self, prompt: &str) -> LineInput {
        self.interrupted = termios::tcgetattr(&self.terminal).ok();
        let _ = self.prompts.send(prompt.to_owned());
        let typed = self.typed.recv().await.unwrap_or(LineInput::Eof);
        self.interrupted = None;
        typed
    }
}

impl Drop for TerminalInput {
    /// A signal may end us while the editor has the terminal in raw mode.
    fn drop(&mut self) {
        if let Some(settings) = &self.interrupted {
            let _ = termios::tcsetattr(&self.terminal, OptionalActions::Now, settings);
        }
    }
}
