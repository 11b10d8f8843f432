//! A sealed machine: a throwaway home, a project folder, and no inherited variable.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::{McpClient, RunExt, RunOutput, Server, Terminal, server};

const ENTRY_POINTS: [&str; 6] =
    ["cybervisor", "cybo", "cyborgy", "cyborgy-dev", "cyborgy-mcp", "cyborgy-mcp-dev"];

/// The binary under test: `$CYBORGY_TEST_BINARY`, or else the one that cargo built.
pub fn binary() -> PathBuf {
    let path =
        std::env::var_os("CYBORGY_TEST_BINARY").or(std::env::var_os("CARGO_BIN_EXE_cyborgy"));
    Path::new(&path.expect("run this through cargo test"))
        .canonicalize()
        .expect("the binary exists")
}

/// A path in the checkout. It is not compiled in, as checkouts share their build output.
pub fn repo_path(relative: &str) -> PathBuf {
    Path::new(&std::env::var_os("CARGO_MANIFEST_DIR").expect("run this through cargo test"))
        .join(relative)
}

pub struct World {
    root: TempDir,
    vars: BTreeMap<String, OsString>,
    /// Where commands run.
    pub cwd: PathBuf,
    servers: Vec<Server>,
}

impl Default for World {
    fn default() -> Self {
        Self::new()
    }
}

impl World {
    /// It uses a server if `$CYBORGY_TEST_BACKEND` says so, and thus a scenario runs three ways.
    pub fn new() -> Self {
        let mut world = Self::with_local_store();
        if let Some((servers, url)) = server::start_backend_from_env() {
            world.set_env("CYBORGY_API_URL", url);
            world.set_env("CYBORGY_TOKEN", servers[0].create_token("scenario --full"));
            world.servers = servers;
        }
        world
    }

    /// Its paths have a space and an accent, as users' paths do.
    pub fn with_local_store() -> Self {
        let root = TempDir::with_prefix_in("wörld ", std::env::temp_dir().canonicalize().unwrap())
            .unwrap();
        let mut world =
            Self { cwd: PathBuf::new(), root, vars: BTreeMap::new(), servers: Vec::new() };
        for (name, folder) in [("HOME", "home"), ("PATH", "bin"), ("TMPDIR", "tmp")] {
            fs::create_dir(world.path(folder)).unwrap();
            world.set_env(name, world.path(folder));
        }
        world.set_env("LANG", "C.UTF-8");
        for name in ENTRY_POINTS {
            world.symlink(&format!("bin/{name}"), binary());
        }
        world.enter_dir("app");
        world
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.path().join(relative)
    }

    pub fn set_env(&mut self, name: &str, value: impl Into<OsString>) {
        self.vars.insert(name.to_owned(), value.into());
    }

    pub fn unset_env(&mut self, name: &str) {
        self.vars.remove(name);
    }

    pub fn append_to_path(&mut self, folders: impl Into<OsString>) {
        self.vars.get_mut("PATH").unwrap().extend([":".into(), folders.into()]);
    }

    /// Makes a folder, and runs later commands in it.
    pub fn enter_dir(&mut self, folder: &str) {
        self.cwd = self.path(folder);
        fs::create_dir_all(&self.cwd).unwrap();
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    pub fn read(&self, relative: impl AsRef<Path>) -> String {
        let path = self.path(relative);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    pub fn symlink(&self, relative: &str, target: impl AsRef<Path>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(target, path).unwrap();
    }

    /// Writes a skill that is named after its folder.
    pub fn write_skill(&self, folder: &str, description: &str) {
        let name = folder.rsplit('/').next().unwrap();
        let text =
            format!("---\nname: {name}\ndescription: {description}\n---\nThe steps of {name}.\n");
        self.write(&format!("{folder}/SKILL.md"), text);
    }

    /// Puts `tests/rig/stand-in` on PATH under an agent's name.
    pub fn install_stand_in(&self, agent: &str) {
        self.symlink(&format!("bin/{agent}"), repo_path("tests/rig/stand-in"));
    }

    /// Puts a shell script on PATH. A child writes it: a file that one of our threads had open
    /// while another forked could not be run.
    pub fn install_script(&self, name: &str, body: &str) {
        let mut install = self.command("/usr/bin/install");
        install.arg(self.write("script", format!("#!/bin/sh\nPATH=$PATH:/usr/bin:/bin\n{body}\n")));
        install.arg(self.path("bin").join(name)).run().assert_success();
    }

    /// Makes `cyborgy` a link to a copy outside the build folder, as an installation is.
    pub fn install_binary(&self) {
        self.command("/usr/bin/install")
            .arg("-D")
            .arg(binary())
            .arg(self.path("opt/cyborgy-1.0"))
            .run()
            .assert_success();
        fs::remove_file(self.path("bin/cyborgy")).unwrap();
        self.symlink("bin/cyborgy", "../opt/cyborgy-1.0");
    }

    /// The command lines of the running processes that have this world's home.
    pub fn processes(&self) -> Vec<String> {
        self.proc_dirs().iter().map(|process| read_lossily(process.join("cmdline"))).collect()
    }

    /// Their folders under `/proc`.
    pub fn proc_dirs(&self) -> Vec<PathBuf> {
        let home = format!("HOME={}\0", self.path("home").display());
        let all = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
        all.filter(|process| read_lossily(process.join("environ")).contains(&home)).collect()
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().envs(&self.vars).current_dir(&self.cwd);
        command
    }

    /// A command line, split as a shell would where it has only spaces and single quotes.
    pub fn command_line(&self, line: &str) -> Command {
        let parts = line.split('\'').enumerate();
        let mut words = parts.flat_map(|(index, part)| {
            if index % 2 == 1 { vec![part] } else { part.split_whitespace().collect() }
        });
        let mut command = self.command(words.next().unwrap());
        command.args(words);
        command
    }

    /// Runs a command line, with this world's folder shown as `[WORLD]` in its output.
    pub fn run(&self, line: &str) -> RunOutput {
        let ran = self.command_line(line).run();
        let mask = |text: String| text.replace(self.root.path().to_str().unwrap(), "[WORLD]");
        RunOutput { stdout: mask(ran.stdout), stderr: mask(ran.stderr), ..ran }
    }

    /// The stdout of a command line that has to succeed, without its last newline.
    #[track_caller]
    pub fn run_ok(&self, line: &str) -> String {
        self.command_line(line).run().assert_success().stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn run_json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run_ok(&format!("{line} --json"))).unwrap()
    }

    /// One field of each object that a command lists.
    #[track_caller]
    pub fn json_column(&self, line: &str, field: &str) -> Vec<String> {
        let rows = self.run_json(line);
        rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap().to_owned()).collect()
    }

    pub fn spawn_terminal(&self, line: &str) -> Terminal {
        Terminal::open(&self.command_line(line))
    }

    /// An initialized connection to `cyborgy-mcp`.
    pub fn connect_mcp(&self) -> McpClient {
        let mut mcp = McpClient::spawn(self.command("cyborgy-mcp"));
        mcp.initialize("2025-11-25");
        mcp
    }
}

fn read_lossily(path: PathBuf) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Every path below `folder`, with the contents of those that are files.
pub fn snapshot_tree(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = walkdir::WalkDir::new(folder).min_depth(1).into_iter().map(Result::unwrap);
    let content = |path: &Path| if path.is_file() { fs::read(path).unwrap() } else { Vec::new() };
    entries
        .map(|entry| (entry.path().strip_prefix(folder).unwrap().to_owned(), content(entry.path())))
        .collect()
}
