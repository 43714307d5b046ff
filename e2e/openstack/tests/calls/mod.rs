//! The calls whose answers are compared, as a member of an empty project.

mod servers;
mod volumes;

use serde_json::{Value, json};

use crate::{client::password_login, stage::TargetCloud, transcript::Transcript};

/// An id that nothing has.
const NOTHING: &str = "00000000-0000-4000-8000-000000000000";

pub async fn make(stage: TargetCloud) -> String {
    let mut t = Transcript::of(stage).await;
    t.name("nothing", NOTHING.into());
    logins(&mut t).await;
    versions(&mut t).await;
    volumes::make(&mut t).await;
    servers::make(&mut t).await;
    t.finish()
}

async fn logins(t: &mut Transcript) {
    t.note("Logging in");
    let [password, credential, secret] = t.stage.proofs();
    let good = password_login("kubernetes", &password);
    let changes = [
        ("/auth/identity/methods/0", json!("password")),
        ("/auth/identity/password/user/domain", json!({"name": "Default"})),
        ("/auth/scope/project", json!({"id": t.project})),
        ("/auth/identity/password/user/password", json!("wrong")),
        ("/auth/identity/password/user/name", json!("nobody")),
        ("/auth/identity/password/user/domain", json!({"name": "elsewhere"})),
        ("/auth/identity/password/user", json!({"name": "kubernetes", "password": password})),
        ("/auth/scope/project/name", json!("another")),
        ("/auth/scope/project", json!({"name": "kubernetes"})),
        ("/auth/scope", json!({"domain": {"id": "default"}})),
        ("/auth", json!({"identity": good["auth"]["identity"]})),
    ];
    for (pointer, value) in changes {
        let mut login = good.clone();
        *login.pointer_mut(pointer).unwrap() = value;
        t.call("POST keystone /auth/tokens", login).await;
    }

    let user = json!({"name": "kubernetes", "domain": {"id": "default"}});
    let proofs = [
        (json!({"id": credential, "secret": secret}), false),
        (json!({"id": credential, "secret": secret}), true),
        (json!({"id": credential, "secret": "wrong"}), false),
        (json!({"id": NOTHING, "secret": secret}), false),
        (json!({"name": "diskmoor", "user": user, "secret": secret}), false),
        (json!({"name": "another", "user": user, "secret": secret}), false),
    ];
    for (proof, scoped) in proofs {
        let mut auth = json!({"identity": {"methods": ["application_credential"], "application_credential": proof}});
        if scoped {
            auth["scope"] = good["auth"]["scope"].clone();
        }
        t.call("POST keystone /auth/tokens", json!({"auth": auth})).await;
    }

    t.note("With a token that is not one");
    let token = std::mem::replace(&mut t.client.token, "stale".into());
    t.get("nova /servers").await;
    t.get("cinder /volumes").await;
    t.client.token = token;
}

async fn versions(t: &mut Transcript) {
    t.note("Versions");
    for what in ["keystone /", "nova /", "cinder /", "cinder /../", "nova /servers 2.999", "cinder /volumes 3.999"] {
        t.get(what).await;
    }
    for what in ["nova /servers two", "cinder /volumes three", "cinder /attachments 3.26", "cinder /volumes latest"] {
        t.get(what).await;
    }
    t.call(&format!("GET cinder /{}/volumes", t.project), Value::Null).await;
}
