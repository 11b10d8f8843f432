//! Implements `cyborgy export` and `cyborgy import`, which write and read a dump of the store.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::Args;

use super::direct_store::DirectStoreArgs;
use crate::cli::ui::{OutputFormat, Ui};
use crate::client::dump::{self, DumpReader, ExportSummary};
use crate::client::{AppContext, Backend};
use crate::error::{Error, IoContext, Result};
use crate::model::text;
use crate::ops::dump::{ExportDump, ImportDump, ImportReport};
use crate::sys::fs;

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

/// Writes a dump to stdout or to a file. If the store has damaged rows, writes all the other rows
/// and then fails.
pub async fn export(args: ExportArgs, app: &AppContext, ui: &Ui) -> Result<()> {
    let app = &args.direct.context_for_existing_store(app)?;
    let summary = match &args.output {
        None => dump::write_dump(&app.client()?, |line| ui.raw_line(line)).await?,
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
    let summary = dump::write_dump(&app.client()?, |line| {
        writeln!(writer, "{line}").io_context("write", path)
    })
    .await?;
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
    let mut reader = if args.file == Path::new("-") {
        DumpReader::new(io::stdin(), "stdin".into())
    } else {
        DumpReader::new(File::open(&args.file).io_context("read", &args.file)?, args.file)
    };

    let mut report = ImportReport::default();
    let result = dump::import_records(&mut reader, args.publish, &app.client()?, &mut report).await;
    print_import_report(&report, ui);
    result?;
    ui.json_if_requested(args.format, &report)
}

/// Copies the user's own rows and the library from one store into another.
pub async fn copy_personal_data(source: &AppContext, target: &AppContext, ui: &Ui) -> Result<()> {
    let mut report = ImportReport::default();
    let mut damaged = Vec::new();
    // The default cursor points to the first page.
    let mut next_cursor = Some(Default::default());
    while let Some(cursor) = next_cursor {
        let page =
            dump::fetch_page(&source.client()?, ExportDump { cursor, is_personal: true }).await?;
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
    ui.status(dump::describe_additions(report));
    for warning in dump::describe_omissions(report, "use `cyborgy import --publish`") {
        ui.warn(warning);
    }
}
