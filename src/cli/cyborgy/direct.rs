//! The options by which a command opens a server's store itself.

use clap::Args;

use crate::backend::{Backend, Database, Site};
use crate::error::{Error, Result};
use crate::sys::env;

#[derive(Debug, Args)]
pub struct Direct {
    /// Open the store that `serve` would serve here, even if you are logged in to a server
    #[arg(long, global = true)]
    direct: bool,
    /// Likewise, but this store: postgres://… or an SQLite file
    #[arg(long, value_name = "URL", global = true)]
    database: Option<String>,
}

impl Direct {
    /// A store that is not there is refused: a backup of a new, empty one would look like success.
    pub fn site(&self, site: &Site) -> Result<Site> {
        let site = self.site_or_new(site)?;
        if let Backend::Local { database: Database::Sqlite(path), .. } = &*site.backend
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

    pub fn site_or_new(&self, site: &Site) -> Result<Site> {
        if !self.is_chosen() {
            return Ok(site.clone());
        }
        Ok(site.with_backend(Backend::direct(database(self.database.clone(), site)?, &site.env)))
    }
}

pub fn database(named: Option<String>, site: &Site) -> Result<Database> {
    match named.or(site.env.text(env::DATABASE_URL)) {
        Some(named) => {
            // PostgreSQL's own variable comes first. Our HTTP client passes over a file that is missing too.
            let roots = site
                .env
                .path("PGSSLROOTCERT")
                .or(site.env.path("SSL_CERT_FILE").filter(|file| file.is_file()));
            Ok(Database::parse(&named, site.env.cwd()?)?.trusting(roots))
        }
        None => Ok(Database::Sqlite(site.dirs.store())),
    }
}
