//! Provides [`World`], the isolated environment in which a test runs commands.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::{McpClient, RunExt, RunOutput, Server, Terminal, server};

/// The names under which the binary is linked into each world's `bin` directory.
const ENTRY_POINTS: [&str; 6] =
    ["cybervisor", "cybo", "cyborgy", "cyborgy-dev", "cyborgy-mcp", "cyborgy-mcp-dev"];

const MCP_PROTOCOL_VERSION: &str = "2025-11-25";

/// The variable that caps the version of Landlock with which the sandbox is enforced.
const LANDLOCK_ABI_VARIABLE: &str = "CYBORGY_LANDLOCK_ABI";

/// Returns the path of the binary under test. That is `$CYBORGY_TEST_BINARY` if it is set, and
/// otherwise the binary that cargo built.
pub fn binary() -> PathBuf {
    let path = std::env::var_os("CYBORGY_TEST_BINARY")
        .or(std::env::var_os("CARGO_BIN_EXE_cyborgy"))
        .expect("run this through cargo test");
    Path::new(&path).canonicalize().expect("the binary exists")
}

/// Returns the absolute path of a file in the checkout.
///
/// The checkout is looked up at run time. Several checkouts share their build output, so a path
/// that was compiled in could point into another one.
pub fn repo_path(relative: &str) -> PathBuf {
    let checkout = std::env::var_os("CARGO_MANIFEST_DIR").expect("run this through cargo test");
    Path::new(&checkout).join(relative)
}

/// A simulated machine in a temporary directory, which is removed when the world is dropped.
///
/// The directory holds `home` (HOME), `bin` (PATH), `tmp` (TMPDIR) and `app`, the project in which
/// commands run at first. Commands inherit no environment variable from the test. Methods that
/// take a relative path resolve it against the temporary directory, which is the world's root.
pub struct World {
    root: TempDir,
    env_vars: BTreeMap<String, OsString>,
    /// The working directory of the commands that run in this world.
    pub cwd: PathBuf,
    /// The servers that were started for this world. They are held to keep them running.
    servers: Vec<Server>,
}

impl Default for World {
    fn default() -> Self {
        Self::new()
    }
}

impl World {
    /// Creates a world that uses the backend that `$CYBORGY_TEST_BACKEND` selects, or a local store
    /// if that is not set. The same test can therefore run three ways: on the local store, through
    /// a server on SQLite, and through replicas on PostgreSQL.
    pub fn new() -> Self {
        let mut world = Self::with_local_store();
        if let Some((servers, url)) = server::start_backend_from_env() {
            world.set_env("CYBORGY_API_URL", url);
            world.set_env("CYBORGY_TOKEN", servers[0].create_token("scenario --full"));
            world.servers = servers;
        }
        world
    }

    /// Creates a world that uses a local store, whatever `$CYBORGY_TEST_BACKEND` says.
    pub fn with_local_store() -> Self {
        // The name has a space and a non-ASCII letter, because users' paths have them too.
        let temp_dir = std::env::temp_dir().canonicalize().unwrap();
        let root = TempDir::with_prefix_in("wörld ", temp_dir).unwrap();
        let mut world =
            Self { root, env_vars: BTreeMap::new(), cwd: PathBuf::new(), servers: Vec::new() };

        for (variable, dir) in [("HOME", "home"), ("PATH", "bin"), ("TMPDIR", "tmp")] {
            fs::create_dir(world.path(dir)).unwrap();
            world.set_env(variable, world.path(dir));
        }
        world.set_env("LANG", "C.UTF-8");
        // Stand-ins for agents report to their test through files in HOME, which the sandbox keeps
        // them from writing. So a world has no Landlock until `enable_sandbox` is called.
        world.set_env(LANDLOCK_ABI_VARIABLE, "0");
        for name in ENTRY_POINTS {
            world.symlink(&format!("bin/{name}"), binary());
        }
        world.enter_dir("app");
        world
    }

    /// Resolves a path against the world's root. An absolute path is returned unchanged.
    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        // The output of `run` has this placeholder for the root.
        let relative = relative.as_ref();
        self.root.path().join(relative.strip_prefix("[WORLD]").unwrap_or(relative))
    }

    /// Sets an environment variable for later commands.
    pub fn set_env(&mut self, name: &str, value: impl Into<OsString>) {
        self.env_vars.insert(name.to_owned(), value.into());
    }

    /// Removes an environment variable for later commands.
    pub fn unset_env(&mut self, name: &str) {
        self.env_vars.remove(name);
    }

    /// Lets the sandbox use all that the kernel offers, as it does for users.
    pub fn enable_sandbox(&mut self) {
        self.unset_env(LANDLOCK_ABI_VARIABLE);
    }

    /// Appends one or more colon-separated directories to PATH.
    pub fn append_to_path(&mut self, dirs: impl Into<OsString>) {
        let search_path = self.env_vars.get_mut("PATH").unwrap();
        search_path.push(":");
        search_path.push(dirs.into());
    }

    /// Creates a directory, and makes it the working directory of later commands.
    pub fn enter_dir(&mut self, dir: &str) {
        self.cwd = self.path(dir);
        fs::create_dir_all(&self.cwd).unwrap();
    }

    /// Writes a file, creating its parent directories, and returns its absolute path.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Returns the contents of a text file.
    pub fn read(&self, relative: impl AsRef<Path>) -> String {
        let path = self.path(relative);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// Creates a symbolic link to `target`, along with the link's parent directories.
    pub fn symlink(&self, relative: &str, target: impl AsRef<Path>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(target, path).unwrap();
    }

    /// Writes a `SKILL.md` into `dir`. The skill is named after the directory.
    pub fn write_skill(&self, dir: &str, description: &str) {
        let name = dir.rsplit('/').next().unwrap();
        let text =
            format!("---\nname: {name}\ndescription: {description}\n---\nThe steps of {name}.\n");
        self.write(&format!("{dir}/SKILL.md"), text);
    }

    /// Puts `tests/rig/stand-in` on PATH under an agent's name.
    pub fn install_stand_in(&self, agent: &str) {
        self.symlink(&format!("bin/{agent}"), repo_path("tests/rig/stand-in"));
    }

    /// Puts a shell script on PATH. The script can use the tools in `/usr/bin` and `/bin`.
    pub fn install_script(&self, name: &str, body: &str) {
        let source = self.write("script", format!("#!/bin/sh\nPATH=$PATH:/usr/bin:/bin\n{body}\n"));
        let destination = self.path("bin").join(name);
        // A child process writes the executable. If this thread had it open for writing while
        // another test's thread forked, running it could fail with "Text file busy".
        self.command("/usr/bin/install").arg(source).arg(destination).run().assert_success();
    }

    /// Makes `cyborgy` a link to a copy of the binary outside the build directory, as it is in a
    /// real installation.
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

    /// Returns the command line of each running process that has this world's HOME. Each argument
    /// ends in a NUL.
    pub fn processes(&self) -> Vec<String> {
        self.proc_dirs().iter().map(|proc_dir| read_or_empty(proc_dir.join("cmdline"))).collect()
    }

    /// Returns the `/proc` directory of each running process that has this world's HOME.
    pub fn proc_dirs(&self) -> Vec<PathBuf> {
        let home_variable = format!("HOME={}\0", self.path("home").display());
        fs::read_dir("/proc")
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|proc_dir| read_or_empty(proc_dir.join("environ")).contains(&home_variable))
            .collect()
    }

    /// Returns a command that runs `program` with this world's variables and working directory.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env_clear().envs(&self.env_vars).current_dir(&self.cwd);
        command
    }

    /// Returns a command that runs a command line in this world. The line is split at whitespace,
    /// except within single quotes. No other shell syntax is supported.
    pub fn command_line(&self, line: &str) -> Command {
        let mut words = split_words(line).into_iter();
        let program = words.next().unwrap();
        let mut command = self.command(program);
        command.args(words);
        command
    }

    /// Runs a command line, and returns its output with the world's root replaced by `[WORLD]`.
    pub fn run(&self, line: &str) -> RunOutput {
        let output = self.command_line(line).run();
        let root = self.root.path().to_str().unwrap();
        RunOutput {
            status: output.status,
            stdout: output.stdout.replace(root, "[WORLD]"),
            stderr: output.stderr.replace(root, "[WORLD]"),
        }
    }

    /// Runs a command line that must succeed, and returns its stdout without trailing whitespace.
    #[track_caller]
    pub fn run_ok(&self, line: &str) -> String {
        let output = self.command_line(line).run().assert_success();
        output.stdout.trim_end().to_owned()
    }

    /// Runs a command line that must succeed with `--json` appended, and parses its stdout.
    #[track_caller]
    pub fn run_json(&self, line: &str) -> Value {
        let stdout = self.run_ok(&format!("{line} --json"));
        serde_json::from_str(&stdout).unwrap()
    }

    /// Runs a command line that lists objects as JSON, and returns one string field of each.
    #[track_caller]
    pub fn json_column(&self, line: &str, field: &str) -> Vec<String> {
        let listing = self.run_json(line);
        let rows = listing.as_array().unwrap();
        rows.iter().map(|row| row[field].as_str().unwrap().to_owned()).collect()
    }

    /// Spawns a command line on a pseudo-terminal.
    pub fn spawn_terminal(&self, line: &str) -> Terminal {
        Terminal::open(&self.command_line(line))
    }

    /// Spawns `cyborgy-mcp`, and returns a client that has completed the handshake with it.
    pub fn connect_mcp(&self) -> McpClient {
        let mut client = McpClient::spawn(self.command("cyborgy-mcp"));
        client.initialize(MCP_PROTOCOL_VERSION);
        client
    }
}

/// Splits a command line at whitespace. Text in single quotes is always one word of its own.
fn split_words(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for (index, part) in line.split('\'').enumerate() {
        let is_quoted = index % 2 == 1;
        if is_quoted {
            words.push(part);
        } else {
            words.extend(part.split_whitespace());
        }
    }
    words
}

/// Returns a file's contents with invalid UTF-8 replaced, or an empty string if it cannot be read.
fn read_or_empty(path: PathBuf) -> String {
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Returns every path below `dir`, relative to `dir`, with its contents. The contents are empty for
/// anything that is not a file.
pub fn snapshot_tree(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut tree = BTreeMap::new();
    for entry in WalkDir::new(dir).min_depth(1) {
        let path = entry.unwrap().into_path();
        let relative = path.strip_prefix(dir).unwrap().to_owned();
        let contents = if path.is_file() { fs::read(&path).unwrap() } else { Vec::new() };
        tree.insert(relative, contents);
    }
    tree
}
