//! Works out from a document how its API takes a credential.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::outline::RawOperation;
use super::servers::Servers;
use crate::openapi::auth::{self, Auth, AuthScheme, KeyPlace};
use crate::openapi::media_type;
use crate::openapi::schema::array_items;

/// The names, in lowercase and without punctuation, that only a parameter for the API's key has.
const KEY_NAMES: [&str; 5] = ["apikey", "apitoken", "authtoken", "xapikey", "xauthtoken"];
/// The names that such a parameter has as well. It counts if its description has one of the phrases.
const VAGUE_KEY_NAMES: [&str; 3] = ["accesstoken", "key", "token"];
const KEY_PHRASES: [&str; 4] = ["api key", "api token", "authentication", "authorization"];
/// The number of operations from which a parameter that most of them have is taken for the key.
const MIN_KEY_PARAMETER_USES: usize = 3;
/// The number of combinations of schemes that are considered.
const MAX_REQUIREMENTS: usize = 50;
/// The number of schemes that one request may need at once.
const MAX_COMBINED_SCHEMES: usize = 4;

/// What the operations of a document say about the credential.
#[derive(Default)]
pub struct SecuritySurvey {
    operation_count: usize,
    /// The number of operations that accept each set of schemes, by the names of those.
    requirements: BTreeMap<Vec<String>, usize>,
    /// The number of operations that have each parameter with one of the [`KEY_NAMES`], and the
    /// scheme for its first use.
    key_parameters: BTreeMap<String, (usize, Option<AuthScheme>)>,
    /// The number of operations that require each parameter, as the scheme that would fill it in.
    required_places: BTreeMap<AuthScheme, usize>,
}

/// How an API takes its credential.
pub struct Security {
    pub auth: Auth,
    /// The other ways that the document offers.
    pub alternatives: Vec<Auth>,
    /// The places that carry a key, and so are never an input.
    key_places: Vec<KeyPlace>,
    /// The name of the parameter in which most operations ask for the bearer token once more.
    key_parameter: Option<String>,
    /// The names of the schemes for OAuth's client credentials.
    oauth_names: Vec<String>,
}

impl SecuritySurvey {
    pub fn add(&mut self, operation: &RawOperation<'_>) {
        self.operation_count += 1;
        for requirement in array_items(&operation.fields["security"]) {
            let names = requirement.as_object().into_iter().flat_map(|map| map.keys().cloned());
            let names: Vec<_> = names.collect();
            if self.requirements.len() < MAX_REQUIREMENTS || self.requirements.contains_key(&names)
            {
                *self.requirements.entry(names).or_default() += 1;
            }
        }
        for parameter in &operation.parameters {
            let name = parameter["name"].as_str().unwrap_or_default();
            if let Some(scheme) = key_scheme(parameter) {
                if parameter["required"] == true {
                    *self.required_places.entry(scheme.clone()).or_default() += 1;
                }
                self.count_key_parameter(name, parameter, Some(scheme));
            }
        }
        let content = &operation.fields["requestBody"]["content"];
        let forms = [media_type::FORM, media_type::MULTIPART_FORM].iter();
        let fields = forms.filter_map(|form| content[form]["schema"]["properties"].as_object());
        for (name, field) in fields.take(1).flatten() {
            self.count_key_parameter(name, field, None);
        }
    }

    fn count_key_parameter(&mut self, name: &str, definition: &Value, scheme: Option<AuthScheme>) {
        let plain_name = name.to_lowercase().replace(['-', '_'], "");
        let is_described_as_key = || {
            let description = definition["description"].as_str().unwrap_or_default().to_lowercase();
            KEY_PHRASES.iter().any(|phrase| description.contains(phrase))
        };
        if KEY_NAMES.contains(&&*plain_name)
            || (VAGUE_KEY_NAMES.contains(&&*plain_name) && is_described_as_key())
        {
            let (count, first_scheme) = self.key_parameters.entry(name.to_owned()).or_default();
            *count += 1;
            *first_scheme = first_scheme.take().or(scheme);
        }
    }

    /// Decides how the credential is sent: in the way that the user has `chosen`, or else in the one
    /// that fits `credential` best and that most operations accept.
    pub fn finish(
        mut self,
        schemes: &Value,
        servers: &Servers,
        chosen: Option<Auth>,
        credential: Option<&str>,
    ) -> Security {
        let definitions = || schemes.as_object().into_iter().flatten();
        for (name, _) in definitions().take(MAX_REQUIREMENTS) {
            self.requirements.entry(vec![name.clone()]).or_default();
        }
        let mut offers: Vec<(Auth, usize)> = Vec::new();
        for (names, count) in &self.requirements {
            let choices = names.iter().map(|name| parse_scheme(name, &schemes[name], servers));
            offers.extend(combine(choices.collect()).into_iter().map(|auth| (auth, *count)));
        }
        // Documents often list keys that are needed together as if each were enough. That shows
        // in their parameters, or in a credential of several lines.
        let keys = definitions().filter(|(_, scheme)| scheme["type"] == "apiKey");
        let keys: Vec<_> = keys.map(|(name, scheme)| parse_scheme(name, scheme, servers)).collect();
        let is_mostly_required = |scheme: &AuthScheme| {
            self.required_places.get(scheme).is_some_and(|count| 2 * count > self.operation_count)
        };
        let mut required_keys = keys.clone();
        required_keys.retain(|ways| ways.iter().any(is_mostly_required));
        if required_keys.len() > 1 {
            offers = combine(required_keys).into_iter().map(|auth| (auth, 0)).collect();
        } else if credential.is_some_and(|text| auth::credential_lines(text).count() > 1) {
            offers.extend(combine(keys).into_iter().map(|auth| (auth, 0)));
        }
        let key_parameter = self.key_parameters.into_iter().max_by_key(|(_, (count, _))| *count);
        let key_parameter = key_parameter.filter(|(_, (count, _))| {
            *count >= MIN_KEY_PARAMETER_USES && 2 * count > self.operation_count
        });
        let has_schemes = !offers.is_empty();
        if !has_schemes
            && chosen.is_none()
            && credential.is_some()
            && let Some((_, (count, Some(scheme)))) = &key_parameter
        {
            offers.push((Auth(vec![scheme.clone()]), *count));
        }
        offers.sort_by_key(|(auth, count)| {
            (Reverse(fit(auth, credential)), Reverse(*count), auth.0.clone())
        });

        let mut alternatives: Vec<Auth> = Vec::new();
        for (auth, _) in offers {
            if !alternatives.contains(&auth) {
                alternatives.push(auth);
            }
        }
        let auth = chosen.or(alternatives.first().cloned()).unwrap_or_default();
        let all_schemes = alternatives.iter().chain([&auth]).flat_map(|auth| &auth.0);
        let key_places = all_schemes.map(AuthScheme::place).collect();
        alternatives.retain(|other| *other != auth);
        let has_client_flow = |scheme: &Value| scheme["flows"]["clientCredentials"].is_object();
        let oauth_names = definitions().filter(|(_, scheme)| has_client_flow(scheme));
        // Beside any other scheme, such a parameter is more likely to be a second credential.
        let is_token =
            matches!(auth.0[..], [AuthScheme::Bearer | AuthScheme::ClientCredentials { .. }]);
        let key_parameter = key_parameter.filter(|_| has_schemes && is_token);
        Security {
            auth,
            alternatives,
            key_places,
            key_parameter: key_parameter.map(|(name, _)| name),
            oauth_names: oauth_names.map(|(name, _)| name.clone()).collect(),
        }
    }
}

impl Security {
    /// Returns whether a scheme puts a key in `place`.
    pub fn is_scheme_place(&self, place: &KeyPlace) -> bool {
        self.key_places.iter().any(|own| own.is_same_as(place))
    }

    /// Returns the name of the parameter in which operations ask for the bearer token once more.
    pub fn key_parameter(&self) -> Option<&str> {
        self.key_parameter.as_deref()
    }

    /// Returns the scopes that a token from client credentials needs for an operation.
    pub fn scopes(&self, operation: &RawOperation<'_>) -> Vec<String> {
        let requirements = array_items(&operation.fields["security"]).iter();
        let mut lists = requirements.flat_map(|requirement| {
            self.oauth_names.iter().filter_map(|name| requirement.get(name))
        });
        let scopes = array_items(lists.next().unwrap_or(&Value::Null)).iter();
        let scopes: BTreeSet<_> = scopes.filter_map(Value::as_str).map(str::to_owned).collect();
        scopes.into_iter().collect()
    }
}

/// Returns the ways in which a security scheme of the document can be used.
fn parse_scheme(name: &str, scheme: &Value, servers: &Servers) -> Vec<AuthScheme> {
    let text_of = |key: &str| scheme[key].as_str().unwrap_or_default().to_lowercase();
    match (text_of("type").as_str(), text_of("scheme").as_str()) {
        ("http", "basic") => vec![AuthScheme::Basic],
        ("http", "bearer") | ("openidconnect", _) => vec![AuthScheme::Bearer],
        ("http", _) => vec![AuthScheme::Header("Authorization".to_owned())],
        ("oauth2", _) => {
            let token_url = scheme["flows"]["clientCredentials"]["tokenUrl"].as_str();
            let token_url = token_url.and_then(|url| servers.resolve_token_url(url));
            let client = token_url
                .filter(auth::is_token_url)
                .map(|token_url| AuthScheme::ClientCredentials { token_url, scopes: Vec::new() });
            client.into_iter().chain([AuthScheme::Bearer]).collect()
        }
        ("apikey", _) => {
            // Swagger 2 has no bearer scheme, so documents describe one in words.
            let words = name.to_lowercase() + &text_of("description");
            if text_of("name") == "authorization" && words.contains("bearer") {
                return vec![AuthScheme::Bearer];
            }
            key_scheme(scheme).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

/// Returns the scheme that puts a key where the `in` and `name` of `definition` say.
fn key_scheme(definition: &Value) -> Option<AuthScheme> {
    format!("{}:{}", definition["in"].as_str()?, definition["name"].as_str()?).parse().ok()
}

/// Returns the ways to satisfy a requirement. `choices` has the ways to use each of its schemes.
fn combine(mut choices: Vec<Vec<AuthScheme>>) -> Vec<Auth> {
    if choices.len() == 1 {
        return choices.remove(0).into_iter().map(|scheme| Auth(vec![scheme])).collect();
    }
    let mut schemes: Vec<AuthScheme> = Vec::new();
    for scheme in choices.into_iter().filter_map(|ways| ways.into_iter().next()) {
        // Some documents require two schemes that use the same header, and mean either of them.
        if !schemes.iter().any(|other| other.place().is_same_as(&scheme.place())) {
            schemes.push(scheme);
        }
    }
    let is_usable = (1..=MAX_COMBINED_SCHEMES).contains(&schemes.len());
    if is_usable { vec![Auth(schemes)] } else { Vec::new() }
}

/// How well the form of a credential agrees with a way to send it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    Impossible,
    Unlikely,
    Possible,
    Likely,
}

fn fit(auth: &Auth, credential: Option<&str>) -> Fit {
    let Some(credential) = credential else { return Fit::Possible };
    let Ok(keys) = auth.split_credential(credential) else { return Fit::Impossible };
    let fits = keys.into_iter().map(|(scheme, line)| {
        let key = auth::strip_label(line, "Authorization:");
        let has_label = |label| auth::strip_label(key, label) != key;
        match scheme {
            AuthScheme::Bearer if has_label("Bearer ") => Fit::Likely,
            AuthScheme::Basic if has_label("Basic ") => Fit::Likely,
            AuthScheme::Basic | AuthScheme::ClientCredentials { .. } => {
                if key.contains(':') && !key.contains(' ') { Fit::Likely } else { Fit::Unlikely }
            }
            _ => Fit::Possible,
        }
    });
    fits.min().unwrap_or(Fit::Impossible)
}
