//! Reads and validates the settings and the pipeline file, with its stages, contracts and
//! templates.

pub mod agent_preferences;
pub mod command;
pub mod contract;
pub mod definition;
pub mod field_names;
pub mod pattern;
pub mod run_limits;
pub mod sandbox;
pub mod settings;
pub mod source;
pub mod speckit;
pub mod status;
pub mod template;
pub mod verifier_config;
pub mod yaml;
pub mod yaml_comments;
pub mod yaml_reader;
