//! Implements `cyborgy apis`, which registers, searches and calls the HTTP APIs that agents use.

mod add;
mod call;
mod show;

use clap::Subcommand;

use crate::cli::ui::{OutputFormat, Ui};
use crate::client::AppContext;
use crate::error::Result;
use crate::model::name::Name;
use crate::ops::apis::{RemoveApi, SearchApis};

#[derive(Debug, Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Register an API from its OpenAPI or Swagger document
    Add(add::AddArgs),
    /// Replace an API's credential with the one on stdin, and change nothing else
    SetKey {
        /// The API's name
        name: Name,
        /// Send the credential over plain HTTP to another machine
        #[arg(long)]
        allow_http: bool,
    },
    /// List the APIs, and what your role may do with each
    List(OutputFormat),
    /// Show an API with its operations, or one operation with all its inputs
    Show {
        /// The API's name
        api: Name,
        /// The operation's name, or its method and path, as in 'GET /pets'
        operation: Option<String>,
        /// Show only this part of the inputs, such as body.items
        #[arg(long, value_name = "PATH", requires = "operation")]
        field: Option<String>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Find operations that your role may call; `--json` has the schemas of their inputs
    Search {
        /// What it should do
        #[arg(required = true)]
        query: Vec<String>,
        /// Search only this API
        #[arg(long, value_name = "NAME")]
        api: Option<Name>,
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 10)]
        limit: u32,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Call an operation and print its answer; exit 1 unless its status is 2xx
    Call {
        /// The API's name
        api: Name,
        /// The operation's name, as a search shows it, or its method and path
        operation: String,
        /// A JSON object of its parameters by name, and `body`, in which {"$file": PATH} is a file; `-` reads it from stdin
        inputs: Option<String>,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// List the calls that were made or refused, the latest first
    Log {
        /// Show at most this many
        #[arg(long, value_name = "N", default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: OutputFormat,
    },
    /// Delete an API, with its credential and its grants
    Remove {
        /// The API's name
        name: Name,
    },
}

/// Runs a subcommand of `cyborgy apis`.
pub async fn run(command: Command, app: &AppContext, ui: &Ui) -> Result<()> {
    match command {
        Command::Add(args) => add::add(args, app, ui).await,
        Command::SetKey { name, allow_http } => add::set_key(name, allow_http, app, ui).await,
        Command::List(format) => show::list(format, app, ui).await,
        Command::Show { api, operation: None, format, .. } => {
            show::show_api(api, format, app, ui).await
        }
        Command::Show { api, operation: Some(operation), field, format } => {
            show::show_operation(api, operation, field, format, app, ui).await
        }
        Command::Search { query, api, limit, format } => {
            show::search(SearchApis { query: query.join(" "), api, limit }, format, app, ui).await
        }
        Command::Call { api, operation, inputs, format } => {
            call::call(api, operation, inputs, format, app, ui).await
        }
        Command::Log { limit, format } => call::log(limit, format, app, ui).await,
        Command::Remove { name } => {
            app.call(RemoveApi { name: name.clone() }).await?;
            ui.status(format!("Removed {name}."));
            Ok(())
        }
    }
}
