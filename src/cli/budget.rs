//! Defines the options that set a budget, which `cybervisor` and `cyborgy sessions` share.

use clap::Args;

use crate::model::budget::{self, Budget};

#[derive(Debug, Default, PartialEq, Args)]
pub struct BudgetArgs {
    /// Stop once the agents have cost this much in all, in US dollars
    #[arg(long, value_name = "USD", value_parser = budget::parse_max_cost)]
    max_cost: Option<f64>,
    /// Stop once the agents have used this many tokens in all, such as 500k or 2M
    #[arg(long, value_name = "N", value_parser = budget::parse_max_tokens)]
    max_tokens: Option<u64>,
}

impl BudgetArgs {
    pub fn to_budget(&self) -> Budget {
        Budget { max_cost_usd: self.max_cost, max_tokens: self.max_tokens }
    }
}
