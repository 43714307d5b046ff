//! Reading `azure.json`, however it was saved.

use super::{endpoints::Endpoints, *};
use crate::http;

const JSON: &str = r#"{
	"cloud": "AzurePublicCloud",
	"tenantId": "t",
	"subscriptionId": "s",
	"resourceGroup": "MC_group",
	"location": "West Europe",
	"aadClientSecret": "007",
	"useManagedIdentityExtension": true,
	"cloudProviderBackoffRetries": 6,
	"tagsMap": {"cloud": ["other"]}
}
"#;

const YAML: &str = "---
# A comment.
cloud: AzurePublicCloud
tenantId: 't'
subscriptionId: s
resourceGroup: MC_group
location: westeurope
aadClientSecret: 007
aadClientId:
useManagedIdentityExtension: yes
tagsMap:
  cloud: [other]
";

fn parse(bytes: impl AsRef<[u8]>) -> Result<Config, ConfigError> {
    Config::parse(bytes.as_ref(), "azure.json")
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn json_and_yaml_read_the_same_in_any_encoding_line_ending_and_key_case() {
    let expected = parse(JSON).unwrap();
    assert_eq!((&*expected.resource_group, expected.location.as_deref()), ("mc_group", Some("westeurope")));
    assert_eq!((&expected.client_secret, expected.use_managed_identity), (&Some(Secret::new("007")), true));
    for text in [JSON, YAML] {
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let recased = text.replace("tenantId", "TENANTID").replace("resourceGroup", "resourcegroup");
        let forms = [utf16(&marked, u16::to_le_bytes), utf16(&marked, u16::to_be_bytes)];
        for form in forms.into_iter().chain([text.into(), marked.into(), recased.into()]) {
            assert_eq!(parse(&form).unwrap(), expected, "{}", String::from_utf8_lossy(&form));
        }
    }
}

#[test]
fn json_that_only_a_yaml_parser_takes_is_taken_as_upstream_does() {
    for (from, to) in
        [("]}\n", "]},\n"), ("{\n", "{ # note\n"), ("true", "\"True\""), ("\"s\"", "\"x\", \"subscriptionId\": \"s\"")]
    {
        assert_eq!(parse(JSON.replacen(from, to, 1)).unwrap(), parse(JSON).unwrap(), "{to}");
    }
}

#[test]
fn a_bad_configuration_names_its_fault_and_never_the_secret() {
    let (json, yaml) = (JSON.replace("007", "hunter2"), YAML.replace("007", "hunter2"));
    let cases = [
        (json.replace("\"hunter2\",", "\"hunter2\""), "line 8, column 2, after `aadClientSecret`"),
        (json.replace("\"hunter2\"", "\"hunter2"), "`aadClientSecret` needs a single JSON value at line"),
        (json.replace("\"hunter2\"", "[\"hunter2\"]"), "`aadClientSecret`"),
        (yaml.replace("hunter2", "{hunter2}"), "`aadClientSecret` needs a single YAML value at line 8"),
        (yaml.replace("hunter2", "*hunter2"), "`aadClientSecret`"),
        (yaml.replace("hunter2", "a: hunter2"), "line 8"),
        (yaml.replace("AzurePublicCloud", "AzurePublicCloud\n  hunter2"), "`cloud` names an unknown cloud;"),
        (yaml.replace("AzurePublicCloud", "AzureGermanCloud"), "`cloud` names an unknown cloud (AzureGermanCloud)"),
        (yaml.replace("yes", "hunter2"), "`useManagedIdentityExtension` must be true or false"),
        (yaml.replace("subscriptionId", "subscription"), "`subscriptionId` is missing"),
        (yaml.replace("MC_group", "a/../b"), "`resourceGroup` is not a valid name"),
        (yaml.replace("westeurope", "x' or 'y"), "`location`"),
        (format!("{yaml}AADClientSecret: other"), "`aadClientSecret` is set twice"),
        (format!("{yaml}resourceManagerEndpoint: https://me:hunter2@arm.invalid"), "`resourceManagerEndpoint`"),
        (json.replace("\"cloud\": \"AzureP", "// sovereign\n\"cloud\": \"AzureP"), "not valid JSON at line 2"),
        (json.replacen("\"cloud\"", "“cloud”", 1), "not valid JSON at line 2"),
        (json[..json.len() - 3].to_owned(), "not valid JSON"),
        (json.repeat(2), "not valid JSON"),
        (format!("// note\n{json}"), "// comment"),
        (yaml.replace("cloud: A", "cloud:\u{a0}A"), "non-breaking spaces"),
        ("aHVudGVyMg==".to_owned(), "base64"),
        ("[\"hunter2\"]".to_owned(), "mapping"),
        (" \n".to_owned(), "is empty"),
        (format!("{yaml}#{}", "x".repeat(MAX_CONFIG_BYTES)), "larger than 1 MiB"),
    ];
    let said =
        |(text, expected): &(String, &str)| (format!("{0} {0:?}", parse(text).unwrap_err()), expected.to_string());
    let wrong = |(said, expected): &(String, String)| {
        !said.starts_with("azure.json: ") || !said.contains(expected) || said.contains("hunter2")
    };
    assert_eq!(cases.iter().map(said).filter(wrong).collect::<Vec<_>>(), []);
    assert!(parse(b"cloud: \xff\xff").unwrap_err().to_string().contains("UTF-8"));
}

#[tokio::test]
async fn each_well_known_cloud_has_its_own_endpoints() {
    for (name, arm, login) in [
        ("", "management.azure.com", "login.microsoftonline.com"),
        ("AZURECLOUD", "management.azure.com", "login.microsoftonline.com"),
        ("AzureUSGovernment", "management.usgovcloudapi.net", "login.microsoftonline.us"),
        ("azureusgovernmentcloud", "management.usgovcloudapi.net", "login.microsoftonline.us"),
        ("AzureChinaCloud", "management.chinacloudapi.cn", "login.chinacloudapi.cn"),
    ] {
        // Resolving a well-known name is a table look-up: nothing is called.
        let config = parse(JSON.replace("AzurePublicCloud", name)).unwrap();
        let found = Endpoints::resolve(&config, &Environment::default(), &http::client(None).unwrap()).await.unwrap();
        assert_eq!((found.arm.host_str(), found.login.host_str()), (Some(arm), Some(login)));
    }
}

#[test]
fn each_variable_fills_its_own_field_and_an_empty_one_is_unset() {
    let env = Environment::read(|name| Some(name.into()));
    let texts =
        [env.tenant_id, env.client_id, env.client_secret.map(|secret| secret.expose().to_owned())].map(Option::unwrap);
    assert_eq!(texts, ["AZURE_TENANT_ID", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET"]);
    let paths = [env.federated_token_file, env.environment_file, env.ssl_cert_file].map(Option::unwrap);
    assert_eq!(paths, ["AZURE_FEDERATED_TOKEN_FILE", "AZURE_ENVIRONMENT_FILEPATH", "SSL_CERT_FILE"].map(PathBuf::from));
    let empty = Environment::read(|_| Some("".into()));
    assert!(empty.client_secret.is_none() && empty.federated_token_file.is_none());
}
