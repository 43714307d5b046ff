//! The search, with scripts for programs and a mirror on loopback.

use std::{
    collections::HashMap,
    io::Write,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use flate2::{Compression, write::GzEncoder};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use super::{download::ETCD, helm::HELM, *};

/// Written by a child, because a file that this process has open cannot be run while another test forks.
pub(crate) fn write_script(path: &Path, body: &str) {
    let mut writer = Command::new("/bin/sh");
    let mut writer =
        writer.args(["-c", r#"cat > "$0" && chmod +x "$0""#]).arg(path).stdin(Stdio::piped()).spawn().unwrap();
    write!(writer.stdin.take().unwrap(), "#!/bin/sh\n{body}\n").unwrap();
    assert!(writer.wait().unwrap().success());
}

/// What the mirror sends for a path, and the length that it announces.
type Files = HashMap<String, (Vec<u8>, usize)>;

struct Machine {
    home: TempDir,
    mirror: String,
    files: Arc<Mutex<Files>>,
    requests: Arc<Mutex<Vec<String>>>,
    said: Mutex<String>,
}

impl Machine {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let machine = Self {
            home: tempfile::tempdir().unwrap(),
            mirror: format!("http://{}/", listener.local_addr().unwrap()),
            files: Arc::new(Mutex::new(releases())),
            requests: Arc::default(),
            said: Mutex::default(),
        };
        tokio::spawn(serve(listener, machine.files.clone(), machine.requests.clone()));
        machine
    }

    fn dir(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn put(&self, dir: &str, programs: &[&str], kubernetes: &str) {
        fs::create_dir_all(self.dir(dir)).unwrap();
        for name in programs {
            let version = if *name == "etcd" { "3.5.16" } else { kubernetes };
            write_script(&self.dir(dir).join(name), &format!("echo {name} v{version}"));
        }
    }

    fn change(&self, name: &str, edit: impl FnOnce(&mut (Vec<u8>, usize))) {
        edit(self.files.lock().unwrap().iter_mut().find(|(path, _)| path.ends_with(name)).unwrap().1);
    }

    fn search(&self) -> Search {
        Search {
            assets: Some(self.dir("assets")).filter(|dir| dir.exists()),
            path: vec![self.dir("nothing"), self.dir("path")],
            cache: Ok(self.dir("cache")),
            conda: Some(self.dir("conda")).filter(|tool| tool.exists()),
            mirror: Some(self.mirror.clone()),
        }
    }

    fn hear(&self, line: &str) {
        *self.said.lock().unwrap() += &format!("{line}\n");
    }

    async fn find(&self) -> Result<Binaries> {
        self.search().run(&|line| self.hear(line)).await
    }

    async fn find_helm(&self) -> Result<PathBuf> {
        self.search().helm(&|line| self.hear(line)).await
    }

    async fn fails_and_caches_nothing(&self, cause: &str) {
        let message = format!("{:#}", self.find().await.unwrap_err());
        assert!(message.contains(cause) && message.contains("KUBEBUILDER_ASSETS"), "{message}");
        let left: Vec<_> = fs::read_dir(self.dir("cache")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        assert_eq!(left, ["install.lock"]);
    }

    fn assert_said(&self, words: &str) {
        let said = self.said.lock().unwrap();
        assert!(said.contains(words), "{said}");
    }

    fn downloads(&self) -> usize {
        self.requests.lock().unwrap().iter().filter(|path| path.ends_with("/kube-apiserver")).count()
    }
}

fn releases() -> Files {
    let arch = download::architecture().unwrap();
    let script = |version: Version| format!("#!/bin/sh\necho v{version}\n").into_bytes();
    let sum = |bytes: &[u8]| format!("{:x}", Sha256::digest(bytes));
    let mut files = Vec::new();
    for name in SERVERS[1..].iter().chain(&[KUBECTL]) {
        let path = format!("/release/v{KUBERNETES}/bin/linux/{arch}/{name}");
        files.push((format!("{path}.sha256"), sum(&script(KUBERNETES)).into_bytes()));
        files.push((path, script(KUBERNETES)));
    }
    let pack = |program: &str, version| {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        for (suffix, content) in [("ctl", b"another program".to_vec()), ("", script(version))] {
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, format!("linux-{arch}/{program}{suffix}"), &content[..]).unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    };
    let (name, archive) = (format!("helm-v{HELM}-linux-{arch}.tar.gz"), pack("helm", HELM));
    files.push((format!("/{name}.sha256sum"), format!("{}  {name}\n", sum(&archive)).into_bytes()));
    files.push((format!("/{name}"), archive));
    let (release, archive) = (format!("etcd-v{ETCD}-linux-{arch}"), pack("etcd", ETCD));
    let sums = format!("{}  etcd-v{ETCD}-darwin-arm64.zip\n{}  {release}.tar.gz\n", sum(b"other"), sum(&archive));
    let folder = format!("/etcd-io/etcd/releases/download/v{ETCD}");
    files.push((format!("{folder}/SHA256SUMS"), sums.into_bytes()));
    files.push((format!("{folder}/{release}.tar.gz"), archive));
    files.into_iter().map(|(path, body)| (path, (body.clone(), body.len()))).collect()
}

/// Serves the files without a library, because a proper server will not send less than it announced.
async fn serve(listener: TcpListener, files: Arc<Mutex<Files>>, requests: Arc<Mutex<Vec<String>>>) {
    loop {
        let mut stream = BufReader::new(listener.accept().await.unwrap().0);
        let mut head = String::new();
        while stream.read_line(&mut head).await.unwrap() > 2 {}
        let path = head.split(' ').nth(1).unwrap().to_owned();
        let file = files.lock().unwrap().get(&path).cloned();
        requests.lock().unwrap().push(path);
        let status = if file.is_some() { "200 OK" } else { "404 Not Found" };
        let (body, length) = file.unwrap_or_default();
        let head = format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
        stream.write_all(&[head.as_bytes(), &body].concat()).await.unwrap();
    }
}

#[tokio::test]
async fn kubebuilder_assets_come_before_path_and_path_before_the_cache() {
    let machine = Machine::new().await;
    machine.put("path", &SERVERS, "1.32.1");
    machine.put("path", &[KUBECTL], "1.32.1");
    assert_eq!(machine.find().await.unwrap().kubernetes_version, Version(1, 32, 1));
    machine.put("assets", &SERVERS, "1.33.2");
    let found = machine.find().await.unwrap();
    assert_eq!(found.scheduler, machine.dir("assets/kube-scheduler"));
    assert_eq!(found.kubectl, Some(machine.dir("path/kubectl")));
    assert!(!machine.dir("cache").exists());
}

#[tokio::test]
async fn an_envtest_folder_and_an_old_kubernetes_are_passed_over_with_their_reasons() {
    let machine = Machine::new().await;
    machine.put("assets", &["etcd", "kube-apiserver", KUBECTL], "1.33.0");
    machine.put("path", &SERVERS, "1.24.17");
    assert_eq!(machine.find().await.unwrap().kubernetes_version, KUBERNETES);
    machine.assert_said("it has no kube-controller-manager and no kube-scheduler");
    machine.assert_said("on PATH: its Kubernetes is 1.24.17; the sandbox needs 1.30.0 or later");
}

#[tokio::test]
async fn servers_of_different_releases_are_not_mixed() {
    let machine = Machine::new().await;
    machine.put("path", &SERVERS, "1.32.1");
    machine.put("path", &["kube-scheduler"], "1.35.0");
    assert!(machine.find().await.unwrap().scheduler.starts_with(machine.dir("cache")));
    machine.assert_said("its kube-scheduler is 1.35.0 but its kube-apiserver is 1.32.1");
}

#[tokio::test]
async fn two_searches_at_once_and_a_later_one_download_once() {
    let machine = Machine::new().await;
    let (first, second) = tokio::try_join!(machine.find(), machine.find()).unwrap();
    let later = machine.find().await.unwrap();
    assert_eq!((first.etcd_version, second.etcd_version, later.etcd_version), (ETCD, ETCD, ETCD));
    assert!(later.kubectl.unwrap().starts_with(machine.dir("cache")));
    assert_eq!(machine.downloads(), 1);
    machine.assert_said("Waiting for another diskmoor");
}

#[tokio::test]
async fn a_file_with_the_wrong_sum_is_refused() {
    let etcd = format!("{ETCD}-linux-{}.tar.gz", download::architecture().unwrap());
    for name in ["/kube-scheduler", &etcd] {
        let machine = Machine::new().await;
        machine.change(name, |(body, _)| *body.last_mut().unwrap() ^= 1);
        machine.fails_and_caches_nothing(&format!("{name} has the SHA-256 sum")).await;
    }
}

#[tokio::test]
async fn a_download_that_breaks_off_is_refused_and_the_next_attempt_works() {
    let machine = Machine::new().await;
    machine.change("/kube-apiserver", |(body, _)| body.truncate(12));
    machine.fails_and_caches_nothing("kube-apiserver broke off after").await;
    *machine.files.lock().unwrap() = releases();
    assert_eq!(machine.find().await.unwrap().kubernetes_version, KUBERNETES);
}

#[tokio::test]
async fn a_page_in_place_of_a_sum_is_refused() {
    let machine = Machine::new().await;
    machine.change("/kube-apiserver.sha256", |file| *file = (b"<html>".to_vec(), 6));
    machine.fails_and_caches_nothing("has no sum for kube-apiserver").await;
}

#[tokio::test]
async fn a_bad_kubectl_is_left_out_and_stops_nothing() {
    let machine = Machine::new().await;
    machine.change("/kubectl", |(body, _)| body[0] ^= 1);
    let found = machine.find().await.unwrap();
    assert!(found.kubectl.is_none() && !found.etcd.with_file_name(KUBECTL).exists());
    machine.assert_said("Going on without kubectl");
}

#[tokio::test]
async fn a_damaged_cache_and_the_remains_of_a_killed_installation_are_replaced() {
    let machine = Machine::new().await;
    let etcd = machine.find().await.unwrap().etcd;
    fs::remove_file(&etcd).unwrap();
    machine.put("cache/installing/bin", &["etcd"], "");
    assert_eq!(machine.find().await.unwrap().etcd_version, ETCD);
    assert!(!machine.dir("cache/installing").exists());
    machine.assert_said("it has no etcd");
}

#[tokio::test]
async fn a_conda_tool_is_asked_for_conda_forge_alone_and_nothing_is_downloaded() {
    let machine = Machine::new().await;
    machine.put("package", &SERVERS, "1.34.1");
    machine.put("package", &[KUBECTL], "1.34.1");
    let tool = r#"case "$*" in *"-c conda-forge --override-channels --prefix"*) ;; *) exit 1;; esac
        while [ "$1" != --prefix ]; do shift; done
        mkdir "$2" && cp -r "$(dirname "$0")/package" "$2/bin""#;
    write_script(&machine.dir("conda"), tool);
    assert_eq!(machine.find().await.unwrap().kubernetes_version, Version(1, 34, 1));
    assert_eq!(machine.downloads(), 0);
}

#[tokio::test]
async fn a_conda_tool_that_fails_is_quoted_with_a_way_round_it() {
    let machine = Machine::new().await;
    write_script(&machine.dir("conda"), "echo nothing provides etcd; exit 1");
    machine.fails_and_caches_nothing("nothing provides etcd").await;
    machine.fails_and_caches_nothing("DISKMOOR_NO_CONDA=1").await;
}

#[tokio::test]
async fn helm_is_taken_from_path_unless_it_is_old_and_is_then_downloaded_once() {
    let machine = Machine::new().await;
    machine.put("path", &["helm"], "4.0.1");
    assert_eq!(machine.find_helm().await.unwrap(), machine.dir("path/helm"));
    machine.put("path", &["helm"], "3.16.2");
    for _ in 0..2 {
        assert_eq!(Version::of(&machine.find_helm().await.unwrap()).await.unwrap(), HELM);
    }
    assert_eq!(machine.requests.lock().unwrap().len(), 2, "the sum and the archive");
    machine.assert_said("Not using the Helm on PATH: it is 3.16.2");
}
