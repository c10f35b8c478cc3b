//! Output files are written under a temporary name, as *drafts*, and renamed once they are complete.
//! So a run that fails leaves the old files as they were. On a signal the drafts are removed.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Once;

use parking_lot::Mutex;
use tempfile::NamedTempFile;

/// The status by which shells show that Ctrl-C ended a command.
const INTERRUPTED: i32 = 130;

/// Every draft so far. A draft is made or published only under this lock.
static PATHS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// It is removed when it is dropped.
pub struct Draft(NamedTempFile);

impl Draft {
    /// Checks that a draft could be made, with a file that has no name to leave behind.
    pub fn try_beside(path: &Path) -> io::Result<()> {
        tempfile::tempfile_in(folder(path)).map(drop)
    }

    pub fn beside(path: &Path) -> io::Result<Self> {
        // Until now signals have had their usual effect. Without a handler they keep it.
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| drop(ctrlc::set_handler(|| remove_all_and_exit())));

        let mut paths = PATHS.lock();
        let draft =
            tempfile::Builder::new().make_in(folder(path), |path| File::create_new(path))?;
        paths.push(draft.path().to_owned());
        if let Ok(existing) = fs::metadata(path) {
            draft.as_file().set_permissions(existing.permissions())?;
        }
        Ok(Self(draft))
    }

    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    /// Gives each draft its path. No signal comes between one and the next.
    pub fn publish(drafts: Vec<(PathBuf, Self)>) -> Result<(), (PathBuf, io::Error)> {
        let paths = PATHS.lock();
        for (path, draft) in drafts {
            draft.0.persist(&path).map_err(|cause| (path, cause.error))?;
        }
        // The run has succeeded, and a late signal must not say otherwise.
        std::mem::forget(paths);
        Ok(())
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn remove_all_and_exit() -> ! {
    let paths = PATHS.lock();
    for path in paths.iter() {
        let _ = fs::remove_file(path);
    }
    std::process::exit(INTERRUPTED)
}
