//! Writes and reads a dump of the store, and describes the result of an import.
//!
//! A dump is in JSON Lines format. It has a header, one line for each record, and a footer with the
//! number of records. The footer makes it possible to detect a truncated dump.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::BackendClient;
use crate::error::{Error, IoContext, Result};
use crate::model::{limits, text};
use crate::ops::dump::{DumpRecord, ExportDump, ExportPage, ImportDump, ImportReport};
use crate::ops::skills::read_files;

/// The version of the dump format that is written. It is also the newest that can be read.
const FORMAT_VERSION: u32 = 2;

/// The approximate amount of a dump that one transaction imports. It is small so that other writers
/// do not have to wait for long.
const IMPORT_BATCH_BYTES: usize = 64 * 1024;

/// The UTF-8 byte order mark, which is ignored at the start of a line.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The hint for a dump that turns out to be incomplete or damaged during an import.
const REIMPORT_HINT: &str = "importing a whole copy later adds just what is missing";

/// The first line of a dump.
#[derive(Serialize, Deserialize)]
struct DumpHeader {
    /// The version of the dump format.
    cyborgy_dump: u32,
    /// The user who exported the dump.
    user: String,
}

/// The last line of a dump.
#[derive(Serialize, Deserialize)]
struct DumpFooter {
    /// The number of records between the header and the footer.
    records: usize,
}

/// A summary of what went into a dump and what had to be left out.
#[derive(Default)]
pub struct ExportSummary {
    pub record_count: usize,
    /// One error for each row that could not be read.
    pub damaged: Vec<Error>,
}

/// Reads the store page by page, and passes each line of the dump to `write_line`.
pub async fn write_dump(
    client: &BackendClient<'_>,
    mut write_line: impl FnMut(&str) -> Result<()>,
) -> Result<ExportSummary> {
    let mut page = fetch_page(client, ExportDump::default()).await?;
    let header = DumpHeader { cyborgy_dump: FORMAT_VERSION, user: page.user.clone() };
    write_line(&serde_json::to_string(&header)?)?;

    let mut summary = ExportSummary::default();
    loop {
        for record in &page.records {
            write_line(&serde_json::to_string(record)?)?;
        }
        summary.record_count += page.records.len();
        summary.damaged.append(&mut page.damaged);
        let Some(cursor) = page.next else { break };
        page = fetch_page(client, ExportDump { cursor, is_personal: false }).await?;
    }

    let footer = DumpFooter { records: summary.record_count };
    write_line(&serde_json::to_string(&footer)?)?;
    Ok(summary)
}

/// Fetches one page of the dump. If the page holds a skill, also fetches the files of that skill.
pub async fn fetch_page(client: &BackendClient<'_>, request: ExportDump) -> Result<ExportPage> {
    let mut page = client.call(request).await?;
    if let Some((name, version, files)) = page.skill_mut() {
        *files = read_files(name, version, |op| client.call(op)).await?;
    }
    Ok(page)
}

/// Imports the records of a dump in batches, and adds the results to `report`.
///
/// If the dump is truncated or has a line that cannot be parsed, the records before that point are
/// still imported, and then the error is returned.
pub async fn import_records(
    reader: &mut DumpReader,
    publish: bool,
    client: &BackendClient<'_>,
    report: &mut ImportReport,
) -> Result<()> {
    let user = reader.read_header()?.user;
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    let mut record_count = 0;
    let dump_error = loop {
        let Some(line) = reader.next_line()? else {
            break Some(reader.error_at_line("the dump is cut short").hint(REIMPORT_HINT));
        };
        match serde_json::from_slice::<DumpRecord>(&line) {
            Ok(record) => batch.push(record),
            Err(parse_error) => {
                break reader.diagnose_non_record_line(&line, &parse_error, record_count)?;
            }
        }
        batch_bytes += line.len();
        record_count += 1;

        if batch_bytes >= IMPORT_BATCH_BYTES {
            let records = std::mem::take(&mut batch);
            let request = ImportDump { user: user.clone(), publish, records };
            report.merge(import_batch(request, reader, client).await?);
            batch_bytes = 0;
        }
    };

    let request = ImportDump { user, publish, records: batch };
    report.merge(import_batch(request, reader, client).await?);
    match dump_error {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// Sends one batch to the store. If that fails, the error says how far the dump has been read.
async fn import_batch(
    request: ImportDump,
    reader: &mut DumpReader,
    client: &BackendClient<'_>,
) -> Result<ImportReport> {
    client.call(request).await.map_err(|error| {
        let name = reader.name.display();
        error.with_context(format!("{name}, at or before line {}", reader.line_number))
    })
}

/// A reader for the lines of a dump, which tracks its position for error messages.
pub struct DumpReader {
    input: BufReader<Box<dyn Read + Send>>,
    /// The name of the input in error messages.
    name: PathBuf,
    /// The number of lines that have been read, including blank ones.
    line_number: usize,
}

impl DumpReader {
    pub fn new(input: impl Read + Send + 'static, name: PathBuf) -> Self {
        Self { input: BufReader::new(Box::new(input)), name, line_number: 0 }
    }

    /// Reads the header. Fails if there is none, or if the format of the dump is too new.
    fn read_header(&mut self) -> Result<DumpHeader> {
        let line = self.next_line()?;
        let header = line.and_then(|line| serde_json::from_slice::<DumpHeader>(&line).ok());
        let Some(header) = header else {
            let hint =
                "make one with `cyborgy export`; for a file of notes, use `cyborgy memory import`";
            return Err(self.error_at_line("this is not a Cyborgy dump in UTF-8").hint(hint));
        };
        if header.cyborgy_dump > FORMAT_VERSION {
            let message = format!(
                "the dump has format {}, and this version knows only {FORMAT_VERSION}",
                header.cyborgy_dump
            );
            return Err(self.error_at_line(&message).hint("upgrade Cyborgy"));
        }
        Ok(header)
    }

    /// Examines a line that failed to parse as a record with `parse_error`.
    ///
    /// Returns `None` if the line is a footer that matches `record_count` and ends the dump.
    /// Otherwise returns an error that says what is wrong with the dump. Fails only if the input
    /// after the line cannot be read.
    fn diagnose_non_record_line(
        &mut self,
        line: &[u8],
        parse_error: &serde_json::Error,
        record_count: usize,
    ) -> Result<Option<Error>> {
        let Ok(footer) = serde_json::from_slice::<DumpFooter>(line) else {
            let column = parse_error.column();
            let message = format!("the record is damaged or cut short, at column {column}");
            return Ok(Some(self.error_at_line(&message).hint(REIMPORT_HINT)));
        };
        if footer.records == record_count && self.next_line()?.is_none() {
            return Ok(None);
        }
        Ok(Some(self.error_at_line("the dump has lost or gained lines").hint(REIMPORT_HINT)))
    }

    /// Returns the next line that is not blank, or `None` at the end of the input.
    fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        // Reading one byte past the limit is enough to detect a line that is too long.
        let max_read_bytes = limits::REQUEST_BYTES.max as u64 + 1;
        loop {
            let mut line = Vec::new();
            let mut limited_input = (&mut self.input).take(max_read_bytes);
            let bytes_read =
                limited_input.read_until(b'\n', &mut line).io_context("read", &self.name)?;
            if bytes_read == 0 {
                return Ok(None);
            }
            self.line_number += 1;
            if let Err(error) = limits::REQUEST_BYTES.check(line.len()) {
                return Err(self.error_at_line(&error.message));
            }
            if line.starts_with(BYTE_ORDER_MARK) {
                line.drain(..BYTE_ORDER_MARK.len());
            }
            if !line.trim_ascii().is_empty() {
                return Ok(Some(line));
            }
        }
    }

    /// Builds an error that starts with the name of the input and the current line number.
    fn error_at_line(&self, message: &str) -> Error {
        // An empty input has no lines, so its errors are reported at line 1.
        let line_number = self.line_number.max(1);
        Error::invalid(message).with_context(format!("{}:{line_number}", self.name.display()))
    }
}

/// Says what an import has added.
pub fn describe_additions(report: &ImportReport) -> String {
    let ImportReport { added, present, .. } = report;
    let added_counts = if added.is_empty() { "nothing".to_owned() } else { format_counts(added) };
    if present.is_empty() {
        return format!("Added {added_counts}.");
    }
    format!("Added {added_counts}. Already there: {}.", format_counts(present))
}

/// Returns a warning for everything that an import has left out. `how_to_publish` completes "to let
/// the team read them, …".
pub fn describe_omissions(report: &ImportReport, how_to_publish: &str) -> Vec<String> {
    let ImportReport { refused, conflicts, withheld, withdrawn, orphaned, .. } = report;
    let mut warnings = Vec::new();
    if !refused.is_empty() {
        warnings.push(format!(
            "left out {}: accounts, APIs and other users' rows need `--direct`, on the server's \
             machine",
            format_counts(refused)
        ));
    }
    for (workspace, count) in withheld {
        warnings.push(format!(
            "left out {} of {workspace}, as it is shared here; to let the team read them, \
             {how_to_publish}",
            text::plural(*count, "private note")
        ));
    }
    if !orphaned.is_empty() {
        warnings
            .push(format!("left out {}, as the dump lacks their session", format_counts(orphaned)));
    }
    if !withdrawn.is_empty() {
        warnings.push(format!("left out {}, revoked or unshared since", format_counts(withdrawn)));
    }
    for conflict in conflicts {
        warnings.push(format!("the store has a different {conflict}, and keeps it"));
    }
    warnings
}

/// Formats counts that are keyed by a singular noun, for example as `3 notes, 1 role`.
pub fn format_counts(counts: &BTreeMap<String, usize>) -> String {
    let parts: Vec<_> = counts.iter().map(|(noun, count)| text::plural(*count, noun)).collect();
    parts.join(", ")
}
