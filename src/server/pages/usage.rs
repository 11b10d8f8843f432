//! The page that shows the tokens that this machine's conversations have used, and their cost.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;
use strum::VariantNames;

use super::PageResult;
use super::components::{empty_state, heading, select_option};
use super::extractors::BrowserUser;
use super::history::own_machine;
use super::history_filter::FilterQuery;
use super::layout::NavSection;
use super::paging::Page;
use crate::history::{Grouping, History, UsageRow};
use crate::model::text::format_count;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct UsageQuery {
    /// What each row stands for.
    by: String,
    page: u32,
}

pub async fn show(
    user: BrowserUser,
    Query(query): Query<UsageQuery>,
    Query(filter_query): Query<FilterQuery>,
) -> PageResult<Markup> {
    let grouping = query.by.parse().unwrap_or(Grouping::Day);
    let filter = filter_query.to_filter();
    let read_usage = move |history: &History| history.usage(&filter, grouping);
    let mut rows = History::run_blocking(own_machine(&user)?, read_usage).await?;
    if grouping == Grouping::Day {
        rows.reverse();
    }
    let total = UsageRow::total(&rows);
    let page = Page::from_whole_list(rows, query.page);
    let content = html! {
        (heading("Tokens and cost", "For the conversations on this machine. Days are in UTC.", html! {}))
        div.stack {
            form.filters {
                select name="by" aria-label="Rows" data-submit {
                    @for name in Grouping::VARIANTS {
                        (select_option(name, &format!("By {name}"), grouping.into()))
                    }
                }
                (filter_query.menus(&user).await?)
                button.quiet { "Show" }
            }
            @if page.items.is_empty() {
                (empty_state("Nothing yet", "No conversation reports any tokens.", &[]))
            } @else {
                ul.rows { (render_row(&total)) @for row in &page.items { (render_row(row)) } }
                (page.links("/usage", &filter_query.params(("by", &query.by))))
            }
        }
    };
    Ok(user.render_page(NavSection::History, "Tokens and cost", content))
}

fn render_row(row: &UsageRow) -> Markup {
    let tokens = row.tokens;
    html! {
        li {
            div.grow {
                bdi { (row.name) }
                p.muted {
                    (format_count(tokens.input)) " in · " (format_count(tokens.output)) " out · "
                    (format_count(tokens.cache_write)) " written to the cache · "
                    (format_count(tokens.cache_read)) " read from it"
                }
            }
            div.end { @if row.cost_usd.is_none() { "cost " } (row.describe_cost()) }
        }
    }
}
