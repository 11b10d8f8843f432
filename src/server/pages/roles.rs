//! The pages that list and create roles, and edit a role's instructions, skills and APIs.

use std::collections::BTreeSet;

use axum::extract::{Path, Query};
use maud::{Markup, html};

use super::PageResult;
use super::components::{empty_state, heading, text_area};
use super::extractors::{BrowserUser, VerifiedForm, ok_if_gone, redirect};
use super::layout::NavSection;
use super::paging::ListQuery;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::text;
use crate::ops::apis::ListApis;
use crate::ops::roles::{CountRoleUses, CreateRole, EditRole, GetRole, ListRoles, RemoveRole};
use crate::ops::skills::ListSkills;

/// The length to which a role's instructions are shortened in the list.
const MAX_SUMMARY_CHARS: usize = 240;

/// Renders the list of roles, below the form that creates one.
pub async fn list(user: BrowserUser, Query(query): Query<ListQuery>) -> PageResult<Markup> {
    let roles = user.call(ListRoles).await?;
    let searched_text = |role: &Role| format!("{} {}", role.name, role.instructions);
    let rows = |roles: &[Role]| html! { ul.rows { @for role in roles { (role_row(role)) } } };
    let content = html! {
        (heading("Roles", "Instructions and skills that an agent can be started with.", html! {}))
        div.stack {
            (create_role_form(&user))
            @if roles.is_empty() {
                (empty_state(
                    "No roles yet",
                    "Add one above, or from a terminal:",
                    &[user.cli_command("roles create reviewer --instructions \"Review only.\"")],
                ))
            } @else {
                (query.render("/roles", "roles", roles, searched_text, rows))
            }
        }
    };
    Ok(user.render_page(NavSection::Roles, "Roles", content))
}

fn create_role_form(user: &BrowserUser) -> Markup {
    html! {
        details.card {
            summary { "Add a role" }
            form.stack method="post" {
                (user.csrf_field())
                label {
                    "Name"
                    input name="name" required placeholder="reviewer" autocapitalize="none";
                }
                label { "Instructions" (text_area("instructions", 4, "")) }
                div.buttons { button { "Create role" } }
            }
        }
    }
}

fn role_row(role: &Role) -> Markup {
    html! {
        li {
            div.grow {
                a.cover href={ "/roles/" (role.name) } { (role.name) }
                p.muted { (text::truncate(&role.instructions, MAX_SUMMARY_CHARS)) }
            }
            div.end { span.muted { (text::plural(role.skills.len(), "skill")) } }
        }
    }
}

/// Renders a role's page, with the forms that edit and delete it.
pub async fn show(user: BrowserUser, Path(name): Path<String>) -> PageResult<Markup> {
    let role = user.call(GetRole { name: name.parse()? }).await?;
    let mut skills = user.call(ListSkills::default()).await?;
    skills.sort_by_key(|skill| !role.skills.contains(&skill.name));
    let apis = user.call(ListApis).await?;
    let (projects, servers, tokens) = user.call(CountRoleUses { name: role.name.clone() }).await?;
    let list = |counts: [(usize, &str); 2]| {
        let present = counts.into_iter().filter(|(count, _)| *count > 0);
        Vec::from_iter(present.map(|(count, noun)| text::plural(count, noun))).join(" and ")
    };
    let users = list([(projects as usize, "project"), (tokens as usize, "token")]);
    let parts = list([(servers as usize, "MCP server"), (role.apis.len(), "API")]);
    let mut uses =
        format!("It is used by {}.", if users.is_empty() { "nothing yet" } else { &users });
    if !parts.is_empty() {
        uses += &format!(" It has {parts}.");
    }
    let subtitle = format!(
        "Last changed by {}. {uses} Assign it on a project's page.",
        role.author.as_deref().unwrap_or_default(),
    );
    let content = html! {
        (heading(role.name.as_str(), &subtitle, html! {}))
        div.stack {
            form.card.stack method="post" {
                (user.csrf_field())
                input type="hidden" name="base_digest" value=(role.digest());
                label { "Instructions" (text_area("instructions", 10, &role.instructions)) }
                @if !skills.is_empty() {
                    fieldset {
                        legend { "Skills" }
                        input type="search" data-filter="skills" aria-label="Filter the skills"
                            placeholder="Filter the skills";
                        div #skills.pair.scrolling {
                            @for skill in &skills {
                                label.check {
                                    input type="checkbox" name="skill" value=(skill.name)
                                        checked[role.skills.contains(&skill.name)];
                                    (skill.name)
                                }
                            }
                        }
                    }
                }
                @if !apis.is_empty() {
                    fieldset.pair disabled[!user.principal.is_owner] {
                        legend { "APIs, which only an owner grants" }
                        @for api in &apis {
                            label.check {
                                input type="checkbox" name="api" value=(api.name)
                                    checked[api.roles.contains(&role.name.to_string())];
                                (api.name)
                            }
                        }
                    }
                }
                div.buttons.pinned { button name="do" value="save" { "Save" } }
            }
            (user.action_form(
                &format!("/roles/{}", role.name),
                &[("do", "delete")],
                &format!("Delete this role, for the whole team? {uses}"),
                html! { button.plain.danger { "Delete role" } },
            ))
        }
    };
    Ok(user.render_page(NavSection::Roles, role.name.as_str(), content))
}

/// Creates a role, and redirects to its page.
pub async fn create(form: VerifiedForm) -> PageResult {
    let role = Role {
        name: form.text("name").trim().parse()?,
        instructions: form.text("instructions"),
        skills: BTreeSet::new(),
        apis: BTreeSet::new(),
        author: None,
    };
    let created = form.user.call(CreateRole(role)).await?;
    redirect(&format!("/roles/{}", created.name))
}

/// Saves or deletes a role, and redirects to the list.
pub async fn submit(Path(name): Path<String>, form: VerifiedForm) -> PageResult {
    let name: Name = name.parse()?;
    match form.text("do").as_str() {
        "save" => save_role(name, &form).await?,
        "delete" => ok_if_gone(form.user.call(RemoveRole { name }).await)?,
        _ => return Err(form.unknown_action()),
    }
    redirect("/roles")
}

/// Changes the stored role to match the form.
async fn save_role(name: Name, form: &VerifiedForm) -> Result<()> {
    let user = &form.user;
    let stored = user.call(GetRole { name: name.clone() }).await?;

    let skills = form.values("skill").map(str::parse).collect::<Result<BTreeSet<_>>>()?;
    let remove_skills = &stored.skills - &skills;
    // Only an owner grants APIs. For anyone else the checkboxes are disabled, and are not sent.
    let apis = if user.principal.is_owner {
        form.values("api").map(str::parse).collect::<Result<_>>()?
    } else {
        stored.apis.clone()
    };

    let edit = EditRole {
        name,
        instructions: Some(form.text("instructions")),
        add_skills: skills,
        remove_skills,
        add_apis: &apis - &stored.apis,
        remove_apis: &stored.apis - &apis,
        base_digest: Some(form.text("base_digest")),
    };
    user.call(edit).await?;
    Ok(())
}
