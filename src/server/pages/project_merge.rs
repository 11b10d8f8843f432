//! The page that moves what a project has under an earlier workspace id into its current one.

use axum::extract::Query;
use maud::{Markup, html};
use serde::Deserialize;

use super::PageResult;
use super::components::{empty_state, heading, project_label, project_url, url_with_query};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::layout::NavSection;
use super::paging::ListQuery;
use crate::model::text;
use crate::model::workspace::WorkspaceSummary;
use crate::ops::workspace::{MergeWorkspace, SummarizeWorkspaces};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MergeQuery {
    /// The id of the workspace to merge another into.
    id: String,
}

pub fn url(id: &str) -> String {
    url_with_query("/project/merge", &[("id", id)])
}

pub async fn show(
    user: BrowserUser,
    Query(MergeQuery { id }): Query<MergeQuery>,
    Query(list): Query<ListQuery>,
) -> PageResult<Markup> {
    let mut others = user.call(SummarizeWorkspaces).await?;
    let own = others.iter().find(|summary| summary.id == id).cloned();
    others.retain(|summary| summary.id != id);
    let rows = |others: &[WorkspaceSummary]| {
        html! { ul.rows { @for other in others { (row(&user, &id, own.as_ref(), other)) } } }
    };
    let title = format!("Merge into {}", project_label(&id));
    let content = html! {
        (heading(
            &title,
            "A project that was moved or renamed may have its notes, skills and role under its old name.",
            html! {},
        ))
        div.stack {
            @if others.is_empty() {
                (empty_state("Nothing to merge", "You have nothing in any other project.", &[]))
            } @else {
                @let id_param = [("id", id.as_str())];
                (list.render_with("/project/merge", &id_param, "projects", others, |other| other.id.clone(), rows))
            }
        }
    };
    Ok(user.render_page(NavSection::Projects, &title, content))
}

/// Merges the workspace that the form names, and redirects to the project's page.
pub async fn submit(Query(MergeQuery { id }): Query<MergeQuery>, form: VerifiedForm) -> PageResult {
    let merge = MergeWorkspace { old: form.text("old"), publish: form.is_ticked("publish") };
    ok_if_gone(form.user.call_in_workspace(&id, merge).await)?;
    redirect(&project_url(&id))
}

fn row(
    user: &BrowserUser,
    id: &str,
    own: Option<&WorkspaceSummary>,
    other: &WorkspaceSummary,
) -> Markup {
    let mut question =
        format!("Move all of {} into this project, for good?", project_label(&other.id));
    let mut fields = vec![("old", other.id.as_str())];
    if let Some(role) = own.and_then(|own| own.role.as_ref())
        && other.role.is_some()
    {
        question += &format!(" This project keeps its own role, {role}.");
    }
    if own.is_some_and(|own| own.is_shared) && !other.is_shared && other.notes > 0 {
        let notes = text::plural(other.notes, "private note");
        question += &format!(" Your team can then read its {notes}.");
        fields.push(("publish", "on"));
    }
    let button =
        html! { button.quiet aria-label={ "Merge " (project_label(&other.id)) } { "Merge" } };
    html! {
        li {
            div.grow {
                bdi { (project_label(&other.id)) }
                p.muted { (other.describe_contents()) }
            }
            div.end { (user.action_form(&url(id), &fields, &question, button)) }
        }
    }
}
