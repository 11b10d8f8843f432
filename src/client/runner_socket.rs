//! The protocol by which an agent's subprocesses send ops (store requests) to the session runner,
//! which is the process that started the agent and drives it.
//!
//! Each op takes one connection to a Unix socket. The client writes a [`RawRequest`] as JSON and
//! closes its side. The runner writes the JSON of a `Result` and closes the connection.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::{Error, ErrorKind, Result};
use crate::model::address::ServerAddress;
use crate::model::limits;
use crate::model::workspace::Caller;
use crate::ops::Op;
use crate::sys::{env, unix_socket};

/// An op whose type is known only by its name, so that it can be forwarded.
#[derive(Serialize, Deserialize)]
pub struct RawRequest {
    /// The op's [`Op::NAME`].
    pub name: String,
    /// The op's [`Op::max_wait`].
    pub max_wait: Duration,
    /// The address of the server that the request is meant for, if the environment names one.
    pub server: Option<String>,
    pub caller: Caller,
    pub op: Box<RawValue>,
}

/// The backend of an agent's subprocess, which sends each op to the session runner.
#[derive(Debug)]
pub struct RunnerBackend {
    pub socket_path: PathBuf,
    /// The address of the server that the runner uses, if it uses one.
    pub server_address: Option<ServerAddress>,
}

impl RunnerBackend {
    pub async fn call<O: Op>(&self, caller: &Caller, op: O) -> Result<O::Output> {
        let request = RawRequest {
            name: O::NAME.to_owned(),
            max_wait: op.max_wait(),
            server: self.server_address.as_ref().map(ToString::to_string),
            caller: caller.clone(),
            op: serde_json::value::to_raw_value(&op)?,
        };
        let output = self.call_raw(&request).await?;
        Ok(serde_json::from_slice(&output)?)
    }

    /// Sends a request, and returns the JSON of the op's output.
    pub async fn call_raw(&self, request: &RawRequest) -> Result<Vec<u8>> {
        let request = serde_json::to_vec(request)?;
        limits::REQUEST_BYTES.check(request.len())?;
        let response =
            self.exchange(&request).await.map_err(|error| self.unreachable_error(error))?;
        let result: Result<&RawValue> =
            serde_json::from_slice(&response).map_err(|error| self.unreachable_error(error))?;
        Ok(result?.get().into())
    }

    async fn exchange(&self, request: &[u8]) -> io::Result<Vec<u8>> {
        let mut stream = unix_socket::connect(&self.socket_path).await?;
        stream.write_all(request).await?;
        stream.shutdown().await?;
        let mut response = Vec::new();
        stream.read_to_end(&mut response).await?;
        Ok(response)
    }

    fn unreachable_error(&self, cause: impl std::fmt::Display) -> Error {
        let message = format!(
            "cannot reach the process that started this agent, at {}: {cause}",
            self.socket_path.display()
        );
        let hint = format!("if that process has ended, unset {}", env::SOCKET);
        Error::new(ErrorKind::Failed, message).hint(hint)
    }
}

/// Reads the request of a connection, on the runner's side.
pub async fn read_request(stream: &mut UnixStream) -> Result<RawRequest> {
    let mut request = Vec::new();
    // Reading one byte past the limit is enough to detect a request that is too long.
    let mut limited_stream = stream.take(limits::REQUEST_BYTES.max as u64 + 1);
    if let Err(error) = limited_stream.read_to_end(&mut request).await {
        return Err(Error::failed(format!("cannot read the request: {error}")).with_source(error));
    }
    limits::REQUEST_BYTES.check(request.len())?;
    Ok(serde_json::from_slice(&request)?)
}

/// Writes the JSON of an op's output, or its error, on the runner's side.
pub async fn write_response(stream: &mut UnixStream, result: Result<Vec<u8>>) -> io::Result<()> {
    let result: Result<&RawValue> = match &result {
        Ok(output) => serde_json::from_slice(output).map_err(Error::from),
        Err(error) => Err(error.clone()),
    };
    stream.write_all(&serde_json::to_vec(&result)?).await
}
