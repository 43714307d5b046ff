//! Bad input for property tests. Text that is nearly right gets further into a parser than noise does.

const SLIPS: [&str; 28] = [
    "/",
    "/../",
    "?",
    "#",
    "%2f",
    "\\",
    " ",
    "\t",
    "\n",
    "\r\n",
    "\0",
    "\"",
    "'",
    ":",
    "=",
    ",",
    ";",
    "[",
    "]",
    "{",
    "&x ",
    "*x",
    "-",
    "İ",
    "é",
    "\u{feff}",
    "99999999999999999999",
    "://",
];

/// Each edit is a place in the text, and what to put there or how much to take out.
pub fn corrupt(text: &str, edits: &[(usize, u8)]) -> String {
    let mut text = text.to_owned();
    for &(place, choice) in edits {
        let (at, choice) =
            (text.floor_char_boundary(place % (text.len() + 1)), usize::from(choice) % (SLIPS.len() + 8));
        match SLIPS.get(choice) {
            Some(slip) => text.insert_str(at, slip),
            None => text.replace_range(at..text.ceil_char_boundary(at + 1 + choice - SLIPS.len()), ""),
        }
    }
    text
}
