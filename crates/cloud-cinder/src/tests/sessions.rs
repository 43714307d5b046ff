use std::fs;

use diskmoor_emulator::openstack::{
    ApiError, CREDENTIAL_ID, CREDENTIAL_NAME, Fault, PROJECT_ID, REGION, USER, USER_ID,
};

use super::*;

impl TestCloud {
    /// Another back end, with these lines in `[Global]` after the address, the region and the CA.
    fn signed_in(&self, lines: &str) -> CinderCloud {
        let (path, url) = (self.files.cloud_conf.with_file_name("other.conf"), self.stack.auth_url());
        let (url, ca) = (url.trim_end_matches("/v3"), self.files.ca_cert.display());
        fs::write(&path, format!("[Global]\nauth-url={url}\nregion={REGION}\nca-file={ca}\n{lines}")).unwrap();
        CinderCloud::new(Config::read(&path, &Environment::default()).unwrap(), Authority::unlimited()).unwrap()
    }

    fn credential(&self) -> String {
        format!(
            "application-credential-id={CREDENTIAL_ID}\napplication-credential-secret={}\n",
            self.credential_secret()
        )
    }
}

async fn finds(cloud: &CinderCloud, (server, volume): &(String, String)) -> Result<bool, CloudError> {
    Ok(cloud.disk(&DiskId::new(volume), Primary).await?.is_some() && cloud.find_vm(server, Primary).await?.is_some())
}

#[tokio::test]
async fn every_kind_of_credential_reaches_the_configured_region() {
    let test_cloud =
        TestCloud::with(Options { volume_service_type: "volumev3".into(), project_in_url: true, ..Options::default() })
            .await;
    let (pair, password, secret) = (test_cloud.pair(), test_cloud.password(), test_cloud.credential_secret());
    for lines in [
        test_cloud.credential(),
        format!(
            "application-credential-name={CREDENTIAL_NAME}\napplication-credential-secret={secret}\nusername={USER}\ndomain-id=default"
        ),
        format!("user-id={USER_ID}\npassword=\"{password}\"\ntenant-id={PROJECT_ID}"),
    ] {
        assert_eq!(finds(&test_cloud.signed_in(&lines), &pair).await, Ok(true));
    }
    let config = Config::read(&test_cloud.files.clouds_yaml, &Environment::default()).unwrap();
    assert_eq!(finds(&CinderCloud::new(config, Authority::unlimited()).unwrap(), &pair).await, Ok(true));

    assert!(test_cloud.cloud.vm_id(&format!("openstack://{REGION}/{}", pair.0)).is_ok());
    let elsewhere = test_cloud.cloud.vm_id(&format!("openstack://Elsewhere/{}", pair.0));
    assert_fails(elsewhere, ErrorKind::Final, Code::InvalidArgument, "configured region");
}

#[tokio::test]
async fn a_wrong_secret_region_or_ca_is_named_and_tried_once() {
    let test_cloud = TestCloud::new().await;
    let pair = test_cloud.pair();
    let wrong = test_cloud.signed_in(&format!("{}application-credential-secret=hunter2", test_cloud.credential()));
    for _ in 0..3 {
        let error = finds(&wrong, &pair).await.unwrap_err();
        assert!(error.code == Code::Unauthenticated && !format!("{error:?}").contains("hunter2"), "{error}");
    }
    assert_eq!(test_cloud.count(Op::Token), 1);
    for (line, words) in
        [("region=", "RegionOne, RegionTwo; set `region`"), ("region=Mars", "set `region`"), ("ca-file=", "`ca-file`")]
    {
        let cloud = test_cloud.signed_in(&format!("{}{line}", test_cloud.credential()));
        assert_fails(finds(&cloud, &pair).await, ErrorKind::Retryable, Code::Unavailable, words);
    }
}

#[tokio::test]
async fn a_token_is_shared_replaced_when_revoked_and_renewed_before_it_expires() {
    let test_cloud = TestCloud::with(Options { token_lifetime: Duration::from_secs(600), ..Options::default() }).await;
    let pair = test_cloud.pair();
    let check = async |tokens: usize| {
        assert_eq!(
            tokio::join!(finds(&test_cloud.cloud, &pair), finds(&test_cloud.cloud, &pair)),
            (Ok(true), Ok(true))
        );
        assert_eq!(test_cloud.count(Op::Token), tokens);
    };
    check(1).await;
    test_cloud.expire_tokens();
    check(2).await;
    let outage = test_cloud.inject(Fault::reject(ApiError::unavailable()).on(Op::Token));
    skip(Duration::from_secs(310)).await;
    check(3).await;
    outage.release();
    skip(Duration::from_secs(10)).await;
    check(4).await;
}

#[tokio::test]
async fn nothing_is_sent_while_the_cloud_asks_for_a_pause() {
    let test_cloud = TestCloud::new().await;
    let pair = test_cloud.pair();
    test_cloud.inject(Fault::reject(ApiError::throttled(600)).on_every_call().once());
    for _ in 0..2 {
        let kind = finds(&test_cloud.cloud, &pair).await.unwrap_err().kind;
        assert!(matches!(kind, ErrorKind::Throttled { retry_after } if retry_after.as_secs() > 300), "{kind:?}");
    }
    assert_eq!(
        (test_cloud.count(Op::ReadVolume), test_cloud.cloud.update_delay(&VmId::new(&pair.0), Primary).is_zero()),
        (1, false)
    );
}

#[tokio::test]
async fn in_the_wrong_region_nothing_reads_as_gone_and_in_the_right_one_a_deleted_server_does() {
    let test_cloud = TestCloud::new().await;
    let ((server, volume), (deleted, _)) = (test_cloud.pair(), test_cloud.pair());
    test_cloud.delete_server(&deleted).unwrap();
    let other_region = test_cloud.signed_in(&format!("{}region=RegionTwo", test_cloud.credential()));
    let [vm, _] =
        [&other_region, &test_cloud.cloud].map(|cloud| cloud.vm_id(&format!("openstack:///{server}")).unwrap());
    let deletion = other_region.delete_disk(&DiskId::new(&volume), None, diskmoor_cloud::Secrets::NONE, Primary).await;
    let list_vms = other_region.list_vms(std::slice::from_ref(&vm)).await.remove(0).1.map(drop);
    for result in [
        other_region.power(&vm, Primary).await.map(drop),
        other_region.vm(&vm, Primary).await.map(drop),
        list_vms,
        deletion,
    ] {
        assert_fails(result, ErrorKind::Retryable, Code::Unavailable, "check the credential and `region`");
    }
    assert_eq!(test_cloud.cloud.power(&VmId::new(&deleted), Primary).await, Ok(None));
}

#[test]
fn only_the_services_own_not_found_is_absence() {
    let refusal = |body: &str| {
        let reply = diskmoor_cloud::http::Reply {
            status: 404.try_into().unwrap(),
            headers: Default::default(),
            body: body.into(),
        };
        crate::api::Fault::of_reply(crate::api::Service::Nova, false, &reply).refusal
    };
    assert!(refusal(r#"{"itemNotFound": {"code": 404, "message": "No such instance."}}"#).is_some());
    for body in ["", "<h1>Not Found</h1>", r#"{"message": "no route"}"#, r#"{"error": {"message": "no route"}}"#] {
        assert_eq!(refusal(body), None, "{body}");
    }
}

#[tokio::test]
async fn the_probe_needs_no_volume_and_fails_if_either_service_does() {
    let test_cloud = TestCloud::with(Options::default()).await;
    let cloud = test_cloud.signed_in(&test_cloud.credential());
    assert_eq!(cloud.probe().await, Ok(()));
    for service in [Op::ReadServer, Op::ReadVolume] {
        test_cloud.inject(Fault::reject(ApiError::forbidden()).on(service).once());
        assert_eq!(cloud.probe().await.unwrap_err().code, Code::PermissionDenied, "{service:?}");
    }
    assert_eq!(cloud.traffic().requests.count(diskmoor_cloud::traffic::Ending::Denied), 2);
}

#[tokio::test]
async fn a_rotated_secret_is_read_at_the_next_login_and_a_spoilt_file_changes_nothing() {
    let test_cloud = TestCloud::new().await;
    let (pair, stale) = (test_cloud.pair(), test_cloud.credential().replace("-secret=", "-secret=old"));
    let cloud = test_cloud.signed_in(&stale);
    assert_eq!(finds(&cloud, &pair).await.unwrap_err().code, Code::Unauthenticated);
    test_cloud.signed_in(&test_cloud.credential());
    skip(Duration::from_secs(6)).await;
    assert_eq!(finds(&cloud, &pair).await, Ok(true));

    fs::write(test_cloud.files.cloud_conf.with_file_name("other.conf"), "").unwrap();
    test_cloud.expire_tokens();
    assert_eq!(finds(&cloud, &pair).await, Ok(true));
}
