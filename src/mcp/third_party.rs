//! Stands for a third-party MCP server in an agent's config. It fills in the server's variables, and
//! then either becomes the server's command, or relays messages to the server's URL.

use std::collections::HashMap;
use std::process::Command;

use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::{ClientJsonRpcMessage, ErrorCode, ServerJsonRpcMessage};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::{
    StreamableHttpClientTransportConfig, StreamableHttpError,
};
use rmcp::transport::{StreamableHttpClientTransport, Transport};
use rmcp::{ErrorData, RoleServer};
use tokio::task::JoinSet;

use crate::error::{Error, Result};
use crate::launch;
use crate::model::mcp_server::{self, McpServer, template};
use crate::model::name::Name;
use crate::model::{limits, mask};
use crate::sys::env::{self, Env};
use crate::sys::{fs, http};

/// The error for a server that has refused a request for lack of a login.
pub const LOGIN_NEEDED: &str = "the server asks for a login";

/// Returns the definition of the server `name`, if the launch of this process's agent has it.
pub fn find(env: &Env, name: &Name) -> Result<Option<McpServer>> {
    let Some(dir) = env.var_path(env::MCP_SERVERS_DIR) else { return Ok(None) };
    let path = dir.join(launch::definition_file_name(name));
    let json = fs::read_if_exists(&path, limits::CONFIG_FILE_BYTES)?;
    Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?)
}

/// Returns the command of a server that has one.
pub fn command(env: &Env, server: &McpServer) -> Result<Option<Command>> {
    let Some(program) = &server.command else { return Ok(None) };
    let references = server.command_line().flat_map(|word| template::references(word));
    for name in references.map(|reference| reference.name) {
        if mask::extract_secret(name, &env.var_string(name).unwrap_or_default()).is_some() {
            return Err(mcp_server::secret_argument_error());
        }
    }

    let mut command = Command::new(env.expand_home(&expand(env, program)?)?);
    for arg in &server.args {
        command.arg(expand(env, arg)?);
    }
    for name in [env::TOKEN, env::SECRET_KEY, env::DATABASE_URL, env::VERIFIER_KEY, env::SOCKET] {
        command.env_remove(name);
    }
    for (name, value) in &server.env {
        command.env(name, expand(env, value)?);
    }
    if let Some(cwd) = &server.cwd {
        command.current_dir(env.expand_home(&expand(env, cwd)?)?);
    }
    Ok(Some(command))
}

/// Relays messages between stdin and stdout and the server's URL, until either side closes.
pub async fn relay(env: &Env, server: &McpServer) -> Result<()> {
    let mut remote = connect(env, server)?;
    let (stdin, stdout) = rmcp::transport::stdio();
    let mut agent = AsyncRwTransport::<RoleServer, _, _>::new_server(stdin, stdout);
    let mut sends = JoinSet::new();
    loop {
        let reply = tokio::select! {
            biased;
            Some(Ok(failure)) = sends.join_next() => failure,
            message = agent.receive() => {
                let Some(message) = message else { break };
                if let Some(refusal) = refuse_discovery(&message) {
                    Some(refusal)
                } else {
                    let id = message.clone().into_request().map(|(_, id)| id);
                    let send = remote.send(message);
                    sends.spawn(async move {
                        let error = ErrorData::internal_error(describe(send.await.err()?), None);
                        Some(ServerJsonRpcMessage::error(error, Some(id?)))
                    });
                    None
                }
            }
            message = remote.receive() => {
                let Some(message) = message else { break };
                Some(message)
            }
        };
        if let Some(reply) = reply {
            agent.send(reply).await.map_err(super::connection_error)?;
        }
    }
    // The server may have closed because of a request, whose sender has to learn why.
    let _ = remote.close().await;
    for failure in sends.join_all().await.into_iter().flatten() {
        let _ = agent.send(failure).await;
    }
    Ok(())
}

fn connect(
    env: &Env,
    server: &McpServer,
) -> Result<StreamableHttpClientTransport<reqwest::Client>> {
    let mut headers = HashMap::new();
    for (name, value) in &server.headers {
        let invalid = || {
            Error::invalid(format!("the header {name} cannot have that value"))
                .hint("check its variable")
        };
        let mut value = HeaderValue::from_str(expand(env, value)?.trim()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
    }
    let url = expand(env, server.url.as_deref().unwrap_or_default())?;
    let config = StreamableHttpClientTransportConfig::with_uri(url).custom_headers(headers);
    Ok(StreamableHttpClientTransport::with_client(http::streaming_client()?, config))
}

/// Returns the reply to `server/discover`. It makes the agent go on with `initialize`, which servers
/// of every age understand.
fn refuse_discovery(message: &ClientJsonRpcMessage) -> Option<ServerJsonRpcMessage> {
    let ClientJsonRpcMessage::Request(request) = message else { return None };
    let error = ErrorData::new(ErrorCode::METHOD_NOT_FOUND, "use initialize", None);
    let is_discovery = request.request.method() == "server/discover";
    is_discovery.then(|| ServerJsonRpcMessage::error(error, Some(request.id.clone())))
}

/// Describes a failure without the URL or the server's own words, either of which may hold a secret.
fn describe(error: StreamableHttpError<reqwest::Error>) -> String {
    let status = match error {
        StreamableHttpError::Client(error) => return http::request_error(error).message,
        StreamableHttpError::AuthRequired(_) => return LOGIN_NEEDED.to_owned(),
        StreamableHttpError::HttpStatus(error) => Some(error.status),
        // The library gives any other status only in this text, as in `HTTP 404 Not Found: …`.
        StreamableHttpError::UnexpectedServerResponse(text) => {
            text.split(' ').nth(1).and_then(|word| word.parse().ok())
        }
        _ => None,
    };
    match status {
        Some(401) => LOGIN_NEEDED.to_owned(),
        Some(status) => format!("the server answered with status {status}"),
        None => "the server did not answer as MCP's streamable HTTP transport requires".to_owned(),
    }
}

fn expand(env: &Env, text: &str) -> Result<String> {
    template::expand(text, |name| env.var_string(name))
}
