//! Defines the names of the tools that the MCP server offers to agents.

pub const REMEMBER: &str = "remember";
pub const RECALL: &str = "recall";
pub const FORGET: &str = "forget";
pub const SEARCH_SKILLS: &str = "search_skills";
pub const LOAD_SKILL: &str = "load_skill";
pub const GET_WORKSPACE: &str = "get_workspace";
pub const SESSION_HISTORY: &str = "session_history";
pub const SEARCH_HISTORY: &str = "search_history";
pub const SEND_FILE_TO_USER: &str = "send_file_to_user";
pub const SHOW_FILE: &str = "show_file";
pub const SEARCH_APIS: &str = "search_apis";
pub const CALL_API: &str = "call_api";
pub const OPEN_TUNNEL: &str = "open_tunnel";
pub const CLOSE_TUNNEL: &str = "close_tunnel";

/// The tools that an agent launched by a wrapper command, such as `cyborgy claude`, may call
/// without asking the user. [`CALL_API`] and [`OPEN_TUNNEL`] are the only tools that are left out.
pub const PRE_APPROVED: [&str; 12] = [
    REMEMBER,
    RECALL,
    FORGET,
    SEARCH_SKILLS,
    LOAD_SKILL,
    GET_WORKSPACE,
    SESSION_HISTORY,
    SEARCH_HISTORY,
    SEND_FILE_TO_USER,
    SHOW_FILE,
    SEARCH_APIS,
    CLOSE_TUNNEL,
];
