//! Builds a server's definition from what a user types, on the command line or in a form.

use super::{McpServer, template};
use crate::error::{Error, Result};

impl McpServer {
    /// Returns the server at `url`, or else the one that `command_line` starts.
    ///
    /// Each of `variables` is `NAME` or `NAME=VALUE`, and each of `headers` is `NAME: VALUE`.
    pub fn from_parts(
        url: Option<String>,
        command_line: Vec<String>,
        variables: &[String],
        headers: &[String],
    ) -> Result<Self> {
        let mut words = command_line.into_iter();
        let command = words.next();
        let mut server = Self { url, command, args: words.collect(), ..Self::default() };
        for header in headers {
            let (name, value) = header.split_once(':').unwrap_or_default();
            server.headers.insert(name.trim().to_owned(), template::normalize(value.trim()));
        }
        for variable in variables {
            let (name, value) = match variable.split_once('=') {
                Some((name, value)) => (name, template::normalize(value)),
                None => (variable.as_str(), template::reference_to(variable)),
            };
            server.env.insert(name.to_owned(), value);
        }
        if server.command.is_some() {
            return Ok(server);
        }

        // A URL's variable is a bearer token, unless the URL or a header says where it goes.
        for (name, value) in std::mem::take(&mut server.env) {
            if server.variables().contains(&*name) {
                continue;
            }
            let earlier =
                server.headers.insert("Authorization".to_owned(), format!("Bearer {value}"));
            if earlier.is_some() {
                let hint =
                    "say where each variable goes, with a header such as `X-Api-Key: ${NAME}`";
                return Err(Error::usage("a server takes only one bearer token").hint(hint));
            }
        }
        Ok(server)
    }
}
