# Run it with `cybervisor "the task"`, try it with `--agent mock`, and check it with `cybervisor validate`.
# A stage's file in .cybervisor/contracts/prompts/ is added to its prompt: put your standards there.
# To have another agent review, give a stage `agent: codex`.

instructions: |
  Follow the project's own instructions and conventions. Leave alone what the objective does not need,
  above all uncommitted work that is not yours. Do not commit.

# The commands that have to pass. `auto` follows the project's convention; or list your own.
checks: auto

limits:
  # max_tokens: 5M
  max_visits: 10
  stage_timeout: 2h
  stall_timeout: 20m

stages:
  - name: Specify
    read_only: true
    prompt: |
      Write the specification for this objective: what is to be true afterwards, and not yet how.
      Read the code and the tests that it touches first. Change no file of the project.

      <objective>
      {objective}
      </objective>

      If a review's findings follow, revise your earlier version so that it answers each of them:

      <earlier_version>
      {specify_contract_specification}
      </earlier_version>
    contract:
      fields:
        Specification: The whole specification. Later stages see this and nothing else of your work
        Reason: &reason What is in the way, what you tried, and what a person has to do
      routes:
        specified: {description: The specification is complete., next_stage: Review Spec, injections: [Specification]}
        blocked: {description: No reasonable assumption makes the objective possible., injections: [Reason], fail: true}

  - name: Review Spec
    read_only: true
    max_iterations: 3
    prompt: |
      Review the specification that you are handed, before anything is built from it. Change no file
      of the project. It is for this objective:

      <objective>
      {objective}
      </objective>
    contract:
      fields:
        Findings: Each fault, the evidence for it, and what the specification should say instead
      routes:
        approved: {description: It can be built as it is., next_stage: Plan}
        changes_requested: {description: Building it would give a wrong result., next_stage: Specify, injections: [Findings]}

  - name: Plan
    read_only: true
    prompt: |
      Decide how to build this specification in this project. Change no file of the project.

      <specification>
      {specify_contract_specification}
      </specification>
    contract:
      fields:
        Plan: The whole plan
        Reason: *reason
      routes:
        planned: {description: The plan covers every criterion., next_stage: Tasks, injections: [Plan]}
        blocked: {description: The specification cannot be built here., injections: [Reason], fail: true}

  - name: Tasks
    read_only: true
    prompt: |
      Break the plan that you are handed into tasks. Change no file of the project. It is for this
      specification:

      <specification>
      {specify_contract_specification}
      </specification>
    contract:
      fields:
        Tasks: The numbered tasks, in order
      routes:
        listed: {description: The tasks cover the whole plan., next_stage: Implement, injections: [Tasks]}

  - name: Implement
    implements: true
    prompt: |
      Implement this objective, by the specification and the plan if there are any. Where they
      disagree, the objective wins.

      <objective>
      {objective}
      </objective>

      <specification>
      {specify_contract_specification}
      </specification>

      <plan>
      {plan_contract_plan}
      </plan>

      If you are handed tasks, do them in order, and run each one's check before the next. If you are
      handed findings, the work is already there: fix the cause of each, or show why it is mistaken.

      Add tests that fail without your change. At the end run the project's tests and linters, and fix
      what you broke. Never make a check pass by weakening it, and leave no stub in place of a feature.
    contract:
      fields:
        Summary: The files that you changed and why, the commands that you ran with their results, and any departure from the plan
        Reason: *reason
      routes:
        implemented: {description: All of it is built., next_stage: Review Code, injections: [Summary]}
        blocked: {description: Something outside your reach keeps you from finishing., injections: [Reason], fail: true}

  - name: Review Code
    read_only: true
    max_iterations: 3
    prompt: |
      Review the changes that were made for this objective. Change no file of the project.

      <objective>
      {objective}
      </objective>

      <specification>
      {specify_contract_specification}
      </specification>
    contract:
      fields:
        Findings: Each fault, with its file and line, how to see it, and what would fix it
      routes:
        approved: {description: You found nothing that has to change., next_stage: Verify}
        changes_requested: {description: You found a fault., next_stage: Implement, injections: [Findings]}

  - name: Verify
    read_only: true
    max_iterations: 3
    reset_iterations: [Review Code]
    prompt: |
      Find out whether this objective has been met, by running things. Fix nothing yourself.

      <objective>
      {objective}
      </objective>

      <specification>
      {specify_contract_specification}
      </specification>
    contract:
      fields:
        Evidence: For each criterion, the command that you ran and what it showed
        Findings: Each failure, with the command that shows it, what happened, and what should have
        Reason: *reason
      routes:
        verified: {description: You saw every criterion hold., injections: [Evidence]}
        changes_requested: {description: You saw something fail., next_stage: Implement, injections: [Findings]}
        blocked: {description: This machine cannot run the checks that matter., injections: [Reason], fail: true}
