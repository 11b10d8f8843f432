//! Parses a pipeline file. The format has no version field: one schema accepts every alias of a
//! key, such as `prompt` and `prompt_template`.

use super::placeholders::KnownPlaceholders;
use super::stage::{self, StageParser};
use super::{ChecksSetting, LifecycleHooks, Pipeline, Stage};
use crate::error::Error;
use crate::model::{limits, text};
use crate::pipeline::config::run_limits::{
    self, BUDGET_KEYS, LIMIT_KEYS, Limits, parse_budget, parse_limits,
};
use crate::pipeline::config::sandbox::parse_sandbox;
use crate::pipeline::config::status::{self, StatusMeaning};
use crate::pipeline::config::yaml_reader::{Diagnostic, Severity, YamlField, YamlMap, YamlReader};
use crate::pipeline::scaffold;

/// The keys that are recognized at the top level. Some are listed only so that they get a more
/// helpful diagnostic than an unknown key does.
const TOP_LEVEL_KEYS: [&str; 13] = [
    "stages",
    "checks",
    "worktree_setup",
    "instructions",
    "hooks",
    "limits",
    "disabled_skills",
    "sandbox",
    "server",
    "pipeline",
    "hook",
    "verifier",
    "read_only_paths",
];

const MOVE_TO_GLOBAL_CONFIG_HINT: &str = "move it under `llm:` in ~/.cybervisor/config.yaml";
/// The paths of keys that have no effect in this position, each with a hint. They are rejected
/// rather than ignored, because the author expects them to change how the run behaves.
const MISPLACED_KEYS: [(&[&str], &str); 12] = [
    (&["max_cost"], "move it under `limits:`"),
    (&["max_tokens"], "move it under `limits:`"),
    (&["read_only_paths"], "move it into each stage that it is for"),
    (&["protected_paths"], "give each stage that it is for `read_only_paths`"),
    (&["pipeline", "stages"], "move `stages` to the top level"),
    (&["pipeline", "agent_tool"], "run `cybervisor use AGENT`, or give a stage an `agent`"),
    (&["hook", "api_endpoint"], MOVE_TO_GLOBAL_CONFIG_HINT),
    (&["hook", "api_key"], MOVE_TO_GLOBAL_CONFIG_HINT),
    (&["hook", "model"], MOVE_TO_GLOBAL_CONFIG_HINT),
    (&["verifier", "api_endpoint"], MOVE_TO_GLOBAL_CONFIG_HINT),
    (&["verifier", "api_key"], MOVE_TO_GLOBAL_CONFIG_HINT),
    (&["verifier", "model"], MOVE_TO_GLOBAL_CONFIG_HINT),
];

/// The length to which a line of the file is truncated when a diagnostic quotes it.
const MAX_EXCERPT_CHARS: usize = 200;

/// Parses `source`, and returns the pipeline with all diagnostics. `file` is the name that the
/// diagnostics show. The pipeline can be run only if none of them is fatal.
pub fn load(file: &str, source: &str) -> (Pipeline, Vec<Diagnostic>) {
    let reader = YamlReader::new(file, source);
    let pipeline = parse_pipeline(&reader);
    let mut diagnostics = reader.into_diagnostics();
    let lines: Vec<_> = source.lines().collect();
    for diagnostic in &mut diagnostics {
        diagnostic.excerpt = excerpt(&lines, diagnostic.line);
    }
    (pipeline, diagnostics)
}

/// Returns the text of a line, counting from 1, unless it could reveal an API key.
fn excerpt(lines: &[&str], line_number: usize) -> Option<String> {
    let line = lines.get(line_number.saturating_sub(1))?;
    let line = text::truncate(line, MAX_EXCERPT_CHARS);
    if line.contains("api_key") {
        return None;
    }
    Some(line.into_owned())
}

fn parse_pipeline(reader: &YamlReader<'_>) -> Pipeline {
    let root = reader.root().map_with_keys(&TOP_LEVEL_KEYS);
    let stage_list = root.get_including_null("stages");
    let stage_fields = stage_list.map(YamlField::items).unwrap_or_default();

    // A file without `stages` normally gets the default ones. At this point, any diagnostic for a
    // file with keys is about an unknown key, and that key may be a misspelling of `stages`.
    let has_keys = !reader.root().node.entries().is_empty();
    if stage_list.is_none() && has_keys && reader.has_diagnostics() {
        reader.root().report_fatal(
            "the file has no `stages`",
            "correct the key, or write `stages: []` for the default five",
        );
    }
    report_misplaced_keys(reader.root());
    report_unsupported_keys(&root);

    let stages = parse_stages_or_default(&stage_fields);
    // Ignoring a misspelt limit would let a run go on, or spend, without one.
    let known_limits = [&LIMIT_KEYS[..], &BUDGET_KEYS].concat();
    let limit_map = root.get("limits").map(|field| field.map_with_only_keys(&known_limits));
    let limits = parse_pipeline_limits(limit_map.as_ref(), &stages);
    let default_checks =
        if stage_fields.is_empty() { ChecksSetting::Auto } else { ChecksSetting::Unset };
    let instructions = root.get("instructions").and_then(YamlField::text).unwrap_or_default();
    let hooks = parse_hooks(&root);
    let disabled_skills =
        root.unique_strings("disabled_skills").into_iter().map(|(_, name)| name.to_owned());
    let mut pipeline = Pipeline {
        stages,
        uses_default_stages: stage_fields.is_empty(),
        instructions: instructions.trim().to_owned(),
        hooks,
        disabled_skills: disabled_skills.collect(),
        limits,
        budget: limit_map.as_ref().map(parse_budget).unwrap_or_default(),
        checks: root.get("checks").map_or(default_checks, parse_checks),
        worktree_setup: parse_script(&root, "worktree_setup"),
        sandbox: parse_sandbox(&root),
    };

    // After a fatal error the graph may be wrong, and checking it would report misleading problems.
    if !reader.has_fatal_diagnostic() && !stage_fields.is_empty() {
        pipeline.mark_sole_exit_as_success();
        report_suspect_stages(&pipeline, &stage_fields);
        report_undeclared_statuses(&pipeline, &stage_fields);
    }
    pipeline
}

fn report_misplaced_keys(root: YamlField<'_>) {
    for (path, hint) in MISPLACED_KEYS {
        if let Some(field) = find_nested_field(root, path) {
            field.report_fatal(format!("`{}` does not belong here", path.join(".")), hint);
        }
    }
}

/// Follows the keys in `path` through nested maps, starting at `root`.
fn find_nested_field<'a>(root: YamlField<'a>, path: &[&str]) -> Option<YamlField<'a>> {
    let mut field = root;
    for key in path {
        field = field.entries().into_iter().find(|entry| entry.name == *key)?;
    }
    Some(field)
}

fn report_unsupported_keys(root: &YamlMap<'_>) {
    if let Some(field) = root.get("server") {
        let error =
            Error::invalid("`server` is ignored: there is no daemon here").hint("remove it");
        field.report(Severity::Unsupported, error);
    }
}

/// Returns the listed stages, or the default ones if the list is empty. Reports a list that is too
/// long, and returns no stages for it.
fn parse_stages_or_default(stage_fields: &[YamlField<'_>]) -> Vec<Stage> {
    if let Some(first_over_limit) = stage_fields.get(limits::STAGES_PER_PIPELINE.max) {
        first_over_limit.ok_or_report(limits::STAGES_PER_PIPELINE.check(stage_fields.len()));
        return Vec::new();
    }
    if stage_fields.is_empty() {
        let (default_pipeline, _) = load("", scaffold::DEFAULT_PIPELINE);
        return default_pipeline.stages;
    }
    parse_stages(stage_fields)
}

/// Parses the stages in three passes: names, contracts and the rest. A route can refer to any
/// stage's name, and a prompt can refer to any stage's contract.
fn parse_stages(stage_fields: &[YamlField<'_>]) -> Vec<Stage> {
    let parsers: Vec<_> = stage_fields.iter().copied().map(StageParser::new).collect();
    let names = stage::parse_stage_names(&parsers);

    let mut contracts = Vec::new();
    let mut placeholders = KnownPlaceholders::default();
    for (index, parser) in parsers.iter().enumerate() {
        let contract = parser.parse_contract(index, &names);
        if let Some(contract) = &contract {
            let injected_fields = contract.routes.iter().flat_map(|route| &route.injected_fields);
            placeholders.add_contract(names[index], injected_fields);
        }
        contracts.push(contract);
    }

    let mut stages = Vec::new();
    for (index, contract) in contracts.into_iter().enumerate() {
        stages.push(parsers[index].build(index, &names, contract, &placeholders));
    }
    stages
}

/// Reads the top-level `limits`, and chooses a `max_visits` that suits `stages` if none is set.
fn parse_pipeline_limits(limit_map: Option<&YamlMap<'_>>, stages: &[Stage]) -> Limits {
    let mut limits = limit_map.map(parse_limits).unwrap_or_default();
    if limits.max_visits.is_none() {
        // A pipeline that allows many iterations needs enough visits to run them. Doubling the
        // highest cap leaves room for a loop that is entered a second time.
        let caps = stages.iter().filter_map(|stage| stage.iteration_cap);
        let highest_cap = caps.map(|cap| cap.max_iterations).max().unwrap_or_default();
        limits.max_visits = Some(run_limits::DEFAULT_MAX_VISITS.max(highest_cap.saturating_mul(2)));
    }
    limits
}

/// Reads `checks`, which is `auto`, one command, or a list of commands.
fn parse_checks(field: YamlField<'_>) -> ChecksSetting {
    let commands = match field.node.text().map(str::trim) {
        Some("auto") => return ChecksSetting::Auto,
        // As a command, `true` would pass whatever the run does.
        Some("" | "true" | "false" | "none" | "yes" | "no") => Vec::new(),
        Some(command) => vec![(field, command)],
        None => field.unique_strings(),
    };
    if commands.is_empty() {
        let hint = "list the commands, or write `auto`; to do without, run with `--no-check`";
        field.report_fatal("`checks` names no command", hint);
    }
    for (item, command) in &commands {
        item.ok_or_report(limits::COMMAND_BYTES.check(command.len()));
    }
    ChecksSetting::Commands(commands.into_iter().map(|(_, command)| command.to_owned()).collect())
}

/// Reads `hooks` from the top level of a pipeline file or a config file.
pub fn parse_hooks(root: &YamlMap<'_>) -> LifecycleHooks {
    let Some(field) = root.get("hooks") else { return LifecycleHooks::default() };
    let hooks = field.map_with_keys(&["before_stage", "after_stage"]);
    LifecycleHooks {
        before_stage: parse_script(&hooks, "before_stage"),
        after_stage: parse_script(&hooks, "after_stage"),
    }
}

/// Reads the script under `key`. A null value is read as an empty script, which turns it off.
fn parse_script(map: &YamlMap<'_>, key: &str) -> Option<String> {
    let field = map.get_including_null(key)?;
    let script = if field.is_null() { "" } else { field.text()? };
    field.ok_or_report(limits::COMMAND_BYTES.check(script.len()))?;
    Some(script.trim().to_owned())
}

/// Reports the likely mistakes that only show once all stages have been parsed.
fn report_suspect_stages(pipeline: &Pipeline, stage_fields: &[YamlField<'_>]) {
    let report = |index: usize, message: String, hint: &str| {
        stage_fields[index].report(Severity::Suspect, Error::invalid(message).hint(hint));
    };

    let distances = pipeline.distances_to_end();
    if let Some(index) = distances.iter().rposition(Option::is_none) {
        let message = format!("no route leads from `{}` to an end", pipeline.stages[index].name);
        report(index, message, "add a route out of the loop, or `max_iterations`");
    }

    let reachable = pipeline.reachable_from_first_stage();
    if let Some(index) = reachable.iter().position(|is_reachable| !is_reachable) {
        let message = format!("no route leads to `{}`", pipeline.stages[index].name);
        let hint = "a route without `next_stage` ends the run, so add one that names it";
        report(index, message, hint);
    }

    for (index, stage) in pipeline.stages.iter().enumerate() {
        if cap_leads_back_into_loop(pipeline, index) {
            let message = format!("the cap of `{}` leads back into its loop", stage.name);
            report(index, message, "name the stage after the loop in `max_iterations_next_stage`");
        }
        if cleanup_removes_read_only_paths(stage) {
            let message =
                format!("the `cleanup` of `{}` removes its own read-only paths", stage.name);
            report(index, message, "take the path out of one of the two");
        }
    }
}

/// Returns whether a stage's iteration cap leads to the same stage as one of its back edges.
fn cap_leads_back_into_loop(pipeline: &Pipeline, stage_index: usize) -> bool {
    let stage = &pipeline.stages[stage_index];
    let Some(cap_target) = stage.iteration_cap.and_then(|cap| cap.next_stage) else { return false };
    let has_transition = stage.transitions().iter().any(|(_, to)| *to == Some(cap_target));
    has_transition && pipeline.is_back_edge(stage_index, cap_target)
}

fn cleanup_removes_read_only_paths(stage: &Stage) -> bool {
    stage.cleanup.iter().any(|path| {
        stage.read_only_paths.iter().any(|pattern| pattern.literal_prefix().starts_with(path))
    })
}

/// Reports each status that would make a run exit with code 3 only because the file does not say
/// whether it is a success or a failure.
fn report_undeclared_statuses(pipeline: &Pipeline, stage_fields: &[YamlField<'_>]) {
    for (index, stage) in pipeline.stages.iter().enumerate() {
        let Some(contract) = &stage.contract else { continue };
        for route in &contract.routes {
            if route.meaning != StatusMeaning::Undeclared {
                continue;
            }
            // After a back edge the stage runs again, and its next status replaces this one.
            if route.next_stage.is_some_and(|to| pipeline.is_back_edge(index, to)) {
                continue;
            }
            let notice = Error::invalid(format!(
                "the status `{}` of `{}` is not declared a success or a failure, so a run that \
                 ends with it exits 3",
                route.status, stage.name
            ));
            stage_fields[index].report(Severity::Notice, notice.hint(status::DECLARE_STATUS_HINT));
        }
    }
}
