//! `cyborgy export` and `cyborgy import`.
//!
//! A dump is JSON lines: a header, the records, and a last line that counts them, so that a dump
//! which was cut short is known for one.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use serde::{Deserialize, Serialize};

use super::direct_store::DirectStoreArgs;
use crate::backend::{AppContext, Backend};
use crate::cli::ui::{OutputFormat, Ui};
use crate::error::{Error, IoContext, Result};
use crate::model::{limits, text};
use crate::ops::dump::{DumpRecord, ExportDump, ExportPage, ImportDump, ImportReport};
use crate::ops::skills::read_files;
use crate::sys::fs;

const FORMAT: u32 = 1;
/// One transaction takes about this much, so that other writers get their turns.
const BATCH_BYTES: usize = 64 << 10;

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

#[derive(Serialize, Deserialize)]
struct Header {
    cyborgy_dump: u32,
    user: String,
}

#[derive(Serialize, Deserialize)]
struct End {
    records: usize,
}

pub async fn export(args: ExportArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let site = &args.direct.context_for_existing_store(site)?;
    let written = match &args.output {
        None => write_dump(site, |line| ui.raw_line(line)).await?,
        Some(path) => write_file(&site.env.cwd()?.join(path), site, ui).await?,
    };
    let scope = match &*site.backend {
        Backend::Local { database, .. } => format!("the whole of {database}"),
        Backend::Remote(_) | Backend::Misconfigured(_) => {
            "your own notes and settings, and the team's library".to_owned()
        }
    };
    let count = text::plural(written.records, "record");
    if written.damaged.is_empty() {
        ui.status(format!("Exported {count}: {scope}."));
    } else {
        ui.status(format!("Exported {count}, which is all that can be read."));
    }
    report_damage(&written.damaged, ui)
}

/// What went into a dump, and what could not.
#[derive(Default)]
struct Written {
    records: usize,
    damaged: Vec<Error>,
}

async fn write_file(path: &Path, site: &AppContext, ui: &Ui) -> Result<Written> {
    let mut draft = fs::AtomicFile::create_private(path)?;
    let mut file = BufWriter::new(&draft.file);
    let written =
        write_dump(site, |line| writeln!(file, "{line}").io_context("write", path)).await?;
    file.into_inner().map_err(|error| error.into_error()).io_context("write", path)?;
    // An older backup may have the only good copy of what is damaged now.
    if !written.damaged.is_empty() && path.is_file() {
        let partial = fs::canonicalize_lenient(path).with_added_extension("partial");
        ui.warn(format!("{} is kept, and this dump is {}", path.display(), partial.display()));
        draft.set_target(partial);
    }
    draft.commit()?;
    Ok(written)
}

/// Returns a page of the dump, with the files of its skill.
async fn read_page(site: &AppContext, export: ExportDump) -> Result<ExportPage> {
    let mut page = site.call(export).await?;
    if let Some((name, version, files)) = page.skill_mut() {
        *files = read_files(name, version, |op| site.call(op)).await?;
    }
    Ok(page)
}

async fn write_dump(
    site: &AppContext,
    mut write: impl FnMut(&str) -> Result<()>,
) -> Result<Written> {
    let mut page = read_page(site, ExportDump::default()).await?;
    let mut written = Written::default();
    write(&serde_json::to_string(&Header { cyborgy_dump: FORMAT, user: page.user.clone() })?)?;
    loop {
        page.records.iter().try_for_each(|record| write(&serde_json::to_string(record)?))?;
        written.records += page.records.len();
        written.damaged.append(&mut page.damaged);
        let Some(cursor) = page.next else { break };
        page = read_page(site, ExportDump { cursor, is_personal: false }).await?;
    }
    write(&serde_json::to_string(&End { records: written.records })?)?;
    Ok(written)
}

/// Names each row that was left out, and fails if there is one.
fn report_damage(damaged: &[Error], ui: &Ui) -> Result<()> {
    if damaged.is_empty() {
        return Ok(());
    }
    for error in damaged {
        ui.error(error);
    }
    Err(Error::failed(format!("left out {}", text::plural(damaged.len(), "damaged record"))))
}

pub async fn import(args: ImportArgs, site: &AppContext, ui: &Ui) -> Result<()> {
    let (site, is_piped) =
        (&args.direct.context_allowing_new_store(site)?, args.file == Path::new("-"));
    let input: Box<dyn Read> = if is_piped {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(&args.file).io_context("read", &args.file)?)
    };
    let mut lines = Lines {
        input: BufReader::new(input),
        name: if is_piped { "stdin".into() } else { args.file },
        number: 0,
    };

    let header = lines.next()?.and_then(|line| serde_json::from_slice::<Header>(&line).ok());
    let header = header.ok_or_else(|| {
        lines.fault("this is no dump of Cyborgy's, in UTF-8").hint(
            "make one with `cyborgy export`; for a file of notes, use `cyborgy memory import`",
        )
    })?;
    if header.cyborgy_dump > FORMAT {
        return Err(lines
            .fault(&format!(
                "the dump has format {}, and this version knows only {FORMAT}",
                header.cyborgy_dump
            ))
            .hint("upgrade Cyborgy"));
    }
    let mut imported = ImportReport::default();
    let outcome = add_records(&mut lines, &header.user, args.publish, site, &mut imported).await;
    report(&imported, ui);
    outcome.and_then(|()| ui.json_if_requested(args.format, &imported))
}

async fn add_records(
    lines: &mut Lines,
    user: &str,
    publish: bool,
    site: &AppContext,
    imported: &mut ImportReport,
) -> Result<()> {
    let again = "importing a whole copy later adds just what is missing";
    let (mut batch, mut bytes, mut count) = (Vec::new(), 0, 0);
    loop {
        let line = lines.next()?;
        let record = line.as_deref().map(serde_json::from_slice::<DumpRecord>);
        let last = match record {
            Some(Ok(record)) => {
                batch.push(record);
                (bytes, count) = (bytes + line.map_or(0, |line| line.len()), count + 1);
                None
            }
            Some(Err(cause)) => Some(match serde_json::from_slice(&line.unwrap_or_default()) {
                Ok(End { records }) if records == count && lines.next()?.is_none() => Ok(()),
                Ok(End { .. }) => Err(lines.fault("the dump has lost or gained lines").hint(again)),
                Err(_) => Err(lines
                    .fault(&format!(
                        "the record is damaged or cut short, at column {}",
                        cause.column()
                    ))
                    .hint(again)),
            }),
            None => Some(Err(lines.fault("the dump is cut short").hint(again))),
        };
        if bytes >= BATCH_BYTES || last.is_some() {
            let import =
                ImportDump { user: user.to_owned(), publish, records: std::mem::take(&mut batch) };
            imported.merge(site.call(import).await.map_err(|error| {
                error.with_context(format!(
                    "{}, at or before line {}",
                    lines.name.display(),
                    lines.number
                ))
            })?);
            bytes = 0;
        }
        if let Some(outcome) = last {
            return outcome;
        }
    }
}

/// Copies the user's own part of one store into another.
pub async fn copy_personal_data(from: &AppContext, to: &AppContext, ui: &Ui) -> Result<()> {
    let (mut imported, mut next) = (ImportReport::default(), Some(Default::default()));
    let mut all_damaged = Vec::new();
    while let Some(cursor) = next {
        let ExportPage { user, records, damaged, next: after, .. } =
            read_page(from, ExportDump { cursor, is_personal: true }).await?;
        all_damaged.extend(damaged);
        if !records.is_empty() {
            imported.merge(to.call(ImportDump { user, publish: false, records }).await?);
        }
        next = after;
    }
    report(&imported, ui);
    report_damage(&all_damaged, ui)
}

fn report(
    ImportReport { added, present, refused, conflicts, withheld, withdrawn, orphaned }: &ImportReport,
    ui: &Ui,
) {
    let also = if present.is_empty() {
        String::new()
    } else {
        format!(" Already there: {}.", format_counts(present))
    };
    ui.status(format!(
        "Added {}.{also}",
        if added.is_empty() { "nothing".to_owned() } else { format_counts(added) }
    ));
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
    conflicts
        .iter()
        .for_each(|thing| ui.warn(format!("the store has a different {thing}, and keeps it")));
}

/// As in `3 notes, 1 role`.
pub fn format_counts(counts: &BTreeMap<String, usize>) -> String {
    super::comma_separated(counts.iter().map(|(noun, count)| text::plural(*count, noun)))
}

struct Lines {
    input: BufReader<Box<dyn Read>>,
    name: PathBuf,
    number: usize,
}

impl Lines {
    /// The next that is not blank.
    fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let mut line = Vec::new();
            if (&mut self.input)
                .take(limits::REQUEST_BYTES.max as u64 + 1)
                .read_until(b'\n', &mut line)
                .io_context("read", &self.name)?
                == 0
            {
                return Ok(None);
            }
            self.number += 1;
            limits::REQUEST_BYTES.check(line.len()).map_err(|error| self.fault(&error.message))?;
            if line.starts_with("\u{feff}".as_bytes()) {
                line.drain(..3);
            }
            if !line.trim_ascii().is_empty() {
                return Ok(Some(line));
            }
        }
    }

    fn fault(&self, message: &str) -> Error {
        Error::invalid(message).with_context(format!(
            "{}:{}",
            self.name.display(),
            self.number.max(1)
        ))
    }
}
