# Run it with `cybervisor "the task"`, try it with `--agent mock`, and check it with `cybervisor validate`.
# A stage's file in .cybervisor/contracts/prompts/ is added to its prompt: put your standards there.
# {speckit_plan} and the like become the command as the stage's agent spells it, and the path of its file.

instructions: |
  This project uses Spec Kit, and .specify/memory/constitution.md binds all of your work. To run one of
  its commands, read the command's instructions and follow them, with what you are given here as their
  input. Where they would ask the user, take the answer that you would recommend, and record it in the
  specification as an assumption. Leave alone uncommitted work that is not yours.

# The commands that have to pass. `auto` follows the project's convention; or list your own.
checks: auto

limits:
  # max_tokens: 5M
  max_visits: 10
  stage_timeout: 2h
  stall_timeout: 20m

stages:
  - name: Specify
    prompt: |
      Run {speckit_specify} for this feature, and leave no point marked as needing clarification.
      End its spec.md with the heading `## Checks` and a code block with the commands that test the
      project, one on each line.

      <objective>
      {objective}
      </objective>
    contract:
      fields:
        Feature: The path of the feature's folder, which holds its spec.md, and nothing else
        Reason: &reason What is in the way, what you tried, and what a person has to do
      routes:
        specified: {description: The specification is complete., next_stage: Review Spec, injections: [Feature]}
        blocked: &blocked {description: Something outside your reach keeps you from finishing., injections: [Reason], fail: true}

  - name: Refine Spec
    prompt: |
      Revise the spec.md of the current feature ({specify_contract_feature}) so that it answers each
      finding that you are handed. Start no new feature, and change no code.
    contract:
      fields: {Reason: *reason}
      routes:
        refined: {description: Every finding is answered., next_stage: Review Spec}
        blocked: *blocked

  - name: Review Spec
    read_only: true
    max_iterations: 3
    prompt: |
      Review the spec.md of the current feature ({specify_contract_feature}) against the constitution
      and this objective. Change no file of the project.

      <objective>
      {objective}
      </objective>
    contract:
      fields:
        Findings: Each fault, the evidence for it, and what the specification should say instead
      routes:
        approved: {description: It can be built as it is., next_stage: Plan}
        changes_requested: {description: Building it would give a wrong result., next_stage: Refine Spec, injections: [Findings]}

  - name: Plan
    prompt: |
      Run {speckit_plan} for the current feature ({specify_contract_feature}). Build on what the project
      already has, and choose the simplest design that meets the specification. Change no code.
    contract:
      fields: {Reason: *reason}
      routes:
        planned: {description: The plan is complete and passes the constitution's gates., next_stage: Tasks}
        blocked: *blocked

  - name: Tasks
    prompt: |
      Run {speckit_tasks} for the current feature ({specify_contract_feature}), with tasks for tests too.
      Then run {speckit_analyze}, and mend in the specification, the plan and the tasks whatever it rates
      as critical or high. Change no code.
    contract:
      fields: {Reason: *reason}
      routes:
        listed: {description: The tasks cover every requirement., next_stage: Implement}
        blocked: *blocked

  - name: Implement
    implements: true
    prompt: |
      Run {speckit_implement} for the current feature ({specify_contract_feature}), through to its last
      task. Tick a task only when you have seen it work. At the end run the project's tests and linters,
      and fix what you broke. Never make a check pass by weakening it.
    contract: &implementation
      fields:
        Summary: The files that you changed and why, and the commands that you ran with their results
        Reason: *reason
      routes:
        implemented: {description: All of it is done., next_stage: Review Code, injections: [Summary]}
        blocked: *blocked

  - name: Fix Code
    implements: true
    prompt: |
      The current feature ({specify_contract_feature}) is implemented, but you are handed findings about
      it. Fix the cause of each and add a test for it, or show why it is mistaken. Then run the project's
      tests and linters. Never make a check pass by weakening it.
    contract: *implementation

  - name: Review Code
    read_only: true
    max_iterations: 3
    prompt: |
      Review the code of the current feature ({specify_contract_feature}) against its spec.md, plan.md
      and tasks.md, and against the constitution. Its changes may be committed on the feature's branch.
      Change no file of the project.
    contract:
      fields:
        Findings: Each fault, with its file and line, how to see it, and what would fix it
      routes:
        approved: {description: You found nothing that has to change., next_stage: Verify E2E}
        changes_requested: {description: You found a fault., next_stage: Fix Code, injections: [Findings]}

  - name: Verify E2E
    read_only: true
    max_iterations: 3
    reset_iterations: [Review Code]
    prompt: |
      Find out whether the current feature ({specify_contract_feature}) works from end to end. Its
      criteria are the acceptance scenarios of its spec.md, and its quickstart.md if it has one. Fix
      nothing yourself.
    contract:
      fields:
        Evidence: For each scenario, the command that you ran and what it showed
        Findings: Each failure, with the command that shows it, what happened, and what should have
        Reason: *reason
      routes:
        verified: {description: You saw every scenario work., injections: [Evidence]}
        changes_requested: {description: You saw something fail., next_stage: Fix Code, injections: [Findings]}
        blocked: {description: This machine cannot run the checks that matter., injections: [Reason], fail: true}
