//! Adds up the tokens that conversations have used, and what they have cost.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use serde::Serialize;
use strum::{EnumString, IntoStaticStr, VariantNames};

use super::{Conversation, Filter, History};
use crate::agent::transcript::TokenCounts;
use crate::error::Result;
use crate::model::budget::format_cost;
use crate::sys::config::ModelPrices;

const UNKNOWN: &str = "unknown";
/// The number of tokens that a price is for.
const PRICED_TOKENS: f64 = 1e6;

/// What the rows of a usage report stand for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Grouping {
    Day,
    Agent,
    Model,
    Workspace,
}

/// The usage of one day, agent, model or workspace.
#[derive(Debug, Clone, Default, Serialize)]
pub struct UsageRow {
    pub name: String,
    #[serde(flatten)]
    pub tokens: TokenCounts,
    /// The cost of the tokens whose cost is known, or `None` if that of none is.
    pub cost_usd: Option<f64>,
    /// The number of tokens whose cost is not known.
    pub unpriced_tokens: u64,
}

/// One row of the table `usage`.
struct Call {
    conversation: i64,
    at: Timestamp,
    model: String,
    tokens: TokenCounts,
    cost_usd: Option<f64>,
    cost_series: Option<String>,
}

impl UsageRow {
    /// Returns the sum of `rows`.
    pub fn total(rows: &[Self]) -> Self {
        let mut total = Self { name: "total".to_owned(), ..Self::default() };
        for row in rows {
            total.add(row);
        }
        total
    }

    /// Returns the cost as it is shown, which says if any of it is unknown.
    pub fn describe_cost(&self) -> String {
        match self.cost_usd {
            Some(cost) if self.unpriced_tokens == 0 => format_cost(cost),
            Some(cost) => format!("{} + unknown", format_cost(cost)),
            None => "unknown".to_owned(),
        }
    }

    /// Adds the tokens and the cost of `other`.
    fn add(&mut self, other: &Self) {
        self.tokens += other.tokens;
        self.unpriced_tokens += other.unpriced_tokens;
        if let Some(cost) = other.cost_usd {
            *self.cost_usd.get_or_insert(0.0) += cost;
        }
    }
}

impl History {
    /// Returns the usage of the conversations that `filter` selects, since its time. Days are in
    /// order, and other rows have the most tokens first.
    pub fn usage(&self, filter: &Filter, grouping: Grouping) -> Result<Vec<UsageRow>> {
        let conversations = self.load_conversations(&Filter { since: None, ..filter.clone() })?;
        let by_number: HashMap<_, _> =
            conversations.iter().map(|found| (found.number, found)).collect();
        let mut rows: BTreeMap<String, UsageRow> = BTreeMap::new();
        let mut add = |call: &Call, usage: UsageRow| {
            let is_recent = filter.since.is_none_or(|since| call.at >= since);
            if let Some(conversation) = by_number.get(&call.conversation).filter(|_| is_recent) {
                rows.entry(group_name(grouping, call, conversation)).or_default().add(&usage);
            }
        };

        // A running total covers all that its conversation and the subagents have used until then.
        let family_of =
            |call: &Call| by_number.get(&call.conversation).map(|found| found.family_key());
        let mut covered_until = HashMap::new();
        let mut totals = RunningTotals::default();
        self.for_each_call("cost_series IS NOT NULL ORDER BY at, cost", |call| {
            covered_until.insert(family_of(&call), call.at);
            add(&call, UsageRow { cost_usd: Some(totals.increase(&call)), ..UsageRow::default() });
        })?;
        self.for_each_call("cost_series IS NULL", |call| {
            let is_covered =
                covered_until.get(&family_of(&call)).is_some_and(|until| call.at <= *until);
            let priced_cost =
                || cost_at_prices(call.tokens, self.settings.prices.get(&call.model)?);
            let cost_usd = if is_covered { Some(0.0) } else { call.cost_usd.or_else(priced_cost) };
            let unpriced_tokens = if cost_usd.is_some() { 0 } else { call.tokens.total() };
            add(
                &call,
                UsageRow { name: String::new(), tokens: call.tokens, cost_usd, unpriced_tokens },
            );
        })?;

        let mut rows: Vec<_> =
            rows.into_iter().map(|(name, row)| UsageRow { name, ..row }).collect();
        if grouping != Grouping::Day {
            rows.sort_by_key(|row| std::cmp::Reverse(row.tokens.total()));
        }
        Ok(rows)
    }

    fn for_each_call(&self, condition: &'static str, mut visit: impl FnMut(Call)) -> Result<()> {
        let mut query = self.db.prepare(&format!(
            "SELECT conversation, at, model, input, output, cache_read, cache_write, cost, cost_series
             FROM usage WHERE {condition}"
        ))?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            let count = |index| row.get(index).map(i64::cast_unsigned);
            visit(Call {
                conversation: row.get(0)?,
                at: Timestamp::from_microsecond(row.get(1)?).unwrap_or_default(),
                model: row.get(2)?,
                tokens: TokenCounts {
                    input: count(3)?,
                    output: count(4)?,
                    cache_read: count(5)?,
                    cache_write: count(6)?,
                },
                cost_usd: row.get(7)?,
                cost_series: row.get(8)?,
            });
        }
        Ok(())
    }
}

/// Turns running totals of cost, which have to come in the order of time, into increases.
#[derive(Default)]
struct RunningTotals {
    /// For each series, the totals so far, each with its conversation.
    by_series: HashMap<Option<String>, Vec<(i64, f64)>>,
}

impl RunningTotals {
    fn increase(&mut self, call: &Call) -> f64 {
        let total = call.cost_usd.unwrap_or(0.0);
        let earlier = self.by_series.entry(call.cost_series.clone()).or_default();
        let own_last = earlier.iter().rfind(|(conversation, _)| *conversation == call.conversation);
        // A fork starts from the total that its parent had reached.
        let inherited = || earlier.iter().rfind(|(_, earlier_total)| *earlier_total <= total);
        let previous_total = own_last.or_else(inherited).map_or(0.0, |(_, total)| *total);
        earlier.push((call.conversation, total));
        (total - previous_total).max(0.0)
    }
}

fn group_name(grouping: Grouping, call: &Call, conversation: &Conversation) -> String {
    let name = match grouping {
        Grouping::Day => return call.at.strftime("%F").to_string(),
        Grouping::Agent => &conversation.agent,
        Grouping::Model => &call.model,
        Grouping::Workspace => conversation.workspace.as_deref().unwrap_or_default(),
    };
    if name.is_empty() { UNKNOWN } else { name }.to_owned()
}

/// Returns what `tokens` cost, or `None` if a kind that was used has no price.
fn cost_at_prices(tokens: TokenCounts, prices: &ModelPrices) -> Option<f64> {
    let kinds = [
        (tokens.input, Some(prices.input)),
        (tokens.output, Some(prices.output)),
        (tokens.cache_read, prices.cache_read),
        (tokens.cache_write, prices.cache_write),
    ];
    let used_kinds = kinds.into_iter().filter(|(count, _)| *count > 0);
    used_kinds.map(|(count, price)| Some(count as f64 * price? / PRICED_TOKENS)).sum()
}
