//! Roles: their instructions and their skills.

use std::collections::BTreeSet;

use axum::extract::Path;
use maud::{Markup, html};

use super::PageResult;
use super::components::{empty_state, heading, text_area};
use super::extractors::{BrowserUser, VerifiedForm, redirect};
use super::layout::NavSection;
use crate::error::Result;
use crate::model::name::Name;
use crate::model::role::Role;
use crate::model::text;
use crate::ops::apis::ListApis;
use crate::ops::roles::{CreateRole, EditRole, GetRole, ListRoles, RemoveRole};
use crate::ops::skills::ListSkills;

pub async fn list(visitor: BrowserUser) -> PageResult<Markup> {
    let roles = visitor.call(ListRoles).await?;
    let content = html! {
        (heading("Roles", "Instructions and skills that an agent can be started with.", html! {}))
        div.stack {
            details.card {
                summary { "Add a role" }
                form.stack method="post" {
                    (visitor.csrf_field())
                    label {
                        "Name" input name="name" required placeholder="reviewer" autocapitalize="none";
                    }
                    label { "Instructions" (text_area("instructions", 4, "")) }
                    div.buttons { button { "Create role" } }
                }
            }
            @if roles.is_empty() {
                (empty_state(
                    "No roles yet",
                    "Add one above, or from a terminal:",
                    &[visitor.cli_command("roles create reviewer --instructions \"Review only.\"")],
                ))
            } @else {
                ul.rows { @for role in &roles { li {
                    div.grow {
                        a.cover href={ "/roles/" (role.name) } { (role.name) }
                        p.muted { (text::truncate(&role.instructions, 240)) }
                    }
                    div.end { span.muted { (text::plural(role.skills.len(), "skill")) } }
                } } }
            }
        }
    };
    Ok(visitor.render_page(NavSection::Roles, "Roles", content))
}

pub async fn show(visitor: BrowserUser, Path(name): Path<String>) -> PageResult<Markup> {
    let (role, skills) = (
        visitor.call(GetRole { name: name.parse()? }).await?,
        visitor.call(ListSkills::default()).await?,
    );
    let apis = visitor.call(ListApis).await?;
    let lead = format!(
        "Last changed by {}. To give it to a project: `{}`",
        role.author.as_deref().unwrap_or_default(),
        visitor.cli_command(&format!("roles assign {}", role.name))
    );
    let content = html! {
        (heading(role.name.as_str(), &lead, html! {}))
        div.stack {
            form.card.stack method="post" {
                (visitor.csrf_field())
                input type="hidden" name="basis" value=(role.digest());
                label { "Instructions" (text_area("instructions", 10, &role.instructions)) }
                @if !skills.is_empty() {
                    fieldset.pair { legend { "Skills" } @for skill in &skills {
                        label.check {
                            input type="checkbox" name="skill" value=(skill.name) checked[
                                role.skills.contains(&skill.name)
                            ];
                            (skill.name)
                        }
                    } }
                }
                @if !apis.is_empty() {
                    fieldset.pair disabled[
                        !visitor.principal.is_owner
                    ] { legend { "APIs, which only an owner grants" } @for api in &apis {
                        label.check {
                            input type="checkbox" name="api" value=(api.name) checked[
                                api.roles.contains(&role.name.to_string())
                            ];
                            (api.name)
                        }
                    } }
                }
                div.buttons { button name="do" value="save" { "Save" } }
            }
            (visitor.action_form(
                &format!("/roles/{}", role.name),
                &[("do", "delete")],
                "Delete this role, for the whole team?",
                html! { button.plain.danger { "Delete role" } },
            ))
        }
    };
    Ok(visitor.render_page(NavSection::Roles, role.name.as_str(), content))
}

pub async fn create(form: VerifiedForm) -> PageResult {
    let role = Role {
        name: form.text("name").trim().parse()?,
        instructions: form.text("instructions"),
        skills: BTreeSet::new(),
        apis: BTreeSet::new(),
        author: None,
    };
    redirect(&format!("/roles/{}", form.user.call(CreateRole(role)).await?.name))
}

pub async fn submit(Path(name): Path<String>, form: VerifiedForm) -> PageResult {
    let (visitor, name): (_, Name) = (&form.user, name.parse()?);
    match &*form.text("do") {
        "save" => {
            let stored = visitor.call(GetRole { name: name.clone() }).await?;

            let add_skills =
                form.values("skill").map(str::parse).collect::<Result<BTreeSet<_>>>()?;
            let (remove_skills, instructions) =
                (&stored.skills - &add_skills, Some(form.text("instructions")));
            let apis = if visitor.principal.is_owner {
                form.values("api").map(str::parse).collect::<Result<_>>()?
            } else {
                stored.apis.clone()
            };
            let (add_apis, remove_apis) = (&apis - &stored.apis, &stored.apis - &apis);
            visitor
                .call(EditRole {
                    name,
                    instructions,
                    add_skills,
                    remove_skills,
                    add_apis,
                    remove_apis,
                    base_digest: Some(form.text("basis")),
                })
                .await?;
        }
        "delete" => _ = visitor.call(RemoveRole { name }).await?,
        _ => return Err(form.unknown_action()),
    }
    redirect("/roles")
}
