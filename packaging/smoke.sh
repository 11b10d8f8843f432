#!/bin/sh
# Does the main job with the entry points on PATH, in a throwaway home: a note reaches an agent and
# the MCP server, and a pipeline runs. It needs only a POSIX shell and its tools.
set -eu
HOME=$(mktemp -d)
export HOME
trap 'rm -rf "$HOME"' EXIT
unset XDG_CACHE_HOME XDG_DATA_HOME CYBORGY_HOME CYBORGY_CACHE_HOME CYBORGY_DATA_HOME
mkdir "$HOME/bin" "$HOME/project"
cd "$HOME/project"

cyborgy memory add "Tests need Redis" >/dev/null
cyborgy memory search redis | grep -q "Tests need Redis"

cat >"$HOME/bin/claude" <<'END'
#!/bin/sh
for option; do case $option in --append-system-prompt-file=*) cat "${option#*=}" ;; esac; done
END
chmod +x "$HOME/bin/claude"
PATH=$HOME/bin:$PATH cyborgy claude | grep -q "Tests need Redis"

printf '%s\n' '{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{},"clientInfo":{"name":"smoke","version":"1"}}}' \
    '{"jsonrpc":"2.0","method":"notifications/initialized"}' \
    '{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"recall","arguments":{"query":"redis"}}}' |
    cyborgy-mcp | grep -q "Tests need Redis"

cybo init --engine mock </dev/null >/dev/null 2>&1
cybo "Hello" </dev/null | grep -q Hello
cybervisor init >/dev/null 2>&1
cybervisor "Add rate limiting" --agent mock --json 2>/dev/null | grep -q '"ending": "completed"'
echo "The smoke test passed: $(cyborgy --version)"
