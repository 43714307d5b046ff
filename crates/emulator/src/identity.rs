//! The directory: which clients exist, how each proves itself, and the tokens that they hold.

use std::{
    collections::BTreeMap,
    mem::discriminant,
    time::{Duration, Instant},
};

use uuid::Uuid;

use crate::{ArmError, CLIENT_ID, assertion::Certificate};

pub(crate) enum Credential {
    Secret(String),
    Federated(String),
    Certificate(Certificate),
    Managed { resource_id: String },
}

pub(crate) struct Identity {
    pub first_secret: String,
    /// Each client's credentials, by its id in lower case. A client has at most one of each kind.
    clients: BTreeMap<String, Vec<Credential>>,
    expiries: BTreeMap<String, Instant>,
}

/// How long an expired token is told apart from one that was never issued.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);

fn random_text() -> String {
    Uuid::new_v4().simple().to_string()
}

impl Identity {
    pub fn new() -> Self {
        let first_secret = random_text();
        let clients = BTreeMap::from([(CLIENT_ID.to_owned(), vec![Credential::Secret(first_secret.clone())])]);
        Self { first_secret, clients, expiries: BTreeMap::new() }
    }

    pub fn register(&mut self, client_id: &str, proof: Credential) {
        let proofs = self.clients.entry(client_id.to_ascii_lowercase()).or_default();
        proofs.retain(|old| discriminant(old) != discriminant(&proof));
        proofs.push(proof);
    }

    pub fn proofs(&self, client_id: &str) -> Option<&[Credential]> {
        self.clients.get(&client_id.to_ascii_lowercase()).map(Vec::as_slice)
    }

    /// Client id and resource id of each user-assigned identity.
    pub fn managed(&self) -> impl Iterator<Item = (&str, &str)> {
        self.clients.iter().flat_map(|(client, proofs)| {
            proofs.iter().filter_map(move |proof| match proof {
                Credential::Managed { resource_id } => Some((client.as_str(), resource_id.as_str())),
                _ => None,
            })
        })
    }

    pub fn issue_token(&mut self, now: Instant, lifetime: Duration) -> String {
        self.expiries.retain(|_, expiry| now < *expiry + REMEMBERED);
        let token = format!("emulated-{}", random_text());
        self.expiries.insert(token.clone(), now + lifetime);
        token
    }

    pub fn tokens(&self) -> Vec<String> {
        self.expiries.keys().cloned().collect()
    }

    pub fn expire_tokens(&mut self, now: Instant) {
        self.expiries.values_mut().for_each(|expiry| *expiry = now.min(*expiry));
    }

    pub fn check_bearer(&self, authorization: Option<&str>, now: Instant) -> Result<(), ArmError> {
        let bearer = authorization.and_then(|value| value.split_once(' '));
        let Some((_, token)) = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
            return Err(ArmError::new(
                401,
                "AuthenticationFailed",
                "The 'Authorization' header holds no bearer token.",
            ));
        };
        match self.expiries.get(token) {
            None => Err(ArmError::new(401, "InvalidAuthenticationToken", "The access token is invalid.")),
            Some(expiry) if *expiry <= now => Err(ArmError::token_expired()),
            Some(_) => Ok(()),
        }
    }
}
