//! Reads a pipeline file in either dialect: there is one schema, and no version switch.

use super::placeholders::KnownPlaceholders;
use super::stage::{self, StageParser};
use super::{LifecycleHooks, Pipeline};
use crate::error::Error;
use crate::model::{limits, text};
use crate::pipeline::run_limits::{self, Limits};
use crate::pipeline::scaffold;
use crate::pipeline::status::{self, StatusMeaning};
use crate::pipeline::yaml_reader::{Diagnostic, Severity, YamlField, YamlMap, YamlReader};

const KEYS: [&str; 11] = [
    "stages",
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
pub const LIMIT_KEYS: [&str; 4] = ["max_visits", "max_repairs", "stage_timeout", "stall_timeout"];

const TO_GLOBAL: &str = "move it under `llm:` in ~/.cybervisor/config.yaml";
/// Keys that would be ignored where they stand, although a run depends on them.
const MISPLACED: [(&[&str], &str); 10] = [
    (&["read_only_paths"], "move it into each stage that it is for"),
    (&["protected_paths"], "give each stage that it is for `read_only_paths`"),
    (&["pipeline", "stages"], "move `stages` to the top level"),
    (&["pipeline", "agent_tool"], "run `cybervisor use AGENT`, or give a stage an `agent`"),
    (&["hook", "api_endpoint"], TO_GLOBAL),
    (&["hook", "api_key"], TO_GLOBAL),
    (&["hook", "model"], TO_GLOBAL),
    (&["verifier", "api_endpoint"], TO_GLOBAL),
    (&["verifier", "api_key"], TO_GLOBAL),
    (&["verifier", "model"], TO_GLOBAL),
];

/// The pipeline can be run only if none of the problems is fatal.
pub fn load(file: &str, source: &str) -> (Pipeline, Vec<Diagnostic>) {
    let reader = YamlReader::new(file, source);
    let pipeline = read(&reader);
    let (mut problems, lines) = (reader.into_diagnostics(), source.lines().collect::<Vec<_>>());
    for problem in &mut problems {
        let line = lines.get(problem.line.saturating_sub(1));
        let line =
            line.map(|line| text::truncate(line, 200)).filter(|line| !line.contains("api_key"));
        problem.excerpt = line.map(Into::into);
    }
    (pipeline, problems)
}

fn read(reader: &YamlReader<'_>) -> Pipeline {
    let root = reader.root().map_with_keys(&KEYS);
    let listed = root.get_including_null("stages").map(YamlField::items).unwrap_or_default();
    if root.get_including_null("stages").is_none()
        && reader.has_diagnostics()
        && !reader.root().node.entries().is_empty()
    {
        reader.root().report_fatal(
            "the file has no `stages`",
            "correct the key, or write `stages: []` for the default five",
        );
    }
    refuse_misplaced(reader.root());
    for field in ["sandbox", "server"].into_iter().filter_map(|key| root.get(key)) {
        let ignored = Error::invalid(format!(
            "`{}` is ignored: there is no daemon or sandbox here",
            field.name
        ));
        field.report(
            Severity::Unsupported,
            ignored.hint("run in a container to confine the agents"),
        );
    }

    let stages = match listed.get(limits::STAGES_PER_PIPELINE.max) {
        Some(first_too_many) => {
            first_too_many.ok_or_report(limits::STAGES_PER_PIPELINE.check(listed.len()));
            Vec::new()
        }
        None if listed.is_empty() => load("", scaffold::DEFAULT_PIPELINE).0.stages,
        None => read_stages(&listed),
    };
    let mut brakes = root
        .get("limits")
        .map(|limits| parse_limits(&limits.map_with_keys(&LIMIT_KEYS)))
        .unwrap_or_default();
    // A file that allows itself many iterations needs the visits for them.
    let most = stages
        .iter()
        .filter_map(|stage| Some(stage.iteration_cap?.max_iterations))
        .max()
        .unwrap_or_default();
    brakes.max_visits.get_or_insert(run_limits::DEFAULT_MAX_VISITS.max(most.saturating_mul(2)));

    let mut pipeline = Pipeline {
        stages,
        uses_default_stages: listed.is_empty(),
        instructions: root
            .get("instructions")
            .and_then(YamlField::text)
            .unwrap_or_default()
            .trim()
            .to_owned(),
        hooks: parse_hooks(&root),
        disabled_skills: root
            .unique_strings("disabled_skills")
            .into_iter()
            .map(|(_, name)| name.to_owned())
            .collect(),
        limits: brakes,
    };
    // A mistake in one route would show in the whole as others.
    if !reader.has_fatal_diagnostic() && !listed.is_empty() {
        pipeline.mark_sole_exit_as_success();
        review(&pipeline, &listed);
        name_undeclared_statuses(&pipeline, &listed);
    }
    pipeline
}

/// Finds what is wrong only with the stages taken together.
fn review(pipeline: &Pipeline, listed: &[YamlField<'_>]) {
    let suspect = |at: usize, message: &str, hint: &str| {
        let problem =
            Error::invalid(message.replace("STAGE", &format!("`{}`", pipeline.stages[at].name)));
        listed[at].report(Severity::Suspect, problem.hint(hint));
    };
    if let Some(at) = pipeline.distances_to_end().iter().rposition(Option::is_none) {
        suspect(
            at,
            "no route leads from STAGE to an end",
            "add a route out of the loop, or `max_iterations`",
        );
    }
    if let Some(at) =
        pipeline.reachable_stages(0, |_, _| true).iter().position(|is_reached| !is_reached)
    {
        suspect(
            at,
            "no route leads to STAGE",
            "a route without `next_stage` ends the run, so add one that names it",
        );
    }
    for (at, stage) in pipeline.stages.iter().enumerate() {
        let is_way_back = |next| {
            stage.transitions().iter().any(|(_, to)| *to == Some(next))
                && pipeline.is_back_edge(at, next)
        };
        if stage.iteration_cap.and_then(|cap| cap.next_stage).is_some_and(is_way_back) {
            suspect(
                at,
                "the cap of STAGE leads back into its loop",
                "name the stage after the loop in `max_iterations_next_stage`",
            );
        }
        if stage.cleanup.iter().any(|path| {
            stage.read_only_paths.iter().any(|pattern| pattern.literal_prefix().starts_with(path))
        }) {
            suspect(
                at,
                "the `cleanup` of STAGE removes its own read-only paths",
                "take the path out of one of the two",
            );
        }
    }
}

/// Names the statuses with which a run would exit 3, only because the file does not say what they mean.
fn name_undeclared_statuses(pipeline: &Pipeline, listed: &[YamlField<'_>]) {
    for (at, stage) in pipeline.stages.iter().enumerate() {
        let routes = stage.contract.iter().flat_map(|contract| &contract.routes);
        let undeclared = routes.filter(|route| route.meaning == StatusMeaning::Undeclared);
        for route in undeclared
            .filter(|route| !route.next_stage.is_some_and(|to| pipeline.is_back_edge(at, to)))
        {
            let notice = Error::invalid(format!(
                "the status `{}` of `{}` is not declared a success or a failure, so a run that \
                 ends with it exits 3",
                route.status, stage.name
            ));
            listed[at].report(Severity::Notice, notice.hint(status::DECLARE_STATUS_HINT));
        }
    }
}

fn refuse_misplaced(root: YamlField<'_>) {
    for (path, hint) in MISPLACED {
        let found = path.iter().try_fold(root, |field, key| {
            field.entries().into_iter().find(|entry| entry.name == *key)
        });
        if let Some(field) = found {
            field.report_fatal(format!("`{}` does not belong here", path.join(".")), hint);
        }
    }
}

/// In three passes, as routes need all the names, and prompts need all the contracts.
fn read_stages(listed: &[YamlField<'_>]) -> Vec<super::Stage> {
    let drafts: Vec<_> = listed.iter().copied().map(StageParser::new).collect();
    let names = stage::parse_stage_names(&drafts);
    let contracts: Vec<_> =
        drafts.iter().enumerate().map(|(at, draft)| draft.parse_contract(at, &names)).collect();

    let mut placeholders = KnownPlaceholders::default();
    for (name, contract) in names.iter().zip(&contracts) {
        if let Some(contract) = contract {
            placeholders.add_contract(
                name,
                contract.routes.iter().flat_map(|route| &route.injected_fields),
            );
        }
    }
    let stages = drafts.iter().zip(contracts).enumerate();
    stages.map(|(at, (draft, contract))| draft.build(at, &names, contract, &placeholders)).collect()
}

pub fn parse_limits(map: &YamlMap<'_>) -> Limits {
    Limits {
        max_visits: map.get("max_visits").and_then(|field| field.number(0)),
        max_repairs: map.get("max_repairs").and_then(|field| field.number(0)),
        stage_timeout: map.get("stage_timeout").and_then(YamlField::duration),
        stall_timeout: map.get("stall_timeout").and_then(YamlField::duration),
    }
}

pub fn parse_hooks(root: &YamlMap<'_>) -> LifecycleHooks {
    let Some(hooks) = root.get("hooks") else { return LifecycleHooks::default() };
    let hooks = hooks.map_with_keys(&["before_stage", "after_stage"]);
    let script = |key| {
        let field = hooks.get_including_null(key)?;
        let script = if field.is_null() { "" } else { field.text()? };
        field
            .ok_or_report(limits::COMMAND_BYTES.check(script.len()))
            .map(|()| script.trim().to_owned())
    };
    LifecycleHooks { before_stage: script("before_stage"), after_stage: script("after_stage") }
}
