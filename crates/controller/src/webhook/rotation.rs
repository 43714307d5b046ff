//! Decides, from what is stored and the time, which certificates to make, trust and serve.
//!
//! Each certificate has an authority of its own. A new authority joins the bundle long before its certificate is
//! served, and an old one stays until its certificate has expired. So a replica that lags is still trusted.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::token;

pub(super) const LIFETIME: SignedDuration = SignedDuration::from_hours(360 * 24);
const RENEW_BEFORE: SignedDuration = SignedDuration::from_hours(120 * 24);
/// Covers the time that every API server takes to load a bundle, and the differences between clocks.
pub(super) const SETTLE: SignedDuration = SignedDuration::from_hours(1);
/// The most generations that are stored. Only changes of name can make more than two.
const MOST_KEPT: usize = 8;

pub(super) type Names = BTreeSet<String>;

/// One certificate with its key and its authority, all in PEM. It has no `Debug`, because of the key.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Generation {
    pub(super) names: Names,
    pub(super) expires: Timestamp,
    /// When its authority was first seen in the configuration.
    pub(super) trusted_since: Option<Timestamp>,
    pub(super) authority: String,
    pub(super) certificate: String,
    pub(super) key: String,
}

/// What the MutatingWebhookConfiguration says.
pub(super) struct Configured {
    pub(super) names: Names,
    /// The `caBundle`, or `None` if the webhooks differ.
    pub(super) bundle: Option<String>,
    /// The token, or `None` if the webhooks have none, or differ.
    pub(super) token: Option<String>,
}

pub(super) enum Action {
    /// Store these and, after them, a new generation.
    Issue(Vec<Generation>),
    Store(Vec<Generation>),
    /// Write this `caBundle` and this token to the configuration.
    Publish {
        bundle: String,
        token: String,
    },
}

/// The next write, if one is due. `stored` is oldest first.
pub(super) fn next(stored: &[Generation], configured: &Configured, now: Timestamp) -> Option<Action> {
    let mut kept: Vec<_> = stored.iter().filter(|it| it.expires > now - SETTLE).cloned().collect();
    if !kept.iter().any(|it| it.serves(&configured.names, now + RENEW_BEFORE)) {
        return Some(Action::Issue(kept.split_off(kept.len().saturating_sub(MOST_KEPT - 1))));
    }
    if kept.len() < stored.len() {
        return Some(Action::Store(kept));
    }
    let bundle: String = kept.iter().map(|it| it.authority.as_str()).collect();
    // A new token follows its authority by two writes, which gives the other replicas time to read it.
    let token = kept.iter().rfind(|it| it.trusted_since.is_some()).or(kept.last())?.token();
    if configured.bundle.as_ref() != Some(&bundle) || configured.token.as_ref() != Some(&token) {
        return Some(Action::Publish { bundle, token });
    }
    kept.iter().any(|it| it.trusted_since.is_none()).then(|| {
        kept.iter_mut().for_each(|it| it.trusted_since = it.trusted_since.or(Some(now)));
        Action::Store(kept)
    })
}

/// The newest that every API server trusts by now. Failing that, the one that has had the longest to be trusted.
pub(super) fn to_serve<'a>(stored: &'a [Generation], names: &Names, now: Timestamp) -> Option<&'a Generation> {
    let mut fit = stored.iter().filter(|it| it.serves(names, now));
    fit.clone().rfind(|it| it.trusted_since.is_some_and(|since| since <= now - SETTLE)).or_else(|| fit.next())
}

impl Generation {
    pub(super) fn token(&self) -> String {
        token::derive(&self.key)
    }

    fn serves(&self, names: &Names, at: Timestamp) -> bool {
        at < self.expires && self.names.is_superset(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: SignedDuration = SignedDuration::from_hours(24);

    struct Rotation {
        now: Timestamp,
        stored: Vec<Generation>,
        configured: Configured,
        may_publish: bool,
        issued: usize,
    }

    impl Rotation {
        fn new() -> Self {
            let configured = Configured { names: ["a".into()].into(), bundle: None, token: None };
            let now = Timestamp::from_second(1_800_000_000).unwrap();
            let mut rotation = Self { now, stored: Vec::new(), configured, may_publish: true, issued: 0 };
            rotation.settle_after(SignedDuration::ZERO);
            rotation
        }

        fn step(&mut self, now: Timestamp) -> bool {
            match next(&self.stored, &self.configured, now) {
                Some(Action::Issue(kept)) => {
                    self.issued += 1;
                    let (names, authority) = (self.configured.names.clone(), format!("<{}>", self.issued));
                    self.stored = kept;
                    let (key, expires) = (authority.clone(), now + LIFETIME);
                    self.stored.push(Generation { names, authority, key, expires, ..Default::default() });
                }
                Some(Action::Store(kept)) => self.stored = kept,
                Some(Action::Publish { bundle, token }) if self.may_publish => {
                    (self.configured.bundle, self.configured.token) = (Some(bundle), Some(token));
                }
                _ => return false,
            }
            true
        }

        /// Gives the authority of the certificate that is then served, and the bundle.
        fn settle_after(&mut self, time: SignedDuration) -> String {
            self.now += time;
            assert!((0..6).any(|_| !self.step(self.now)), "the writes do not end");
            format!("{} of {}", self.served(self.now).authority, self.bundle())
        }

        fn served(&self, now: Timestamp) -> Generation {
            to_serve(&self.stored, &self.configured.names, now).unwrap().clone()
        }

        fn bundle(&self) -> String {
            self.configured.bundle.clone().unwrap_or_default()
        }
    }

    #[test]
    fn for_three_years_a_lagging_api_server_trusts_replicas_that_lag_and_whose_clocks_differ() {
        let (mut rotation, tick) = (Rotation::new(), SignedDuration::from_mins(15));
        let (end, mut stale) = (rotation.now + DAY * 3 * 365, rotation.served(rotation.now));
        for round in 0.. {
            let (loaded, sent, read) = (rotation.bundle(), rotation.configured.token.clone(), rotation.stored.clone());
            rotation.now += tick;
            let clocks = [rotation.now - tick, rotation.now + tick];
            // One write a round, so that every state in between is judged.
            rotation.step(clocks[round % 2]);
            for served in clocks.map(|now| rotation.served(now)).iter().chain([&stale]) {
                assert!(loaded.contains(&served.authority) && rotation.bundle().contains(&served.authority));
                assert!(served.expires > rotation.now + DAY * 30);
            }
            let accepts = |stored: &[Generation], token| stored.iter().any(|it| Some(it.token()) == token);
            if sent != rotation.configured.token || read.len() != rotation.stored.len() {
                assert!(accepts(&rotation.stored, sent) && accepts(&read, rotation.configured.token.clone()));
            }
            if round % (4 * 24 * 50) == 0 {
                stale = rotation.served(rotation.now);
            }
            if rotation.now > end {
                break;
            }
        }
        assert_eq!((rotation.issued, rotation.bundle().as_str()), (5, "<5>"));
        assert_eq!(rotation.configured.token, Some(token::derive("<5>")));
    }

    #[test]
    fn a_certificate_is_not_served_while_its_authority_cannot_be_published() {
        let mut rotation = Rotation::new();
        rotation.may_publish = false;
        assert_eq!(rotation.settle_after(DAY * 250), "<1> of <1>");
        assert_eq!(rotation.settle_after(DAY * 100), "<1> of <1>");
        rotation.may_publish = true;
        assert_eq!(rotation.settle_after(DAY), "<1> of <1><2>");
        assert_eq!(rotation.settle_after(SETTLE), "<2> of <1><2>");
    }

    #[test]
    fn a_new_certificate_is_served_at_once_if_the_old_has_expired_or_lacks_a_name() {
        let mut rotation = Rotation::new();
        assert_eq!(rotation.settle_after(DAY * 400), "<2> of <2>");
        rotation.configured.names = ["b".into()].into();
        assert_eq!(rotation.settle_after(DAY), "<3> of <2><3>");
        for name in 0..20 {
            rotation.configured.names = [name.to_string()].into();
            rotation.settle_after(DAY);
        }
        assert_eq!(rotation.stored.len(), MOST_KEPT);
    }
}
