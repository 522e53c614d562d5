//! One repository's part of the cache that Python shares. Only whole files enter it.
//!
//! Contents lie in `blobs/ETAG`, `snapshots/COMMIT/PATH` links to them, and `refs/BRANCH` holds a commit.

use std::fs::{self, File, TryLockError};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::client::{Client, Remote};
use super::meter::Meter;
use super::{Kind, Repository, environment};

pub(super) struct Cache<'a> {
    repository: Repository<'a>,
    folder: PathBuf,
    locks: PathBuf,
}

impl<'a> Cache<'a> {
    pub fn of(repository: Repository<'a>, kind: Kind) -> Self {
        let (root, name) = (environment::cache(), [kind.plural(), repository.owner, repository.name].join("--"));
        Self { repository, folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The folder of the revision, if any of it is here.
    pub fn snapshot(&self) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.reference()).unwrap_or(self.repository.revision_or_main().into());
        Some(self.folder.join("snapshots").join(commit.trim())).filter(|folder| folder.is_dir())
    }

    /// Where Stagger keeps the paths of all of a revision's files, those that were not fetched too.
    pub fn listing_of(&self, snapshot: &Path) -> PathBuf {
        self.folder.join("listings").join(snapshot.file_name().unwrap_or_default())
    }

    /// Fetches a file's contents, unless they are here.
    pub fn store(&self, remote: &Remote, client: &Client, meter: &Meter) -> Result<()> {
        for name in [&remote.path, &remote.commit, &remote.etag] {
            let stays_within = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(stays_within && !name.is_empty(), "{name:?} cannot be a name in the cache");
        }
        let blob = self.folder.join("blobs").join(&remote.etag);
        if remote.is_at(&blob) || remote.is_at(&self.folder.join("snapshots").join(&remote.commit).join(&remote.path)) {
            return Ok(());
        }
        if remote.is_on_xet && !blob.exists() {
            return client.download_from_xet(remote, meter);
        }
        let _lock = self.lock(&remote.etag)?;
        if remote.is_at(&blob) {
            return Ok(());
        }
        let partial = with_folder(self.folder.join("blobs").join(format!("{}.partial", remote.etag)))?;
        client.download(remote, &partial, meter).inspect_err(|_| drop(fs::remove_file(&partial)))?;
        Ok(fs::rename(partial, blob)?)
    }

    /// Gives stored files of one `commit` their names, and returns their folder.
    pub fn link(&self, commit: &str, remotes: &[Remote]) -> Result<PathBuf> {
        let snapshot = self.folder.join("snapshots").join(commit);
        for Remote { path, etag, .. } in remotes.iter().filter(|remote| !remote.is_at(&snapshot.join(&remote.path))) {
            let blob = format!("{}blobs/{etag}", "../".repeat(path.split('/').count() + 1));
            replace(&snapshot.join(path), |new| std::os::unix::fs::symlink(&blob, new))?;
        }
        if self.snapshot().as_ref() != Some(&snapshot) {
            replace(&self.reference(), |new| fs::write(new, commit))?;
        }
        Ok(snapshot)
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(self.repository.revision_or_main())
    }

    /// The lock that Python takes too.
    fn lock(&self, etag: &str) -> Result<File> {
        let lock = File::create(with_folder(self.locks.join(format!("{etag}.lock")))?)?;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::WouldBlock) => self.repository.note_waiting(),
                Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the cache"),
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

/// Puts what `make` makes at `path` in one step, since other processes read the cache and write it meanwhile.
pub(super) fn replace(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let new = with_folder(path.with_file_name(format!(".new-{}", std::process::id())))?;
    make(&new).and_then(|()| fs::rename(&new, path)).with_context(|| format!("cannot write {}", path.display()))
}

fn with_folder(path: PathBuf) -> Result<PathBuf> {
    let folder = path.parent().expect("it lies within the cache");
    fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    Ok(path)
}
