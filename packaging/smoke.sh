#!/bin/sh
# Runs a smoke test of the entry points that are on PATH, in a throwaway home directory. It checks
# that a note reaches an agent and the MCP server, and that a cybo and a pipeline run. It needs only
# a POSIX shell and the standard utilities.
set -eu
HOME=$(mktemp -d)
export HOME
trap 'rm -rf "$HOME"' EXIT
unset XDG_CACHE_HOME XDG_DATA_HOME CYBORGY_HOME CYBORGY_CACHE_HOME CYBORGY_DATA_HOME
mkdir "$HOME/bin" "$HOME/project"
cd "$HOME/project"

# A search finds a new note.
cyborgy memory add "Tests need Redis" >/dev/null
cyborgy memory search redis | grep -q "Tests need Redis"

# The note reaches an agent. This fake `claude` prints the system prompt that it is given.
cat >"$HOME/bin/claude" <<'END'
#!/bin/sh
for option; do
    case $option in
    --append-system-prompt-file=*) cat "${option#*=}" ;;
    esac
done
END
chmod +x "$HOME/bin/claude"
PATH=$HOME/bin:$PATH cyborgy claude | grep -q "Tests need Redis"

# The MCP server's `recall` tool finds the note.
print_mcp_requests() {
    cat <<'END'
{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"smoke","version":"1"}}}
{"jsonrpc":"2.0","method":"notifications/initialized"}
{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"recall","arguments":{"query":"redis"}}}
END
}
print_mcp_requests | cyborgy-mcp | grep -q "Tests need Redis"

# A cybo replies to a prompt, using the mock agent.
cybo init --engine mock </dev/null >/dev/null 2>&1
cybo "Hello" </dev/null | grep -q Hello

# A pipeline completes, using the mock agent.
cybervisor init >/dev/null 2>&1
cybervisor "Add rate limiting" --agent mock --json 2>/dev/null | grep -q '"ending": "completed"'

echo "The smoke test passed: $(cyborgy --version)"
