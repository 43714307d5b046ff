//! Takes out of a reply what the API server stores and our decoder may refuse.
//!
//! One such object would fail every list and watch of its kind. Leaving it out is no cure: it would be read as absent.
//!
//! - `managedFields` go, unread. Whoever may write a Pod or a claim can give them any time, depth or bytes.
//! - Any other time beyond the decoder's range is brought within it.
//!
//! This module can go once kube's watcher passes on an object that it cannot decode together with its metadata, for every
//! kind, or once k8s-openapi reads every time that the API server stores and leaves `fieldsV1` undecoded.

use jiff::Timestamp;

/// Maps of users' text, which is never read as a time and must stay as it is.
const TEXT_MAPS: [&[u8]; 8] = [
    b"annotation",
    b"annotations",
    b"attachmentMetadata",
    b"labels",
    b"parameters",
    b"publish_context",
    b"volumeAttributes",
    b"volume_context",
];

/// Sanitizes a reply in one pass. `json` has no spaces between its tokens, as the API server writes it.
pub(super) fn reply(json: &[u8]) -> Vec<u8> {
    let mut sanitized = Vec::new();
    let (mut copied, mut at) = (0, 0);
    while let Some(quote) = json[at..].iter().position(|&byte| byte == b'"') {
        let start = at + quote;
        at = end_of_string(json, start);
        let ([b'"', key @ .., b'"'], [b':', opening, ..]) = (&json[start..at], &json[at..]) else { continue };
        let value = at + 1;
        let stand_in = match opening {
            b'[' if key == b"managedFields" => {
                at = end_of_nest(json, value);
                Some("null")
            }
            b'{' if TEXT_MAPS.contains(&key) => {
                at = end_of_nest(json, value);
                None
            }
            b'"' if names_a_time(key) => {
                at = end_of_string(json, value);
                nearer(&json[value..at])
            }
            _ => None,
        };
        if let Some(stand_in) = stand_in {
            sanitized.extend_from_slice(&json[copied..value]);
            sanitized.extend_from_slice(stand_in.as_bytes());
            copied = at;
        }
    }
    sanitized.extend_from_slice(&json[copied..]);
    sanitized
}

fn names_a_time(key: &[u8]) -> bool {
    matches!(key, b"time" | b"timeAdded")
        || key.ends_with(b"Time")
        || key.ends_with(b"Timestamp")
        || key.ends_with(b"At")
}

fn nearer(quoted: &[u8]) -> Option<&'static str> {
    let [b'"', time @ .., b'"'] = quoted else { return None };
    match time {
        [b'0'..=b'8', _, _, _, b'-', ..] => None,
        _ if str::from_utf8(time).is_ok_and(|time| time.parse::<Timestamp>().is_ok()) => None,
        [b'-', ..] => Some(r#""0001-01-01T00:00:00Z""#),
        _ => Some(r#""9999-01-01T00:00:00Z""#),
    }
}

/// Just past the string that opens at `start`, or the end of a reply that was cut short.
fn end_of_string(json: &[u8], start: usize) -> usize {
    let mut at = start + 1;
    while at < json.len() && json[at] != b'"' {
        at += if json[at] == b'\\' { 2 } else { 1 };
    }
    json.len().min(at + 1)
}

/// Just past the object or array that opens at `start`, or the end of a reply that was cut short.
fn end_of_nest(json: &[u8], start: usize) -> usize {
    let (mut at, mut depth) = (start + 1, 1_usize);
    while at < json.len() && depth > 0 {
        match json[at] {
            b'"' => at = end_of_string(json, at) - 1,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
    at
}

#[cfg(test)]
mod tests {
    use k8s_openapi::{api::core::v1::Node, serde_json};
    use serde_json::json;

    use super::*;

    fn decode(json: &[u8]) -> Node {
        assert!(serde_json::from_slice::<Node>(json).is_err(), "the decoder takes it as it is");
        serde_json::from_slice(&reply(json)).unwrap()
    }

    #[test]
    fn a_time_out_of_range_is_brought_near_and_text_that_looks_like_it_is_kept() {
        let far = [("9999-12-31T23:59:59Z", 9999), ("33658-09-27T09:00:00Z", 9999), ("-0001-12-31T14:00:00Z", 1)];
        for (time, year) in far {
            let notes = json!({"time": time, "managedFields": r#""managedFields":[1]"#});
            let metadata = json!({"name": time, "annotations": notes, "deletionTimestamp": time});
            let node = decode(json!({"metadata": metadata}).to_string().as_bytes()).metadata;
            assert_eq!(node.deletion_timestamp.unwrap().0.to_string(), format!("{year:04}-01-01T00:00:00Z"));
            assert_eq!((json!(node.annotations), node.name.as_deref()), (notes, Some(time)));
        }
    }

    #[test]
    fn managed_fields_go_whatever_they_hold() {
        let (opening, closing) = (b"{\"f:\\\"]}\xff\":".repeat(5000), b"}".repeat(5000));
        let json =
            [br#"{"metadata":{"managedFields":[{"fieldsV1":"#, &*opening, b"{}", &closing, br#"}],"name":"a"}}"#];
        let node = decode(&json.concat()).metadata;
        assert_eq!((node.name.as_deref(), node.managed_fields), (Some("a"), None));
    }

    #[test]
    fn a_reply_that_is_cut_short_stays_unfinished() {
        let json = br#"{"metadata":{"labels":{"a":"\"b"},"managedFields":[{"a":"\\"}],"deletionTimestamp":"-1"}}"#;
        for end in 0..json.len() {
            assert!(serde_json::from_slice::<Node>(&reply(&json[..end])).unwrap_err().is_eof(), "at {end}");
        }
    }
}
