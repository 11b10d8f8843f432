//! Unpacks a release's tarball, and refuses all that a release has no need of.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path};

use flate2::read::GzDecoder;
use tar::{Archive, EntryType};

use crate::error::{Error, IoContext, Result};
use crate::model::limits;

/// Puts what is in the archive's folder `top` into the empty `folder`.
pub fn unpack(tarball: &[u8], top: &str, folder: &Path) -> Result<()> {
    let damaged = |error: io::Error| {
        Error::invalid(format!("it is damaged, or too large when unpacked: {error}"))
    };
    let mut archive = Archive::new(GzDecoder::new(tarball).take(limits::RELEASE_BYTES.max as u64));
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let name = entry.path().map_err(damaged)?.into_owned();
        let refusal = |cause: &str| Error::invalid(format!("its entry {} {cause}", name.display()));
        let inner = name.strip_prefix(top).ok().filter(|inner| is_plain(inner));
        let path = folder.join(inner.ok_or_else(|| refusal("leaves its folder"))?);

        match (entry.header().entry_type(), entry.link_name().map_err(damaged)?) {
            (EntryType::Directory, _) => fs::create_dir_all(&path).io_context("create", &path)?,
            // A link that leads only downward cannot take a later entry out of the folder.
            (EntryType::Symlink, Some(target)) if is_plain(&target) => {
                symlink(target, &path).io_context("create", &path)?
            }
            (EntryType::Regular, _) => {
                let mode = if entry.header().mode().map_err(damaged)? & 0o100 == 0 {
                    0o644
                } else {
                    0o755
                };
                let mut file = File::create_new(&path).io_context("create", &path)?;
                if io::copy(&mut entry, &mut file).io_context("unpack", &path)? != entry.size() {
                    return Err(refusal("is cut short"));
                }
                file.set_permissions(Permissions::from_mode(mode)).io_context("write", &path)?;
            }
            _ => return Err(refusal("is neither a file, a folder, nor a link within its folder")),
        }
    }
    Ok(())
}

fn is_plain(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Written field by field, as the library's builder refuses the bad paths.
    fn tarball(entries: &[(EntryType, String, String)]) -> Vec<u8> {
        let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(
            Vec::new(),
            flate2::Compression::none(),
        ));
        for (kind, path, target) in entries {
            let mut header = tar::Header::new_old();
            header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(*kind);
            header.set_size(0);
            header.set_mode(0o4777);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap().finish().unwrap()
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn nothing_lands_or_leads_outside_the_folder(entries in prop::collection::vec((
            prop::sample::select(vec![
                EntryType::Regular,
                EntryType::Directory,
                EntryType::Symlink,
                EntryType::Link,
                EntryType::Fifo,
            ]),
            r"top(/a|/a|/b|/b|/\.\.){1,2}", r"(a|b|\.\.)(/a|/\.\.)?",
        ), 1..5)) {
            let outside = tempfile::tempdir().unwrap();
            let folder = outside.path().join("x/y/folder");
            fs::create_dir_all(&folder).unwrap();
            let _ = unpack(&tarball(&entries), "top", &folder);
            for entry in walkdir::WalkDir::new(outside.path()).into_iter().map(Result::unwrap) {
                let path = entry.path();
                prop_assert!(
                    folder.starts_with(path) || path.starts_with(&folder) && path.canonicalize().ok().is_none_or(|real| real.starts_with(
                        &folder
                    )),
                    "{path:?}",
                );
                prop_assert!(
                    !entry.file_type().is_file() || path.metadata().unwrap().permissions().mode() & 0o7777 == 0o755
                );
            }
        }
    }
}
