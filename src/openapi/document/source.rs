//! Gives access to the parts of a document, and of the files that it refers to.
//!
//! Each file is kept as JSON text, and only the small part that is asked for is parsed. Where a
//! method's error is a `String`, it is the reason why one part cannot be read.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use percent_encoding::percent_decode_str;
use serde::Deserializer;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;
use url::Url;

use super::syntax;
use crate::error::Result;
use crate::model::{limits, text};
use crate::openapi::schema::MAX_REF_HOPS;

/// The number of values that may be parsed for one operation or schema. A tree of them takes up to
/// 70 times as much memory as their text.
const MAX_ITEM_VALUES: usize = 60_000;
/// The length of text that counts as one value.
const BYTES_PER_VALUE: usize = 64;

/// A function that returns the text of a file that the document refers to.
pub type ReadFile<'a> = dyn FnMut(&Url) -> Result<String> + 'a;

/// The place of one JSON value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    file: usize,
    start: usize,
    end: usize,
}

/// The members of an object by their keys, or those of a list by their indexes.
pub type Members = BTreeMap<String, Part>;

/// A document, with the files that have been read for it.
pub struct Source<'a> {
    read_file: &'a mut ReadFile<'a>,
    /// The address and the JSON text of each file. The document itself is the first.
    files: Vec<(Url, String)>,
    /// The whole of each file that has been asked for, or the reason why it cannot be read.
    roots: HashMap<Url, Result<Part, String>>,
    /// The members of each part that a reference has led through.
    member_cache: HashMap<Part, Members>,
    member_count: usize,
    file_bytes: usize,
    /// The number of bytes that have been scanned or parsed. References can make it grow very fast.
    scanned_bytes: usize,
    /// The number of values that have been parsed since [`Self::begin_item`].
    item_values: usize,
}

impl<'a> Source<'a> {
    /// Returns the source for the document at `url`, and the part that is all of that document.
    pub fn new(url: Url, text: String, read_file: &'a mut ReadFile<'a>) -> Result<(Self, Part)> {
        let mut source = Self {
            read_file,
            files: Vec::new(),
            roots: HashMap::new(),
            member_cache: HashMap::new(),
            member_count: 0,
            file_bytes: 0,
            scanned_bytes: 0,
            item_values: 0,
        };
        let root = source.add_file(url.clone(), text)?;
        source.roots.insert(url, Ok(root));
        Ok((source, root))
    }

    /// Fails if the document has turned out to be too large. Until this is called, that only makes
    /// single parts unreadable.
    pub fn check_limits(&self) -> Result<()> {
        limits::OPENAPI_BYTES.check(self.file_bytes)?;
        limits::OPENAPI_FILES.check(self.roots.len())?;
        limits::OPENAPI_ENTRIES.check(self.member_count)?;
        limits::OPENAPI_SCANNED_BYTES.check(self.scanned_bytes)
    }

    /// Says that the values parsed so far have been dropped, as another operation or schema begins.
    pub fn begin_item(&mut self) {
        self.item_values = 0;
    }

    /// Returns the members of `part`. If it has a `$ref`, that adds the members of its target.
    pub fn members(&mut self, part: Part) -> Result<Members, String> {
        let mut members = self.own_members(part)?;
        for _ in 0..MAX_REF_HOPS {
            let Some(reference) = members.remove("$ref") else { return Ok(members) };
            let target = self.target_of(reference, 0)?;
            let mut target_members = self.own_members(target)?;
            target_members.append(&mut members);
            members = target_members;
        }
        Err(circle_error())
    }

    /// Parses the member `key`, and follows it if it is a reference. A missing one is null.
    pub fn member_value(&mut self, members: &Members, key: &str) -> Result<Value, String> {
        let Some(part) = members.get(key) else { return Ok(Value::Null) };
        let value = self.parse(*part)?;
        self.resolve(value)
    }

    /// Follows `$ref` from `value` until it reaches a value that is not a reference.
    pub fn resolve(&mut self, mut value: Value) -> Result<Value, String> {
        for _ in 0..MAX_REF_HOPS {
            let Some(reference) = value["$ref"].as_str() else { return Ok(value) };
            value = self.look_up(reference)?;
        }
        Err(circle_error())
    }

    /// Parses what a `$ref` in a value from this source refers to.
    pub fn look_up(&mut self, reference: &str) -> Result<Value, String> {
        let part = self.locate(reference, 0)?;
        self.parse(part)
    }

    /// Parses `part`, and makes its references independent of the file that they are in.
    fn parse(&mut self, part: Part) -> Result<Value, String> {
        let json = self.scan(part)?;
        let separator_count = memchr::memchr3_iter(b',', b'[', b'{', json.as_bytes()).count();
        self.item_values += separator_count + json.len() / BYTES_PER_VALUE;
        if self.item_values > MAX_ITEM_VALUES {
            return Err(format!("it has more than {MAX_ITEM_VALUES} values"));
        }
        let json = self.text_of(part);
        let mut value = serde_json::from_str(json).map_err(|error| error.to_string())?;
        if part.file > 0 {
            make_references_absolute(&mut value, &self.files[part.file].0);
        }
        Ok(value)
    }

    /// Returns the part that the string at `reference` refers to.
    fn target_of(&mut self, reference: Part, hops: usize) -> Result<Part, String> {
        let mut value = serde_json::json!({"$ref": self.parse(reference)?});
        make_references_absolute(&mut value, &self.files[reference.file].0);
        self.locate(value["$ref"].as_str().unwrap_or_default(), hops + 1)
    }

    /// Finds what a reference that is absolute, or relative to the document itself, refers to.
    fn locate(&mut self, reference: &str, hops: usize) -> Result<Part, String> {
        let (address, pointer) = reference.split_once('#').unwrap_or((reference, ""));
        let mut part = self.open(address)?;
        let pointer = percent_decode_str(pointer).decode_utf8_lossy();
        let not_found = || format!("its `$ref` to `#{}` leads nowhere", text::one_line(&pointer));
        if !pointer.is_empty() && !pointer.starts_with('/') {
            return Err(not_found());
        }
        for token in pointer.split('/').skip(1) {
            let key = token.replace("~1", "/").replace("~0", "~");
            part = self.cached_member(part, &key, hops)?.ok_or_else(not_found)?;
        }
        Ok(part)
    }

    fn cached_member(
        &mut self,
        part: Part,
        key: &str,
        hops: usize,
    ) -> Result<Option<Part>, String> {
        if hops > MAX_REF_HOPS {
            return Err(circle_error());
        }
        self.scanned_bytes += size_of::<Part>() + key.len();
        self.check_limits().map_err(|error| error.message)?;
        if !self.member_cache.contains_key(&part) {
            let members = self.own_members(part)?;
            self.member_count += members.len();
            self.member_cache.insert(part, members);
        }
        let members = &self.member_cache[&part];
        match (members.get(key).copied(), members.get("$ref").copied()) {
            (None, Some(reference)) => {
                let target = self.target_of(reference, hops)?;
                self.cached_member(target, key, hops + 1)
            }
            (member, _) => Ok(member),
        }
    }

    fn own_members(&mut self, part: Part) -> Result<Members, String> {
        let json = self.scan(part)?;
        if !json.trim_start().starts_with(['{', '[']) {
            return Ok(Members::new());
        }
        let reader = MemberReader { json, part };
        let members = serde_json::Deserializer::from_str(json).deserialize_any(reader);
        members.map_err(|error| {
            // The text is valid JSON, so the cause is the number of its members.
            self.member_count += limits::OPENAPI_ENTRIES.max + 1;
            error.to_string()
        })
    }

    /// Returns the text of `part`, and counts it towards the limit on work.
    fn scan(&mut self, part: Part) -> Result<&str, String> {
        self.scanned_bytes += part.end - part.start;
        self.check_limits().map_err(|error| error.message)?;
        Ok(self.text_of(part))
    }

    fn text_of(&self, part: Part) -> &str {
        &self.files[part.file].1[part.start..part.end]
    }

    /// Returns the whole of the file at `address`, which is read on first use.
    fn open(&mut self, address: &str) -> Result<Part, String> {
        let (document_url, json) = &self.files[0];
        if address.is_empty() {
            return Ok(Part { file: 0, start: 0, end: json.len() });
        }
        let url = document_url.join(address).map_err(|_| "a `$ref` is not an address")?;
        if !self.roots.contains_key(&url) {
            self.check_limits().map_err(|error| error.message)?;
            let file_name = url.path().rsplit('/').next().unwrap_or_default().to_owned();
            let root = (self.read_file)(&url).and_then(|text| self.add_file(url.clone(), text));
            let describe = |cause| format!("its `$ref` to `{file_name}` was not followed: {cause}");
            self.roots.insert(url.clone(), root.map_err(|error| describe(error.message)));
        }
        self.roots[&url].clone()
    }

    fn add_file(&mut self, url: Url, text: String) -> Result<Part> {
        let text_bytes = text.len();
        self.file_bytes += text_bytes;
        self.check_limits()?;
        let json = syntax::to_json(text)?;
        if !self.files.is_empty() {
            // Otherwise the aliases in many small files could take any amount of memory.
            self.file_bytes += json.len().saturating_sub(2 * text_bytes);
        }
        let root = Part { file: self.files.len(), start: 0, end: json.len() };
        self.files.push((url, json));
        Ok(root)
    }
}

/// Returns the members in the order in which the document has them.
pub fn in_document_order(members: Members) -> Vec<(String, Part)> {
    let mut ordered = Vec::from_iter(members);
    ordered.sort_by_key(|(_, part)| (part.file, part.start));
    ordered
}

fn circle_error() -> String {
    "its `$ref`s lead in a circle".to_owned()
}

fn make_references_absolute(value: &mut Value, file_url: &Url) {
    if let Some(Value::String(reference)) = value.get_mut("$ref")
        && let Ok(url) = file_url.join(reference)
    {
        *reference = url.into();
    }
    match value {
        Value::Array(items) => {
            items.iter_mut().for_each(|item| make_references_absolute(item, file_url));
        }
        Value::Object(fields) => {
            fields.values_mut().for_each(|field| make_references_absolute(field, file_url));
        }
        _ => {}
    }
}

/// Finds the members of `part`, whose text is `json`, without parsing them.
struct MemberReader<'a> {
    json: &'a str,
    part: Part,
}

impl MemberReader<'_> {
    fn add<E: de::Error>(
        &self,
        members: &mut Members,
        key: String,
        raw: &RawValue,
    ) -> Result<(), E> {
        let offset = raw.get().as_ptr().addr() - self.json.as_ptr().addr();
        let start = self.part.start + offset;
        members.insert(key, Part { file: self.part.file, start, end: start + raw.get().len() });
        limits::OPENAPI_ENTRIES.check(members.len()).map_err(E::custom)
    }
}

impl<'de> Visitor<'de> for MemberReader<'de> {
    type Value = Members;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Members, A::Error> {
        let mut members = Members::new();
        while let Some((key, raw)) = fields.next_entry::<String, &RawValue>()? {
            self.add::<A::Error>(&mut members, key, raw)?;
        }
        Ok(members)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Members, A::Error> {
        let mut members = Members::new();
        while let Some(raw) = items.next_element::<&RawValue>()? {
            let index = members.len().to_string();
            self.add::<A::Error>(&mut members, index, raw)?;
        }
        Ok(members)
    }
}
