//! The bytes of a configuration file as text.

/// Decodes UTF-8, or the UTF-16 with a byte order mark that Windows tools write. `None` for anything that is not text.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    (!malformed && !text.contains('\0')).then(|| text.into_owned())
}
