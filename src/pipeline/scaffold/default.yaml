# The stages of a project that names none. Each has a contract, so none needs the verifier.
stages:
  - name: Spec
    read_only: true
    prompt: |
      Write the specification for this objective. Change no file of the project in this stage.

      <objective>
      {objective}
      </objective>

      First read the project's instructions for agents, the code that the objective touches, and its
      tests. Then write what someone who has seen none of this would need in order to build it:
      - the behaviour that is wanted, with its edge cases and errors, and what is out of scope;
      - numbered acceptance criteria, each of which can be checked by running something;
      - the files to change, and the existing code to build on;
      - each assumption that you made where the objective was silent;
      - last, under the heading `## Checks`, a code block with the commands that test the project,
        one on each line. Each has to exit with 0 only if the work is right.

      Match its length to the task, and add no feature that the objective does not ask for. If a
      review's findings follow, revise your earlier version so that it answers each of them:

      <earlier_version>
      {spec_contract_specification}
      </earlier_version>
    contract:
      fields:
        Specification: The whole specification. Later stages see this and nothing else of your work
        Reason: What is in the way, what you tried, and what a person has to do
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

      Check what it says about the project against the code itself. Would building exactly this meet
      the whole objective and nothing more? Can each criterion be checked, and would the commands
      under `Checks` fail on wrong work? Does it miss an edge case, an existing caller, or stored
      data that has to keep working?

      Ask for changes only where they would change what gets built. Wording is no reason.
    contract:
      fields:
        Findings: Each fault, the evidence for it, and what the specification should say instead
      routes:
        approved: {description: It can be built as it is., next_stage: Implement}
        changes_requested: {description: Building it would give a wrong result., next_stage: Spec, injections: [Findings]}

  - name: Implement
    implements: true
    prompt: |
      Implement this objective. Follow the specification if there is one; where the two disagree,
      the objective wins.

      <objective>
      {objective}
      </objective>

      <specification>
      {spec_contract_specification}
      </specification>

      Read the code around each change first, and write yours the way the project does. Add tests
      that fail without your change. Run the project's tests and linters, and fix what you broke.
      Never make a check pass by weakening it, and leave no stub in place of a feature. Leave alone
      what the objective does not need, above all uncommitted work that is not yours. Do not commit.

      If findings follow, the work is already there: fix the cause of each, or show why it is mistaken.
    contract:
      fields:
        Summary: The files that you changed and why, the commands that you ran with their results, and any departure from the specification
        Reason: What is in the way, what you tried, and what a person has to do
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
      {spec_contract_specification}
      </specification>

      Find the changes yourself, with `git status` and `git diff`, and read new files whole. The
      author's summary is a claim to check. Look for wrong results, unhandled errors, security holes,
      broken callers, missing parts of the objective, changes that it did not need, and tests that
      would pass without the change.

      Confirm each suspicion in the code or by running it. Ask for changes only for a fault that a
      maintainer would not merge; taste is no reason.
    contract:
      fields:
        Findings: Each fault, with its file and line, how to see it, and what would fix it
      routes:
        approved: {description: You found no such fault., next_stage: Verify}
        changes_requested: {description: You found at least one., next_stage: Implement, injections: [Findings]}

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
      {spec_contract_specification}
      </specification>

      Run the project's build, tests and linters. Then use the change as its user would, and go
      through the acceptance criteria one by one, with bad input too. Reading the code proves
      nothing here, and a check that you could not run has not passed. A failure that was there
      before the change is not its fault, but say how you know. Remove what your trials left behind.
    contract:
      fields:
        Evidence: For each criterion, the command that you ran and what it showed
        Findings: Each failure, with the command that shows it, what happened, and what should have
        Reason: What you could not run, why, and what a person has to do
      routes:
        verified: {description: You saw every criterion hold., injections: [Evidence]}
        changes_requested: {description: You saw something fail., next_stage: Implement, injections: [Findings]}
        blocked: {description: This machine cannot run the checks that matter., injections: [Reason], fail: true}
