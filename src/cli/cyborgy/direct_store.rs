//! The options by which a command opens a server's store itself.

use clap::Args;

use crate::backend::{AppContext, Backend, DatabaseLocation};
use crate::error::{Error, Result};
use crate::sys::env;

#[derive(Debug, Args)]
pub struct DirectStoreArgs {
    /// Open the store that `serve` would serve here, even if you are logged in to a server
    #[arg(long, global = true)]
    direct: bool,
    /// Likewise, but this store: postgres://… or an SQLite file
    #[arg(long, value_name = "URL", global = true)]
    database: Option<String>,
}

impl DirectStoreArgs {
    /// A store that is not there is refused: a backup of a new, empty one would look like success.
    pub fn context_for_existing_store(&self, site: &AppContext) -> Result<AppContext> {
        let site = self.context_allowing_new_store(site)?;
        if let Backend::Local { database: DatabaseLocation::Sqlite(path), .. } = &*site.backend
            && self.is_chosen()
            && !path.exists()
        {
            let step = "run this with the server's HOME and CYBORGY_DATABASE_URL, or name its \
                        store with `--database`";
            return Err(
                Error::not_found(format!("there is no store at {}", path.display())).hint(step)
            );
        }
        Ok(site)
    }

    fn is_chosen(&self) -> bool {
        self.direct || self.database.is_some()
    }

    pub fn context_allowing_new_store(&self, site: &AppContext) -> Result<AppContext> {
        if !self.is_chosen() {
            return Ok(site.clone());
        }
        Ok(site.with_backend(Backend::local(
            resolve_database(self.database.clone(), site)?,
            &site.env,
        )))
    }
}

pub fn resolve_database(named: Option<String>, site: &AppContext) -> Result<DatabaseLocation> {
    match named.or(site.env.var_string(env::DATABASE_URL)) {
        Some(named) => {
            // PostgreSQL's own variable comes first. Our HTTP client passes over a file that is missing too.
            let roots = site
                .env
                .var_path("PGSSLROOTCERT")
                .or(site.env.var_path("SSL_CERT_FILE").filter(|file| file.is_file()));
            Ok(DatabaseLocation::parse(&named, site.env.cwd()?)?.with_root_certs(roots))
        }
        None => Ok(DatabaseLocation::Sqlite(site.dirs.store_path())),
    }
}
