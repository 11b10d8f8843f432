//! Reads an agent's interactive screen through a terminal emulator.
//!
//! Enter is the dangerous key: in a selector it changes a default, and after an unknown command it
//! sends a paid prompt. So it is pressed once, and only on a screen that we have recognised.

use std::fs::File;
use std::io::Write;
use std::num::NonZeroU16;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::time::{Duration, Instant};

use vt100::{Callbacks, Parser, Screen};

use super::{Next, Stream};
use crate::error::{Error, Result};
use crate::sys::guard::GuardedChild;

/// Tall, so that no list has to be scrolled.
const ROWS: NonZeroU16 = NonZeroU16::new(200).unwrap();
const COLUMNS: NonZeroU16 = NonZeroU16::new(160).unwrap();
/// A screen that has not changed for this long is taken to be drawn.
const SETTLE: Duration = Duration::from_millis(400);
/// A screen with a spinner never settles, but is drawn after this long.
const SETTLE_AT_LATEST: Duration = Duration::from_secs(2);
/// What an agent that knows a command may take to show it.
const ECHO: Duration = Duration::from_secs(3);

pub struct TerminalProbe {
    _process: GuardedChild,
    keyboard: File,
    output: Stream,
    emulator: Parser<Replies>,
}

impl TerminalProbe {
    pub(super) fn spawn(mut command: Command, deadline: Instant) -> Result<Self> {
        let open = || -> Result<_, Box<dyn std::error::Error>> {
            let (terminal, device) = pty_process::blocking::open()?;
            terminal.resize(pty_process::Size::new(ROWS.get(), COLUMNS.get()))?;
            let end = || device.as_fd().try_clone_to_owned();
            command
                .stdin(end()?)
                .stdout(end()?)
                .stderr(end()?)
                .env("TERM", "xterm-256color")
                .env_remove("CI");
            let keyboard = File::from(OwnedFd::from(terminal));
            Ok((keyboard.try_clone()?, keyboard, GuardedChild({ command }.spawn()?)))
        };
        let (screen, keyboard, process) =
            open().map_err(|error| Error::failed(format!("cannot open a terminal: {error}")))?;
        let emulator = Parser::new_with_callbacks(ROWS, COLUMNS, 0, Replies::default());
        Ok(Self { _process: process, keyboard, output: Stream::new(screen, deadline), emulator })
    }

    /// Waits for a screen that is `wanted` and fully drawn, and answers its text.
    pub fn wait_for(&mut self, wanted: impl Fn(&str) -> bool) -> Result<String> {
        let mut screen = self.emulator.screen().contents();
        let (mut changed, mut matched) = (Instant::now(), None);
        loop {
            matched = wanted(&screen).then(|| matched.unwrap_or_else(Instant::now));
            if matched.is_some_and(|since: Instant| {
                changed.elapsed() >= SETTLE || since.elapsed() >= SETTLE_AT_LATEST
            }) {
                return Ok(screen);
            }
            match self.output.next(SETTLE / 4)? {
                Next::Chunk(chunk) => {
                    self.emulator.process(&chunk);
                    let replies = std::mem::take(&mut self.emulator.callbacks_mut().pending);
                    self.send_keys(&replies);
                    let drawn = self.emulator.screen().contents();
                    if drawn != screen {
                        (screen, changed) = (drawn, Instant::now());
                    }
                }
                Next::Quiet => {}
                Next::End if matched.is_some() => return Ok(screen),
                Next::End => {
                    let last = screen.lines().map(str::trim).rfind(|line| !line.is_empty());
                    return Err(Error::failed(format!(
                        "it ended, showing: {}",
                        last.unwrap_or("nothing")
                    )));
                }
            }
        }
    }

    /// Types a slash command at the prompt, and answers the screen that it `opens`.
    pub fn run_slash_command(
        &mut self,
        command: &str,
        opens: impl Fn(&str) -> bool,
    ) -> Result<String> {
        self.type_command(command, 1, opens)
    }

    /// Like [`Self::open_screen`], for a command that this agent may not have: it has to offer it.
    pub fn run_slash_command_if_offered(
        &mut self,
        command: &str,
        opens: impl Fn(&str) -> bool,
    ) -> Result<String> {
        self.type_command(command, 2, opens)
    }

    /// Like [`Self::open_screen`], for an agent that shows its prompt before it knows its commands,
    /// and would send this one to the model. It has to show the command's `description` first.
    pub fn run_slash_command_when_described(
        &mut self,
        command: &str,
        description: &str,
        opens: impl Fn(&str) -> bool,
    ) -> Result<String> {
        self.send_keys(command);
        self.wait_for(|screen| {
            screen.contains(description) && screen.contains(&format!("> {command}"))
        })?;
        self.send_keys("\r");
        self.wait_for(opens)
    }

    fn type_command(
        &mut self,
        command: &str,
        echoes: usize,
        opens: impl Fn(&str) -> bool,
    ) -> Result<String> {
        let before = self.emulator.screen().contents().matches(command).count();
        let is_shown = |screen: &str| screen.matches(command).count() >= before + echoes;
        self.send_keys(command);
        let typed = Instant::now();
        let screen =
            self.wait_for(|screen| is_shown(screen) || opens(screen) || typed.elapsed() > ECHO)?;
        if opens(&screen) {
            return Ok(screen);
        }
        if !is_shown(&screen) {
            return Err(Error::failed(format!("it does not offer `{command}`")));
        }
        self.send_keys("\r");
        self.wait_for(opens)
    }

    /// A program that has gone fails the next wait, which can also say why.
    pub fn send_keys(&mut self, keys: &str) {
        let _ = self.keyboard.write_all(keys.as_bytes());
    }
}

/// Whether a line of the screen is an input prompt, and none is the cursor of a numbered menu.
pub fn shows_prompt(screen: &str) -> bool {
    let lines = screen.lines().map(|line| line.trim_start_matches([' ', '│', '┃']));
    let prompts: Vec<_> =
        lines.filter_map(|line| line.strip_prefix(['>', '❯', '❭', '›', '→'])).collect();
    !prompts.is_empty()
        && !prompts.iter().any(|rest| rest.trim_start().starts_with(|c: char| c.is_ascii_digit()))
}

/// Answers the questions that programs put to a terminal before they draw.
#[derive(Default)]
struct Replies {
    pending: String,
    sent: usize,
}

impl Replies {
    /// Less than a terminal buffers, so that a program which asks and never reads cannot block us.
    const MAX_BYTES: usize = 2048;

    fn send(&mut self, reply: &str) {
        self.sent += reply.len();
        if self.sent <= Self::MAX_BYTES {
            self.pending.push_str(reply);
        }
    }
}

impl Callbacks for Replies {
    fn unhandled_csi(
        &mut self,
        screen: &mut Screen,
        mark: Option<u8>,
        _: Option<u8>,
        params: &[&[u16]],
        action: char,
    ) {
        let (row, column) = screen.cursor_position();
        match (mark, action, params.first().and_then(|param| param.first())) {
            (None, 'c', _) => self.send("\x1b[?62;22c"),
            (Some(b'>'), 'c', _) => self.send("\x1b[>1;10;0c"),
            (Some(b'>'), 'q', _) => self.send("\x1bP>|cyborgy\x1b\\"),
            (Some(b'?'), 'u', _) => self.send("\x1b[?0u"),
            (None, 'n', Some(5)) => self.send("\x1b[0n"),
            (None, 'n', Some(6)) => self.send(&format!("\x1b[{};{}R", row + 1, column + 1)),
            _ => {}
        }
    }

    fn unhandled_osc(&mut self, _: &mut Screen, params: &[&[u8]]) {
        match params {
            [b"10", b"?"] => self.send("\x1b]10;rgb:ffff/ffff/ffff\x1b\\"),
            [b"11", b"?"] => self.send("\x1b]11;rgb:0000/0000/0000\x1b\\"),
            _ => {}
        }
    }
}
