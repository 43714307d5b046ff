//! What a failed call says about its effect, in words that hold none of the request's secrets.

use base64::{Engine, engine::general_purpose::STANDARD_NO_PAD};
use diskmoor_cloud::{Secrets, traffic::Ending};
use diskmoor_types::{CloudError, Code, ErrorKind};
use tonic::{Code as Grpc, Status};

/// The most bytes that are kept of a driver's message, which goes into conditions and events.
const LONGEST: usize = 700;
const MASK: &str = "***";

/// An error that the driver sent. As for the sidecars, five codes mean that the work may go on.
pub(crate) fn refusal(method: &str, status: &Status, hidden: &[&str]) -> CloudError {
    let kind = match (status.code(), method) {
        (Grpc::ResourceExhausted, "CreateVolume") => ErrorKind::Final,
        (Grpc::FailedPrecondition, "DeleteVolume") => ErrorKind::Held,
        (Grpc::Cancelled | Grpc::DeadlineExceeded | Grpc::Unavailable | Grpc::Aborted | Grpc::ResourceExhausted, _) => {
            ErrorKind::Uncertain
        }
        _ => ErrorKind::Final,
    };
    CloudError::new(
        kind,
        code(status.code()),
        format!("the driver answered {method} with {}", describe(status, hidden)),
    )
}

/// CSI has no code for throttling: ResourceExhausted is a full node or a full pool.
pub(crate) fn ending(status: &Status) -> Ending {
    match code(status.code()) {
        Code::Unauthenticated | Code::PermissionDenied => Ending::Denied,
        Code::Internal | Code::Unavailable | Code::DeadlineExceeded => Ending::Failed,
        _ => Ending::Refused,
    }
}

/// The request may have been sent, and no reply could be read.
pub(crate) fn no_answer(method: &str, status: &Status, hidden: &[&str]) -> CloudError {
    let cause = redact(status.message(), hidden);
    let message = format!("the driver's answer to {method} was lost or unreadable ({cause}); see its log");
    CloudError::new(ErrorKind::Uncertain, Code::Unavailable, message)
}

/// A successful reply that lacks what the specification requires. The call has had its effect.
pub(crate) fn malformed(method: &str, missing: &str) -> CloudError {
    let message = format!("the driver's answer to {method} has no {missing}; report that to its makers");
    CloudError::new(ErrorKind::Uncertain, Code::Internal, message)
}

pub(crate) fn describe(status: &Status, hidden: &[&str]) -> String {
    format!("{:?}: {}", status.code(), redact(status.message(), hidden))
}

/// The texts to keep out of errors. Mount options can hold passwords too.
pub(crate) fn hidden<'a>(secrets: &'a Secrets, mount_flags: &'a [String]) -> Vec<&'a str> {
    let options = mount_flags.iter().flat_map(|flags| flags.split(','));
    // Masking the "4" of "vers=4" everywhere would only spoil the message.
    let values =
        options.filter_map(|option| Some(option.split_once('=')?.1).map(|it| if it.len() < 6 { option } else { it }));
    secrets.expose().values().map(String::as_str).chain(values).collect()
}

fn code(code: Grpc) -> Code {
    match code {
        Grpc::InvalidArgument => Code::InvalidArgument,
        Grpc::DeadlineExceeded => Code::DeadlineExceeded,
        Grpc::NotFound => Code::NotFound,
        Grpc::AlreadyExists => Code::AlreadyExists,
        Grpc::PermissionDenied => Code::PermissionDenied,
        Grpc::ResourceExhausted => Code::ResourceExhausted,
        Grpc::FailedPrecondition => Code::FailedPrecondition,
        Grpc::Aborted | Grpc::Cancelled => Code::Aborted,
        Grpc::OutOfRange => Code::OutOfRange,
        Grpc::Unimplemented => Code::Unimplemented,
        Grpc::Unavailable => Code::Unavailable,
        Grpc::Unauthenticated => Code::Unauthenticated,
        Grpc::Ok | Grpc::Unknown | Grpc::Internal | Grpc::DataLoss => Code::Internal,
    }
}

/// Masks every spelling of every secret, also where two overlap, and only then shortens the text.
fn redact(text: &str, hidden: &[&str]) -> String {
    let mut masked = vec![false; text.len()];
    for spelling in hidden.iter().flat_map(|secret| spellings(secret)).filter(|spelling| !spelling.is_empty()) {
        text.match_indices(&spelling).for_each(|(start, found)| masked[start..start + found.len()].fill(true));
    }
    let mut shown = String::new();
    for (at, character) in text.char_indices() {
        match (masked[at], at > 0 && masked[at - 1]) {
            _ if shown.len() >= LONGEST => return shown + "...",
            (true, true) => {}
            (true, false) => shown += MASK,
            (false, _) => shown.push(if character.is_control() { ' ' } else { character }),
        }
    }
    shown
}

/// The secret as a program might print it: plain, quoted, in a URL, in base64, or one line of a file.
fn spellings(secret: &str) -> impl Iterator<Item = String> {
    let lines = secret.lines().map(str::trim).filter(|line| line.len() >= 8);
    [secret, secret.trim()].into_iter().chain(lines).flat_map(|text| {
        let json = serde_json::Value::from(text).to_string();
        let quoted = json[1..json.len() - 1].to_owned();
        let by_go = quoted.replace('<', "\\u003c").replace('>', "\\u003e").replace('&', "\\u0026");
        let query: String = url::form_urlencoded::byte_serialize(text.as_bytes()).collect();
        [text.to_owned(), quoted, by_go, query.replace('+', "%20"), query, STANDARD_NO_PAD.encode(text)]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_however_the_driver_spells_it() {
        let secrets = [("password", "p\"w <é>\n"), ("file", "[auth]\nkey = 0123456789\n"), ("empty", "")];
        let secrets: Secrets = secrets.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        let flags = ["vers=4,pass=opensesame".into()];
        for spelling in [
            "p\"w <é>",
            r#"p\"w <é>\n"#,
            r#"p\"w \u003cé\u003e"#,
            "p%22w+%3C%C3%A9%3E",
            "p%22w%20%3C%C3%A9%3E",
            "cCJ3IDzDqT4K",
            "key = 0123456789",
            "opensesame",
        ] {
            assert_eq!(redact(&format!("4 of {spelling}!"), &hidden(&secrets, &flags)), "4 of ***!");
        }
    }

    #[test]
    fn no_part_of_a_secret_survives_an_overlap_or_the_cut() {
        assert_eq!(redact("(abcdef)", &["abcd", "cdef"]), "(***)");
        let long = redact(&format!("{}hunter2 {}", "x".repeat(LONGEST - 4), "é".repeat(9000)), &["hunter2"]);
        assert!(long.len() < LONGEST + 10 && !long.contains("hun"), "{long}");
    }
}
