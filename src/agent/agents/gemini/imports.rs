//! Reads the files that the user's global `GEMINI.md` imports with `@path`.
//!
//! Gemini follows an import only if it stays inside the directory tree of the importing file. In a
//! substitute home, every link leads out of that tree. So we read the imported files by the same
//! rules, and pass their text on as part of our own prompt.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use crate::agent::probe::array_items;
use crate::model::limits;
use crate::sys::env::Env;
use crate::sys::{fs, git, markdown_imports};

/// Returns the text of every file that the user's global instructions import, directly or
/// indirectly, each under a heading that names it. Instructions that cannot be read are skipped.
///
/// The global instructions themselves are left out, because Gemini still reads those.
pub fn read_global_imports(env: &Env, real_home: &Path, settings: &Value) -> String {
    let gemini_dir = real_home.join(".gemini");
    let allowed_root = fs::canonicalize_lenient(&git::project_root(&gemini_dir));
    let may_follow = |path: &Path| path.starts_with(&allowed_root);
    let mut imported_text = String::new();
    for name in instruction_file_names(settings) {
        let path = gemini_dir.join(name);
        let files = markdown_imports::read(env, &path, limits::PROMPT_BYTES, &may_follow);
        for file in files.into_iter().flatten().skip(1) {
            imported_text += &format!(
                "# From {}, which the user's global instructions import\n{}\n\n",
                file.path.display(),
                file.text
            );
        }
    }
    imported_text
}

/// Returns the file names that the global instructions can have: those in the `context.fileName`
/// setting, which is one name or a list of names, and the default name.
fn instruction_file_names(settings: &Value) -> BTreeSet<&str> {
    let setting = &settings["context"]["fileName"];
    let configured_names = array_items(setting).chain([setting]).filter_map(Value::as_str);
    configured_names.chain(["GEMINI.md"]).collect()
}
