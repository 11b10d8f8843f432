//! The HTML that surrounds every page, and the static assets that pages load.

use std::sync::{Arc, LazyLock};

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::routing::get;
use maud::{DOCTYPE, Markup, html};

use crate::model::text;
use crate::server::App;

/// The path, content type and content of each static asset.
const ASSETS: [(&str, &str, &str); 4] = [
    ("/style.css", "text/css", include_str!("style.css")),
    ("/app.js", "text/javascript", include_str!("app.js")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/manifest.json", "application/manifest+json", include_str!("manifest.json")),
];
/// A digest of all the assets. Each asset's URL includes it, so assets can be cached indefinitely.
static ASSETS_DIGEST: LazyLock<String> =
    LazyLock::new(|| text::short_digest(ASSETS.map(|(_, _, content)| content)));

/// An entry of the navigation menu.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NavSection {
    Sessions,
    Projects,
    Pipelines,
    Workers,
    Memory,
    History,
    Skills,
    Roles,
    Cybos,
    Apis,
    Tokens,
    Users,
    Account,
}

/// The links of the navigation menu. Each has a section, a label, a URL path, and an icon, which is
/// SVG path data on a 16 by 16 grid.
const NAV_LINKS: [(NavSection, &str, &str, &str); 13] = [
    (NavSection::Sessions, "Sessions", "/", "M2 3h12v8H7l-3 3v-3H2z"),
    (NavSection::Projects, "Projects", "/projects", "M2 3h4l2 2h6v8H2z"),
    (NavSection::Pipelines, "Pipelines", "/pipelines", "M2 2h5v4H2zM9 10h5v4H9zM4.5 6v6H9"),
    (NavSection::Workers, "Workers", "/workers", "M2 3h12v8H2zM5 14h6M8 11v3"),
    (NavSection::Memory, "Memory", "/memory", "M4 2h8v12l-4-3-4 3z"),
    (NavSection::History, "History", "/history", "M8 2a6 6 0 1 0 .01 0M8 5v3.5l2.5 1.5"),
    (NavSection::Skills, "Skills", "/skills", "M9 1.5 3 9h5l-1 5.5L13 7H8z"),
    (NavSection::Roles, "Roles", "/roles", "M2 5h12v8H2zM6 5V3h4v2M2 9h12"),
    (NavSection::Cybos, "Cybos", "/cybos", "M3 5h10v8H3zM8 5V2M6 8v2M10 8v2"),
    (NavSection::Apis, "APIs", "/apis", "M5 4 1.5 8 5 12M11 4l3.5 4-3.5 4M9 3 7 13"),
    (NavSection::Tokens, "Tokens", "/tokens", "M7 9a3 3 0 1 0 0 .01M6.5 7 13 2l1 3M10 4.5l1 2"),
    (NavSection::Users, "Users", "/users", "M8 2a3 3 0 1 0 .01 0M2.5 14a5.5 4 0 0 1 11 0"),
    (NavSection::Account, "Account", "/account", "M3 12l1-2V6a4 4 0 0 1 8 0v4l1 2zM7 14h2"),
];

/// Returns the routes that serve the static assets.
pub fn asset_routes() -> Router<Arc<App>> {
    let mut router = Router::new();
    for (path, content_type, content) in ASSETS {
        // The maximum age is one year.
        let headers =
            [(CONTENT_TYPE, content_type), (CACHE_CONTROL, "max-age=31536000, immutable")];
        router = router.route(path, get((headers, content)));
    }
    router
}

/// Renders a page that is a single card with no navigation menu, such as the sign-in page.
pub fn standalone_page(title: &str, content: Markup) -> Markup {
    let body = html! {
        main.lone {
            (logo_link())
            h1 { (title) }
            (content)
        }
    };
    html_document(title, body)
}

/// Renders the navigation menu. Only an owner sees the link to the list of users.
pub fn nav_menu(current_section: NavSection, is_owner: bool, has_history: bool) -> Markup {
    let links = NAV_LINKS.iter().filter(|(section, ..)| {
        (*section != NavSection::Users || is_owner)
            && (*section != NavSection::History || has_history)
    });
    html! {
        nav aria-label="Sections" {
            @for (section, label, path, icon) in links {
                a href=(path) aria-current=[(*section == current_section).then_some("page")] {
                    svg viewBox="0 0 16 16" aria-hidden="true" { path d=(icon) {} }
                    (label)
                }
            }
        }
    }
}

pub fn logo_link() -> Markup {
    html! {
        a.brand href="/" {
            img src={ "/icon.svg?" (*ASSETS_DIGEST) } alt="" width="22" height="22";
            "Cyborgy"
        }
    }
}

pub fn html_document(title: &str, body: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Cyborgy" }
                link rel="icon" href={ "/icon.svg?" (*ASSETS_DIGEST) };
                link rel="manifest" href={ "/manifest.json?" (*ASSETS_DIGEST) };
                link rel="stylesheet" href={ "/style.css?" (*ASSETS_DIGEST) };
                script type="module" src={ "/app.js?" (*ASSETS_DIGEST) } {}
            }
            body { (body) }
        }
    }
}
