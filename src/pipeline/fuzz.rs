//! Damaged pipelines, templates and artifacts.

use proptest::prelude::*;

use super::command::StageCommand;
use super::definition::load;
use super::template::Template;
use crate::model::fuzz::mutated;

const PIPELINE: &str = "limits: {stage_timeout: 2h}\nstages:\n  - name: Build\n    prompt_template: 'Do \
     {objective!r:>9} {review_contract_findings}'\n    read_only_paths: ['src/**']\n  - {name: \
     Test, command: 'make \"{objective}\"', max_retries: 2}\n  - name: Review\n    \
     max_iterations: 3\n    contract:\n      required_tasks: [Read it]\n      routes:\n        \
     approved: {}\n        rework: {next_stage: Build, injections: [Findings]}\n";
const ARTIFACT: &str = "Status: rework\nFindings: |\n  - one\nCompleted Tasks:\n  - Read it\n";
const TEMPLATES: [&str; 2] = [
    "Do {objective!r:é^12.4} {{a}} {\"b\": {\"c\": 1}} ${HOME}",
    "echo \"$(cat '{objective}')\" {objective} <<E # {objective}\n`{objective}`\nE",
];

/// Otherwise the damage would never get past the first check.
#[test]
fn the_samples_are_sound() {
    let (pipeline, _) = load("cybervisor.yaml", PIPELINE);
    assert!(
        pipeline.stages[2]
            .contract
            .as_ref()
            .unwrap()
            .validate_artifact(ARTIFACT.to_owned())
            .is_ok()
    );
}

proptest! {
    #![proptest_config(crate::model::proptest_config())]

    #[test]
    fn a_route_leads_to_a_stage_and_an_artifact_takes_a_route(
        source in mutated(&[PIPELINE]),
        artifact in mutated(&[ARTIFACT]),
    ) {
        let (pipeline, problems) = load("cybervisor.yaml", &source);
        prop_assert!(problems.iter().all(|problem| problem.line <= source.lines().count() + 1));
        for contract in pipeline.stages.iter().filter_map(|stage| stage.contract.as_ref()) {
            let mut targets = contract.routes.iter().filter_map(|route| route.next_stage);
            prop_assert!(!problems.is_empty() || targets.all(|next| next < pipeline.stages.len()));
            if let Ok(checked) = contract.validate_artifact(artifact.clone()) {
                prop_assert!(contract.render_guidance("a").contains(&checked.route.status));
            }
        }
    }

    #[test]
    fn a_template_fills_only_the_names_that_it_knows(source in mutated(&TEMPLATES)) {
        let template = Template::parse(&source, |name| name == "objective");
        let rendered: String = template.render(|_| "用".repeat(9)).collect();
        prop_assert!(template.placeholders().all(|slot| slot.name == "objective"));
        prop_assert!(template.placeholders().next().is_some() || rendered.len() <= source.len());
        let _ = StageCommand::new(&template);
    }
}
