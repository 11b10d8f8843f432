//! Every operation by its name, for the server's one route.

use std::pin::Pin;

use serde::{Deserialize, Serialize};

use super::accounts::{tokens, users};
use super::{
    Op, apis, cybos, dump, files, health, memory, release, roles, run, sessions, skills, tunnels,
    workers, workspace,
};
use crate::error::{Error, Result};
use crate::model::access::Principal;
use crate::model::workspace::Caller;
use crate::store::Store;

/// The body of a request to that route.
#[derive(Serialize, Deserialize)]
pub struct OpRequest<C, O> {
    pub caller: C,
    pub op: O,
}

type Answer = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;

pub struct OpHandler {
    pub name: &'static str,
    pub has_large_response: bool,
    /// From the JSON of a [`Request`] to that of the output.
    pub run: fn(Store, Principal, &[u8]) -> Answer,
}

pub const HANDLERS: &[OpHandler] = &[
    of::<apis::AddApi>(),
    of::<apis::CallApi>(),
    of::<apis::ListApis>(),
    of::<apis::ListApiCalls>(),
    of::<apis::RemoveApi>(),
    of::<apis::SearchApis>(),
    of::<apis::SetApiKey>(),
    of::<cybos::RemoveCybo>(),
    of::<cybos::FindCybo>(),
    of::<cybos::ImportCybo>(),
    of::<cybos::ListCybos>(),
    of::<dump::CountRecords>(),
    of::<dump::ExportDump>(),
    of::<dump::FindDamagedRows>(),
    of::<dump::ImportDump>(),
    of::<files::GetFile>(),
    of::<files::ListFiles>(),
    of::<files::SendFile>(),
    of::<health::CheckStore>(),
    of::<memory::EditMemory>(),
    of::<memory::ForgetMemory>(),
    of::<memory::ListMemories>(),
    of::<memory::PurgeMemory>(),
    of::<memory::Recall>(),
    of::<memory::Remember>(),
    of::<memory::RememberAll>(),
    of::<memory::RestoreMemory>(),
    of::<release::AwaitRelease>(),
    of::<roles::AssignRole>(),
    of::<roles::CreateRole>(),
    of::<roles::RemoveRole>(),
    of::<roles::EditRole>(),
    of::<roles::GetRole>(),
    of::<roles::ListRoles>(),
    of::<sessions::IssueAgentToken>(),
    of::<sessions::ClaimTurn>(),
    of::<sessions::DecideApproval>(),
    of::<sessions::GetDiff>(),
    of::<sessions::GetSession>(),
    of::<sessions::ListSessions>(),
    of::<sessions::OpenSession>(),
    of::<sessions::ReadEvents>(),
    of::<sessions::RecordEvents>(),
    of::<sessions::ReleaseHeldTurns>(),
    of::<sessions::RemoveSession>(),
    of::<sessions::SaveDiff>(),
    of::<sessions::SendTurn>(),
    of::<sessions::StartSession>(),
    of::<sessions::StopSession>(),
    of::<skills::RemoveSkill>(),
    of::<skills::DisableSkill>(),
    of::<skills::EnableSkills>(),
    of::<skills::GetSkill>(),
    of::<skills::GetSkillFile>(),
    of::<skills::GetSkillChunks>(),
    of::<skills::ListSkills>(),
    of::<skills::SaveSkill>(),
    of::<skills::SearchSkills>(),
    of::<tokens::CreateToken>(),
    of::<tokens::ListTokens>(),
    of::<tokens::LogOut>(),
    of::<tokens::RevokeToken>(),
    of::<tokens::WhoAmI>(),
    of::<tunnels::CloseTunnel>(),
    of::<tunnels::ListTunnels>(),
    of::<tunnels::OpenTunnel>(),
    of::<users::InviteUser>(),
    of::<users::ListUsers>(),
    of::<users::RemoveUser>(),
    of::<users::ResetUser>(),
    of::<workers::PollAssignments>(),
    of::<workers::UpdateCapabilities>(),
    of::<workers::ListWorkers>(),
    of::<workers::RegisterWorker>(),
    of::<workers::MarkWorkerOffline>(),
    of::<workspace::GetBriefing>(),
    of::<workspace::ListUnmergedWorkspaces>(),
    of::<workspace::GetSharers>(),
    of::<workspace::GetWorkspace>(),
    of::<workspace::ListWorkspaces>(),
    of::<workspace::MergeWorkspace>(),
    of::<workspace::ShareWorkspace>(),
    of::<workspace::SummarizeWorkspaces>(),
];

const fn of<O: Op + 'static>() -> OpHandler {
    OpHandler { name: O::NAME, has_large_response: O::HAS_LARGE_RESPONSE, run: answer::<O> }
}

fn answer<O: Op + 'static>(store: Store, principal: Principal, body: &[u8]) -> Answer {
    let request = serde_json::from_slice::<OpRequest<Caller, O>>(body);
    Box::pin(async move {
        let unreadable = |error| {
            Error::from(error)
                .with_context(format!("the server cannot read this `{}`", O::NAME))
                .hint("use the same release as the server")
        };
        let OpRequest { caller, op } = request.map_err(unreadable)?;
        Ok(serde_json::to_vec(&run(&store, &principal, &caller, op).await?)?)
    })
}
