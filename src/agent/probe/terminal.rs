//! Reads an agent's interactive screen through a terminal emulator.
//!
//! Enter is a dangerous key: in a selection menu it changes the user's default, and after an
//! unknown command it sends a prompt that costs money. It is therefore pressed only once, and only
//! on a screen that has been recognised.

use std::fs::File;
use std::io::Write;
use std::num::NonZeroU16;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::time::{Duration, Instant};

use vt100::{Callbacks, Parser, Screen};

use super::{OutputReader, ReadOutcome};
use crate::error::{Error, Result};
use crate::sys::guard::GuardedChild;

/// The height of the terminal, which is large so that no list has to be scrolled.
const ROWS: NonZeroU16 = NonZeroU16::new(200).unwrap();
const COLUMNS: NonZeroU16 = NonZeroU16::new(160).unwrap();
const SCROLLBACK_ROWS: usize = 0;
/// The time for which a screen must stay unchanged to count as fully drawn.
const STABLE_SCREEN_DURATION: Duration = Duration::from_millis(400);
/// The time after which a matching screen counts as fully drawn even though it keeps changing, as
/// a screen with a spinner does.
const STABLE_SCREEN_TIMEOUT: Duration = Duration::from_secs(2);
/// The time between checks of the screen while the program writes nothing.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The time that an agent may take to display a typed command that it knows.
const COMMAND_ECHO_TIMEOUT: Duration = Duration::from_secs(3);
/// The characters with which agents mark their input prompt, or the selected item of a menu.
const PROMPT_MARKERS: [char; 5] = ['>', '❯', '❭', '›', '→'];
/// The padding and box borders that may come before a prompt marker.
const BORDER_CHARS: [char; 3] = [' ', '│', '┃'];

/// A running program on a pseudo-terminal, with an emulator that tracks what its screen shows.
pub struct TerminalProbe {
    /// The program, which is ended when this field is dropped.
    _process: GuardedChild,
    input: File,
    output: OutputReader,
    emulator: Parser<QueryResponder>,
}

impl TerminalProbe {
    /// Spawns `command` on a new pseudo-terminal. Waiting for its screen fails after `deadline`.
    pub(super) fn spawn(command: Command, deadline: Instant) -> Result<Self> {
        Self::spawn_on_pty(command, deadline)
            .map_err(|error| Error::failed(format!("cannot open a terminal: {error}")))
    }

    fn spawn_on_pty(
        mut command: Command,
        deadline: Instant,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let (pty, child_end) = pty_process::blocking::open()?;
        pty.resize(pty_process::Size::new(ROWS.get(), COLUMNS.get()))?;
        let clone_child_end = || child_end.as_fd().try_clone_to_owned();
        command
            .stdin(clone_child_end()?)
            .stdout(clone_child_end()?)
            .stderr(clone_child_end()?)
            .env("TERM", "xterm-256color")
            .env_remove("CI");
        let input = File::from(OwnedFd::from(pty));
        let output = input.try_clone()?;
        let process = GuardedChild(command.spawn()?);
        // The output ends only when every copy of the child's end is closed, including these.
        drop(command);
        drop(child_end);

        let emulator =
            Parser::new_with_callbacks(ROWS, COLUMNS, SCROLLBACK_ROWS, QueryResponder::default());
        let output = OutputReader::spawn(output, deadline);
        Ok(Self { _process: process, input, output, emulator })
    }

    /// Waits until the screen satisfies `predicate` and is fully drawn, and returns its text.
    pub fn wait_for(&mut self, predicate: impl Fn(&str) -> bool) -> Result<String> {
        let mut screen = self.screen_text();
        let mut changed_at = Instant::now();
        let mut matching_since: Option<Instant> = None;
        loop {
            if predicate(&screen) {
                let since = matching_since.get_or_insert_with(Instant::now);
                let is_stable = changed_at.elapsed() >= STABLE_SCREEN_DURATION;
                if is_stable || since.elapsed() >= STABLE_SCREEN_TIMEOUT {
                    return Ok(screen);
                }
            } else {
                matching_since = None;
            }

            match self.output.read_chunk(POLL_INTERVAL)? {
                ReadOutcome::Chunk(chunk) => {
                    self.process_output(&chunk);
                    let new_screen = self.screen_text();
                    if new_screen != screen {
                        screen = new_screen;
                        changed_at = Instant::now();
                    }
                }
                ReadOutcome::TimedOut => {}
                ReadOutcome::Eof if matching_since.is_some() => return Ok(screen),
                ReadOutcome::Eof => return Err(early_exit_error(&screen)),
            }
        }
    }

    /// Runs a slash command and returns the screen that it opens, which `is_result` recognises.
    pub fn run_slash_command(
        &mut self,
        command: &str,
        is_result: impl Fn(&str) -> bool,
    ) -> Result<String> {
        let required_echoes = 1;
        self.type_and_submit(command, required_echoes, is_result)
    }

    /// Runs a slash command that the agent may not have, and otherwise works like
    /// [`Self::run_slash_command`].
    ///
    /// Enter is pressed only if the command appears twice: once as it was typed, and once among the
    /// agent's suggestions.
    pub fn run_slash_command_if_offered(
        &mut self,
        command: &str,
        is_result: impl Fn(&str) -> bool,
    ) -> Result<String> {
        let required_echoes = 2;
        self.type_and_submit(command, required_echoes, is_result)
    }

    /// Runs a slash command once the agent displays its `description`, and otherwise works like
    /// [`Self::run_slash_command`].
    ///
    /// This is for an agent that shows its prompt before it has loaded its commands, and until then
    /// would send the command to the model.
    pub fn run_slash_command_when_described(
        &mut self,
        command: &str,
        description: &str,
        is_result: impl Fn(&str) -> bool,
    ) -> Result<String> {
        self.send_keys(command);
        let prompt_line = format!("> {command}");
        self.wait_for(|screen| screen.contains(description) && screen.contains(&prompt_line))?;
        self.send_keys("\r");
        self.wait_for(is_result)
    }

    /// Types `command`, and presses Enter once the screen shows it `required_echoes` more times
    /// than before. Enter is not pressed if typing alone brings up the result.
    fn type_and_submit(
        &mut self,
        command: &str,
        required_echoes: usize,
        is_result: impl Fn(&str) -> bool,
    ) -> Result<String> {
        let initial_count = self.screen_text().matches(command).count();
        let is_echoed =
            |screen: &str| screen.matches(command).count() >= initial_count + required_echoes;
        self.send_keys(command);
        let typed_at = Instant::now();
        let screen = self.wait_for(|screen| {
            is_echoed(screen) || is_result(screen) || typed_at.elapsed() > COMMAND_ECHO_TIMEOUT
        })?;
        if is_result(&screen) {
            return Ok(screen);
        }
        if !is_echoed(&screen) {
            return Err(Error::failed(format!("it does not offer `{command}`")));
        }
        self.send_keys("\r");
        self.wait_for(is_result)
    }

    /// Types `keys`. A write error is ignored: if the program has exited, the next call to
    /// [`Self::wait_for`] fails, and can also report what it last displayed.
    pub fn send_keys(&mut self, keys: &str) {
        let _ = self.input.write_all(keys.as_bytes());
    }

    /// Feeds the program's output to the emulator, and replies to any terminal queries in it.
    fn process_output(&mut self, chunk: &[u8]) {
        self.emulator.process(chunk);
        let replies = std::mem::take(&mut self.emulator.callbacks_mut().pending_replies);
        self.send_keys(&replies);
    }

    fn screen_text(&self) -> String {
        self.emulator.screen().contents()
    }
}

/// Builds the error for a program that exited before it showed the expected screen.
fn early_exit_error(screen: &str) -> Error {
    let last_line = screen.lines().map(str::trim).rfind(|line| !line.is_empty());
    Error::failed(format!("it ended, showing: {}", last_line.unwrap_or("nothing")))
}

/// Returns whether the screen shows an input prompt, and no numbered menu.
///
/// A menu marks its selected item in the same way as a prompt, but a digit follows the marker.
pub fn shows_prompt(screen: &str) -> bool {
    let marked_lines: Vec<&str> = screen
        .lines()
        .filter_map(|line| line.trim_start_matches(BORDER_CHARS).strip_prefix(PROMPT_MARKERS))
        .collect();
    let shows_menu =
        marked_lines.iter().any(|text| text.trim_start().starts_with(|c: char| c.is_ascii_digit()));
    !marked_lines.is_empty() && !shows_menu
}

/// The emulator's callbacks, which reply to the queries that programs send to a terminal before
/// they draw anything.
#[derive(Default)]
struct QueryResponder {
    /// The replies that have not been written to the program yet.
    pending_replies: String,
    /// The size of all replies so far, including those that were dropped.
    total_bytes: usize,
}

impl QueryResponder {
    /// The total size beyond which replies are dropped. It is smaller than a terminal's input
    /// buffer, so a program that sends queries and never reads the replies cannot block the probe.
    const MAX_TOTAL_BYTES: usize = 2048;

    fn reply(&mut self, reply: &str) {
        self.total_bytes += reply.len();
        if self.total_bytes <= Self::MAX_TOTAL_BYTES {
            self.pending_replies.push_str(reply);
        }
    }
}

impl Callbacks for QueryResponder {
    fn unhandled_csi(
        &mut self,
        screen: &mut Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        params: &[&[u16]],
        action: char,
    ) {
        let (row, column) = screen.cursor_position();
        let first_param = params.first().and_then(|param| param.first());
        match (prefix, action, first_param) {
            // The program asks for the primary or the secondary device attributes.
            (None, 'c', _) => self.reply("\x1b[?62;22c"),
            (Some(b'>'), 'c', _) => self.reply("\x1b[>1;10;0c"),
            // The program asks for the terminal's name and version.
            (Some(b'>'), 'q', _) => self.reply("\x1bP>|cyborgy\x1b\\"),
            // The program asks which features of the Kitty keyboard protocol are enabled.
            (Some(b'?'), 'u', _) => self.reply("\x1b[?0u"),
            // The program asks for the device status.
            (None, 'n', Some(5)) => self.reply("\x1b[0n"),
            // The program asks for the cursor position, which is counted from 1.
            (None, 'n', Some(6)) => self.reply(&format!("\x1b[{};{}R", row + 1, column + 1)),
            _ => {}
        }
    }

    fn unhandled_osc(&mut self, _: &mut Screen, params: &[&[u8]]) {
        // Queries 10 and 11 ask for the foreground and background colours, here white on black.
        match params {
            [b"10", b"?"] => self.reply("\x1b]10;rgb:ffff/ffff/ffff\x1b\\"),
            [b"11", b"?"] => self.reply("\x1b]11;rgb:0000/0000/0000\x1b\\"),
            _ => {}
        }
    }
}
