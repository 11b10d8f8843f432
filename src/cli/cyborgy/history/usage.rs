//! Implements `cyborgy history usage`, which shows tokens and cost as a table with small bars.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;
use strum::VariantNames;

use super::{agent_parser, parse_since};
use crate::agent::Agent;
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::Result;
use crate::history::{Filter, Grouping, History, UsageRow};
use crate::model::text::format_count;

/// The width of the longest bar, in characters.
const BAR_CHARS: u64 = 12;
/// The characters that end a bar, from one eighth of a character to a whole one.
const EIGHTHS: [char; 8] = ['▏', '▎', '▍', '▌', '▋', '▊', '▉', '█'];

#[derive(Debug, Args)]
pub struct UsageArgs {
    /// What each row stands for; days are in UTC
    #[arg(
        long,
        default_value = "day",
        value_parser = PossibleValuesParser::new(Grouping::VARIANTS).try_map(|name| name.parse::<Grouping>()),
    )]
    by: Grouping,
    /// Count only this time, such as 7d, or since this date
    #[arg(long, value_name = "WHEN", value_parser = parse_since)]
    since: Option<Timestamp>,
    /// Count only this agent
    #[arg(long, value_parser = agent_parser())]
    agent: Option<&'static Agent>,
    #[command(flatten)]
    format: OutputFormat,
}

pub fn run(args: &UsageArgs, history: &History, ui: &Ui) -> Result<()> {
    let filter = Filter {
        workspace_ids: None,
        agent: args.agent.map(|agent| agent.name),
        since: args.since,
    };
    let rows = history.usage(&filter, args.by)?;
    ui.show(args.format, &rows, |rows| print_table(rows, args.by, ui))
}

fn print_table(rows: &[UsageRow], grouping: Grouping, ui: &Ui) -> Result<()> {
    let total = UsageRow::total(rows);
    // Reading from the cache is cheap, and would dwarf all else.
    let bar_tokens = |row: &UsageRow| row.tokens.total() - row.tokens.cache_read;
    let most_tokens = rows.iter().map(bar_tokens).max().unwrap_or(0);
    let mut lines: Vec<_> =
        rows.iter().map(|row| cells(row, bar(bar_tokens(row), most_tokens))).collect();
    if rows.len() > 1 {
        lines.push(cells(&total, String::new()));
    }
    let first_header = <&str>::from(grouping).to_uppercase();
    let header = [&first_header, "INPUT", "OUTPUT", "CACHE WRITE", "CACHE READ", "COST", ""];
    ui.table(header, lines, "No conversation reports any tokens.")?;
    if total.unpriced_tokens > 0 {
        ui.status(
            "Not every agent reports a cost. Prices go under `[history.prices]` in config.toml.",
        );
    }
    Ok(())
}

fn cells(row: &UsageRow, bar: String) -> [String; 7] {
    let UsageRow { name, tokens, .. } = row;
    let [input, output, cache_write, cache_read] =
        [tokens.input, tokens.output, tokens.cache_write, tokens.cache_read].map(format_count);
    [name.clone(), input, output, cache_write, cache_read, row.describe_cost(), bar]
}

fn bar(value: u64, max_value: u64) -> String {
    let steps_per_char = EIGHTHS.len() as u64;
    let steps = (value * BAR_CHARS * steps_per_char).div_ceil(max_value.max(1));
    let chars = (0..steps).step_by(EIGHTHS.len());
    chars.map(|start| EIGHTHS[((steps - start).min(steps_per_char) - 1) as usize]).collect()
}
