//! The files that agents have sent. None is served as anything that a browser would run.

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::IntoResponse;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::PageResult;
use super::components::{empty_state, heading, relative_time};
use super::extractors::BrowserUser;
use super::layout::NavSection;
use crate::error::Error;
use crate::model::text;
use crate::ops::files::{FileContent, GetFile, SentFile};
use crate::server::memory_budget;

/// SVG is not among them, as it can hold script. It is shown as text.
const IMAGES: [(&str, &str); 5] = [
    ("png", "image/png"),
    ("jpg", "image/jpeg"),
    ("jpeg", "image/jpeg"),
    ("gif", "image/gif"),
    ("webp", "image/webp"),
];
const INERT: (axum::http::HeaderName, &str) =
    (CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox");
const TEXT_BYTES: usize = 256 << 10;
const THUMBNAIL_BYTES: u64 = 2 << 20;

/// Reads a file within the server's budget of memory.
async fn read(visitor: &BrowserUser, id: String) -> PageResult<(SentFile, Bytes)> {
    let make = || async {
        let (file, FileContent(content)) = visitor.call(GetFile { id: id.clone() }).await?;
        Ok((file, content))
    };
    memory_budget::build_large_response(make).await
}

pub async fn preview(visitor: BrowserUser, Path(id): Path<String>) -> PageResult<Markup> {
    let (file, content) = read(&visitor, id).await?;
    let name = text::escape_control(&file.name);
    let page = html! {
        (heading(&name, "", html! { a.button href={ "/files/" (file.id) "/download" } { "Download" } }))
        p.muted {
            (text::format_bytes(file.size)) ", sent " (relative_time(file.sent_at)) " in " a href={
                "/sessions/" (file.session)
            } { "this session" }
        }
        @if image_type(&file).is_some() {
            img.preview src={ "/files/" (file.id) "/image" } alt=(name);
        } @else if let Ok(text) = text::decode(&content) {
            pre.card { (text::truncate_middle(&text, TEXT_BYTES)) }
        } @else {
            (empty_state(
                "No preview",
                "Only images and text are shown here. Download it, or fetch it from a terminal:",
                &[visitor.cli_command(&format!("files get {}", file.id))],
            ))
        }
    };
    Ok(visitor.render_page(NavSection::Sessions, &name, page))
}

pub async fn image(visitor: BrowserUser, Path(id): Path<String>) -> PageResult {
    let (file, content) = read(&visitor, id).await?;
    let kind = image_type(&file).ok_or_else(|| Error::not_found("this file is no image"))?;
    Ok(([(CONTENT_TYPE, kind), INERT], content).into_response())
}

pub async fn download(visitor: BrowserUser, Path(id): Path<String>) -> PageResult {
    let (file, content) = read(&visitor, id).await?;
    let disposition = format!(
        "attachment; filename*=UTF-8''{}",
        utf8_percent_encode(&file.name, NON_ALPHANUMERIC)
    );
    Ok((
        [(CONTENT_TYPE, "application/octet-stream"), (CONTENT_DISPOSITION, &disposition), INERT],
        content,
    )
        .into_response())
}

pub fn render_tile(file: &SentFile) -> Markup {
    let name = text::escape_control(&file.name);
    html! {
        li id={ "f" (file.id) } {
            @if image_type(file).is_some() && file.size <= THUMBNAIL_BYTES {
                img src={ "/files/" (file.id) "/image" } alt="" loading="lazy";
            }
            a.clip href={ "/files/" (file.id) } { bdi { (name) } }
            span.muted {
                (text::format_bytes(file.size)) " · " a href={
                    "/files/" (file.id) "/download"
                } aria-label={ "Download " (name) } { "Download" }
            }
        }
    }
}

fn image_type(file: &SentFile) -> Option<&'static str> {
    let (_, extension) = file.name.rsplit_once('.')?;
    IMAGES.iter().find(|(known, _)| known.eq_ignore_ascii_case(extension)).map(|(_, kind)| *kind)
}
