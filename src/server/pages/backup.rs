//! Downloads a dump of a user's data, and imports an uploaded one.

use std::io::{self, BufWriter, Cursor, Read, Seek, Write};
use std::path::Path;

use axum::body::Body;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::IntoResponse;
use futures_util::stream;
use maud::{Markup, html};
use tempfile::SpooledTempFile;

use super::PageResult;
use super::components::{checkbox, result_card};
use super::extractors::{BrowserUser, NO_WORKSPACE, VerifiedForm};
use crate::client::SharedClient;
use crate::client::dump::{self, DumpReader};
use crate::error::{IoContext, Result};
use crate::ops::dump::ImportReport;
use crate::sys;

/// The size from which a dump waits on disk to be downloaded.
const MAX_IN_MEMORY_BYTES: usize = 4 << 20;
const DOWNLOAD_CHUNK_BYTES: u64 = 64 << 10;
const PUBLISH_LABEL: &str = "Add private notes even to projects that I share";

pub fn card(user: &BrowserUser) -> Markup {
    html! {
        section.card.stack {
            h2.title { "Backup" }
            p { "A dump has your own notes, sessions and settings, and the team's skills, roles and cybos." }
            div.buttons { a.button.quiet href="/export" { "Download a dump" } }
            form.stack method="post" action="/import" enctype="multipart/form-data" {
                (user.csrf_field())
                label { "Add what is missing from a dump" input type="file" name="file" required; }
                (checkbox("publish", PUBLISH_LABEL))
                div.buttons { button.quiet { "Import" } }
            }
        }
    }
}

/// Serves a dump as an attachment. It is written whole first, so that a failure is shown as an error.
pub async fn download(user: BrowserUser) -> PageResult {
    let mut file = sys::run_detached(write_to_temp_file(user.client_in(NO_WORKSPACE))).await?;
    let chunks = std::iter::from_fn(move || read_chunk(&mut file).transpose());
    let date = jiff::Timestamp::now().strftime("%F");
    let disposition = format!("attachment; filename=\"cyborgy-{date}.jsonl\"");
    let headers = [(CONTENT_TYPE, "application/jsonl"), (CONTENT_DISPOSITION, &disposition)];
    Ok((headers, Body::from_stream(stream::iter(chunks))).into_response())
}

/// Imports the form's dump, and returns a card that says what was added and what was left out.
pub async fn import(form: &mut VerifiedForm) -> Result<Markup> {
    let (name, content) = form.take_file()?;
    let mut reader = DumpReader::new(Cursor::new(content), name.into());
    let publish = form.is_ticked("publish");
    let client = form.user.client_in(NO_WORKSPACE);
    let report = sys::run_detached(async move {
        let mut report = ImportReport::default();
        match dump::import_records(&mut reader, publish, &client.as_client(), &mut report).await {
            Ok(()) => Ok(report),
            Err(error) if report.added.is_empty() => Err(error),
            Err(error) => {
                let added = dump::format_counts(&report.added);
                Err(error.hint(format!("{added} before that line were added")))
            }
        }
    });
    let report = report.await?;
    let mut lines = vec![dump::describe_additions(&report)];
    let how_to_publish = format!("import it again with “{PUBLISH_LABEL}”");
    let omissions = dump::describe_omissions(&report, &how_to_publish);
    lines.extend(omissions.iter().map(|omission| format!("Note: {omission}.")));
    Ok(result_card("Imported", &lines))
}

async fn write_to_temp_file(client: SharedClient) -> Result<SpooledTempFile> {
    let name = Path::new("a temporary file");
    let mut file = SpooledTempFile::new(MAX_IN_MEMORY_BYTES);
    let mut writer = BufWriter::new(&mut file);
    let write_line = |line: &str| writeln!(writer, "{line}").io_context("write", name);
    let summary = dump::write_dump(&client.as_client(), write_line).await?;
    if let Some(error) = summary.damaged.into_iter().next() {
        return Err(error.hint("`cyborgy export` saves all that can still be read"));
    }
    writer.into_inner().map_err(io::Error::from).io_context("write", name)?;
    file.rewind().io_context("read", name)?;
    Ok(file)
}

/// Returns the next piece of `file`, or `None` at its end.
fn read_chunk(file: &mut SpooledTempFile) -> io::Result<Option<Vec<u8>>> {
    let mut chunk = Vec::new();
    file.take(DOWNLOAD_CHUNK_BYTES).read_to_end(&mut chunk)?;
    Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
}
