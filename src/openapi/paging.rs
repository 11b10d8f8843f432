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

/// What a `Link` header (RFC 8288) says about the rest of a list.
pub enum NextPage {
    None,
    /// The same operation gets the next page with these inputs.
    Inputs(Map<String, Value>),
    /// There is a next page, but the document declares no input that leads to it.
    Unreachable,
}

/// Reads the `Link` header of the answer to `inputs`, which were sent to `request_url`.
pub fn next_page(
    operation: &ApiOperation,
    inputs: &Map<String, Value>,
    request_url: &Url,
    link_header: &str,
) -> NextPage {
    let Some(link) = next_link(link_header) else { return NextPage::None };
    let Ok(next_url) = request_url.join(link) else { return NextPage::Unreachable };
    let sent_parameters = query_parameters(request_url);
    let mut next_parameters = query_parameters(&next_url);
    let mut next_inputs = inputs.clone();
    let mut has_new_value = false;
    // Links often have more parameters than the document declares, such as a second cursor.
    for input in &operation.inputs {
        let InputLocation::Query { name, .. } = &input.location else { continue };
        match next_parameters.remove(name) {
            values if values.as_ref() == sent_parameters.get(name) => {}
            None if input.is_required => {}
            None => drop(next_inputs.shift_remove(&input.key)),
            Some(mut values) => {
                let value = if values.len() == 1 { values.remove(0).into() } else { values.into() };
                next_inputs.insert(input.key.clone(), value);
                has_new_value = true;
            }
        }
    }
    if has_new_value { NextPage::Inputs(next_inputs) } else { NextPage::Unreachable }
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
