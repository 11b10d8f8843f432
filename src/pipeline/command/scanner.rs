//! Reads a shell script just far enough to know its quoting, and the words of its commands.

/// A function's definition is read as this word and the function's name.
pub const FUNCTION_KEYWORD: &str = "function";

/// One command of a script, without its quotes.
#[derive(Debug, Default)]
pub struct SimpleCommand {
    /// A `$` that the shell takes literally is a space here.
    pub words: Vec<String>,
    /// The text of its here-document.
    pub here_document: String,
    /// Whether it reads the output of the command before it.
    pub is_piped: bool,
    is_in_word: bool,
}

/// What the shell is inside of.
enum Context {
    Single,
    Double,
    Backticks,
    Parentheses,
    Arithmetic,
    Comment,
    HereDocument { end: String, is_literal: bool },
}

#[derive(Default)]
pub struct ShellScanner {
    open: Vec<Context>,
    /// A here-document that starts on the next line.
    announced: Option<Context>,
    current: SimpleCommand,
    /// The commands that the current one is nested in, as by `$(…)`.
    outer: Vec<SimpleCommand>,
    finished: Vec<SimpleCommand>,
}

impl ShellScanner {
    /// Returns a reference to `variable` that is one word here, or `None` where there is no such thing.
    pub fn quoted_reference(&self, variable: &str) -> Option<String> {
        use Context::*;
        match self.open.last() {
            // Bash would evaluate a value in arithmetic.
            Some(Arithmetic | HereDocument { is_literal: true, .. }) => None,
            Some(Single) => Some(format!("'\"${{{variable}}}\"'")),
            Some(Double | HereDocument { .. }) => Some(format!("${{{variable}}}")),
            Some(Backticks | Parentheses | Comment) | None => Some(format!("\"${{{variable}}}\"")),
        }
    }

    pub fn feed(&mut self, text: &str) {
        use Context::*;
        let mut chars = text.char_indices();
        while let Some((at, c)) = chars.next() {
            let before = &text[..at];
            let rest = &text[at + c.len_utf8()..];
            match (self.open.last(), c) {
                (Some(Single), '\'') | (Some(Double), '"') | (Some(Arithmetic), ')') => {
                    self.open.pop();
                }
                (Some(Backticks), '`') | (Some(Parentheses), ')') => self.leave_nested(),
                (Some(Comment), '\n') => {
                    self.open.pop();
                    self.end_line();
                }
                (Some(HereDocument { end, .. }), '\n')
                    if rest.lines().next().map(str::trim) == Some(end) =>
                {
                    self.open.pop();
                }
                (Some(Comment | HereDocument { is_literal: true, .. }), _) => {}
                (Some(Single), _) => self.push_literal(c),
                (_, '\\') => match chars.next() {
                    Some((_, '\n')) | None => {}
                    Some((_, escaped)) => self.push_literal(escaped),
                },
                (_, '`') => self.enter_nested(Backticks),
                (_, '$') if rest.starts_with("((") => {
                    chars.next();
                    self.open.push(Arithmetic);
                }
                (_, '$') if rest.starts_with('(') => {
                    chars.next();
                    self.enter_nested(Parentheses);
                }
                (Some(Arithmetic), '(') => self.open.push(Arithmetic),
                (Some(Double | Arithmetic | HereDocument { .. }), _) => self.push(c),
                (_, '(') if rest.starts_with(')') && !before.ends_with('=') => {
                    chars.next();
                    let name = self.current.words.pop().unwrap_or_default();
                    self.current.words = vec![FUNCTION_KEYWORD.to_owned(), name];
                    self.end_command();
                }
                // This ends a pattern of `case`, which is no command.
                (None, ')') => self.current = SimpleCommand::default(),
                (_, '{')
                    if self.current.words.first().is_some_and(|word| word == FUNCTION_KEYWORD) =>
                {
                    self.end_command();
                }
                (_, '(') => {
                    self.enter_nested(Parentheses);
                    // The items of an array, and arithmetic, are no command.
                    if before.ends_with(['=', '(']) {
                        self.current.words.push(":".to_owned());
                    }
                }
                (_, '\'') => self.open.push(Single),
                (_, '"') => self.open.push(Double),
                (_, '#') if !self.current.is_in_word && !before.ends_with(['"', '\'']) => {
                    self.open.push(Comment);
                }
                (_, '<')
                    if rest.starts_with('<')
                        && !rest.starts_with("<<")
                        && !before.ends_with('<') =>
                {
                    self.announce_here_document(&rest[1..]);
                    self.push(c);
                }
                (_, '\n') => self.end_line(),
                (_, ' ' | '\t') => self.current.is_in_word = false,
                // These are part of a redirection such as `2>&1`, or of a test in `[[ … ]]`.
                (_, '&' | '|')
                    if before.ends_with('>') || rest.starts_with('>') || self.is_in_test() =>
                {
                    self.push(c);
                }
                (_, ';' | '&' | '|') => {
                    self.end_command();
                    self.current.is_piped = c == '|' && !before.ends_with('|');
                }
                _ => self.push(c),
            }
        }
    }

    /// Returns the commands in the order in which they end.
    pub fn finish(mut self) -> Vec<SimpleCommand> {
        self.end_command();
        self.finished.append(&mut self.outer);
        self.finished
    }

    fn announce_here_document(&mut self, rest: &str) {
        let rest = rest.trim_start_matches(['-', ' ']);
        let word = rest.split(|c: char| c.is_whitespace() || ";|&<>)".contains(c)).next();
        let end = word.unwrap_or_default().replace(['\'', '"', '\\'], "");
        self.announced = Some(Context::HereDocument { is_literal: word != Some(&end), end });
    }

    fn is_in_test(&self) -> bool {
        let last_bracket = self.current.words.iter().rfind(|word| *word == "[[" || *word == "]]");
        last_bracket.is_some_and(|bracket| bracket == "[[")
    }

    fn push_literal(&mut self, c: char) {
        self.push(if c == '$' { ' ' } else { c });
    }

    fn push(&mut self, c: char) {
        if let (Some(Context::HereDocument { .. }), Some(reader)) =
            (self.open.last(), self.finished.last_mut())
        {
            return reader.here_document.push(c);
        }
        // A nested command's text is also part of the word that it stands in.
        for outer in &mut self.outer {
            outer.push(c);
        }
        self.current.push(c);
    }

    fn enter_nested(&mut self, context: Context) {
        self.current.push('(');
        self.outer.push(std::mem::take(&mut self.current));
        self.open.push(context);
    }

    fn leave_nested(&mut self) {
        self.open.pop();
        self.end_command();
        self.current = self.outer.pop().unwrap_or_default();
    }

    fn end_line(&mut self) {
        self.end_command();
        self.open.extend(self.announced.take());
    }

    fn end_command(&mut self) {
        if !self.current.words.is_empty() {
            self.finished.push(std::mem::take(&mut self.current));
        }
    }
}

impl SimpleCommand {
    fn push(&mut self, c: char) {
        match self.words.last_mut().filter(|_| self.is_in_word) {
            Some(word) => word.push(c),
            None => self.words.push(c.into()),
        }
        self.is_in_word = true;
    }
}
