//! Implements `cyborgy export` and `cyborgy import`, which write and read a dump of the store.
//!
//! A dump is in JSON Lines format. It has a header, one line for each record, and a footer with the
//! number of records. The footer makes it possible to detect a truncated dump.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use serde::{Deserialize, Serialize};

use super::direct_store::DirectStoreArgs;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::{AppContext, Backend};
use crate::error::{Error, IoContext, Result};
use crate::model::{limits, text};
use crate::ops::dump::{DumpRecord, ExportDump, ExportPage, ImportDump, ImportReport};
use crate::ops::skills::read_files;
use crate::sys::fs;

/// The version of the dump format that is written. It is also the newest that can be read.
const FORMAT_VERSION: u32 = 2;

/// The approximate amount of a dump that one transaction imports. It is small so that other writers
/// do not have to wait for long.
const IMPORT_BATCH_BYTES: usize = 64 * 1024;

/// The UTF-8 byte order mark, which is ignored at the start of a line.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The hint for a dump that turns out to be incomplete or damaged during an import.
const REIMPORT_HINT: &str = "importing a whole copy later adds just what is missing";

#[derive(Debug, Args)]
pub struct ExportArgs {
    /// Write this file, once the dump is whole, and not stdout
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    direct: DirectStoreArgs,
}

#[derive(Debug, Args)]
pub struct ImportArgs {
    /// A dump from `export`, or `-` for stdin
    file: PathBuf,
    /// Add private notes even to workspaces that you share here, where the team reads them
    #[arg(long)]
    publish: bool,
    #[command(flatten)]
    direct: DirectStoreArgs,
    #[command(flatten)]
    format: OutputFormat,
}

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
struct ExportSummary {
    record_count: usize,
    /// One error for each row that could not be read.
    damaged: Vec<Error>,
}

/// Writes a dump to stdout or to a file. If the store has damaged rows, writes all the other rows
/// and then fails.
pub async fn export(args: ExportArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let app = &args.direct.context_for_existing_store(app)?;
    let summary = match &args.output {
        None => write_dump(app, |line| ui.raw_line(line)).await?,
        Some(path) => write_dump_to_file(&app.env.cwd()?.join(path), app, ui).await?,
    };
    let scope = match &*app.backend {
        Backend::Local { database, .. } => format!("the whole of {database}"),
        Backend::Remote(_) | Backend::Runner(_) | Backend::Misconfigured(_) => {
            "your own notes and settings, and the team's library".to_owned()
        }
    };
    let count = text::plural(summary.record_count, "record");
    if summary.damaged.is_empty() {
        ui.status(format!("Exported {count}: {scope}."));
    } else {
        ui.status(format!("Exported {count}, which is all that can be read."));
    }
    report_damaged_rows(&summary.damaged, ui)
}

/// Writes a dump to `path` atomically. If damaged rows were left out and `path` already exists,
/// keeps that file and writes the dump to `PATH.partial` instead.
async fn write_dump_to_file(path: &Path, app: &AppContext, ui: &Ui) -> Result<ExportSummary> {
    let mut output = fs::AtomicFile::create_private(path)?;
    let mut writer = BufWriter::new(&output.file);
    let summary =
        write_dump(app, |line| writeln!(writer, "{line}").io_context("write", path)).await?;
    // Taking the file back from the writer flushes the buffer.
    writer.into_inner().map_err(|error| error.into_error()).io_context("write", path)?;

    // The existing file may be an older backup with the only good copy of the damaged rows.
    if !summary.damaged.is_empty() && path.is_file() {
        let partial = fs::canonicalize_lenient(path).with_added_extension("partial");
        ui.warn(format!(
            "{} is kept, and this dump is written to {}",
            path.display(),
            partial.display()
        ));
        output.set_target(partial);
    }
    output.commit()?;
    Ok(summary)
}

/// Reads the store page by page, and passes each line of the dump to `write_line`.
async fn write_dump(
    app: &AppContext,
    mut write_line: impl FnMut(&str) -> Result<()>,
) -> Result<ExportSummary> {
    let mut page = fetch_page(app, ExportDump::default()).await?;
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
        page = fetch_page(app, ExportDump { cursor, is_personal: false }).await?;
    }

    let footer = DumpFooter { records: summary.record_count };
    write_line(&serde_json::to_string(&footer)?)?;
    Ok(summary)
}

/// Fetches one page of the dump. If the page holds a skill, also fetches the files of that skill.
async fn fetch_page(app: &AppContext, request: ExportDump) -> Result<ExportPage> {
    let mut page = app.call(request).await?;
    if let Some((name, version, files)) = page.skill_mut() {
        *files = read_files(name, version, |op| app.call(op)).await?;
    }
    Ok(page)
}

/// Prints the error for each row that was left out of a dump, and fails if there are any.
fn report_damaged_rows(damaged: &[Error], ui: &Ui) -> Result<()> {
    if damaged.is_empty() {
        return Ok(());
    }
    for error in damaged {
        ui.error(error);
    }
    Err(Error::failed(format!("left out {}", text::plural(damaged.len(), "damaged record"))))
}

/// Adds the records of a dump to the store. Reports what was added even if the import fails partway
/// through.
pub async fn import(args: ImportArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    // A dump may hold MCP servers and instructions.
    app.refuse_agent("import a dump")?;
    let app = &args.direct.context_allowing_new_store(app)?;
    let mut reader = DumpReader::open(args.file)?;
    let header = reader.read_header()?;

    let mut report = ImportReport::default();
    let result = import_records(&mut reader, &header.user, args.publish, app, &mut report).await;
    print_import_report(&report, ui);
    result?;
    ui.json_if_requested(args.format, &report)
}

/// Imports the records that follow the header in batches, and adds the results to `report`.
///
/// If the dump is truncated or has a line that cannot be parsed, the records before that point are
/// still imported, and then the error is returned.
async fn import_records(
    reader: &mut DumpReader,
    user: &str,
    publish: bool,
    app: &AppContext,
    report: &mut ImportReport,
) -> Result<()> {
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
            let request = ImportDump { user: user.to_owned(), publish, records };
            report.merge(import_batch(request, reader, app).await?);
            batch_bytes = 0;
        }
    };

    let request = ImportDump { user: user.to_owned(), publish, records: batch };
    report.merge(import_batch(request, reader, app).await?);
    match dump_error {
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// Sends one batch to the store. If that fails, the error says how far the dump has been read.
async fn import_batch(
    request: ImportDump,
    reader: &DumpReader,
    app: &AppContext,
) -> Result<ImportReport> {
    app.call(request).await.map_err(|error| {
        let name = reader.name.display();
        error.with_context(format!("{name}, at or before line {}", reader.line_number))
    })
}

/// Copies the user's own rows and the library from one store into another.
pub async fn copy_personal_data(source: &AppContext, target: &AppContext, ui: &Ui) -> Result<()> {
    let mut report = ImportReport::default();
    let mut damaged = Vec::new();
    // The default cursor points to the first page.
    let mut next_cursor = Some(Default::default());
    while let Some(cursor) = next_cursor {
        let page = fetch_page(source, ExportDump { cursor, is_personal: true }).await?;
        damaged.extend(page.damaged);
        if !page.records.is_empty() {
            let request = ImportDump { user: page.user, publish: false, records: page.records };
            report.merge(target.call(request).await?);
        }
        next_cursor = page.next;
    }
    print_import_report(&report, ui);
    report_damaged_rows(&damaged, ui)
}

/// Prints what an import added, and warns about everything that it left out.
fn print_import_report(report: &ImportReport, ui: &Ui) {
    let ImportReport { added, present, refused, conflicts, withheld, withdrawn, orphaned } = report;
    let added_counts = if added.is_empty() { "nothing".to_owned() } else { format_counts(added) };
    let already_present = if present.is_empty() {
        String::new()
    } else {
        format!(" Already there: {}.", format_counts(present))
    };
    ui.status(format!("Added {added_counts}.{already_present}"));

    if !refused.is_empty() {
        ui.warn(format!(
            "left out {}: accounts, APIs and other users' rows need `--direct`, on the server's \
             machine",
            format_counts(refused)
        ));
    }
    for (workspace, count) in withheld {
        ui.warn(format!(
            "left out {} of {workspace}, as it is shared here; to let the team read them, use \
             `cyborgy import --publish`",
            text::plural(*count, "private note")
        ));
    }
    if !orphaned.is_empty() {
        ui.warn(format!("left out {}, as the dump lacks their session", format_counts(orphaned)));
    }
    if !withdrawn.is_empty() {
        ui.warn(format!("left out {}, revoked or unshared since", format_counts(withdrawn)));
    }
    for conflict in conflicts {
        ui.warn(format!("the store has a different {conflict}, and keeps it"));
    }
}

/// Formats counts that are keyed by a singular noun, for example as `3 notes, 1 role`.
pub fn format_counts(counts: &BTreeMap<String, usize>) -> String {
    super::comma_separated(counts.iter().map(|(noun, count)| text::plural(*count, noun)))
}

/// A reader for the lines of a dump, which tracks its position for error messages.
struct DumpReader {
    input: BufReader<Box<dyn Read>>,
    /// The name of the input in error messages. It is the path of the file, or `stdin`.
    name: PathBuf,
    /// The number of lines that have been read, including blank ones.
    line_number: usize,
}

impl DumpReader {
    /// Opens the file at `path`, or stdin if the path is `-`.
    fn open(path: PathBuf) -> Result<Self> {
        let is_stdin = path == Path::new("-");
        let input: Box<dyn Read> = if is_stdin {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(&path).io_context("read", &path)?)
        };
        let name = if is_stdin { "stdin".into() } else { path };
        Ok(Self { input: BufReader::new(input), name, line_number: 0 })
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
