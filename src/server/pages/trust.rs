//! The page on which a user reads what a project's file would run on a worker, and agrees to it.

use axum::extract::Query;
use maud::{Markup, html};

use super::PageResult;
use super::components::{Tone, badge, empty_state, heading, hidden_field};
use super::extractors::{BrowserUser, VerifiedForm};
use super::folder_task::{Place, live_workers, no_worker_notice};
use super::layout::NavSection;
use crate::error::Result;
use crate::model::folder_task::{FolderTask, TrustSummary};
use crate::model::text;
use crate::ops::sessions::MaintenanceReport;

pub async fn show(user: BrowserUser, Query(place): Query<Place>) -> PageResult<Markup> {
    trust_page(&user, &place, html! {}).await
}

/// Trusts the items that the form names, if any, or withdraws all trust. Shows what is then trusted.
pub async fn submit(form: VerifiedForm) -> PageResult<Markup> {
    let task = if form.text("do") == "revoke" {
        FolderTask::RevokeTrust
    } else {
        FolderTask::Trust { digests: form.values("digest").map(str::to_owned).collect() }
    };
    let place = Place::from_form(&form);
    let report = place.run(&form, task).await?;
    trust_page(&form.user, &place, render_report(&form.user, &place, &report)?).await
}

async fn trust_page(user: &BrowserUser, place: &Place, report: Markup) -> PageResult<Markup> {
    let workers = live_workers(user).await?;
    let content = html! {
        (heading(
            "Trust",
            "Agents get the servers and skills of a `cyborgy.toml`, and the servers of a teammate's \
             role, only where you have agreed to them.",
            html! {},
        ))
        div.stack {
            (report)
            @if workers.is_empty() {
                div #fresh { (no_worker_notice(user)) }
            } @else {
                form.card.stack method="post" action="/trust" {
                    (user.idempotent_form_fields()?)
                    div.pair { (place.fields(&workers)) }
                    div.buttons { button.quiet { "Show what needs trust" } }
                }
            }
        }
    };
    Ok(user.render_page(NavSection::Projects, "Trust", content))
}

fn render_report(user: &BrowserUser, place: &Place, report: &MaintenanceReport) -> Result<Markup> {
    let items = &report.trust_items;
    if items.is_empty() {
        let text = format!("`{}` runs and fetches nothing.", report.folder);
        return Ok(empty_state("Nothing needs trust", &text, &[]));
    }
    let untrusted: Vec<_> = items.iter().filter(|item| !item.is_trusted).collect();
    Ok(html! {
        form.card.stack method="post" action="/trust" {
            (user.idempotent_form_fields()?)
            (hidden_field("worker", &place.worker))
            (hidden_field("folder", &place.folder))
            h2.title { "In " bdi { (report.folder) } }
            @for item in items { (render_item(item)) }
            @for item in &untrusted { (hidden_field("digest", &item.digest)) }
            @for notice in &report.notices { p.remark.bad { (notice) } }
            @if !untrusted.is_empty() {
                p { "A server runs as you, with your variables. A skill may have hooks, which run commands too." }
            }
            div.buttons {
                @if !untrusted.is_empty() { button { "Trust these" } }
                @if untrusted.len() < items.len() {
                    button.quiet name="do" value="revoke" { "Withdraw all trust" }
                }
            }
        }
    })
}

fn render_item(item: &TrustSummary) -> Markup {
    let (tone, state) =
        if item.is_trusted { (Tone::Good, "trusted") } else { (Tone::Warning, "new or changed") };
    html! {
        div.line { bdi.grow { (text::escape_control(&item.title)) } (badge(tone, state)) }
        pre.text { (text::escape_control(&item.detail)) }
    }
}
