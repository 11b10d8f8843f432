//! Property tests that feed randomly mutated pipelines, templates and artifacts to their parsers.

use proptest::prelude::*;

use super::config::command::StageCommand;
use super::config::definition::load;
use super::config::template::Template;
use crate::model::fuzz::mutated;

const SAMPLE_PIPELINE: &str = r#"limits: {stage_timeout: 2h}
stages:
  - name: Build
    prompt_template: 'Do {objective!r:>9} {review_contract_findings}'
    read_only_paths: ['src/**']
  - {name: Test, command: 'make "{objective}"', max_retries: 2}
  - name: Review
    max_iterations: 3
    contract:
      required_tasks: [Read it]
      routes:
        approved: {}
        rework: {next_stage: Build, injections: [Findings]}
"#;
/// A valid artifact for the `Review` stage of [`SAMPLE_PIPELINE`].
const SAMPLE_ARTIFACT: &str =
    "Status: rework\nFindings: |\n  - one\nCompleted Tasks:\n  - Read it\n";
/// A prompt and a shell command.
const SAMPLE_TEMPLATES: [&str; 2] = [
    "Do {objective!r:é^12.4} {{a}} {\"b\": {\"c\": 1}} ${HOME}",
    "echo \"$(cat '{objective}')\" {objective} <<E # {objective}\n`{objective}`\nE",
];

/// The samples have to be valid, or their mutations would never get past the first check.
#[test]
fn the_sample_artifact_meets_the_sample_contract() {
    let (pipeline, _) = load("cybervisor.yaml", SAMPLE_PIPELINE);
    let contract = pipeline.stages[2].contract.as_ref().unwrap();
    assert!(contract.validate_artifact(SAMPLE_ARTIFACT.to_owned()).is_ok());
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn routes_lead_to_existing_stages_and_artifacts_select_known_routes(
        source in mutated(&[SAMPLE_PIPELINE]),
        artifact_source in mutated(&[SAMPLE_ARTIFACT]),
    ) {
        let (pipeline, diagnostics) = load("cybervisor.yaml", &source);
        let max_line = source.lines().count() + 1;
        prop_assert!(diagnostics.iter().all(|diagnostic| diagnostic.line <= max_line));

        for contract in pipeline.stages.iter().filter_map(|stage| stage.contract.as_ref()) {
            if diagnostics.is_empty() {
                let mut next_stages = contract.routes.iter().filter_map(|route| route.next_stage);
                prop_assert!(next_stages.all(|index| index < pipeline.stages.len()));
            }
            if let Ok(artifact) = contract.validate_artifact(artifact_source.clone()) {
                prop_assert!(contract.render_guidance("a").contains(&artifact.route.status));
            }
        }
    }

    #[test]
    fn a_template_fills_only_known_placeholders(source in mutated(&SAMPLE_TEMPLATES)) {
        let template = Template::parse(&source, |name| name == "objective");
        let rendered: String = template.render(|_| "用".repeat(9)).collect();
        prop_assert!(template.placeholders().all(|placeholder| placeholder.name == "objective"));

        let has_placeholders = template.placeholders().next().is_some();
        prop_assert!(has_placeholders || rendered.len() <= source.len());

        // The template may be rejected as a command, but it must not cause a panic.
        let _ = StageCommand::new(&template);
    }
}
