//! Reads the recipes of a Makefile or a justfile, which have nearly the same shape.
//!
//! This is no full parser. It only has to find a recipe, and the lines that decide what it does.

use std::collections::BTreeSet;
use std::path::Path;

use super::read_file;
use crate::sys::fs;

/// The starts of the lines that change how every recipe of a Makefile or a justfile runs.
const GLOBAL_SETTINGS: [&str; 7] =
    [".IGNORE", ".ONESHELL", ".SHELLFLAGS", "SHELL", "MAKEFLAGS", "set shell", "alias "];
/// The words in the name of a Make target that show that it checks something, and builds nothing.
const CHECK_WORDS: [&str; 3] = ["test", "check", "lint"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecipeTool {
    Make,
    Just,
}

/// A Makefile or a justfile.
pub struct RecipeFile {
    tool: RecipeTool,
    pub name: String,
    text: String,
}

/// A line that is not indented, with the indented lines that follow it.
struct Block<'a> {
    header: &'a str,
    body: Vec<&'a str>,
}

impl RecipeTool {
    pub fn program(self) -> &'static str {
        match self {
            Self::Make => "make",
            Self::Just => "just",
        }
    }
}

impl RecipeFile {
    /// Reads the file in `dir` that `tool` would use.
    pub fn find(tool: RecipeTool, dir: &Path) -> Option<Self> {
        if tool == RecipeTool::Make {
            let names = ["GNUmakefile", "makefile", "Makefile"];
            return names.into_iter().find_map(|name| Self::read(tool, dir, name));
        }
        fs::list_dir(dir).iter().find_map(|path| {
            let name = path.file_name()?.to_str()?;
            let is_justfile = name.trim_start_matches('.').eq_ignore_ascii_case("justfile");
            is_justfile.then(|| Self::read(tool, dir, name))?
        })
    }

    /// Reads the file `name` in `dir`, together with the files that it includes by a plain path.
    pub fn read(tool: RecipeTool, dir: &Path, name: &str) -> Option<Self> {
        let own_text = read_file(&dir.join(name))?;
        let mut text = own_text.clone();
        for line in own_text.lines() {
            if let Some(("include" | "-include" | "import", paths)) = line.split_once(' ') {
                let paths = paths.split_whitespace().map(|path| path.trim_matches(['\'', '"']));
                for included in paths.filter_map(|path| read_file(&dir.join(path))) {
                    text += &format!("\n{included}");
                }
            }
        }
        Some(Self { tool, name: name.to_owned(), text: text.replace("\\\n", " ") })
    }

    pub fn has_recipe(&self, target: &str) -> bool {
        self.blocks().iter().any(|block| self.targets_of(block).contains(&target))
    }

    /// Returns the target that runs when none is named.
    pub fn default_target(&self) -> Option<&str> {
        let blocks = self.blocks();
        let mut targets = blocks.iter().flat_map(|block| self.targets_of(block));
        targets.find(|target| !target.starts_with('.'))
    }

    /// Returns the commands that `target` runs, including those of the recipes that it depends on.
    ///
    /// A rule that builds a file is left out, and so is a variable that only holds arguments,
    /// because ordinary work adds source files to those.
    pub fn commands_of(&self, target: &str) -> Vec<String> {
        let blocks = self.blocks();
        let mut commands = Vec::new();
        let mut seen = BTreeSet::from([target]);
        let mut pending = vec![target];
        while let Some(target) = pending.pop() {
            for block in blocks.iter().filter(|block| self.targets_of(block).contains(&target)) {
                let (_, after_colon) = split_rule(block.header).unwrap_or_default();
                let (dependencies, inline_command) =
                    after_colon.split_once(';').unwrap_or((after_colon, ""));
                for dependency in dependencies.split_whitespace() {
                    if self.is_task(dependency, &blocks) && seen.insert(dependency) {
                        pending.push(dependency);
                    }
                }
                let lines = [inline_command].into_iter().chain(block.body.iter().copied());
                let lines =
                    lines.map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
                commands.extend(lines.map(|line| expand_program(line, &blocks)));
            }
        }
        commands
    }

    /// Returns the lines that change how every recipe runs.
    pub fn global_settings(&self) -> Vec<String> {
        let is_setting = |line: &&str| GLOBAL_SETTINGS.iter().any(|start| line.starts_with(start));
        self.text.lines().filter(is_setting).map(str::to_owned).collect()
    }

    /// Returns whether `target` is a step of a check, as opposed to something that the check needs.
    fn is_task(&self, target: &str, blocks: &[Block<'_>]) -> bool {
        if self.tool == RecipeTool::Just {
            return true;
        }
        let is_phony = blocks
            .iter()
            .filter_map(|block| block.header.strip_prefix(".PHONY"))
            .any(|names| names.split([':', ' ', '\t']).any(|name| name == target));
        let is_build_step = ["all", "build"].contains(&target);
        let has_check_word = CHECK_WORDS.iter().any(|word| target.contains(word));
        let has_prerequisite_files = blocks.iter().any(|block| {
            self.targets_of(block).contains(&target)
                && split_rule(block.header)
                    .is_some_and(|(_, prerequisites)| prerequisites.contains(['.', '$']))
        });
        !is_build_step && (is_phony || (has_check_word && !has_prerequisite_files))
    }

    fn targets_of<'a>(&self, block: &Block<'a>) -> Vec<&'a str> {
        let Some((before_colon, _)) = split_rule(block.header) else { return Vec::new() };
        let words = before_colon.split_whitespace();
        match self.tool {
            RecipeTool::Make if before_colon.contains('=') => Vec::new(),
            RecipeTool::Make => words.collect(),
            // The other words are the recipe's parameters.
            RecipeTool::Just => words.take(1).map(|name| name.trim_start_matches('@')).collect(),
        }
    }

    fn blocks(&self) -> Vec<Block<'_>> {
        let mut blocks: Vec<Block<'_>> = Vec::new();
        for line in self.text.lines() {
            // A conditional may stand in the middle of a recipe, and decides which lines run.
            let first_word = line.split_whitespace().next().unwrap_or_default();
            let is_conditional =
                ["ifeq", "ifneq", "ifdef", "ifndef", "else", "endif"].contains(&first_word);
            let continues_block =
                line.is_empty() || line.starts_with([' ', '\t', '#']) || is_conditional;
            match blocks.last_mut() {
                Some(block) if continues_block => block.body.push(line),
                Some(_) | None => blocks.push(Block { header: line, body: Vec::new() }),
            }
        }
        blocks
    }
}

/// Splits the first line of a rule at its colon. Returns `None` for any other line.
fn split_rule(line: &str) -> Option<(&str, &str)> {
    let (before, after) = line.split_once(':')?;
    let after = after.trim_start_matches(':');
    let is_assignment = after.starts_with('=');
    (!is_assignment && !line.starts_with('#')).then_some((before, after))
}

/// Replaces a variable at the start of `command`, such as `$(PYTEST)`, with its values.
fn expand_program(command: &str, blocks: &[Block<'_>]) -> String {
    let flags_end = command.len() - command.trim_start_matches(['@', '-', '+']).len();
    let (flags, rest) = command.split_at(flags_end);
    let (program, arguments) = rest.split_once(' ').unwrap_or((rest, ""));
    let name = program.trim_matches(['$', '(', ')', '{', '}']);
    let values: Vec<&str> = blocks
        .iter()
        .filter_map(|block| block.header.split_once('='))
        .filter(|(left, _)| {
            left.trim_end_matches([':', '?', '+', ' ', '\t']).rsplit(' ').next() == Some(name)
        })
        .map(|(_, value)| value.trim())
        .collect();
    if name == program || values.is_empty() {
        return command.to_owned();
    }
    format!("{flags}{} {arguments}", values.join(" "))
}
