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
pub struct Request<C, O> {
    pub caller: C,
    pub op: O,
}

type Answer = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;

pub struct Entry {
    pub name: &'static str,
    pub has_large_answer: bool,
    /// From the JSON of a [`Request`] to that of the output.
    pub run: fn(Store, Principal, &[u8]) -> Answer,
}

pub const ALL: &[Entry] = &[
    of::<apis::AddApi>(),
    of::<apis::CallApi>(),
    of::<apis::ListApis>(),
    of::<apis::ListCalls>(),
    of::<apis::RemoveApi>(),
    of::<apis::SearchApis>(),
    of::<apis::SetApiKey>(),
    of::<cybos::RemoveCybo>(),
    of::<cybos::FindCybo>(),
    of::<cybos::ImportCybo>(),
    of::<cybos::ListCybos>(),
    of::<dump::Count>(),
    of::<dump::Export>(),
    of::<dump::FindDamage>(),
    of::<dump::Import>(),
    of::<files::GetFile>(),
    of::<files::ListFiles>(),
    of::<files::SendFile>(),
    of::<health::CheckStore>(),
    of::<memory::EditMemory>(),
    of::<memory::Forget>(),
    of::<memory::ListMemories>(),
    of::<memory::Purge>(),
    of::<memory::Recall>(),
    of::<memory::Remember>(),
    of::<memory::RememberAll>(),
    of::<memory::Restore>(),
    of::<release::AwaitRelease>(),
    of::<roles::AssignRole>(),
    of::<roles::CreateRole>(),
    of::<roles::RemoveRole>(),
    of::<roles::EditRole>(),
    of::<roles::GetRole>(),
    of::<roles::ListRoles>(),
    of::<sessions::AdmitAgent>(),
    of::<sessions::ClaimTurn>(),
    of::<sessions::Decide>(),
    of::<sessions::GetDiff>(),
    of::<sessions::GetSession>(),
    of::<sessions::ListSessions>(),
    of::<sessions::OpenSession>(),
    of::<sessions::ReadEvents>(),
    of::<sessions::RecordEvents>(),
    of::<sessions::ReleaseTurns>(),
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
    of::<skills::GetSkillPieces>(),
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
    of::<workers::AwaitOrders>(),
    of::<workers::DescribeWorker>(),
    of::<workers::ListWorkers>(),
    of::<workers::RegisterWorker>(),
    of::<workers::SignOff>(),
    of::<workspace::GetBriefing>(),
    of::<workspace::GetLeftBehind>(),
    of::<workspace::GetSharers>(),
    of::<workspace::GetWorkspace>(),
    of::<workspace::ListWorkspaces>(),
    of::<workspace::Merge>(),
    of::<workspace::Share>(),
    of::<workspace::SummarizeWorkspaces>(),
];

const fn of<O: Op + 'static>() -> Entry {
    Entry { name: O::NAME, has_large_answer: O::HAS_LARGE_ANSWER, run: answer::<O> }
}

fn answer<O: Op + 'static>(store: Store, principal: Principal, body: &[u8]) -> Answer {
    let request = serde_json::from_slice::<Request<Caller, O>>(body);
    Box::pin(async move {
        let unreadable = |error| {
            Error::from(error)
                .within(format!("the server cannot read this `{}`", O::NAME))
                .hint("use the same release as the server")
        };
        let Request { caller, op } = request.map_err(unreadable)?;
        Ok(serde_json::to_vec(&run(&store, &principal, &caller, op).await?)?)
    })
}
