//! Reads the headers with which an API says that a list goes on, or that its rate limit is near.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use url::Url;

use super::operation::{ApiOperation, InputLocation};

/// A header is passed on to the caller if one of the words in its name is among these.
const HEADER_WORDS: [&str; 22] = [
    "continuation",
    "count",
    "cursor",
    "etag",
    "hasmore",
    "limit",
    "link",
    "more",
    "next",
    "offset",
    "page",
    "pages",
    "pagination",
    "paging",
    "prev",
    "quota",
    "range",
    "rate",
    "ratelimit",
    "remaining",
    "retry",
    "total",
];

/// Returns whether a header, by its lowercase name, tells about pages, versions or rate limits.
pub fn is_paging_or_rate_limit_header(name: &str) -> bool {
    name.split(['-', '_']).any(|word| HEADER_WORDS.contains(&word))
}

/// Returns the inputs with which `operation` gets the page that a `Link` header (RFC 8288) names as
/// the next. `inputs` are those of the request to `request_url`.
///
/// Returns `None` if there is no next page, or if the operation has no inputs that lead to it.
pub fn next_page_inputs(
    operation: &ApiOperation,
    inputs: &Map<String, Value>,
    request_url: &Url,
    link_header: &str,
    is_key_parameter: impl Fn(&str) -> bool,
) -> Option<Map<String, Value>> {
    let next_url = request_url.join(next_link(link_header)?).ok()?;
    let sent_parameters = query_parameters(request_url);
    let mut next_inputs = inputs.clone();
    for (name, mut values) in query_parameters(&next_url) {
        if sent_parameters.get(&name) == Some(&values) || is_key_parameter(&name) {
            continue;
        }
        let input = operation.inputs.iter().find(
            |input| matches!(&input.location, InputLocation::Query { name: own, .. } if *own == name),
        )?;
        let value = if values.len() == 1 { values.remove(0).into() } else { values.into() };
        next_inputs.insert(input.key.clone(), value);
    }
    (next_inputs != *inputs).then_some(next_inputs)
}

/// Returns the address in a `Link` header that has the relation `next`.
fn next_link(header: &str) -> Option<&str> {
    header.split('<').skip(1).find_map(|link| {
        let (address, parameters) = link.split_once('>')?;
        let mut parameters = parameters.split([';', ',']).filter_map(|pair| pair.split_once('='));
        let (_, relations) =
            parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("rel"))?;
        let mut relations = relations.split(['"', ' ']);
        relations.any(|relation| relation.eq_ignore_ascii_case("next")).then_some(address)
    })
}

fn query_parameters(url: &Url) -> BTreeMap<String, Vec<String>> {
    let mut parameters = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in url.query_pairs() {
        parameters.entry(name.into_owned()).or_default().push(value.into_owned());
    }
    parameters
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_link_is_found_among_others() {
        for (header, next) in [
            (r#"</a?p=1>; rel="prev", </a?p=3,4>; title="x"; rel="next last""#, Some("/a?p=3,4")),
            ("</b>;REL=next", Some("/b")),
            (r#"</next>; rel="last"; title="next""#, None),
        ] {
            assert_eq!(next_link(header), next);
        }
    }
}
