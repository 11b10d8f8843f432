//! Completions, in the real shells.

use crate::real_world;

#[test]
fn each_shell_completes_each_entry_point() {
    let (world, _model) = real_world();
    for shell in ["bash", "zsh", "fish"] {
        world.write(&format!("app/{shell}"), world.ok(&format!("cyborgy completions {shell}")));
    }
    world.write(
        "app/try.bash",
        r#"source ./bash
        try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); set -- $(complete -p "$1" | grep -o '_cy[^ ]*') "$1" "${@: -1}" "${@: -2:1}"; "$@"; echo "${COMPREPLY[@]}"; }
        try cyborgy memory se; try cyborgy-dev skills pul; try cyborgy-mcp --ag; try cyborgy-mcp-dev --ag"#,
    );
    assert_eq!(world.ok("bash try.bash"), "search\npull\n--agent\n--agent");
    assert!(
        world
            .ok("fish -c 'source ./fish; complete -C \"cyborgy-dev mcp install --target gr\"'")
            .starts_with("grok")
    );
    let registered = "zsh -c 'autoload compinit; compinit -u -D; source ./zsh; echo $_comps[cyborgy] $_comps[cyborgy-mcp-dev]'";
    assert_eq!(world.ok(registered), "_cyborgy _cyborgy-mcp-dev");
}
