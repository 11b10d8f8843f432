//! Reads the `sandbox` table of a pipeline file or a config file.

use super::yaml_reader::{Severity, YamlField, YamlMap};
use crate::error::Error;
use crate::model::sandbox::{self, SandboxSettings};

const KEYS: [&str; 4] = ["write", "read", "required", "mounts"];
const MOUNT_KEYS: [&str; 3] = ["source", "target", "mode"];

/// Reads `sandbox` from the top level of a file.
pub fn parse_sandbox(root: &YamlMap<'_>) -> SandboxSettings {
    let Some(field) = root.get("sandbox") else { return SandboxSettings::default() };
    if field.node.text().is_some() {
        let hint = "it takes `write`, `read` and `required`; only `--no-sandbox` turns it off";
        field.report_fatal("`sandbox` has to be a table", hint);
        return SandboxSettings::default();
    }
    // A misspelt `required` must not pass, but the Python cybervisor's other keys may.
    let table = field.map_with_keys(&KEYS);
    let mut settings = SandboxSettings {
        is_disabled: false,
        is_required: table.get("required").and_then(YamlField::boolean).unwrap_or(false),
        write: parse_paths(&table, "write"),
        read: parse_paths(&table, "read"),
    };
    for mount in table.get("mounts").map(YamlField::items).unwrap_or_default() {
        add_mount(mount, &mut settings);
    }
    field.ok_or_report(settings.validate());
    settings
}

/// Reads a path, or a list of paths.
fn parse_paths(table: &YamlMap<'_>, key: &str) -> Vec<String> {
    let Some(field) = table.get(key) else { return Vec::new() };
    let items = match field.node.text() {
        Some(path) => vec![(field, path)],
        None => field.unique_strings(),
    };
    items
        .into_iter()
        .filter_map(|(item, path)| item.ok_or_report(sandbox::parse_path(path)))
        .collect()
}

/// Adds one of the Python cybervisor's mounts, which bring a path into its container.
fn add_mount(field: YamlField<'_>, settings: &mut SandboxSettings) {
    let mount = field.map_with_keys(&MOUNT_KEYS);
    let Some(source) = mount.get("source").and_then(YamlField::non_blank_text) else {
        field.report_fatal("the mount has no `source`", "name the path that it is for");
        return;
    };
    if let Some(target) = mount.get("target")
        && target.text() != Some(source)
    {
        let error = Error::invalid("`target` is ignored: the sandbox moves no path")
            .hint(format!("use {source} in the stages"));
        target.report(Severity::Unsupported, error);
    }
    let paths = match mount.get("mode").and_then(YamlField::text) {
        Some("rw") => &mut settings.write,
        Some("ro") | None => &mut settings.read,
        Some(_) => {
            return field.report_fatal("the mount's `mode` is unknown", "write `ro` or `rw`");
        }
    };
    paths.extend(field.ok_or_report(sandbox::parse_path(source)));
}
