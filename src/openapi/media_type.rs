//! Tells from a media type how a request body is encoded.

pub const JSON: &str = "application/json";
pub const FORM: &str = "application/x-www-form-urlencoded";
pub const MULTIPART_FORM: &str = "multipart/form-data";

/// A way to encode a request body. The variants are in order of preference, with the best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BodyEncoding {
    PlainJson,
    /// The body is a merge patch by the API's own rules. Those can merge lists, where a plain merge
    /// patch would replace them, and so lose less.
    OwnMergePatch,
    /// The body is an object with the fields to change (RFC 7396).
    MergePatch,
    /// The body is JSON of a type that is particular to the API.
    OtherJson,
    /// The body is a list of changes (RFC 6902).
    JsonPatch,
    /// The body is a URL-encoded form.
    Form,
    /// The body is a form that can have files.
    Multipart,
    /// The body is YAML, of which JSON is a subset.
    Yaml,
    /// The caller supplies the body as a string or a file, which is sent unchanged.
    Raw,
}

impl BodyEncoding {
    pub fn of(media_type: &str) -> Self {
        match essence(media_type).as_str() {
            JSON => Self::PlainJson,
            "application/merge-patch+json" => Self::MergePatch,
            "application/json-patch+json" => Self::JsonPatch,
            name if name.ends_with("-merge-patch+json") => Self::OwnMergePatch,
            FORM => Self::Form,
            MULTIPART_FORM => Self::Multipart,
            // This leaves out types such as `application/x-ndjson`, which are not one JSON value.
            name if name.ends_with("/json") || name.ends_with("+json") => Self::OtherJson,
            name if name.ends_with("yaml") => Self::Yaml,
            _ => Self::Raw,
        }
    }

    pub fn is_json(self) -> bool {
        self.is_merge_patch() || matches!(self, Self::PlainJson | Self::OtherJson | Self::JsonPatch)
    }

    pub fn is_merge_patch(self) -> bool {
        matches!(self, Self::OwnMergePatch | Self::MergePatch)
    }

    pub fn is_form(self) -> bool {
        matches!(self, Self::Form | Self::Multipart)
    }

    /// Returns whether a text or a file can be the whole body, as it is.
    pub fn takes_raw_body(self) -> bool {
        matches!(self, Self::Yaml | Self::Raw)
    }
}

/// Returns a media type in lowercase, without parameters such as `; charset=utf-8`.
pub fn essence(media_type: &str) -> String {
    media_type.split(';').next().unwrap_or_default().trim().to_lowercase()
}
