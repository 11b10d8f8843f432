//! Lists every operation by name, so that the server can offer all of them on a single route.

use std::pin::Pin;

use serde::{Deserialize, Serialize};

use super::accounts::{auth, tokens, users};
use super::{
    Op, apis, cybos, dump, files, health, instructions, mcp_servers, meaning, memory, notify,
    release, roles, run, sessions, skills, tunnels, workers, workspace,
};
use crate::error::{Error, Result};
use crate::model::access::Principal;
use crate::model::workspace::Caller;
use crate::store::Store;

/// The body of an HTTP request that asks the server to run an operation.
#[derive(Serialize, Deserialize)]
pub struct OpRequest<C, O> {
    pub caller: C,
    pub op: O,
}

/// A future that resolves to the output of an operation, encoded as JSON.
type ResponseFuture = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;

/// An operation with its types erased, so that the server can look it up by name and run it.
pub struct OpHandler {
    /// The operation's [`Op::NAME`].
    pub name: &'static str,
    /// The operation's [`Op::HAS_LARGE_RESPONSE`].
    pub has_large_response: bool,
    /// The operation's [`Op::IS_FREQUENT`].
    pub is_frequent: bool,
    /// The function that takes the JSON of an [`OpRequest`], runs the operation and returns the
    /// JSON of its output.
    pub run: fn(Store, Principal, &[u8]) -> ResponseFuture,
}

/// The handlers of all operations that a server offers.
pub const HANDLERS: &[OpHandler] = &[
    handler::<apis::AddApi>(),
    handler::<apis::CallApi>(),
    handler::<apis::GetApi>(),
    handler::<apis::GetApiOperation>(),
    handler::<apis::ListApis>(),
    handler::<apis::ListApiCalls>(),
    handler::<apis::RemoveApi>(),
    handler::<apis::SearchApis>(),
    handler::<apis::SetApiKey>(),
    handler::<cybos::RemoveCybo>(),
    handler::<cybos::FindCybo>(),
    handler::<cybos::ImportCybo>(),
    handler::<cybos::ListCybos>(),
    handler::<dump::CountRecords>(),
    handler::<dump::ExportDump>(),
    handler::<dump::FindDamagedRows>(),
    handler::<dump::ImportDump>(),
    handler::<files::GetFile>(),
    handler::<files::ListFiles>(),
    handler::<files::SendFile>(),
    handler::<health::CheckStore>(),
    handler::<instructions::ListInstructions>(),
    handler::<instructions::RemoveInstructions>(),
    handler::<instructions::SaveInstructions>(),
    handler::<mcp_servers::AddMcpServer>(),
    handler::<mcp_servers::ListMcpServers>(),
    handler::<mcp_servers::RemoveMcpServer>(),
    handler::<memory::EditMemory>(),
    handler::<memory::ForgetRemovedNotes>(),
    handler::<memory::ForgetMemory>(),
    handler::<memory::ListMemories>(),
    handler::<memory::PurgeMemory>(),
    handler::<memory::Recall>(),
    handler::<memory::RecallForPrompt>(),
    handler::<meaning::DeleteVectors>(),
    handler::<meaning::GetModelStatus>(),
    handler::<meaning::UpdateVectors>(),
    handler::<memory::Remember>(),
    handler::<memory::RememberAll>(),
    handler::<memory::RestoreMemory>(),
    handler::<notify::GetNotifyTarget>(),
    handler::<notify::SetNotifyTarget>(),
    handler::<notify::TestNotifyTarget>(),
    handler::<release::AwaitRelease>(),
    handler::<roles::AssignRole>(),
    handler::<roles::CountRoleUses>(),
    handler::<roles::CreateRole>(),
    handler::<roles::RemoveRole>(),
    handler::<roles::EditRole>(),
    handler::<roles::GetRole>(),
    handler::<roles::ListRoles>(),
    handler::<sessions::AwaitMaintenance>(),
    handler::<sessions::FinishMaintenance>(),
    handler::<sessions::RemoveWorktree>(),
    handler::<sessions::SetWorkFolder>(),
    handler::<sessions::RequestFolderTask>(),
    handler::<sessions::ControlRun>(),
    handler::<sessions::RecordRunUndo>(),
    handler::<sessions::ClaimTurn>(),
    handler::<sessions::DecideApproval>(),
    handler::<sessions::ClearStandingApprovals>(),
    handler::<sessions::CountWaitingSessions>(),
    handler::<sessions::ListOpenPrompts>(),
    handler::<sessions::MergeWorktree>(),
    handler::<sessions::WithdrawTurn>(),
    handler::<sessions::GetDiff>(),
    handler::<sessions::GetRetention>(),
    handler::<sessions::GetSession>(),
    handler::<sessions::SetRetention>(),
    handler::<sessions::ListSessions>(),
    handler::<sessions::OpenSession>(),
    handler::<sessions::ReadEvents>(),
    handler::<sessions::RecordEvents>(),
    handler::<sessions::ReleaseHeldTurns>(),
    handler::<sessions::RemoveSession>(),
    handler::<sessions::SaveDiff>(),
    handler::<sessions::SendTurn>(),
    handler::<sessions::StartSession>(),
    handler::<sessions::StopSession>(),
    handler::<skills::RemoveSkill>(),
    handler::<skills::DisableSkill>(),
    handler::<skills::EnableSkills>(),
    handler::<skills::GetSkill>(),
    handler::<skills::GetSkillFile>(),
    handler::<skills::GetSkillChunks>(),
    handler::<skills::ListSkills>(),
    handler::<skills::SaveSkill>(),
    handler::<skills::SearchSkills>(),
    handler::<tokens::CreateToken>(),
    handler::<tokens::ListTokens>(),
    handler::<tokens::LogOut>(),
    handler::<tokens::RevokeToken>(),
    handler::<tokens::WhoAmI>(),
    handler::<tunnels::CloseTunnel>(),
    handler::<tunnels::ListTunnels>(),
    handler::<tunnels::OpenTunnel>(),
    handler::<auth::ChangePassword>(),
    handler::<users::InviteUser>(),
    handler::<users::ListUsers>(),
    handler::<users::RemoveUser>(),
    handler::<users::ResetUser>(),
    handler::<workers::PollAssignments>(),
    handler::<workers::UpdateCapabilities>(),
    handler::<workers::ListWorkers>(),
    handler::<workers::RemoveWorker>(),
    handler::<workers::RegisterWorker>(),
    handler::<workers::MarkWorkerOffline>(),
    handler::<workspace::GetBriefing>(),
    handler::<workspace::ListUnmergedWorkspaces>(),
    handler::<workspace::GetSharers>(),
    handler::<workspace::GetWorkspace>(),
    handler::<workspace::ListProjects>(),
    handler::<workspace::ListWorkspaces>(),
    handler::<workspace::MergeWorkspace>(),
    handler::<workspace::PreviewWorkspace>(),
    handler::<workspace::ShareWorkspace>(),
    handler::<workspace::SummarizeWorkspaces>(),
];

const fn handler<O: Op + 'static>() -> OpHandler {
    OpHandler {
        name: O::NAME,
        has_large_response: O::HAS_LARGE_RESPONSE,
        is_frequent: O::IS_FREQUENT,
        run: handle_request::<O>,
    }
}

/// Parses `body` as a request for the operation `O`, and returns a future that runs it.
fn handle_request<O: Op + 'static>(
    store: Store,
    principal: Principal,
    body: &[u8],
) -> ResponseFuture {
    // The body is parsed outside the future, so that the future does not borrow it.
    let request = serde_json::from_slice::<OpRequest<Caller, O>>(body);
    Box::pin(async move {
        let OpRequest { caller, op } = request.map_err(|error| {
            Error::from(error)
                .with_context(format!("the server cannot read this `{}`", O::NAME))
                .hint("use the same release as the server")
        })?;
        let output = run(&store, &principal, &caller, op).await?;
        Ok(serde_json::to_vec(&output)?)
    })
}

/// Returns the handler of the operation with this name.
pub fn find(name: &str) -> Option<&'static OpHandler> {
    HANDLERS.iter().find(|handler| handler.name == name)
}
