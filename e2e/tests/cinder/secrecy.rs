//! Passwords, application credentials and Keystone's tokens.

use diskmoor_emulator::openstack::{ApiError, Fault, Op};

use super::Stack;
use crate::rig::secrecy::SecretWatch;

#[tokio::test]
async fn no_output_holds_a_secret_at_the_most_verbose_level() {
    let (mut stack, mut secret_watch) = (Stack::idle(&[]).await, SecretWatch::new().await);
    let files = stack.cloud.write_config(stack.dir.join("openstack")).unwrap();
    let [by_password, by_credential] =
        [files.clouds_yaml, files.cloud_conf].map(|file| format!("--cloud-config={}", file.display()));
    let mut secrets = vec![stack.cloud.password(), stack.cloud.credential_secret()];
    let (node, disk) = (stack.node("a").await, stack.volume("d").await);

    let quoting = ApiError::new(401, format!("cannot log in with {secrets:?}"));
    let refusal = stack.cloud.inject(Fault::reject(quoting).on(Op::Token));
    let va = stack.va(&disk, &node).await;
    let record = format!("{}-{}-attachment", disk.handle, node.name);
    for (file, advice) in [(&by_credential, "the application credential"), (&by_password, "the password")] {
        secret_watch.start(&mut stack.rig, &["--cloud=cinder", file]).await;
        stack.attach_error(&va, advice).await;
        stack.event_saying(&record, "CloudUnreadable", advice).await;
    }

    secret_watch.look(&stack).await;
    refusal.release();
    secret_watch.start(&mut stack.rig, &["--cloud=cinder", &by_password, "--log-format=json"]).await;
    stack.published(&va).await;
    secrets.extend(stack.cloud.tokens());
    stack.cloud.expire_tokens();
    stack.delete_va(&va).await;
    stack.va_gone(&va).await;
    secrets.extend(stack.cloud.tokens());
    assert_eq!(secrets.len(), 4, "a token was to be refused and replaced");
    secret_watch.finish(&mut stack.rig, "Keystone at", &secrets).await;
}
