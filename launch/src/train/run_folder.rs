//! A run's folder, which one launcher holds at a time and nobody overwrites.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use stagger_common::Config;
use stagger_common::records::{self, CONFIG_FILE, Evaluation, LOGS_FOLDER, Record, SampleRecord, Span, StepMetrics};

const OURS: [&str; 12] = [
    CONFIG_FILE,
    StepMetrics::FILE,
    SampleRecord::FILE,
    Evaluation::FILE,
    Span::FILE,
    records::WORKERS_FILE,
    records::MODEL_FOLDER,
    records::ADAPTER_FOLDER,
    records::TENSORBOARD_FOLDER,
    records::CHECKPOINTS_FOLDER,
    stagger_lab::report::REPORT_FILE,
    stagger_lab::sweep::MANIFEST_FILE,
];

pub struct RunFolder {
    pub path: PathBuf,
    _lock: File,
}

/// `out`, or a name under `runs/` that is not taken.
pub fn choose(out: Option<&Path>) -> PathBuf {
    let now = jiff::Zoned::now().strftime("runs/%Y%m%d-%H%M%S").to_string();
    let mut names = [now.clone()].into_iter().chain((2..).map(|count| format!("{now}-{count}"))).map(PathBuf::from);
    out.map_or_else(|| names.find(|path| !path.exists()).expect("the names are endless"), Path::to_owned)
}

pub fn check_unused(path: &Path) -> Result<()> {
    ensure!(!path.is_file(), "{} is a file; give `--out` a folder", path.display());
    match OURS.iter().find(|name| path.join(name).exists()) {
        Some(name) => {
            bail!("{} already holds a run ({name}); choose another `--out`, or add `--resume`", path.display())
        }
        None => Ok(()),
    }
}

/// Holds a folder against other launchers until the file is dropped, or the process ends.
pub fn lock(path: &Path) -> Result<File> {
    std::fs::create_dir_all(path).with_context(|| format!("cannot make the folder {}", path.display()))?;
    let folder = File::open(path)?;
    // A file system without locks only loses this protection.
    if let Err(std::fs::TryLockError::WouldBlock) = folder.try_lock() {
        bail!("{} is in use by a run that is still going; stop that, or choose another `--out`", path.display());
    }
    Ok(folder)
}

/// Each folder of an export, and where it is set aside.
fn exports(run: &Path) -> [(PathBuf, PathBuf); 2] {
    [records::MODEL_FOLDER, records::ADAPTER_FOLDER].map(|name| (run.join(name), run.join(format!("{name}.earlier"))))
}

pub fn remove_earlier_export(run: &Path) -> Result<()> {
    let mut replaced = exports(run).into_iter().filter(|(export, aside)| export.exists() && aside.exists());
    Ok(replaced.try_for_each(|(_, aside)| std::fs::remove_dir_all(aside))?)
}

impl RunFolder {
    /// Takes the folder, which must be unused unless the run is `resumed`, and writes the config into it.
    pub fn claim(path: &Path, config: &Config, resumed: bool) -> Result<Self> {
        let folder = Self { path: path.to_owned(), _lock: lock(path)? };
        if !resumed {
            check_unused(path)?;
        }
        config.store_in(path)?;
        std::fs::create_dir_all(path.join(LOGS_FOLDER))?;
        Ok(folder)
    }

    /// Once a finished run trains on, its export is no longer its newest weights. It is kept until there is a new one.
    pub fn set_export_aside(&self) -> Result<()> {
        for (export, aside) in exports(&self.path).into_iter().filter(|(export, _)| export.exists()) {
            if aside.exists() {
                std::fs::remove_dir_all(&aside)?;
            }
            std::fs::rename(&export, aside).with_context(|| format!("cannot move {}", export.display()))?;
        }
        Ok(())
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.path.join(LOGS_FOLDER).join(format!("{name}.log"))
    }

    pub fn log(&self, name: &str) -> Result<File> {
        let path = self.log_path(name);
        File::options()
            .append(true)
            .create(true)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
