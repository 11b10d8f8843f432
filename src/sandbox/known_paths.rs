//! Lists the places that other tools use: their credentials, their caches, devices and sockets.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::sys::dirs::xdg_base_dir;
use crate::sys::env::Env;

/// The devices that ordinary programs need. The others include disks, which hold every file.
pub(super) const DEVICES: [&str; 9] = [
    "/dev/null",
    "/dev/zero",
    "/dev/full",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/ptmx",
    "/dev/pts",
    "/dev/shm",
];

/// The sockets through which the C library looks up the names of hosts and users.
pub(super) const NAME_SERVICE_SOCKETS: [&str; 4] = [
    "/run/nscd/socket",
    "/run/systemd/resolve/io.systemd.Resolve",
    "/run/avahi-daemon/socket",
    "/var/lib/sss/pipes/nss",
];

/// The entries of an agent's folder that hold no login, and that other agents read or link to.
pub(super) const SHARED_AGENT_ENTRIES: [&str; 10] = [
    "AGENTS.md",
    "CLAUDE.md",
    "GEMINI.md",
    "agents",
    "bin",
    "commands",
    "plugins",
    "prompts",
    "rules",
    "skills",
];

/// The credential stores in the user's home.
const HOME_CREDENTIALS: [&str; 18] = [
    ".aws",
    ".azure",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".cybervisor/config.yaml",
    ".docker",
    ".gem/credentials",
    ".git-credential-cache",
    ".git-credentials",
    ".gnupg",
    ".kube",
    ".netrc",
    ".oci",
    ".password-store",
    ".pypirc",
    ".ssh",
    ".terraform.d/credentials.tfrc.json",
    ".vault-token",
];

/// The credential stores in the user's folder for configuration.
const CONFIG_CREDENTIALS: [&str; 9] = [
    "containers/auth.json",
    "doctl",
    "gcloud",
    "gh",
    "git/credentials",
    "github-copilot",
    "glab-cli",
    "hub",
    "sops",
];

/// The variables that move a credential store. Each may hold a list of paths.
const CREDENTIAL_VARIABLES: [&str; 13] = [
    "AWS_CONFIG_FILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_CONFIG_DIR",
    "CLOUDSDK_CONFIG",
    "DOCKER_CONFIG",
    "GH_CONFIG_DIR",
    "GLAB_CONFIG_DIR",
    "GNUPGHOME",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "KUBECONFIG",
    "NETRC",
    "REGISTRY_AUTH_FILE",
];

/// The folder from which the path of a cache starts.
#[derive(Clone, Copy)]
enum Base {
    Home,
    /// The user's folder for caches, which is usually `~/.cache`.
    Cache,
    /// The user's folder for data, which is usually `~/.local/share`.
    Data,
    /// The folder that this variable names, or else this folder in the user's home.
    Tool(&'static str, &'static str),
}

const CARGO_HOME: Base = Base::Tool("CARGO_HOME", ".cargo");
const GRADLE_HOME: Base = Base::Tool("GRADLE_USER_HOME", ".gradle");

/// The caches of build tools: the program that shows the tool to be installed, and its folders. A
/// tool's whole folder is not listed, as that also has its settings and its programs.
const BUILD_CACHES: [(&str, Base, &[&str]); 18] = [
    ("cargo", CARGO_HOME, &["registry", "git"]),
    ("npm", Base::Home, &[".npm"]),
    ("npm", Base::Cache, &["node-gyp", "node"]),
    ("pnpm", Base::Cache, &["pnpm"]),
    ("pnpm", Base::Data, &["pnpm/store"]),
    ("yarn", Base::Cache, &["yarn"]),
    ("yarn", Base::Home, &[".yarn/berry"]),
    ("bun", Base::Tool("BUN_INSTALL", ".bun"), &["install/cache"]),
    ("python3", Base::Cache, &["pip"]),
    ("uv", Base::Cache, &["uv"]),
    ("uv", Base::Data, &["uv/python"]),
    ("poetry", Base::Cache, &["pypoetry"]),
    ("pre-commit", Base::Cache, &["pre-commit"]),
    ("ccache", Base::Cache, &["ccache"]),
    ("go", Base::Cache, &["go-build"]),
    ("go", Base::Tool("GOPATH", "go"), &["pkg"]),
    ("java", Base::Home, &[".m2/repository", ".m2/wrapper"]),
    ("java", GRADLE_HOME, &["caches", "wrapper", "daemon", "native", "workers", "jdks", ".tmp"]),
];

/// The files with which Cargo locks its caches and tracks their use. It does without missing ones.
const CARGO_CACHE_FILES: [&str; 3] = [".package-cache", ".package-cache-mutate", ".global-cache"];

/// The variables that name a cache, a build folder or a Python environment.
const CACHE_VARIABLES: [&str; 14] = [
    "CARGO_BUILD_TARGET_DIR",
    "CARGO_TARGET_DIR",
    "CCACHE_DIR",
    "GOCACHE",
    "GOMODCACHE",
    "NPM_CONFIG_CACHE",
    "PIP_CACHE_DIR",
    "POETRY_CACHE_DIR",
    "PRE_COMMIT_HOME",
    "UV_CACHE_DIR",
    "UV_PROJECT_ENVIRONMENT",
    "VIRTUAL_ENV",
    "YARN_CACHE_FOLDER",
    "npm_config_cache",
];

/// A file or folder to which a build writes.
pub(super) struct BuildCache {
    pub path: PathBuf,
    /// Whether to create the folder. The tool could not, as the folder above it is not writable.
    pub is_needed: bool,
}

impl BuildCache {
    /// Returns those of `paths` that exist.
    pub fn existing(paths: impl Iterator<Item = PathBuf>) -> impl Iterator<Item = Self> {
        paths.filter(|path| path.exists()).map(|path| Self { path, is_needed: false })
    }
}

/// Returns the credential stores of other tools, whether or not they exist.
pub(super) fn credential_stores(env: &Env) -> Vec<PathBuf> {
    let mut paths = vec![PathBuf::from("/run/secrets")];
    if let Ok(home) = env.user_home() {
        paths.extend(HOME_CREDENTIALS.map(|path| home.join(path)));
    }
    if let Ok(config_dir) = xdg_base_dir(env, "XDG_CONFIG_HOME", ".config") {
        paths.extend(CONFIG_CREDENTIALS.map(|path| config_dir.join(path)));
    }
    paths.extend(Base::Data.resolve(env).map(|dir| dir.join("keyrings")));
    paths.extend(CARGO_HOME.resolve(env).map(|dir| dir.join("credentials.toml")));
    paths.extend(env.var_path("XDG_RUNTIME_DIR").map(|dir| dir.join("containers/auth.json")));
    for list in CREDENTIAL_VARIABLES.iter().filter_map(|name| env.var_string(name)) {
        paths.extend(list.split(':').map(PathBuf::from).filter(|path| path.is_absolute()));
    }
    paths
}

/// Returns the caches of the usual build tools that exist or are needed.
pub(super) fn build_caches(env: &Env) -> Vec<BuildCache> {
    let mut caches = Vec::new();
    let mut installed_programs = BTreeMap::new();
    for (program, base, names) in BUILD_CACHES {
        let Some(base_dir) = base.resolve(env) else { continue };
        let find_program = || which::which_in(program, env.var("PATH"), "/").is_ok();
        for path in names.iter().map(|name| base_dir.join(name)) {
            // Searching for the program takes longer than looking at the folder.
            if path.exists() {
                caches.push(BuildCache { path, is_needed: false });
            } else if *installed_programs.entry(program).or_insert_with(find_program) {
                caches.push(BuildCache { path, is_needed: true });
            }
        }
    }
    if let Some(cargo_home) = CARGO_HOME.resolve(env) {
        let files = CARGO_CACHE_FILES.iter().map(|name| cargo_home.join(name));
        caches.extend(BuildCache::existing(files));
    }
    for path in CACHE_VARIABLES.iter().filter_map(|name| env.var_path(name)) {
        caches.push(BuildCache { path, is_needed: true });
    }
    caches
}

impl Base {
    /// Returns the folder, or `None` for a user who has no home.
    fn resolve(self, env: &Env) -> Option<PathBuf> {
        let dir = match self {
            Self::Home => env.user_home().map(PathBuf::from),
            Self::Cache => xdg_base_dir(env, "XDG_CACHE_HOME", ".cache"),
            Self::Data => xdg_base_dir(env, "XDG_DATA_HOME", ".local/share"),
            Self::Tool(variable, default) => env.var_dir_or_home(variable, default),
        };
        dir.ok()
    }
}
