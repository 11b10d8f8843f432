//! Scans a shell script for its quoting and the words of its commands. This is not a full parser.

/// The first word of a function definition. The scanner reports `name()` and `function name` alike,
/// as a command made of this keyword and the function's name.
pub const FUNCTION_KEYWORD: &str = "function";

/// One command of a script, with its quotes removed.
#[derive(Debug, Default)]
pub struct SimpleCommand {
    /// The command's words. A literal `$` is stored as a space, so that it cannot be mistaken for a
    /// reference to a variable.
    pub words: Vec<String>,
    /// The text of the command's here-document. It is empty if there is none, or if its delimiter
    /// is quoted.
    pub here_document: String,
    /// Whether the command reads the output of the previous command through a pipe.
    pub is_piped: bool,
    /// Whether the next character continues the last word rather than starting a new one.
    is_in_word: bool,
}

/// A piece of shell syntax that has been opened, and that changes how the text inside it is read.
enum Construct {
    SingleQuotes,
    DoubleQuotes,
    Backticks,
    /// A command substitution, a subshell or another list in parentheses.
    Parentheses,
    /// One level of parentheses in `$((…))`.
    Arithmetic,
    Comment,
    HereDocument {
        /// The line that ends the here-document.
        delimiter: String,
        /// Whether the delimiter was quoted, which turns off all expansion in the text.
        is_literal: bool,
    },
}

/// A scanner that is fed a script piece by piece, and knows the quoting at the current position.
#[derive(Default)]
pub struct ShellScanner {
    /// The constructs around the current position, with the innermost last.
    open_constructs: Vec<Construct>,
    /// A here-document whose `<<` has been read, and whose text starts on the next line.
    pending_here_document: Option<Construct>,
    /// The command that is being read.
    current: SimpleCommand,
    /// The unfinished commands that the current one is nested in, for example through `$(…)`.
    enclosing: Vec<SimpleCommand>,
    /// The commands that have been read completely.
    finished: Vec<SimpleCommand>,
}

impl ShellScanner {
    /// Returns a reference to `variable`, quoted so that its value stays one word at the current
    /// position. Returns `None` where no such reference is possible.
    pub fn quoted_reference(&self, variable: &str) -> Option<String> {
        use Construct::*;
        match self.open_constructs.last() {
            // Bash evaluates a value in arithmetic, and expands nothing in a literal here-document.
            Some(Arithmetic | HereDocument { is_literal: true, .. }) => None,
            // The single quotes are closed before the reference, and opened again after it.
            Some(SingleQuotes) => Some(format!("'\"${{{variable}}}\"'")),
            Some(DoubleQuotes | HereDocument { .. }) => Some(format!("${{{variable}}}")),
            Some(Backticks | Parentheses | Comment) | None => Some(format!("\"${{{variable}}}\"")),
        }
    }

    /// Scans the next piece of the script.
    pub fn feed(&mut self, text: &str) {
        use Construct::*;
        let mut chars = text.char_indices();
        while let Some((index, c)) = chars.next() {
            let before = &text[..index];
            let after = &text[index + c.len_utf8()..];
            // The order of the arms matters: each group assumes that no earlier group has matched.
            match (self.open_constructs.last(), c) {
                // These characters close the innermost construct.
                (Some(SingleQuotes), '\'')
                | (Some(DoubleQuotes), '"')
                | (Some(Arithmetic), ')') => {
                    self.open_constructs.pop();
                }
                (Some(Backticks), '`') | (Some(Parentheses), ')') => self.leave_nested_command(),
                (Some(Comment), '\n') => {
                    self.open_constructs.pop();
                    self.end_line();
                }
                (Some(HereDocument { delimiter, .. }), '\n')
                    if after.lines().next().map(str::trim) == Some(delimiter) =>
                {
                    self.open_constructs.pop();
                }

                // No other character has a special meaning inside these constructs.
                (Some(Comment | HereDocument { is_literal: true, .. }), _) => {}
                (Some(SingleQuotes), _) => self.push_literal(c),

                // Escapes and substitutions also work in double quotes and in here-documents.
                (_, '\\') => match chars.next() {
                    Some((_, '\n')) | None => {}
                    Some((_, escaped)) => self.push_literal(escaped),
                },
                (_, '`') => self.enter_nested_command(Backticks),
                (_, '$') if after.starts_with("((") => {
                    // This consumes the first parenthesis. The second opens a level of its own.
                    chars.next();
                    self.open_constructs.push(Arithmetic);
                }
                (_, '$') if after.starts_with('(') => {
                    chars.next();
                    self.enter_nested_command(Parentheses);
                }
                (Some(Arithmetic), '(') => self.open_constructs.push(Arithmetic),
                (Some(DoubleQuotes | Arithmetic | HereDocument { .. }), _) => self.push(c),

                // From here on, the character is unquoted. `name()` defines a function, whereas
                // `name=()` assigns an empty array.
                (_, '(') if after.starts_with(')') && !before.ends_with('=') => {
                    chars.next();
                    self.end_function_header();
                }
                // An unmatched `)` ends a `case` pattern, which is not a command.
                (None, ')') => self.current = SimpleCommand::default(),
                (_, '{') if self.is_in_function_header() => self.end_command(),
                (_, '(') => {
                    self.enter_nested_command(Parentheses);
                    // `name=(…)` holds array items and `((…))` holds arithmetic. The no-op command
                    // `:` keeps their first word from being taken for a command's name.
                    if before.ends_with(['=', '(']) {
                        self.current.words.push(":".to_owned());
                    }
                }
                (_, '\'') => self.open_constructs.push(SingleQuotes),
                (_, '"') => self.open_constructs.push(DoubleQuotes),
                (_, '#') if !self.current.is_in_word && !before.ends_with(['"', '\'']) => {
                    self.open_constructs.push(Comment);
                }
                (_, '<') if is_here_document_operator(before, after) => {
                    self.expect_here_document(&after[1..]);
                    self.push(c);
                }
                (_, '\n') => self.end_line(),
                (_, ' ' | '\t') => self.current.is_in_word = false,
                // `&` and `|` do not end a command inside a redirection such as `2>&1`, or inside
                // `[[ … ]]`.
                (_, '&' | '|')
                    if before.ends_with('>')
                        || after.starts_with('>')
                        || self.is_in_double_brackets() =>
                {
                    self.push(c);
                }
                (_, ';' | '&' | '|') => {
                    self.end_command();
                    // The second bar of `||` resets the flag that the first one has set.
                    self.current.is_piped = c == '|' && !before.ends_with('|');
                }
                _ => self.push(c),
            }
        }
    }

    /// Returns the script's commands in the order in which they end, so a nested command comes
    /// before the one that contains it.
    pub fn finish(mut self) -> Vec<SimpleCommand> {
        self.end_command();
        self.finished.append(&mut self.enclosing);
        self.finished
    }

    /// Reads the delimiter that follows `<<`, and notes that a here-document starts on the next
    /// line.
    fn expect_here_document(&mut self, after_operator: &str) {
        let is_word_end = |c: char| c.is_whitespace() || ";|&<>)".contains(c);
        let rest = after_operator.trim_start_matches(['-', ' ']);
        let word = rest.split(is_word_end).next().unwrap_or_default();
        let delimiter = word.replace(['\'', '"', '\\'], "");
        let is_literal = delimiter != word;
        self.pending_here_document = Some(Construct::HereDocument { delimiter, is_literal });
    }

    /// Returns whether the current command has a `[[` that has not been closed yet.
    fn is_in_double_brackets(&self) -> bool {
        let last_bracket = self.current.words.iter().rfind(|word| *word == "[[" || *word == "]]");
        last_bracket.is_some_and(|bracket| bracket == "[[")
    }

    fn is_in_function_header(&self) -> bool {
        self.current.words.first().is_some_and(|word| word == FUNCTION_KEYWORD)
    }

    /// Ends the current command at the `()` of a function definition.
    fn end_function_header(&mut self) {
        let name = self.current.words.pop().unwrap_or_default();
        self.current.words = vec![FUNCTION_KEYWORD.to_owned(), name];
        self.end_command();
    }

    /// Appends a character that the shell takes literally. A literal `$` becomes a space, so that
    /// it is not mistaken for a reference to a variable.
    fn push_literal(&mut self, c: char) {
        self.push(if c == '$' { ' ' } else { c });
    }

    /// Appends `c` to the here-document or to the word that is being read.
    fn push(&mut self, c: char) {
        // The command that reads a here-document has ended on the line before its text.
        if let Some(Construct::HereDocument { .. }) = self.open_constructs.last()
            && let Some(command) = self.finished.last_mut()
        {
            command.here_document.push(c);
            return;
        }
        // A nested command's text is also part of the word that contains it.
        for command in &mut self.enclosing {
            command.push(c);
        }
        self.current.push(c);
    }

    fn enter_nested_command(&mut self, construct: Construct) {
        self.current.push('(');
        self.enclosing.push(std::mem::take(&mut self.current));
        self.open_constructs.push(construct);
    }

    fn leave_nested_command(&mut self) {
        self.open_constructs.pop();
        self.end_command();
        self.current = self.enclosing.pop().unwrap_or_default();
    }

    fn end_line(&mut self) {
        self.end_command();
        if let Some(here_document) = self.pending_here_document.take() {
            self.open_constructs.push(here_document);
        }
    }

    fn end_command(&mut self) {
        if !self.current.words.is_empty() {
            self.finished.push(std::mem::take(&mut self.current));
        }
    }
}

impl SimpleCommand {
    /// Appends `c` to the word that is being read, or starts a new word with it.
    fn push(&mut self, c: char) {
        match self.words.last_mut() {
            Some(word) if self.is_in_word => word.push(c),
            _ => self.words.push(c.into()),
        }
        self.is_in_word = true;
    }
}

/// Returns whether a `<` between `before` and `after` starts `<<`, and is not part of `<<<`.
fn is_here_document_operator(before: &str, after: &str) -> bool {
    after.starts_with('<') && !after.starts_with("<<") && !before.ends_with('<')
}
