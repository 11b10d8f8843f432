//! Tells source code, tests and generated files apart by their paths.

use std::path::Path;

const SOURCE_EXTENSIONS: [&str; 48] = [
    "bash", "bats", "c", "cc", "cjs", "clj", "cpp", "cs", "css", "cts", "cxx", "dart", "erl", "ex",
    "exs", "fs", "go", "groovy", "h", "hpp", "hs", "java", "jl", "js", "jsx", "kt", "kts", "lua",
    "m", "mjs", "ml", "mts", "nix", "php", "pl", "py", "r", "rb", "rs", "scala", "sh", "sql",
    "svelte", "swift", "t", "ts", "tsx", "vue",
];
const GENERATED_EXTENSIONS: [&str; 10] =
    ["class", "gcda", "gcno", "log", "o", "out", "pid", "profraw", "pyc", "tsbuildinfo"];
const GENERATED_NAMES: [&str; 6] =
    [".coverage", ".ds_store", ".eslintcache", "coverage.xml", "junit.xml", "lcov.info"];
const GENERATED_DIRS: [&str; 2] = ["htmlcov", "lcov-report"];
const TEST_DIRS: [&str; 5] = ["test", "tests", "__tests__", "spec", "t"];
/// The words that mark a test when its file's name starts or ends with one.
const TEST_WORDS: [&str; 3] = ["test", "tests", "spec"];

/// Returns whether the file is code in one of the common languages.
pub fn is_source_code(path: &Path) -> bool {
    SOURCE_EXTENSIONS.contains(&lowercase_extension(path).as_str()) && !is_generated(path)
}

/// Returns whether the file is one that building, testing or running a project leaves behind.
pub fn is_generated(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    GENERATED_EXTENSIONS.contains(&lowercase_extension(path).as_str())
        || GENERATED_NAMES.contains(&name.as_str())
        || path.iter().any(|part| GENERATED_DIRS.iter().any(|dir| part == *dir))
}

/// Returns whether the file is code that holds tests, going by its name or its folder.
pub fn is_test_file(path: &Path) -> bool {
    if !is_source_code(path) {
        return false;
    }
    let is_in_test_dir = path
        .with_file_name("")
        .iter()
        .any(|dir| TEST_DIRS.contains(&dir.to_string_lossy().to_lowercase().as_str()));
    is_in_test_dir || has_test_name(path)
}

/// Returns whether the file has a name by which test runners discover tests.
pub fn has_test_name(path: &Path) -> bool {
    // This splits `test_a`, `a.test` and `ParserTest` alike, and leaves `contest` whole.
    let stem =
        heck::ToSnakeCase::to_snake_case(&*path.file_stem().unwrap_or_default().to_string_lossy());
    let words: Vec<&str> = stem.split('_').collect();
    [words.first(), words.last()].into_iter().flatten().any(|word| TEST_WORDS.contains(word))
}

/// Returns whether a file that looks generated has a kind of name that people give to results.
pub fn may_hold_results(path: &Path) -> bool {
    ["log", "out"].contains(&lowercase_extension(path).as_str()) && !path.ends_with("a.out")
}

fn lowercase_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn test_files_are_known_by_the_usual_conventions() {
        for path in
            ["test_a.py", "a_test.go", "src/a.test.ts", "ParserTest.java", "Tests/a.RS", "test.sh"]
        {
            assert!(is_test_file(Path::new(path)), "{path}");
        }
        for path in
            ["contest.py", "src/latest.rs", "tests/data.json", "specs/1/spec.md", "test_a.py.bak"]
        {
            assert!(!is_test_file(Path::new(path)), "{path}");
        }
    }
}
