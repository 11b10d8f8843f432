//! Shortens a JSON text so that it is still JSON.
//!
//! A list keeps its first items whole. An object keeps its small fields whole, because those say how
//! to get the next page, and its large fields share the rest.

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::model::text;

/// The least that a field is given. An object with too many fields for that loses its last ones.
const MIN_FIELD_BYTES: usize = 200;
/// The level of nesting below which a value that is too long is left out as a whole.
const MAX_DEPTH: usize = 16;
/// The number of places that are named as having been cut.
const MAX_NOTES: usize = 10;
const MAX_NOTED_NAME_BYTES: usize = 40;

/// A JSON text that has been shortened.
pub struct CutJson {
    pub json: String,
    /// A sentence for each place where something was left out.
    pub left_out: Vec<String>,
}

/// Shortens `json` to at most `max_bytes`. Returns `None` if it is not JSON.
///
/// `cut_text` returns a start of a string with at most the given number of bytes.
pub fn cut_json(
    json: &str,
    max_bytes: usize,
    cut_text: &dyn Fn(&str, usize) -> String,
) -> Option<CutJson> {
    let value: &RawValue = serde_json::from_str(json).ok()?;
    let mut cutter = Cutter { cut_text, left_out: Vec::new() };
    let json = cutter.cut(value, max_bytes, "body", 0)?;
    let mut left_out = cutter.left_out;
    if left_out.len() > MAX_NOTES {
        let others = text::plural(left_out.len() - MAX_NOTES, "other place");
        left_out.truncate(MAX_NOTES);
        left_out.push(format!("More was left out in {others}."));
    }
    Some(CutJson { json, left_out })
}

struct Cutter<'a> {
    cut_text: &'a dyn Fn(&str, usize) -> String,
    left_out: Vec<String>,
}

impl Cutter<'_> {
    fn cut(&mut self, value: &RawValue, room: usize, name: &str, depth: usize) -> Option<String> {
        let json = value.get();
        if json.len() <= room {
            return Some(json.to_owned());
        }
        match json.as_bytes().first() {
            Some(b'"') => self.cut_string(json, room, name),
            Some(b'[') if depth < MAX_DEPTH => self.cut_array(json, room, name, depth),
            Some(b'{') if depth < MAX_DEPTH => self.cut_object(json, room, name, depth),
            _ => {
                self.left_out.push(format!("`{name}` was replaced by null."));
                Some("null".to_owned())
            }
        }
    }

    fn cut_string(&mut self, json: &str, room: usize, name: &str) -> Option<String> {
        let text: String = serde_json::from_str(json).ok()?;
        self.left_out.push(format!("`{name}` has only the start of its {} bytes.", text.len()));
        // Escapes make a string longer, so it may have to be cut more than once.
        let mut kept_bytes = room;
        loop {
            let kept = Value::from((self.cut_text)(&text, kept_bytes)).to_string();
            if kept.len() <= room || kept_bytes == 0 {
                return Some(kept);
            }
            kept_bytes = kept_bytes * room / kept.len();
        }
    }

    fn cut_array(&mut self, json: &str, room: usize, name: &str, depth: usize) -> Option<String> {
        let (items, item_count) = first_members(json, room)?;
        let mut room_left = room.saturating_sub("[]".len());
        let mut kept = Vec::new();
        for (_, item) in &items {
            let Some(rest) = room_left.checked_sub(item.get().len() + ",".len()) else { break };
            room_left = rest;
            kept.push(item.get().to_owned());
        }
        let kept_count = kept.len().max(1);
        if kept_count < item_count {
            self.left_out.push(format!(
                "`{name}` has only the first {kept_count} of its {} items. The next page would skip \
                 the others, so ask for smaller pages.",
 item_count
            ));
        }
        if kept.is_empty()
            && let Some((_, first)) = items.first()
        {
            kept.push(self.cut(first, room_left, &format!("{name}[0]"), depth + 1)?);
        }
        Some(format!("[{}]", kept.join(",")))
    }

    fn cut_object(&mut self, json: &str, room: usize, name: &str, depth: usize) -> Option<String> {
        let (mut fields, field_count) = first_members(json, room)?;

        let label = |key: &str| format!("{}:", Value::from(key));
        let mut room_left = room.saturating_sub("{}".len());
        let mut shares = Vec::new();
        for (key, value) in &fields {
            let share = value.get().len().min(MIN_FIELD_BYTES);
            let needed = label(key).len() + share + ",".len();
            let Some(rest) = room_left.checked_sub(needed) else { break };
            room_left = rest;
            shares.push(share);
        }
        fields.truncate(shares.len());
        if fields.len() < field_count {
            let count = fields.len();
            self.left_out
                .push(format!("`{name}` has only the first {count} of its {field_count} fields."));
        }

        let mut smallest_first = Vec::from_iter(0..fields.len());
        smallest_first.sort_by_key(|index| fields[*index].1.get().len());
        for (done_count, index) in smallest_first.into_iter().enumerate() {
            let wanted = fields[index].1.get().len() - shares[index];
            let extra = wanted.min(room_left / (fields.len() - done_count));
            shares[index] += extra;
            room_left -= extra;
        }

        let mut kept = Vec::new();
        for ((key, value), share) in fields.iter().zip(shares) {
            let field_name = format!("{name}.{}", (self.cut_text)(key, MAX_NOTED_NAME_BYTES));
            kept.push(label(key) + &self.cut(value, share, &field_name, depth + 1)?);
        }
        Some(format!("{{{}}}", kept.join(",")))
    }
}

/// The first members of an object or a list, and the number of all. A list's have empty keys.
type Members<'a> = (Vec<(String, &'a RawValue)>, usize);

/// Reads no more members of `json` than could fit in `room`, as all of them can take much memory.
fn first_members(json: &str, room: usize) -> Option<Members<'_>> {
    let reader = MemberReader { max_count: room / 2 + 1 };
    serde_json::Deserializer::from_str(json).deserialize_any(reader).ok()
}

struct MemberReader {
    max_count: usize,
}

impl<'de> Visitor<'de> for MemberReader {
    type Value = Members<'de>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let mut first = Vec::new();
        let mut count = 0;
        while let Some(field) = fields.next_entry()? {
            count += 1;
            if count <= self.max_count {
                first.push(field);
            }
        }
        Ok((first, count))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut first = Vec::new();
        let mut count = 0;
        while let Some(item) = items.next_element()? {
            count += 1;
            if count <= self.max_count {
                first.push((String::new(), item));
            }
        }
        Ok((first, count))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn cut(value: &Value, max_bytes: usize) -> CutJson {
        let cut_text = |text: &str, bytes| text[..text.floor_char_boundary(bytes)].to_owned();
        cut_json(&value.to_string(), max_bytes, &cut_text).unwrap()
    }

    #[test]
    fn a_page_keeps_whole_items_and_the_fields_after_them() {
        let items = vec![json!({"id": 1, "name": "x".repeat(80)}); 100];
        let result = cut(&json!({"data": items, "next_cursor": "abc"}), 1000);
        let kept: Value = serde_json::from_str(&result.json).unwrap();
        assert_eq!(kept, json!({"data": items[..9], "next_cursor": "abc"}));
        assert!(result.left_out[0].starts_with("`body.data` has only the first 9 of its 100"));
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<i64>().prop_map(Value::from),
            "[a\"\n字]{0,300}".prop_map(Value::from),
        ];
        leaf.prop_recursive(5, 200, 12, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..12).prop_map(Value::from),
                prop::collection::vec(("[a-z\"]{0,9}", inner), 0..12).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::model::proptest_config())]

        #[test]
        fn the_result_is_json_within_the_size_and_says_if_it_lacks_anything(
            value in any_json(),
            max_bytes in 250..3000_usize,
        ) {
            let result = cut(&value, max_bytes);
            let kept: Value = serde_json::from_str(&result.json).unwrap();
            prop_assert!(result.json.len() <= max_bytes);
            prop_assert_eq!(kept == value, result.left_out.is_empty());
        }
    }
}
