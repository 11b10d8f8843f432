//! A command on a terminal, which a test types at.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use wait_timeout::ChildExt;

use crate::run::{HANG_TIMEOUT, eventually};

pub struct Terminal {
    process: Child,
    keyboard: File,
    /// What has been shown and not yet waited for.
    unseen: Arc<Mutex<String>>,
}

impl Terminal {
    pub(crate) fn open(command: &Command) -> Self {
        let (terminal, device) = pty_process::blocking::open().unwrap();
        let vars = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let on_terminal =
            pty_process::blocking::Command::new(command.get_program()).args(command.get_args());
        let process = on_terminal
            .env_clear()
            .envs(vars)
            .env("TERM", "xterm")
            .current_dir(command.get_current_dir().unwrap())
            .spawn(device)
            .unwrap();

        let keyboard = File::from(OwnedFd::from(terminal));
        let (mut screen, unseen) =
            (keyboard.try_clone().unwrap(), Arc::new(Mutex::new(String::new())));
        let shown = unseen.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = screen.read(&mut buffer) {
                shown.lock().unwrap().push_str(&String::from_utf8_lossy(&buffer[..length]));
            }
        });
        Self { process, keyboard, unseen }
    }

    /// Waits for `text` to be shown, and then types `keys`.
    #[track_caller]
    pub fn wait_and_type(&mut self, text: &str, keys: &str) {
        assert!(
            eventually(|| self.unseen.lock().unwrap().contains(text)),
            "no {text:?} in {:?}",
            self.unseen.lock().unwrap()
        );
        let mut unseen = self.unseen.lock().unwrap();
        *unseen = unseen.split_once(text).unwrap().1.to_owned();
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        self.process.wait_timeout(HANG_TIMEOUT).unwrap()?.code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
