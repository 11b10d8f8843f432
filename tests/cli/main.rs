//! Tests of the commands, which run the built binary in isolated home folders.
//!
//! These tests need nothing but Rust and `/bin/sh`.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

/// Asserts that output matches an inline snapshot, after masking ids, versions and dates.
///
/// The masks for ids and dates are as wide as the text that they replace, so tables stay aligned.
macro_rules! assert_output {
    ($output:expr, @$snapshot:literal) => {
        insta::with_settings!(
            {
                filters => vec![
                    (r"\b[0-9a-f]{16}\b", "[ID------------]"),
                    (r"\d{4}-\d\d-\d\d", "[DATE----]"),
                    (r"local:[0-9a-f]{8}:", "local:[DEVICE]:"),
                ]
            },
            { insta::assert_snapshot!($output, @$snapshot) }
        )
    };
}

mod access;
mod acp_stand_ins;
mod agent_socket;
mod api_answers;
mod api_credentials;
mod api_documents;
mod apis;
mod approvals;
mod cybo;
mod doctor;
mod driver;
mod dump;
mod entry_points;
mod erasure;
mod files;
mod gemini_home;
mod history;
mod history_formats;
mod history_sync;
mod install;
mod launcher;
mod login;
mod mcp;
mod mcp_servers;
mod memory;
mod memory_import;
mod migration;
mod notifications;
mod op_streams;
mod overlays;
mod page_forms;
mod page_library;
mod page_states;
mod page_workers;
mod pages;
mod pipeline_backups;
mod pipeline_budgets;
mod pipeline_files;
mod pipeline_guards;
mod pipeline_limits;
mod pipeline_outcomes;
mod pipeline_reports;
mod pipeline_sessions;
mod pipeline_verdicts;
mod pipelines;
mod probes;
mod project_file;
mod project_local;
mod prompt_hook;
mod queued_turns;
mod roles;
mod secrets;
mod server;
mod session_faults;
mod session_folders;
mod session_runner;
mod sessions;
mod setup;
mod skill_plugins;
mod skills;
mod skills_edit;
mod stand_ins;
mod store;
mod structure;
mod team_safety;
mod tidy;
mod tunnels;
mod verifier_responses;
mod warm_agents;
mod workspace;
mod workspace_changes;
mod wrappers;
