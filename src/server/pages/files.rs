//! The pages that preview and download the files that agents have sent.
//!
//! A file is never served with a content type that a browser would execute.

use axum::body::Bytes;
use axum::extract::Path;
use axum::http::HeaderName;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::IntoResponse;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::PageResult;
use super::components::{empty_state, heading, relative_time};
use super::extractors::BrowserUser;
use super::layout::NavSection;
use crate::error::Error;
use crate::model::file_content::FileContent;
use crate::model::text;
use crate::ops::files::{GetFile, SentFile};
use crate::server::memory_budget;

/// The file extensions that are shown as images, each with its content type. SVG can contain
/// scripts, so it is left out and shown as text.
const IMAGE_TYPES: [(&str, &str); 5] = [
    ("png", "image/png"),
    ("jpg", "image/jpeg"),
    ("jpeg", "image/jpeg"),
    ("gif", "image/gif"),
    ("webp", "image/webp"),
];
/// The header that stops a browser from running or loading anything from a file's content.
const SANDBOX_HEADER: (HeaderName, &str) = (CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox");
/// The size limit of a text preview. The middle of a longer text is left out.
const MAX_TEXT_PREVIEW_BYTES: usize = 256 << 10;
/// The size of the largest image that is shown as a thumbnail in a session's list of files.
const MAX_THUMBNAIL_BYTES: u64 = 2 << 20;

/// Reads a file's details and content, within the server's memory budget.
async fn read_file(user: &BrowserUser, id: String) -> PageResult<(SentFile, Bytes)> {
    let fetch = || async {
        let (file, FileContent(content)) = user.call(GetFile { id: id.clone() }).await?;
        Ok((file, content))
    };
    memory_budget::build_large_response(fetch).await
}

/// Renders a file's page, which has a preview if the file is an image or text.
pub async fn preview(user: BrowserUser, Path(id): Path<String>) -> PageResult<Markup> {
    let (file, content) = read_file(&user, id).await?;
    let name = text::escape_control(&file.name);
    let download_button = html! {
        a.button href={ "/files/" (file.id) "/download" } { "Download" }
    };
    let page = html! {
        (heading(&name, "", download_button))
        p.muted {
            (text::format_bytes(file.size)) ", sent " (relative_time(file.sent_at)) " in "
            a href={ "/sessions/" (file.session) } { "this session" }
        }
        @if image_content_type(&file).is_some() {
            img.preview src={ "/files/" (file.id) "/image" } alt=(name);
        } @else if let Ok(decoded) = text::decode(&content) {
            pre.card { (text::truncate_middle(&decoded, MAX_TEXT_PREVIEW_BYTES)) }
        } @else {
            (empty_state(
                "No preview",
                "Only images and text are shown here. Download it, or fetch it from a terminal:",
                &[user.cli_command(&format!("files get {}", file.id))],
            ))
        }
    };
    Ok(user.render_page(NavSection::Sessions, &name, page))
}

/// Serves a file as an image. Fails unless its extension is one of [`IMAGE_TYPES`].
pub async fn image(user: BrowserUser, Path(id): Path<String>) -> PageResult {
    let (file, content) = read_file(&user, id).await?;
    let content_type =
        image_content_type(&file).ok_or_else(|| Error::not_found("this file is not an image"))?;
    let headers = [(CONTENT_TYPE, content_type), SANDBOX_HEADER];
    Ok((headers, content).into_response())
}

/// Serves a file as an attachment, which the browser saves instead of displaying.
pub async fn download(user: BrowserUser, Path(id): Path<String>) -> PageResult {
    let (file, content) = read_file(&user, id).await?;
    let encoded_name = utf8_percent_encode(&file.name, NON_ALPHANUMERIC);
    let disposition = format!("attachment; filename*=UTF-8''{encoded_name}");
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (CONTENT_DISPOSITION, &disposition),
        SANDBOX_HEADER,
    ];
    Ok((headers, content).into_response())
}

/// Renders a file as an item in a session's list of files.
pub fn render_tile(file: &SentFile) -> Markup {
    let name = text::escape_control(&file.name);
    let has_thumbnail = image_content_type(file).is_some() && file.size <= MAX_THUMBNAIL_BYTES;
    html! {
        li id={ "f" (file.id) } {
            @if has_thumbnail {
                img src={ "/files/" (file.id) "/image" } alt="" loading="lazy";
            }
            a.clip href={ "/files/" (file.id) } { bdi { (name) } }
            span.muted {
                (text::format_bytes(file.size)) " · "
                a href={ "/files/" (file.id) "/download" } aria-label={ "Download " (name) } {
                    "Download"
                }
            }
        }
    }
}

/// Returns the file's content type if its extension is one of [`IMAGE_TYPES`].
fn image_content_type(file: &SentFile) -> Option<&'static str> {
    let (_, extension) = file.name.rsplit_once('.')?;
    IMAGE_TYPES
        .iter()
        .find(|(image_extension, _)| image_extension.eq_ignore_ascii_case(extension))
        .map(|(_, content_type)| *content_type)
}
