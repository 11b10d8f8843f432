//! The menus that narrow the history's pages to an agent, a project and a time.

use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};
use serde::Deserialize;

use super::components::{project_label, select_option};
use super::extractors::BrowserUser;
use crate::agent;
use crate::error::Result;
use crate::history::Filter;
use crate::ops::workspace::ListProjects;

/// The value and the label of each choice of a time, in days.
const DAY_CHOICES: [(&str, &str); 4] =
    [("", "Any time"), ("1", "Last day"), ("7", "Last 7 days"), ("30", "Last 30 days")];

/// A part of a page's query string. An empty field selects everything.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct FilterQuery {
    pub agent: String,
    pub workspace: String,
    pub days: String,
}

impl FilterQuery {
    pub fn to_filter(&self) -> Filter {
        let days = self.days.parse::<u16>().ok();
        let age = days.map(|days| Duration::from_hours(24 * u64::from(days)));
        Filter {
            workspace_ids: Some(vec![self.workspace.clone()])
                .filter(|_| !self.workspace.is_empty()),
            agent: agent::find_by_name(&self.agent).map(|agent| agent.name),
            since: age.and_then(|age| Timestamp::now().checked_sub(age).ok()),
        }
    }

    /// Returns `own_param` with the parameters that keep this filter on another page of the list.
    pub fn params<'a>(&'a self, own_param: (&'a str, &'a str)) -> [(&'a str, &'a str); 4] {
        [own_param, ("agent", &self.agent), ("workspace", &self.workspace), ("days", &self.days)]
    }

    pub async fn menus(&self, user: &BrowserUser) -> Result<Markup> {
        let mut workspaces = user.call(ListProjects).await?;
        if !self.workspace.is_empty() && !workspaces.contains(&self.workspace) {
            workspaces.push(self.workspace.clone());
        }
        let agents = agent::ALL_AGENTS.into_iter().filter(|agent| agent.transcripts.is_some());
        Ok(html! {
            select name="agent" aria-label="Agent" data-submit {
                (select_option("", "Any agent", &self.agent))
                @for agent in agents { (select_option(agent.name, agent.display_name, &self.agent)) }
            }
            select name="workspace" aria-label="Project" data-submit {
                (select_option("", "Any project", &self.workspace))
                @for id in &workspaces { (select_option(id, project_label(id), &self.workspace)) }
            }
            select name="days" aria-label="Time" data-submit {
                @for (value, label) in DAY_CHOICES { (select_option(value, label, &self.days)) }
            }
        })
    }
}
