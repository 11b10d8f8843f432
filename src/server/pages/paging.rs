//! Splits a long list into pages.

use maud::{Markup, html};

use super::components::url_with_query;

/// The number of items on one page.
const PAGE_SIZE: u32 = 100;

/// One page of a list.
pub struct Page<T> {
    pub items: Vec<T>,
    /// The number of pages before this one.
    index: u32,
    has_more: bool,
}

/// Returns how many items have to be read from the start of a list, for the page with this index.
pub fn limit_for(index: u32) -> u32 {
    index.saturating_add(1).saturating_mul(PAGE_SIZE).saturating_add(1)
}

impl<T> Page<T> {
    /// Takes the page with this index from the start of a list.
    pub fn new(list: Vec<T>, index: u32) -> Self {
        let mut rest = list.into_iter().skip(index.saturating_mul(PAGE_SIZE) as usize);
        let items = rest.by_ref().take(PAGE_SIZE as usize).collect();
        Self { items, index, has_more: rest.next().is_some() }
    }

    /// Renders the links to the pages before and after this one, which keep `params`.
    pub fn links(&self, path: &str, params: &[(&str, &str)]) -> Markup {
        let url =
            |index: u32| url_with_query(path, &[params, &[("page", &index.to_string())]].concat());
        html! {
            @if self.index > 0 || self.has_more {
                p.line {
                    @if self.index > 0 { a.button.quiet href=(url(self.index - 1)) { "Previous" } }
                    @if self.has_more { a.button.quiet href=(url(self.index + 1)) { "Next" } }
                }
            }
        }
    }
}
