//! Defines the tool with which an agent sends a file to the user, and its deprecated alias.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::session;
use super::tool::{Tool, ToolContext, ToolEffect};
use crate::client::sendable_file::read_sendable_file;
use crate::error::{Error, Result};
use crate::model::file_content::FileContent;
use crate::model::ids::FileId;
use crate::model::tool_names;
use crate::ops::files::SendFile;
use crate::sys;

#[derive(Deserialize, JsonSchema)]
pub struct SendFileToUser {
    /// A file in the work tree or the temporary folder, of up to 25 MiB.
    path: PathBuf,
}

impl Tool for SendFileToUser {
    const NAME: &'static str = tool_names::SEND_FILE_TO_USER;
    const DESCRIPTION: &'static str = "Give the user a file, such as a report or a screenshot. \
                                       They may be on another machine, where a path or a window \
                                       that you open does not reach them.";
    const EFFECT: ToolEffect = ToolEffect::Additive;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        let Some((app, _)) = context.local else {
            return Err(Error::invalid("the server cannot read files on your machine")
                .hint("start the agent through `cyborgy`"));
        };
        let path = app.env.cwd()?.join(self.path);
        let content = read_sendable_file(&path, app)?;
        let (session, lease_key) = session::current_id_and_lease_key(context).await?;
        let id: FileId = sys::new_id()?.parse()?;
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();

        let location = format!(
            "under \"Files from AI\" in the web app, or by `{} files get {id}`",
            app.profile.program(),
        );
        let output = json!({
            "id": id,
            "name": name,
            "size": content.len(),
            "session": session,
            "where": location,
        });
        let request = SendFile { id, session, lease_key, name, content: FileContent(content) };
        context.client.call(request).await?;
        Ok(output)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct ShowFile(SendFileToUser);

impl Tool for ShowFile {
    const NAME: &'static str = tool_names::SHOW_FILE;
    const DESCRIPTION: &'static str = "Deprecated: use `send_file_to_user`, which does the same.";
    const EFFECT: ToolEffect = ToolEffect::Additive;

    async fn call(self, context: &ToolContext<'_>) -> Result<Value> {
        self.0.call(context).await
    }
}
