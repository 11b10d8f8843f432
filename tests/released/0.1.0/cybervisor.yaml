stages:
  - name: Plan
    contract: {routes: {planned: {next_stage: Build, injections: [Steps]}}}
  - name: Build
    command: echo {objective} {plan_contract_steps} >built
