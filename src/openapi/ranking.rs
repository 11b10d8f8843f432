//! Scores operations by how well they are what a query describes.
//!
//! The search index finds the candidates. Among those, the words of the query count most where they
//! name the operation: in the first sentence of its summary, and in the last part of its path. The
//! verb of the query has to agree with what the operation does. Every further word of a title or a
//! path counts against it, because it makes the operation more particular than what was asked for.

use std::collections::HashMap;

use heck::ToSnakeCase;

use super::operation::{ApiOperation, OperationSummary};
use crate::model::tokenizer;

/// The weight of the share of the query's words that an operation has.
const COVERAGE_WEIGHT: f64 = 4.0;
/// How much a word of the query counts if it is only in the id, the rest of the title or an earlier
/// part of the path, only in a tag, or only in the description.
const IN_NAME: f64 = 0.85;
const IN_TAGS: f64 = 0.6;
const IN_DESCRIPTION: f64 = 0.45;
/// The weight of the agreement between the query's verb and what the operation does.
const ACTION_WEIGHT: f64 = 1.2;
/// The gain if the operation is named with the very verb of the query.
const SAME_VERB_BONUS: f64 = 0.35;
/// The weights of the share of the title's words, and of those of the path's last part, that are in
/// the query.
const TITLE_WEIGHT: f64 = 0.7;
const RESOURCE_WEIGHT: f64 = 0.7;
/// The loss for each word of the path, and of the id, that is not in the query. A word that only
/// introduces a placeholder, as in `/projects/{id}`, says little.
const PATH_WORD_PENALTY: f64 = 0.2;
const PARENT_WORD_PENALTY: f64 = 0.06;
const ID_WORD_PENALTY: f64 = 0.08;
/// The gain if a query about one thing meets a path that ends in an id.
const SINGLE_ITEM_BONUS: f64 = 0.2;
/// The gain if the query's verb names a whole collection, as "refund a payment" does `POST /refunds`.
const VERB_AS_COLLECTION_BONUS: f64 = 1.6;
const DEPRECATED_PENALTY: f64 = 0.6;
/// The length from which a word matches a longer one that starts with it, as `repo` does.
const MIN_ABBREVIATION_BYTES: usize = 4;

/// A set of the query's terms, with one bit for each.
type TermSet = u64;

/// What an operation does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    List,
    Get,
    Create,
    Update,
    Delete,
}

/// The verbs for each action. The first one stands for the action in the search index.
const VERBS: [(Action, &str); 5] = [
    (Action::List, "list enumerate browse"),
    (Action::Get, "get fetch retrieve read show view look lookup find describe inspect check see"),
    (
        Action::Create,
        "create add new make post send submit start open register insert buy purchase",
    ),
    (Action::Update, "update change edit modify set patch replace rename"),
    (Action::Delete, "delete remove destroy erase drop"),
];
/// The verbs that say more than their action does, and so count like any other word too.
const TELLING_VERBS: [&str; 5] = ["open", "register", "send", "start", "submit"];
const PREPOSITIONS: [&str; 7] = [" by ", " for ", " from ", " in ", " on ", " to ", " with "];
/// The words that only frame a request, as in "how do I…" and "look up … by id".
const FILLER_WORDS: [&str; 8] =
    ["api", "endpoint", "id", "need", "please", "specified", "up", "want"];

impl Action {
    /// Returns the action that a lowercase verb names, also in its form after "it".
    fn of_verb(word: &str) -> Option<Self> {
        let forms = [Some(word), word.strip_suffix('s'), word.strip_suffix("es")];
        let has_word = |verbs: &str| verbs.split(' ').any(|verb| forms.contains(&Some(verb)));
        VERBS.iter().find(|(_, verbs)| has_word(verbs)).map(|(action, _)| *action)
    }

    /// Returns what an operation does, by its method and its path, and by the verb in its name.
    fn of_operation(method: &str, path: &str, id: &str, title: &str) -> Self {
        let id_words = id.to_snake_case();
        let first_word = title.split(' ').next().unwrap_or_default().to_lowercase();
        // An id that was made from the method says nothing that the method does not.
        let id_verbs = id_words.split('_').filter(|word| !word.eq_ignore_ascii_case(method));
        let mut named = [first_word.as_str()].into_iter().chain(id_verbs).filter_map(Self::of_verb);
        let is_item = ends_in_placeholder(path);
        match method {
            "GET" | "HEAD" if named.any(|action| action == Self::List) => Self::List,
            "GET" | "HEAD" if !is_item && is_plural(resource_of(path)) => Self::List,
            "GET" | "HEAD" | "OPTIONS" => Self::Get,
            "DELETE" => Self::Delete,
            "POST" => named.next().unwrap_or(if is_item { Self::Update } else { Self::Create }),
            _ => named.next().filter(|action| *action == Self::Create).unwrap_or(Self::Update),
        }
    }

    fn word(self) -> &'static str {
        let verbs = VERBS.iter().find(|(action, _)| *action == self).map_or("", |entry| entry.1);
        verbs.split(' ').next().unwrap_or_default()
    }

    fn is_reading(self) -> bool {
        matches!(self, Self::List | Self::Get)
    }

    /// Returns how well `other` does for someone who asks for this action, from 0 to 1.
    fn agreement(self, other: Self) -> f64 {
        match (self, other) {
            _ if self == other => 1.0,
            _ if self.is_reading() && other.is_reading() => 0.65,
            (Self::Create, Self::Update) | (Self::Update, Self::Create) => 0.4,
            _ => 0.0,
        }
    }
}

/// Returns the text under which an operation of the API `api` is indexed.
pub fn indexed_text(api: &str, operation: &ApiOperation) -> String {
    let ApiOperation { id, method, path, summary, tags, .. } = operation;
    let action = Action::of_operation(method, path, id, summary).word();
    let resource = resource_of(path);
    format!("{api} {id} {path} {resource} {action} {summary} {}", tags.join(" "))
}

/// Returns `query` with the word under which the index has the action that it asks for.
pub fn expand_query(query: &str) -> String {
    let parsed = Query::parse(query);
    match parsed.action {
        Some(action) => format!("{query} {}", action.word()),
        None => query.to_owned(),
    }
}

/// Returns the score of each operation, which is given with the name of its API. It is `None` if the
/// operation has nothing of the query but its verb.
pub fn score_operations(query: &str, operations: &[(&str, &OperationSummary)]) -> Vec<Option<f64>> {
    let query = Query::parse(query);
    let mut matcher = Matcher { query: &query, known_runs: HashMap::new() };
    let matches: Vec<_> = operations.iter().map(|(api, one)| matcher.compare(api, one)).collect();

    // A term that few of the candidates have tells them apart, and so weighs a little more.
    let weight_of = |index: usize| {
        let count = matches.iter().filter(|found| found.strength_of(1 << index) > 0.0).count();
        if count == 0 { 0.0 } else { 1.0 + 0.1 * (matches.len() as f64 / count as f64).ln() }
    };
    let weights: Vec<f64> = (0..query.terms.len()).map(weight_of).collect();
    let score = |found: &Match| {
        let weighted = weights.iter().enumerate();
        let covered: f64 = weighted.map(|(bit, weight)| weight * found.strength_of(1 << bit)).sum();
        let coverage = covered / weights.iter().sum::<f64>();
        (covered > 0.0).then_some(COVERAGE_WEIGHT * coverage + found.other_score)
    };
    matches.iter().map(score).collect()
}

struct Query {
    /// The stems of the words that say what is meant. The verb is among them, unless it is one of
    /// the [`VERBS`] that say no more than their action.
    terms: Vec<String>,
    /// Each pair of adjacent words written as one, with the terms of those words.
    compounds: Vec<(String, TermSet)>,
    /// The stem of the verb, if it is one of the [`VERBS`].
    verb: Option<String>,
    action: Option<Action>,
    /// Whether the query starts with some other verb, as in "refund a payment".
    has_other_verb: bool,
    is_plural: bool,
}

impl Query {
    fn parse(text: &str) -> Self {
        let snake_case = text.to_snake_case();
        let all_words: Vec<_> = snake_case.split('_').collect();
        let mut words = all_words.clone();
        words.retain(|word| is_meaningful(word));
        if words.is_empty() {
            words.clone_from(&all_words);
        }
        let after_first = all_words.iter().skip_while(|word| Some(*word) != words.first()).skip(1);
        let next_word = after_first.copied().find(|word| !["on", "to"].contains(word));
        let has_article = matches!(next_word, Some("a" | "an" | "the" | "my"));
        // In "posts" and "sets", the plural is far more likely than the verb.
        let starts_with_plural = words.first().is_some_and(|word| is_plural(word));
        let verb = words.first().copied().filter(|_| !starts_with_plural || has_article);
        let mut action = verb.and_then(Action::of_verb);
        let verb = action.and(verb).map(stem);
        if action.is_some() && words.len() > 1 && !TELLING_VERBS.contains(&words[0]) {
            words.remove(0);
        }
        let is_plural = all_words.contains(&"all") || words.iter().any(|word| is_plural(word));
        if action == Some(Action::Get) && is_plural && !has_article {
            action = Some(Action::List);
        }

        let mut terms = Vec::new();
        let mut compounds = Vec::new();
        let mut previous: Option<(&str, TermSet)> = None;
        for word in words {
            let mut word_terms = 0;
            for term in tokenizer::tokenize_query(word) {
                if terms.len() < TermSet::BITS as usize {
                    word_terms |= 1 << terms.len();
                    terms.push(term);
                }
            }
            if let Some((previous_word, previous_terms)) = previous {
                compounds
                    .push((stem(&format!("{previous_word}{word}")), previous_terms | word_terms));
            }
            previous = Some((word, word_terms));
        }
        let has_other_verb = action.is_none() && has_article && !starts_with_plural;
        Self { terms, compounds, verb, action, has_other_verb, is_plural }
    }

    /// Returns the terms of the query that a stem stands for.
    fn terms_in(&self, stem: &str, allows_abbreviation: bool) -> TermSet {
        let abbreviates = |short: &str, long: &str| {
            allows_abbreviation && short.len() >= MIN_ABBREVIATION_BYTES && long.starts_with(short)
        };
        let mut found = 0;
        for (bit, term) in self.terms.iter().enumerate() {
            if term == stem || abbreviates(term, stem) || abbreviates(stem, term) {
                found |= 1 << bit;
            }
        }
        let compounds = self.compounds.iter().filter(|(compound, _)| compound == stem);
        compounds.fold(found, |found, (_, terms)| found | terms)
    }

    /// Returns how well an operation that does `action` suits this query, from 0 to 1.
    fn agreement(&self, action: Action) -> f64 {
        match (self.action, action) {
            (Some(wanted), _) => wanted.agreement(action),
            (None, Action::Create) if self.has_other_verb => 0.5,
            (None, Action::Update) if self.has_other_verb => 0.35,
            (None, Action::Delete) if self.has_other_verb => 0.3,
            (None, _) if self.has_other_verb => 0.0,
            (None, Action::List) if self.is_plural => 0.4,
            (None, Action::List | Action::Get) => 0.3,
            (None, _) => 0.0,
        }
    }
}

/// What some words of an operation have in common with the query.
#[derive(Clone, Copy, Default)]
struct Overlap {
    terms: TermSet,
    has_verb: bool,
    /// The numbers of meaningful words that are, and that are not, in the query.
    matched_count: u32,
    other_count: u32,
}

impl Overlap {
    fn add(self, other: Self) -> Self {
        Self {
            terms: self.terms | other.terms,
            has_verb: self.has_verb || other.has_verb,
            matched_count: self.matched_count + other.matched_count,
            other_count: self.other_count + other.other_count,
        }
    }

    /// Returns the share of the words that are in the query.
    fn precision(self) -> f64 {
        f64::from(self.matched_count) / f64::from((self.matched_count + self.other_count).max(1))
    }
}

/// How one operation compares with the query.
struct Match {
    /// The terms that it has, with how much they count there, from the most to the least.
    terms_by_strength: [(TermSet, f64); 4],
    /// The part of its score that does not depend on the other candidates.
    other_score: f64,
}

impl Match {
    fn strength_of(&self, term: TermSet) -> f64 {
        let found = self.terms_by_strength.iter().find(|(terms, _)| terms & term != 0);
        found.map_or(0.0, |(_, strength)| *strength)
    }
}

struct Matcher<'a> {
    query: &'a Query,
    /// The result for each run of letters and digits, as the candidates share most of their words.
    known_runs: HashMap<&'a str, Overlap>,
}

impl<'a> Matcher<'a> {
    fn compare(&mut self, api: &'a str, operation: &'a OperationSummary) -> Match {
        let OperationSummary { id, method, path, summary, tags, is_deprecated, .. } = operation;
        let (title_text, description) = summary.split_once(". ").unwrap_or((summary, ""));
        // What comes after a preposition, as in "list the pins in a channel", is not the subject.
        let subject_end = PREPOSITIONS.iter().filter_map(|word| title_text.find(word)).min();
        let (subject_text, rest_of_title) =
            title_text.split_at(subject_end.unwrap_or(title_text.len()));
        let subject = self.overlap(subject_text);
        let title = subject.add(self.overlap(rest_of_title));
        let resource = self.overlap(resource_of(path));
        let id_words = self.overlap(id);

        let mut path_words = Overlap::default();
        let mut penalty = ID_WORD_PENALTY * f64::from(id_words.other_count);
        let mut segments = path.split('/').peekable();
        while let Some(segment) = segments.next() {
            let words = self.overlap(fixed_start(segment));
            let is_parent = segments.peek().is_some_and(|next| next.starts_with('{'));
            let word_penalty = if is_parent { PARENT_WORD_PENALTY } else { PATH_WORD_PENALTY };
            penalty += word_penalty * f64::from(words.other_count);
            path_words = path_words.add(words);
        }
        let name = id_words.add(path_words).add(self.overlap(api));

        let query = self.query;
        let action = Action::of_operation(method, path, id, title_text);
        let may_create = query.has_other_verb || query.action == Some(Action::Create);
        let is_about_one_item = !query.is_plural && !may_create;
        // The verb is the first term.
        let is_only_the_verb = path_words.terms == 1 && path_words.other_count == 0;
        let creates_verb = query.has_other_verb && action == Action::Create && is_only_the_verb;
        let adjustments = [
            (creates_verb, VERB_AS_COLLECTION_BONUS),
            (title.has_verb || name.has_verb, SAME_VERB_BONUS),
            (is_about_one_item && ends_in_placeholder(path), SINGLE_ITEM_BONUS),
            (*is_deprecated, -DEPRECATED_PENALTY),
        ];
        let adjustments = adjustments.iter().filter(|(applies, _)| *applies);
        let other_score = ACTION_WEIGHT * query.agreement(action)
            + TITLE_WEIGHT * title.precision()
            + RESOURCE_WEIGHT * resource.precision()
            + adjustments.map(|(_, amount)| amount).sum::<f64>()
            - penalty;
        let terms_by_strength = [
            (subject.terms | resource.terms, 1.0),
            (title.terms | name.terms, IN_NAME),
            (tags.iter().fold(0, |terms, tag| terms | self.overlap(tag).terms), IN_TAGS),
            (self.overlap(description).terms, IN_DESCRIPTION),
        ];
        Match { terms_by_strength, other_score }
    }

    fn overlap(&mut self, text: &'a str) -> Overlap {
        let runs = text.split(|c: char| !c.is_alphanumeric()).filter(|run| !run.is_empty());
        runs.fold(Overlap::default(), |total, run| {
            total.add(*self.known_runs.entry(run).or_insert_with(|| compare_run(self.query, run)))
        })
    }
}

/// Compares a run of letters and digits, such as `listDaemonSets`, with the query.
fn compare_run(query: &Query, run: &str) -> Overlap {
    let snake_case = run.to_snake_case();
    let words: Vec<_> = snake_case.split('_').collect();
    let compound_terms =
        |pair: Option<&[&str]>| pair.map_or(0, |pair| query.terms_in(&stem(&pair.concat()), false));
    let mut overlap = Overlap::default();
    for (index, word) in words.iter().enumerate() {
        let stems = tokenizer::tokenize_document(word);
        let own_terms = stems.iter().fold(0, |terms, stem| terms | query.terms_in(stem, true));
        let with_previous =
            compound_terms(index.checked_sub(1).and_then(|at| words.get(at..=index)));
        let terms = own_terms | with_previous | compound_terms(words.get(index..index + 2));
        overlap.terms |= terms;
        overlap.has_verb |= query.verb.as_ref().is_some_and(|verb| stems.contains(verb));
        // A word that only starts with one of the query's, as `usergroup` does, may be another thing.
        let is_longer = stems.iter().all(|stem| {
            query.terms_in(stem, false) == 0
                && !query.terms.iter().any(|term| term.starts_with(stem))
        });
        if terms != 0 && !(is_longer && terms == own_terms) {
            overlap.matched_count += 1;
        } else if is_content_word(word) {
            overlap.other_count += 1;
        }
    }
    overlap
}

/// Returns whether a word of an operation makes it more particular, as a verb or a version does not.
fn is_content_word(word: &str) -> bool {
    let is_version = word.contains(|c: char| c.is_ascii_digit());
    // "All" is a stop word, but an operation that has it is for a wider scope than the usual one.
    word == "all" || (is_meaningful(word) && !is_version && Action::of_verb(word).is_none())
}

fn is_meaningful(word: &str) -> bool {
    !tokenizer::is_stop_word(word) && !FILLER_WORDS.contains(&word)
}

fn stem(word: &str) -> String {
    tokenizer::tokenize_document(word).into_iter().next().unwrap_or_default()
}

fn is_plural(word: &str) -> bool {
    word.ends_with('s') && !["ss", "us", "is", "sms"].iter().any(|ending| word.ends_with(ending))
}

/// Returns the last part of a path that is not a placeholder, without an ending such as `.json`.
fn resource_of(path: &str) -> &str {
    path.rsplit('/').map(fixed_start).find(|segment| !segment.is_empty()).unwrap_or_default()
}

fn fixed_start(segment: &str) -> &str {
    let start = segment.split('{').next().unwrap_or_default();
    start.strip_suffix(".json").unwrap_or(start)
}

fn ends_in_placeholder(path: &str) -> bool {
    path.trim_end_matches('/').trim_end_matches(".json").ends_with('}')
}
