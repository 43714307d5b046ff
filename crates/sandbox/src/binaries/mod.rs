//! Finds etcd and the Kubernetes servers, and installs them in the user's cache if the machine has none.
//!
//! The four programs always come from one place, so that their versions belong together. A place that has only
//! some of them, or old ones, is passed over with a line that says why.

mod conda;
mod download;
mod helm;
#[cfg(test)]
pub(crate) mod tests;
mod version;

use std::{
    env,
    ffi::OsString,
    fs::{self, File, TryLockError},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
pub use helm::find_helm;
pub use version::Version;

use crate::Progress;

/// The release that is installed when none is found.
const KUBERNETES: Version = Version(1, 34, 3);
const OLDEST_KUBERNETES: Version = Version(1, 30, 0);
const OLDEST_ETCD: Version = Version(3, 4, 16);

const SERVERS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];
const KUBECTL: &str = "kubectl";

const MIRROR_VARIABLE: &str = "DISKMOOR_DOWNLOAD_MIRROR";
const NO_CONDA_VARIABLE: &str = "DISKMOOR_NO_CONDA";

#[derive(Clone, Debug)]
pub struct Binaries {
    pub etcd: PathBuf,
    pub api_server: PathBuf,
    pub controller_manager: PathBuf,
    pub scheduler: PathBuf,
    /// kubectl, for the user's convenience. The sandbox itself does not need it.
    pub kubectl: Option<PathBuf>,
    pub etcd_version: Version,
    pub kubernetes_version: Version,
}

impl Binaries {
    /// Looks in `KUBEBUILDER_ASSETS`, `PATH` and the cache. Failing that, fills the cache from conda-forge if there
    /// is a conda tool, or else from the official releases. Any number of processes may do so at once.
    pub async fn find(progress: impl Fn(&str) + Sync) -> Result<Self> {
        ensure!(cfg!(target_os = "linux"), "the sandbox needs Linux; run it in a Linux VM or container");
        Search::from_env().run(&progress).await
    }

    /// The set in `dirs`: `None` if they have no Kubernetes server at all, an error if it cannot be used.
    async fn in_dirs(dirs: &[PathBuf]) -> Result<Option<Self>> {
        let found = SERVERS.map(|name| executable(dirs, name));
        if found[1..].iter().all(Option::is_none) {
            return Ok(None);
        }
        let [Some(etcd), Some(api_server), Some(controller_manager), Some(scheduler)] = found else {
            let missing: Vec<_> = SERVERS.into_iter().filter(|name| executable(dirs, name).is_none()).collect();
            bail!("it has no {}", missing.join(" and no "));
        };
        let (etcd_version, kubernetes_version, manager_version, scheduler_version) = tokio::try_join!(
            Version::of(&etcd),
            Version::of(&api_server),
            Version::of(&controller_manager),
            Version::of(&scheduler)
        )?;
        ensure!(etcd_version >= OLDEST_ETCD, "its etcd is {etcd_version}; the sandbox needs {OLDEST_ETCD} or later");
        ensure!(
            kubernetes_version >= OLDEST_KUBERNETES,
            "its Kubernetes is {kubernetes_version}; the sandbox needs {OLDEST_KUBERNETES} or later"
        );
        for (name, version) in SERVERS[2..].iter().zip([manager_version, scheduler_version]) {
            ensure!(
                version.same_minor(kubernetes_version),
                "its {name} is {version} but its kube-apiserver is {kubernetes_version}"
            );
        }
        let kubectl = executable(dirs, KUBECTL);
        Ok(Some(Self { etcd, api_server, controller_manager, scheduler, kubectl, etcd_version, kubernetes_version }))
    }
}

/// `$XDG_CACHE_HOME/diskmoor`, by default `~/.cache/diskmoor`.
pub fn cache_dir() -> Result<PathBuf> {
    let xdg = variable("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = xdg.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base.context("this user has no home folder; set XDG_CACHE_HOME")?.join("diskmoor"))
}

/// All that the search takes from the environment.
struct Search {
    assets: Option<PathBuf>,
    path: Vec<PathBuf>,
    cache: Result<PathBuf>,
    conda: Option<PathBuf>,
    mirror: Option<String>,
}

impl Search {
    fn from_env() -> Self {
        let path: Vec<_> = variable("PATH").iter().flat_map(env::split_paths).collect();
        let mirror = variable(MIRROR_VARIABLE).map(|url| url.to_string_lossy().into_owned());
        // A shell that has "activated" one of the tools has it as a function, and its path in a variable.
        let conda = (["micromamba", "mamba", "conda"].iter().find_map(|tool| executable(&path, tool)))
            .or_else(|| {
                ["MAMBA_EXE", "CONDA_EXE"].into_iter().filter_map(variable).map(PathBuf::from).find(|p| p.is_file())
            })
            .filter(|_| mirror.is_none() && variable(NO_CONDA_VARIABLE).is_none());
        Self { assets: variable("KUBEBUILDER_ASSETS").map(PathBuf::from), path, cache: cache_dir(), conda, mirror }
    }

    async fn run(self, progress: Progress<'_>) -> Result<Binaries> {
        let kubectl_on_path = executable(&self.path, KUBECTL);
        let mut binaries = self.find_servers(progress).await?;
        binaries.kubectl = kubectl_on_path.or(binaries.kubectl);
        Ok(binaries)
    }

    async fn find_servers(self, progress: Progress<'_>) -> Result<Binaries> {
        if let Some(assets) = &self.assets {
            let found = Binaries::in_dirs(std::slice::from_ref(assets)).await;
            match found.and_then(|found| found.context("it has no kube-apiserver")) {
                Ok(binaries) => return Ok(binaries),
                Err(why) => progress(&format!("Not using KUBEBUILDER_ASSETS ({}): {why:#}", assets.display())),
            }
        }
        match Binaries::in_dirs(&self.path).await {
            Ok(Some(binaries)) => return Ok(binaries),
            Ok(None) => {}
            Err(why) => progress(&format!("Not using the Kubernetes on PATH: {why:#}")),
        }

        let cache = self.cache?;
        let installed = [cache.join(format!("kubernetes-{KUBERNETES}-{}", env::consts::ARCH))];
        if let Ok(Some(binaries)) = Binaries::in_dirs(&installed).await {
            return Ok(binaries);
        }
        let _lock = lock(&cache, progress).await?;
        match Binaries::in_dirs(&installed).await {
            Ok(Some(binaries)) => return Ok(binaries),
            Ok(None) => {}
            Err(why) => progress(&format!("Replacing {}: {why:#}", installed[0].display())),
        }
        install(&installed[0], self.conda.as_deref(), self.mirror.as_deref(), progress).await.context(
            "cannot install Kubernetes for the sandbox. To use your own, set KUBEBUILDER_ASSETS to a folder with \
             etcd, kube-apiserver, kube-controller-manager and kube-scheduler",
        )?;
        Binaries::in_dirs(&installed).await?.context("the cache was emptied during the installation; try again")
    }
}

/// Takes the lock that is held while installing. The kernel releases it if its holder dies.
async fn lock(cache: &Path, progress: Progress<'_>) -> Result<File> {
    let file =
        fs::create_dir_all(cache).and_then(|()| File::create(cache.join("install.lock"))).with_context(|| {
            format!("cannot write to the cache {}; set XDG_CACHE_HOME to a folder of yours", cache.display())
        })?;
    let mut announced = false;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if announced => tokio::time::sleep(Duration::from_millis(100)).await,
            Err(TryLockError::WouldBlock) => {
                progress("Waiting for another diskmoor to finish installing");
                announced = true;
            }
        }
    }
}

async fn install(target: &Path, conda: Option<&Path>, mirror: Option<&str>, progress: Progress<'_>) -> Result<()> {
    let staging = Staging::beside(target)?;
    let (work, bin) = (staging.work.path(), &staging.bin);
    let release = format!("{}.{}", KUBERNETES.0, KUBERNETES.1);
    let wanted = conda::Wanted {
        title: format!("Kubernetes {release} and etcd"),
        packages: vec![
            format!("kubernetes-server={release}"),
            format!("kubernetes-client={release}"),
            format!("etcd>={OLDEST_ETCD}"),
        ],
        programs: SERVERS.into_iter().chain([KUBECTL]).collect(),
    };
    match conda {
        Some(tool) => conda::install(tool, wanted, work, bin, progress).await?,
        None => download::install(mirror, work, bin, progress).await?,
    }
    Binaries::in_dirs(std::slice::from_ref(bin)).await.context("what was installed cannot be used")?;
    staging.finish(target, progress)
}

/// A folder beside the target, so that the target is either complete and known to run, or absent.
struct Staging {
    work: tempfile::TempDir,
    bin: PathBuf,
}

impl Staging {
    fn beside(target: &Path) -> Result<Self> {
        let cache = target.parent().context("the cache has no folder")?;
        // One name for every attempt, so that the next one clears up after one that was killed.
        let _ = fs::remove_dir_all(cache.join("installing"));
        let work = tempfile::Builder::new().prefix("installing").rand_bytes(0).tempdir_in(cache)?;
        let bin = work.path().join("bin");
        fs::create_dir(&bin)?;
        Ok(Self { work, bin })
    }

    fn finish(self, target: &Path, progress: Progress<'_>) -> Result<()> {
        let _ = fs::remove_dir_all(target);
        fs::rename(&self.bin, target).with_context(|| format!("cannot create {}", target.display()))?;
        progress(&format!("Installed in {}", target.display()));
        Ok(())
    }
}

/// The path is absolute, because the servers are started in another folder.
fn executable(dirs: &[PathBuf], name: &str) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0);
    std::path::absolute(dirs.iter().map(|dir| dir.join(name)).find(runnable)?).ok()
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
