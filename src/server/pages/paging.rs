//! Splits a long list into pages, and searches a list that is read whole.

use maud::{Markup, html};
use serde::Deserialize;

use super::components::{empty_state, hidden_field, search_box, url_with_query};

/// The number of items on one page.
pub const PAGE_SIZE: u32 = 100;
/// The number of items to read for one page. The last only shows that another page follows.
pub const READ_LIMIT: u32 = PAGE_SIZE + 1;
/// The length up to which a list is taken in at a glance, and has no search box.
const MAX_UNSEARCHED_ITEMS: usize = 8;

/// The query string of a list.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListQuery {
    /// The text to search for.
    pub q: String,
    /// The number of pages before the one that is shown.
    pub page: u32,
}

/// One page of a list.
pub struct Page<T> {
    pub items: Vec<T>,
    /// The number of pages before this one.
    index: u32,
    pub has_more: bool,
}

/// Returns the number of items before the page with this index.
pub fn items_before(index: u32) -> u32 {
    index.saturating_mul(PAGE_SIZE)
}

impl ListQuery {
    /// Renders a search box, one page of the items whose text has the searched text, and the links
    /// to the other pages. `noun` is what the items are called.
    pub fn render<T>(
        &self,
        path: &str,
        noun: &str,
        items: Vec<T>,
        text_of: impl Fn(&T) -> String,
        render_items: impl Fn(&[T]) -> Markup,
    ) -> Markup {
        self.render_with(path, &[], noun, items, text_of, render_items)
    }

    /// Does the same as [`Self::render`], for a page whose address also has `params`.
    pub fn render_with<T>(
        &self,
        path: &str,
        params: &[(&str, &str)],
        noun: &str,
        mut items: Vec<T>,
        text_of: impl Fn(&T) -> String,
        render_items: impl Fn(&[T]) -> Markup,
    ) -> Markup {
        let part = self.q.trim().to_lowercase();
        let has_search_box = items.len() > MAX_UNSEARCHED_ITEMS || !part.is_empty();
        items.retain(|item| text_of(item).to_lowercase().contains(&part));
        let page = Page::from_whole_list(items, self.page);
        html! {
            @if has_search_box {
                form.search role="search" action=(path) {
                    @for (name, value) in params { (hidden_field(name, value)) }
                    (search_box(&format!("Search the {noun}"), &self.q))
                }
            }
            @if !page.items.is_empty() {
                (render_items(&page.items))
            } @else if has_search_box {
                (empty_state("Nothing matches", "Try fewer letters.", &[]))
            }
            (page.links(path, &[params, &[("q", &self.q)]].concat()))
        }
    }
}

impl<T> Page<T> {
    /// Takes the page with this index from a whole list.
    pub fn from_whole_list(list: Vec<T>, index: u32) -> Self {
        Self::new(list.into_iter().skip(items_before(index) as usize).collect(), index)
    }

    /// Makes the page with this index from a list that starts with that page's first item.
    pub fn new(mut items: Vec<T>, index: u32) -> Self {
        let has_more = items.len() > PAGE_SIZE as usize;
        items.truncate(PAGE_SIZE as usize);
        Self { items, index, has_more }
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
