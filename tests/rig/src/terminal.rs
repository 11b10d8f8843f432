//! Runs a command on a pseudo-terminal, so that a test can read its prompts and type replies.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use wait_timeout::ChildExt;

use crate::run::{HANG_TIMEOUT, eventually, kill_and_reap};

const READ_BUFFER_BYTES: usize = 4096;

/// A command that runs on a pseudo-terminal. Dropping it kills the command.
pub struct Terminal {
    process: Child,
    /// The master side of the pseudo-terminal. The command sees what is written here as typing.
    pty: File,
    /// The output that [`Self::wait_and_type`] has not consumed yet.
    unread_output: Arc<Mutex<String>>,
}

impl Terminal {
    /// Spawns a copy of `command` on a new pseudo-terminal. It gets only the variables that are set
    /// on `command`, and `TERM`.
    pub(crate) fn open(command: &Command) -> Self {
        let (pty, child_side) = pty_process::blocking::open().unwrap();
        let env_vars = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let process = pty_process::blocking::Command::new(command.get_program())
            .args(command.get_args())
            .env_clear()
            .envs(env_vars)
            .env("TERM", "xterm")
            .current_dir(command.get_current_dir().unwrap())
            .spawn(child_side)
            .unwrap();

        let pty = File::from(OwnedFd::from(pty));
        let unread_output = spawn_output_reader(pty.try_clone().unwrap());
        Self { process, pty, unread_output }
    }

    /// Waits until the command prints `text`. The next wait searches only the output after `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        let has_appeared = eventually(|| self.unread_output.lock().unwrap().contains(text));
        assert!(has_appeared, "no {text:?} in {:?}", self.unread_output.lock().unwrap());

        let mut unread_output = self.unread_output.lock().unwrap();
        let (_, after_text) = unread_output.split_once(text).unwrap();
        *unread_output = after_text.to_owned();
    }

    /// Waits until the command prints `text`, and then types `keys`.
    #[track_caller]
    pub fn wait_and_type(&mut self, text: &str, keys: &str) {
        self.wait_for(text);
        self.pty.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for the command to exit, and returns its exit code. Returns `None` if it hangs or is
    /// killed by a signal.
    pub fn exit_code(&mut self) -> Option<i32> {
        let status = self.process.wait_timeout(HANG_TIMEOUT).unwrap()?;
        status.code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        kill_and_reap(&mut self.process);
    }
}

/// Spawns a thread that appends everything it reads from `pty` to the returned string.
fn spawn_output_reader(mut pty: File) -> Arc<Mutex<String>> {
    let output = Arc::new(Mutex::new(String::new()));
    let thread_output = output.clone();
    std::thread::spawn(move || {
        let mut buffer = [0; READ_BUFFER_BYTES];
        while let Ok(length) = pty.read(&mut buffer)
            && length > 0
        {
            let text = String::from_utf8_lossy(&buffer[..length]);
            thread_output.lock().unwrap().push_str(&text);
        }
    });
    output
}
