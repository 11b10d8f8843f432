//! Unpacks a release's tarball, and rejects every kind of entry that a release does not need.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};

use flate2::read::GzDecoder;
use tar::{Archive, Entry, EntryType};

use crate::error::{Error, IoContext, Result};
use crate::model::limits;

const OWNER_EXECUTE_BIT: u32 = 0o100;

/// Unpacks the contents of the archive's directory `top_dir` into the empty `destination`. Fails if
/// the archive has any entry outside `top_dir`.
pub fn unpack(tarball: &[u8], top_dir: &str, destination: &Path) -> Result<()> {
    let max_unpacked_bytes = limits::RELEASE_BYTES.max as u64;
    let mut archive = Archive::new(GzDecoder::new(tarball).take(max_unpacked_bytes));
    for entry in archive.entries().map_err(damaged_error)? {
        let mut entry = entry.map_err(damaged_error)?;
        unpack_entry(&mut entry, top_dir, destination)?;
    }
    Ok(())
}

/// Creates the directory, symlink or regular file that `entry` describes.
fn unpack_entry(entry: &mut Entry<'_, impl Read>, top_dir: &str, destination: &Path) -> Result<()> {
    let name = entry.path().map_err(damaged_error)?.into_owned();
    let path = match name.strip_prefix(top_dir) {
        Ok(relative_path) if only_descends(relative_path) => destination.join(relative_path),
        _ => return Err(entry_error(&name, "leaves its folder")),
    };

    let entry_type = entry.header().entry_type();
    let link_target = entry.link_name().map_err(damaged_error)?;
    match (entry_type, link_target) {
        (EntryType::Directory, _) => fs::create_dir_all(&path).io_context("create", &path),
        // A symlink that leads only downward cannot redirect a later entry out of the destination.
        (EntryType::Symlink, Some(target)) if only_descends(&target) => {
            symlink(target, &path).io_context("create", &path)
        }
        (EntryType::Regular, _) => unpack_file(entry, &name, &path),
        _ => Err(entry_error(&name, "is neither a file, a folder, nor a link within its folder")),
    }
}

/// Writes the entry called `name` to a new file at `path`. The archive decides only whether the
/// file is executable, so it cannot set other mode bits, such as setuid.
fn unpack_file(entry: &mut Entry<'_, impl Read>, name: &Path, path: &Path) -> Result<()> {
    let archived_mode = entry.header().mode().map_err(damaged_error)?;
    let is_executable = archived_mode & OWNER_EXECUTE_BIT != 0;
    let mode = if is_executable { 0o755 } else { 0o644 };

    let mut file = File::create_new(path).io_context("create", path)?;
    let bytes_written = io::copy(entry, &mut file).io_context("unpack", path)?;
    if bytes_written != entry.size() {
        return Err(entry_error(name, "is cut short"));
    }
    file.set_permissions(Permissions::from_mode(mode)).io_context("write", path)
}

/// Returns whether `path` consists only of ordinary names, with no root, `..` or leading `.`.
fn only_descends(path: &Path) -> bool {
    path.components().all(|component| matches!(component, Component::Normal(_)))
}

fn damaged_error(error: io::Error) -> Error {
    Error::invalid(format!("the archive is damaged, or too large when unpacked: {error}"))
        .with_source(error)
}

fn entry_error(name: &Path, problem: &str) -> Error {
    Error::invalid(format!("the archive's entry {} {problem}", name.display()))
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::GzEncoder;
    use proptest::prelude::*;

    use super::*;

    /// The type, the path and the link target of an archive entry.
    type TestEntry = (EntryType, String, String);

    /// Generates an entry whose path and link target may contain `..`.
    fn any_entry() -> impl Strategy<Value = TestEntry> {
        let entry_type = prop::sample::select(vec![
            EntryType::Regular,
            EntryType::Directory,
            EntryType::Symlink,
            EntryType::Link,
            EntryType::Fifo,
        ]);
        let path_pattern = r"top(/a|/a|/b|/b|/\.\.){1,2}";
        let link_target_pattern = r"(a|b|\.\.)(/a|/\.\.)?";
        (entry_type, path_pattern, link_target_pattern)
    }

    /// Builds a tarball in which every entry is empty, setuid and writable by all. The paths are
    /// copied directly into the headers, because the `tar` crate's setters reject unsafe paths.
    fn build_tarball(entries: &[TestEntry]) -> Vec<u8> {
        let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::none()));
        for (entry_type, path, target) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(*entry_type);
            header.set_size(0);
            header.set_mode(0o4777);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    /// Returns whether `path` is in `dir`, and is not a symlink to something outside it.
    fn stays_inside(path: &Path, dir: &Path) -> bool {
        path.starts_with(dir)
            && path.canonicalize().ok().is_none_or(|resolved| resolved.starts_with(dir))
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn nothing_lands_or_leads_outside_the_folder(
            entries in prop::collection::vec(any_entry(), 1..5),
        ) {
            let temp_dir = tempfile::tempdir().unwrap();
            let destination = temp_dir.path().join("x/y/folder");
            fs::create_dir_all(&destination).unwrap();

            // Unpacking may fail. Only what it leaves on disk matters here.
            let _ = unpack(&build_tarball(&entries), "top", &destination);

            for entry in walkdir::WalkDir::new(temp_dir.path()) {
                let entry = entry.unwrap();
                let path = entry.path();
                let is_ancestor = destination.starts_with(path);
                prop_assert!(is_ancestor || stays_inside(path, &destination), "{path:?}");
                if entry.file_type().is_file() {
                    let mode = path.metadata().unwrap().permissions().mode();
                    prop_assert_eq!(mode & 0o7777, 0o755);
                }
            }
        }
    }
}
