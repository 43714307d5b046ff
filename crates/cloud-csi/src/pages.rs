//! Follows a list's tokens, and notices if they go round in a circle.

use std::collections::HashSet;

use diskmoor_types::CloudError;

use crate::fault;

pub(crate) struct Pages {
    method: &'static str,
    /// The token to ask with. `None` after the last page.
    pub(crate) next: Option<String>,
    seen: HashSet<String>,
}

impl Pages {
    pub(crate) fn new(method: &'static str) -> Self {
        Self { method, next: Some(String::new()), seen: HashSet::new() }
    }

    pub(crate) fn follow(&mut self, token: String) -> Result<(), CloudError> {
        if !self.seen.insert(token.clone()) {
            return Err(fault::malformed(self.method, "last page"));
        }
        self.next = Some(token).filter(|token| !token.is_empty());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_comes_back_to_an_earlier_page_is_an_error() {
        let mut pages = Pages::new("ListVolumes");
        assert_eq!(["a", "b", "a"].map(|token| pages.follow(token.into()).is_ok()), [true, true, false]);
    }
}
