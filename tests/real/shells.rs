//! Tests the completion scripts in the real Bash, Zsh and Fish.

use crate::real_world;

#[test]
fn each_shell_completes_each_entry_point() {
    let (world, _model) = real_world();
    for shell in ["bash", "zsh", "fish"] {
        let completion_script = world.run_ok(&format!("cyborgy completions {shell}"));
        world.write(&format!("app/{shell}"), completion_script);
    }

    // `try` finds the completion function that is registered for a command. It calls the function
    // as Bash would, with the command, the current word and the previous word. It then prints the
    // completions.
    world.write(
        "app/try.bash",
        r#"source ./bash
        try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); set -- $(complete -p "$1" | grep -o '_cy[^ ]*') "$1" "${@: -1}" "${@: -2:1}"; "$@"; echo "${COMPREPLY[@]}"; }
        try cyborgy memory se; try cyborgy-dev skills pul; try cyborgy-mcp --ag; try cyborgy-mcp-dev --ag"#,
    );
    assert_eq!(world.run_ok("bash try.bash"), "search\npull\n--agent\n--agent");

    let fish_completions = world
        .run_ok("fish -c 'source ./fish; complete -C \"cyborgy-dev mcp install --target gr\"'");
    assert!(fish_completions.starts_with("grok"));

    // For Zsh, the test only checks that the completion functions are registered.
    let zsh_functions = world.run_ok(
        "zsh -c 'autoload compinit; compinit -u -D; source ./zsh; \
         echo $_comps[cyborgy] $_comps[cyborgy-mcp-dev]'",
    );
    assert_eq!(zsh_functions, "_cyborgy _cyborgy-mcp-dev");
}
