//! Checks the structure of the source: its layers, and the imports between its modules.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use rig::repo_path;

/// The top-level modules, with one row per layer and the highest layer first. A module may import
/// only from the rows below its own.
const LAYERS: [&[&str]; 16] = [
    &["main", "lib"],
    &["cli"],
    &["server"],
    &["mcp"],
    &["worker", "pipeline"],
    &["session"],
    &["sandbox", "history"],
    &["launch", "cybo", "release", "checkpoint"],
    &["project"],
    &["client", "agent", "skills"],
    &["ops", "error_log"],
    &["store"],
    &["sys"],
    &["openapi", "config_edit", "prompt"],
    &["model"],
    &["error"],
];

/// The texts that may appear only in some top-level modules. Each entry has the text, the modules
/// that may contain it, and the reason for the rule.
const RESTRICTED_TEXTS: [(&str, &[&str], &str); 10] = [
    (
        "crate::store",
        &["server", "client", "ops", "error_log", "store"],
        "everything else reaches the store through an op",
    ),
    (
        "crate::ops",
        &[
            "cli", "server", "mcp", "worker", "session", "launch", "cybo", "project", "client",
            "ops",
        ],
        "agents run without a database",
    ),
    ("sqlx", &["ops", "store"], "SQL lives in ops"),
    ("rustix", &["sys"], "Linux calls live in sys"),
    ("/proc/", &["sys"], "Linux calls live in sys"),
    ("PRAGMA", &["store", "history"], "no other module knows which database it uses"),
    ("std::env::", &["lib", "sys"], "the environment is read once"),
    ("io::stdout", &["cli"], "only the command line prints"),
    ("io::stderr", &["cli"], "only the command line prints"),
    (
        "std::fs",
        &[
            "cli",
            "history",
            "mcp",
            "worker",
            "session",
            "pipeline",
            "launch",
            "cybo",
            "release",
            "project",
            "skills",
            "agent",
            "store",
            "sys",
            "checkpoint",
            "client",
        ],
        "the model does no I/O",
    ),
];

/// A Rust file under `src/`.
pub struct SourceFile {
    /// The name of the top-level module that the file belongs to.
    module: String,
    /// The file's path, relative to `src/`.
    pub path: PathBuf,
    pub text: String,
}

/// Reads every Rust file under `src/`.
pub fn source_files() -> Vec<SourceFile> {
    rig::snapshot_tree(&repo_path("src"))
        .into_iter()
        .filter(|(path, _)| path.extension().is_some_and(|extension| extension == "rs"))
        .map(|(path, bytes)| SourceFile {
            module: top_level_module(&path),
            path,
            text: String::from_utf8(bytes).unwrap(),
        })
        .collect()
}

/// Returns the name of the top-level module for a path that is relative to `src/`.
fn top_level_module(path: &Path) -> String {
    let first_component = Path::new(path.iter().next().unwrap());
    first_component.file_stem().unwrap().to_str().unwrap().to_owned()
}

/// Returns the index of the module's row in [`LAYERS`]. A lower layer has a greater index.
fn layer_index(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

#[test]
fn modules_import_only_from_lower_layers() {
    let mut import_count = 0;
    for SourceFile { module, path, text } in source_files() {
        let own_layer = layer_index(&module);
        assert!(own_layer.is_some(), "add `{module}` to LAYERS");

        for after_prefix in text.split("crate::").skip(1) {
            let imported =
                after_prefix.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let is_allowed = imported == module || layer_index(imported) > own_layer;
            assert!(is_allowed, "{} imports `{imported}`", path.display());
            import_count += 1;
        }

        // The scan above would miss an import that reaches another module through `super`.
        let is_module_root = path.iter().count() == 1 || path == Path::new(&module).join("mod.rs");
        let non_test_code = text.split("#[cfg(test)]").next().unwrap();
        let may_leave_module = non_test_code.contains("super::super")
            || (is_module_root && non_test_code.contains("super::"));
        assert!(!may_leave_module, "{} has to name other modules from `crate::`", path.display());
    }
    assert!(import_count > 100, "the scan found too few imports to be working");
}

#[test]
fn restricted_texts_appear_only_in_their_allowed_modules() {
    for SourceFile { module, path, text } in source_files() {
        for (restricted_text, allowed_modules, reason) in RESTRICTED_TEXTS {
            assert!(
                allowed_modules.contains(&module.as_str()) || !text.contains(restricted_text),
                "{} uses {restricted_text}, but {reason}",
                path.display()
            );
        }
    }
}

/// The path of a module or an item from the crate's root, such as `["ops", "roles"]`.
type ItemPath = Vec<String>;

/// The modules that each module depends on.
type ImportGraph = BTreeMap<ItemPath, BTreeSet<ItemPath>>;

/// The paths within the crate that one module names.
#[derive(Default)]
struct ModuleImports {
    /// The target of each name that a `use` brings into scope. Other modules can reach the target
    /// through that name.
    targets_by_name: BTreeMap<String, ItemPath>,
    /// Every path, whether it is in a `use` or in other code.
    paths: Vec<ItemPath>,
}

/// Returns the path of the module in `file`, which is relative to `src/`.
fn module_path(file: &Path) -> ItemPath {
    let file = file.with_extension("");
    let segments = file.iter().map(|segment| segment.to_str().unwrap().to_owned());
    segments.filter(|segment| !["mod", "lib"].contains(&segment.as_str())).collect()
}

/// Expands a use tree such as `a::{b, c::d}` into one path for each of its leaves.
fn expand_use_tree(tree: &str) -> Vec<String> {
    let mut paths = Vec::new();
    let mut prefixes = vec![String::new()];
    for piece in tree.split_inclusive(['{', ',', '}']) {
        let text = piece.trim_end_matches(['{', ',', '}']).trim();
        let path = format!("{}{text}", prefixes.last().unwrap());
        if piece.ends_with('{') {
            prefixes.push(path);
        } else if !text.is_empty() {
            paths.push(path.replace("::self", ""));
        }
        if piece.ends_with('}') {
            prefixes.pop();
        }
    }
    paths
}

/// Returns whether `path` starts with `crate`, `self` or `super`.
fn is_within_crate(path: &str) -> bool {
    ["crate::", "self::", "super::"].iter().any(|prefix| path.starts_with(prefix))
}

/// Converts a path that is written in `module` into one from the crate's root. Returns `None` for
/// any path that [`is_within_crate`] rejects.
fn absolute_path(module: &[String], path: &str) -> Option<ItemPath> {
    if !is_within_crate(path) {
        return None;
    }
    let mut absolute = module.to_vec();
    for segment in path.split("::") {
        match segment {
            "crate" => absolute.clear(),
            "self" => {}
            "super" => {
                absolute.pop();
            }
            name => absolute.push(name.to_owned()),
        }
    }
    Some(absolute)
}

/// Finds the paths that `module` names in `source`, leaving out its comments and its unit tests.
fn parse_imports(module: &[String], source: &str) -> ModuleImports {
    let non_test_code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code_lines: Vec<_> =
        non_test_code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();

    let mut imports = ModuleImports::default();
    for statement in code_lines.join(" ").split(';') {
        if let Some((_, tree)) = format!(" {statement}").rsplit_once(" use ")
            && is_within_crate(tree)
        {
            for leaf in expand_use_tree(tree) {
                let path = leaf.split(" as ").next().unwrap();
                let name = leaf.rsplit([' ', ':']).next().unwrap();
                if let Some(target) = absolute_path(module, path) {
                    imports.targets_by_name.insert(name.to_owned(), target.clone());
                    imports.paths.push(target);
                }
            }
        }
        let words = statement.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
        imports.paths.extend(words.filter_map(|word| absolute_path(module, word)));
    }
    imports
}

/// Returns the module that `path` leads into, followed by those that its re-exports lead into.
fn resolve(path: &[String], modules: &BTreeMap<ItemPath, ModuleImports>) -> Vec<ItemPath> {
    let length = (0..=path.len()).rfind(|&length| modules.contains_key(&path[..length])).unwrap();
    let module = &path[..length];
    let mut reached = vec![module.to_vec()];
    if let Some(name) = path.get(length)
        && let Some(target) = modules[module].targets_by_name.get(name)
        && target != path
    {
        let redirected = [target, &path[length + 1..]].concat();
        reached.extend(resolve(&redirected, modules));
    }
    reached
}

/// Returns the imports between modules that have the same parent. An import from or to a submodule
/// counts for the sibling that contains it.
fn sibling_imports(files: &[SourceFile]) -> ImportGraph {
    let mut modules = BTreeMap::new();
    for file in files {
        let module = module_path(&file.path);
        let imports = parse_imports(&module, &file.text);
        modules.insert(module, imports);
    }

    let mut graph = ImportGraph::new();
    for (module, imports) in &modules {
        for target in imports.paths.iter().flat_map(|path| resolve(path, &modules)) {
            if let Some(fork) = module.iter().zip(&target).position(|(own, other)| own != other) {
                graph.entry(module[..=fork].to_vec()).or_default().insert(target[..=fork].to_vec());
            }
        }
    }
    graph
}

/// Returns the modules that depend on themselves, through one or more of their siblings.
fn modules_in_cycles(graph: &ImportGraph) -> Vec<String> {
    let mut in_cycles = Vec::new();
    for start in graph.keys() {
        let mut reached = BTreeSet::new();
        let mut pending = vec![start];
        while let Some(module) = pending.pop() {
            for target in graph.get(module).into_iter().flatten() {
                if reached.insert(target) {
                    pending.push(target);
                }
            }
        }
        if reached.contains(start) {
            in_cycles.push(start.join("::"));
        }
    }
    in_cycles
}

#[test]
fn sibling_modules_have_no_import_cycles() {
    let graph = sibling_imports(&source_files());
    assert!(graph.len() > 100, "the scan found too few imports to be working");

    let in_cycles = modules_in_cycles(&graph);
    assert!(in_cycles.is_empty(), "move what these modules share below them: {in_cycles:?}");
}

#[test]
fn a_cycle_through_a_re_export_and_a_submodule_is_found() {
    let sources = [
        ("lib.rs", ""),
        ("top/mod.rs", "pub use self::first::Item as Renamed;"),
        ("top/first.rs", "fn run() { crate::top::second::inner::run() }"),
        ("top/second/mod.rs", ""),
        ("top/second/inner.rs", "use crate::top::{\n    third::{self, Other},\n    Renamed,\n};"),
        (
            "top/third.rs",
            "// See super::first.\n#[cfg(test)]\nmod tests { use crate::top::first; }",
        ),
    ];
    let files = sources.map(|(path, text)| SourceFile {
        module: top_level_module(Path::new(path)),
        path: path.into(),
        text: text.to_owned(),
    });

    assert_eq!(modules_in_cycles(&sibling_imports(&files)), ["top::first", "top::second"]);
}
