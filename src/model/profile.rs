//! The two profiles, which keep separate state.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Profile {
    Prod,
    Dev,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Prod => "prod",
            Self::Dev => "dev",
        }
    }

    /// The name of the main command, of its folder in the home directory, and of the MCP server.
    pub fn program(self) -> &'static str {
        match self {
            Self::Prod => "cyborgy",
            Self::Dev => "cyborgy-dev",
        }
    }

    /// A command that we suggest has to act on the profile in use.
    pub fn rewrite_commands(self, text: &str) -> String {
        let own = |text: String, before| {
            text.replace(&format!("{before}cyborgy "), &format!("{before}{} ", self.program()))
        };
        ["`", "| "].into_iter().fold(text.to_owned(), own)
    }

    /// That of its server's built-in address.
    pub fn default_port(self) -> u16 {
        match self {
            Self::Prod => 7420,
            Self::Dev => 7421,
        }
    }

    pub fn other(self) -> Self {
        match self {
            Self::Prod => Self::Dev,
            Self::Dev => Self::Prod,
        }
    }

    pub fn mcp_program(self) -> &'static str {
        match self {
            Self::Prod => "cyborgy-mcp",
            Self::Dev => "cyborgy-mcp-dev",
        }
    }
}
