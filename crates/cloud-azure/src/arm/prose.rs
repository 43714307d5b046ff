//! Reading Azure's error messages: which disk one names, and which of its words are the same at every attempt.

use diskmoor_types::DiskId;

const MOST_CHARACTERS: usize = 700;

/// Whether `text` names `disk`, by its id or by its whole name.
pub(super) fn names(text: &str, disk: &DiskId) -> bool {
    let text = text.to_lowercase();
    let mut previous = "";
    text.split(|c: char| c.is_whitespace() || ",;".contains(c)).filter(|word| !word.is_empty()).any(|raw| {
        let word = raw.trim_matches(|c| "'\"`()[]{}.:".contains(c));
        let before = std::mem::replace(&mut previous, word);
        if word.contains('/') {
            // Azure leaves off the front of an id, at a segment's boundary.
            return disk.as_str().ends_with(&format!("/{}", word.trim_start_matches('/'))) && word.contains("disks/");
        }
        // A disk may be called `data`, or after its VM.
        let stands_out = raw.starts_with(['\'', '"'])
            || matches!(before, "disk" | "disks")
            || word == text
            || !word.chars().all(char::is_alphabetic);
        word == disk.name() && stands_out && !matches!(before, "vm" | "machine" | "group" | "lun" | "instanceid")
    })
}

/// The name of the first disk that `text` gives by its id, or in quotes after the word "disk".
pub(super) fn disk_name(text: &str) -> Option<&str> {
    let folded = text.to_ascii_lowercase();
    let start = ["disks/", "disk '"].iter().filter_map(|lead| Some(folded.find(lead)? + lead.len()));
    let name = |start: usize| text[start..].split(|c: char| !c.is_alphanumeric() && !"_.-".contains(c)).next();
    start.filter_map(name).map(|name| name.trim_end_matches('.')).find(|name| !name.is_empty())
}

/// `text` without request ids, times and signed queries, so that a retry does not rewrite a status.
pub(super) fn steady(text: &str) -> String {
    let mut words: Vec<&str> = Vec::new();
    for raw in text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()) {
        let word = if raw.contains("://") { raw.split('?').next().unwrap_or(raw) } else { raw };
        // These say who lacks a permission, and where.
        let lasting = matches!(words[..], [.., "client" | "subscription" | "tenant"] | [.., "object", "id"]);
        let passing_id = !word.contains('/') && has_guid(word) && !lasting;
        let passing = passing_id || has_shape(word, "0:00:00") || has_date(word) || word.len() > 400;
        if !passing {
            words.push(word);
        } else if words.last() != Some(&"…") {
            words.push("…");
        }
    }
    let text: String = words.join(" ").chars().take(MOST_CHARACTERS).collect();
    text.trim_end_matches('.').to_owned()
}

/// A GUID of its own, not the tail of a name such as `pvc-<uid>`.
fn has_guid(word: &str) -> bool {
    word.split(|c: char| !c.is_alphanumeric() && c != '-' && c != '_')
        .any(|part| part.len() == 36 && uuid::Uuid::try_parse(part).is_ok())
}

fn has_date(word: &str) -> bool {
    let word = word.trim_matches(|c: char| !c.is_alphanumeric());
    word.len() <= 10 && ["0000-00-00", "0/0/0000", "0/00/0000"].iter().any(|shape| has_shape(word, shape))
}

/// Whether `word` has this shape, in which `0` stands for any digit.
fn has_shape(word: &str, shape: &str) -> bool {
    let fits = |(byte, wanted): (&u8, u8)| if wanted == b'0' { byte.is_ascii_digit() } else { *byte == wanted };
    word.as_bytes().windows(shape.len()).any(|window| window.iter().zip(shape.bytes()).all(fits))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn disk(name: &str) -> DiskId {
        DiskId::new(&format!("/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/{name}"))
    }

    #[test]
    fn a_disk_is_named_only_by_its_whole_name_or_its_own_id() {
        let ours = disk("data-1");
        for text in [
            "Disk DATA-1 is busy.",
            "Cannot attach 'data-1'.",
            "data-1",
            "The Resource 'Microsoft.Compute/disks/data-1' was not found.",
            &format!("Disk '{ours}' is busy."),
        ] {
            assert!(names(text, &ours), "{text}");
        }
        for text in [
            "Disk data-10 is busy.",
            "Disk 'my-data-1' and 'data-1.old' are busy.",
            "It is attached to VM 'data-1'.",
            "Microsoft.Compute/virtualMachines/data-1",
            &ours.as_str().replace("/g/", "/other/"),
        ] {
            assert!(!names(text, &ours), "{text}");
        }
    }

    #[test]
    fn an_ordinary_word_is_not_taken_for_a_disk_of_that_name() {
        assert!(!names("The maximum number of data disks is 4.", &disk("data")));
        assert!(names("Disk data is busy.", &disk("data")));
    }

    #[test]
    fn ids_and_times_of_one_attempt_are_dropped_but_names_are_kept() {
        let guid = "0f8fad5b-d9cb-469f-a165-70867728950e";
        let text = format!(
            "Disk pvc-{guid} failed for client '{guid}'.\r\nRequestId:{guid} at 2026-01-02T03:04:05Z (1/2/2026 3:04:05) \
             see https://arm.invalid/op?sig=signed."
        );
        assert_eq!(
            steady(&text),
            format!("Disk pvc-{guid} failed for client '{guid}'. … at … see https://arm.invalid/op")
        );
    }
}
