//! Damaged pipelines, templates and artifacts.

use proptest::prelude::*;

use super::command::Command;
use super::definition::load;
use super::template::Template;
use crate::model::fuzz::damaged;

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
    assert!(pipeline.stages[2].contract.as_ref().unwrap().check(ARTIFACT.to_owned()).is_ok());
}

proptest! {
    #![proptest_config(crate::model::seeded())]

    #[test]
    fn a_route_leads_to_a_stage_and_an_artifact_takes_a_route(
        source in damaged(&[PIPELINE]),
        artifact in damaged(&[ARTIFACT]),
    ) {
        let (pipeline, problems) = load("cybervisor.yaml", &source);
        prop_assert!(problems.iter().all(|problem| problem.line <= source.lines().count() + 1));
        for contract in pipeline.stages.iter().filter_map(|stage| stage.contract.as_ref()) {
            let mut targets = contract.routes.iter().filter_map(|route| route.next);
            prop_assert!(!problems.is_empty() || targets.all(|next| next < pipeline.stages.len()));
            if let Ok(checked) = contract.check(artifact.clone()) {
                prop_assert!(contract.guidance("a").contains(&checked.route.status));
            }
        }
    }

    #[test]
    fn a_template_fills_only_the_names_that_it_knows(source in damaged(&TEMPLATES)) {
        let template = Template::parse(&source, |name| name == "objective");
        let rendered: String = template.render(|_| "用".repeat(9)).collect();
        prop_assert!(template.slots().all(|slot| slot.name == "objective"));
        prop_assert!(template.slots().next().is_some() || rendered.len() <= source.len());
        let _ = Command::new(&template);
    }
}
