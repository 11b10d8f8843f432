//! Defines `--direct` and `--database`, which make a command open a server's store itself instead
//! of going through the server.

use std::path::PathBuf;

use clap::Args;

use crate::client::{AppContext, Backend, DatabaseLocation};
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
    /// Returns a context for the store that these options select, or a copy of `app` if neither was
    /// given.
    ///
    /// Fails if the options select an SQLite file that does not exist. Opening it would create an
    /// empty store, and a backup of that store would look like a success.
    pub fn context_for_existing_store(&self, app: &AppContext) -> Result<AppContext> {
        let context = self.context_allowing_new_store(app)?;
        if let Backend::Local { database: DatabaseLocation::Sqlite(path), .. } = &*context.backend
            && self.is_direct()
            && !path.exists()
        {
            let message = format!("there is no store at {}", path.display());
            let hint = "run this with the server's HOME and CYBORGY_DATABASE_URL, or name its \
                        store with `--database`";
            return Err(Error::not_found(message).hint(hint));
        }
        Ok(context)
    }

    /// Returns a context for the store that these options select, or a copy of `app` if neither was
    /// given. The store does not have to exist yet.
    pub fn context_allowing_new_store(&self, app: &AppContext) -> Result<AppContext> {
        if !self.is_direct() {
            return Ok(app.clone());
        }
        let database = resolve_database(self.database.clone(), app)?;
        Ok(app.with_backend(Backend::local(database, &app.env, &app.dirs)))
    }

    /// Returns whether either option was given. `--database` implies `--direct`.
    fn is_direct(&self) -> bool {
        self.direct || self.database.is_some()
    }
}

/// Returns the database at `url`. Without a URL, returns the database at `CYBORGY_DATABASE_URL`,
/// or else the embedded store.
pub fn resolve_database(url: Option<String>, app: &AppContext) -> Result<DatabaseLocation> {
    let Some(url) = url.or(app.env.var_string(env::DATABASE_URL)) else {
        return Ok(DatabaseLocation::Sqlite(app.dirs.store_path()));
    };
    let root_certs = root_certs_file(app);
    let database = DatabaseLocation::parse(&url, app.env.cwd()?)?;
    Ok(database.with_root_certs(root_certs))
}

/// Returns the file of root certificates for TLS to PostgreSQL, if the environment names one.
fn root_certs_file(app: &AppContext) -> Option<PathBuf> {
    // PostgreSQL's own variable takes precedence over the general one.
    if let Some(file) = app.env.var_path("PGSSLROOTCERT") {
        return Some(file);
    }
    // A file that does not exist is ignored, just as this program's HTTP client ignores it.
    app.env.var_path("SSL_CERT_FILE").filter(|file| file.is_file())
}
