//! Controls the terminal, and queries the state of output streams.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::termios::{self, OptionalActions, QueueSelector, Termios};

/// A copy of a terminal's settings, such as whether it echoes input.
pub struct TerminalSettings(Termios);

/// Opens the controlling terminal for reads that do not block. Fails if this process has none.
pub fn open() -> io::Result<File> {
    File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open("/dev/tty")
}

/// Returns whether this process is in the foreground job of `terminal`.
pub fn is_foreground(terminal: &File) -> bool {
    termios::tcgetpgrp(terminal) == Ok(rustix::process::getpgrp())
}

/// Discards the input of `terminal` that has not been read yet.
pub fn discard_input(terminal: &File) {
    let _ = termios::tcflush(terminal, QueueSelector::IFlush);
}

/// Returns the current settings of `terminal`, or `None` if they cannot be read.
pub fn read_settings(terminal: &File) -> Option<TerminalSettings> {
    termios::tcgetattr(terminal).ok().map(TerminalSettings)
}

/// Applies `settings` to `terminal` at once, and ignores a failure.
pub fn restore_settings(terminal: &File, settings: &TerminalSettings) {
    let _ = termios::tcsetattr(terminal, OptionalActions::Now, &settings.0);
}

/// Waits until a write to `stream` would not block. Returns `false` if `timeout` passes first.
pub fn is_writable_within(stream: impl AsFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).ok();
    let mut poll_fds = [PollFd::new(&stream, PollFlags::OUT)];
    let ready_count = rustix::event::poll(&mut poll_fds, timeout.as_ref()).unwrap_or(0);
    ready_count > 0
}

/// Returns whether `stream` still has a reader.
pub fn has_reader(stream: impl AsFd) -> bool {
    // When no events are requested, `poll` reports only an error or a hang-up.
    let mut poll_fds = [PollFd::new(&stream, PollFlags::empty())];
    let zero_timeout = Timespec::default();
    let closed_count = rustix::event::poll(&mut poll_fds, Some(&zero_timeout)).unwrap_or(0);
    closed_count == 0
}
