//! Defines the production and development profiles, which keep separate state.

use strum::IntoStaticStr;

/// A variant of the program that has its own command names, state folder and server port.
#[derive(Debug, Clone, Copy, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Profile {
    Prod,
    Dev,
}

impl Profile {
    /// Returns the profile's short name.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the name of the main command. The profile's folder in the home directory and its
    /// MCP server are named after it.
    pub fn program(self) -> &'static str {
        match self {
            Self::Prod => "cyborgy",
            Self::Dev => "cyborgy-dev",
        }
    }

    /// Rewrites the commands that `text` suggests, so that they act on this profile.
    ///
    /// A command is recognized by the backtick or the pipe in front of it.
    pub fn rewrite_commands(self, text: &str) -> String {
        let program = self.program();
        let mut rewritten = text.to_owned();
        for prefix in ["`", "| "] {
            rewritten =
                rewritten.replace(&format!("{prefix}cyborgy "), &format!("{prefix}{program} "));
        }
        rewritten
    }

    /// Returns the port in the default address of this profile's server.
    pub fn default_port(self) -> u16 {
        match self {
            Self::Prod => 7420,
            Self::Dev => 7421,
        }
    }

    /// Returns the opposite profile.
    pub fn other(self) -> Self {
        match self {
            Self::Prod => Self::Dev,
            Self::Dev => Self::Prod,
        }
    }

    /// Returns the name of the command that starts this profile's MCP server.
    pub fn mcp_program(self) -> &'static str {
        match self {
            Self::Prod => "cyborgy-mcp",
            Self::Dev => "cyborgy-mcp-dev",
        }
    }
}
