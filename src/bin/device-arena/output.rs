//! Results: the figures on standard output, and files that are replaced whole or not at all.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use device_arena::Trace;
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

use crate::Result;
use crate::arguments::Files;
use crate::picture::{self, Limit};

pub enum Figure {
    Count(usize),
    Bytes(usize),
    Flag(bool),
    Seconds(f64),
}

pub fn figures(figures: &[(&str, Figure)], json: bool) -> String {
    let mut object = Map::new();
    let mut text = String::new();
    for (name, figure) in figures {
        let (value, words): (Value, _) = match *figure {
            Figure::Count(count) => (count.into(), count.to_string()),
            Figure::Bytes(bytes) => {
                (bytes.into(), format!("{} ({bytes} bytes)", ByteSize(bytes as u64)))
            }
            Figure::Flag(flag) => (flag.into(), if flag { "yes" } else { "not proven" }.to_owned()),
            Figure::Seconds(seconds) => (seconds.into(), format!("{seconds:.3}")),
        };
        object.insert((*name).to_owned(), value);
        text += &format!("{:<17}{words}\n", name.replace('_', " "));
    }
    if json { format!("{}\n", Value::Object(object)) } else { text }
}

/// The files that were asked for. They are opened before the work, so that a bad path fails at once.
pub struct Outputs {
    csv: Option<Pending>,
    picture: Option<Pending>,
    title: String,
}

impl Outputs {
    pub fn open(files: &Files) -> Result<Self> {
        let open = |path: &Option<PathBuf>| path.as_deref().map(Pending::new).transpose();
        let (csv, picture) = (open(&files.output)?, open(&files.picture)?);
        if let Some(Pending { path, .. }) = &picture
            && (csv.as_ref().is_some_and(|csv| csv.path == *path) || resolve(&files.trace) == *path)
        {
            return Err(format!("{}: the picture needs a file of its own", path.display()).into());
        }
        let title = files.trace.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { csv, picture, title })
    }

    pub fn wanted(&self) -> bool {
        self.csv.is_some() || self.picture.is_some()
    }

    /// `placed` has an offset for every block.
    pub fn write(mut self, placed: &Trace, limit: Option<Limit>) -> Result<()> {
        if let Some(csv) = &mut self.csv {
            csv.fill(|file| Ok(placed.write(file)?))?;
        }
        if let Some(svg) = &mut self.picture {
            svg.fill(|file| {
                Ok(file.write_all(picture::draw(placed, &self.title, limit)?.as_bytes())?)
            })?;
        }
        self.csv.into_iter().chain(self.picture).try_for_each(Pending::publish)
    }
}

struct Pending {
    path: PathBuf,
    /// `None` for a pipe or a device, which has no contents to protect.
    draft: Option<NamedTempFile>,
}

/// The file that a path leads to, through links.
fn resolve(path: &Path) -> PathBuf {
    fs::canonicalize(path)
        .or_else(|_| std::path::absolute(path))
        .unwrap_or_else(|_| path.to_owned())
}

impl Pending {
    fn new(path: &Path) -> Result<Self> {
        // Such a name may lead to a file that the shell has opened, which must not be replaced.
        if ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
            .iter()
            .any(|open| path.starts_with(open))
        {
            return Ok(Self { path: path.to_owned(), draft: None });
        }
        let path = resolve(path);
        let draft = match fs::metadata(&path) {
            Ok(existing) if existing.is_dir() => Err("it is a folder".into()),
            Ok(existing) if !existing.is_file() => Ok(None),
            existing => Self::draft(&path, existing.ok()).map(Some),
        };
        Ok(Self { draft: draft.map_err(|cause| cannot_write(&path, cause))?, path })
    }

    fn draft(path: &Path, existing: Option<fs::Metadata>) -> Result<NamedTempFile> {
        let folder = path.parent().unwrap_or(path);
        let draft = tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        if let Some(existing) = existing {
            draft.as_file().set_permissions(existing.permissions())?;
        }
        Ok(draft)
    }

    fn fill(&mut self, write: impl FnOnce(&mut fs::File) -> Result<()>) -> Result<()> {
        let written = match &mut self.draft {
            Some(draft) => write(draft.as_file_mut()),
            None => fs::File::options()
                .append(true)
                .open(&self.path)
                .map_err(Into::into)
                .and_then(|mut file| write(&mut file)),
        };
        written.map_err(|cause| cannot_write(&self.path, cause))
    }

    fn publish(self) -> Result<()> {
        let renamed = self.draft.map_or(Ok(()), |draft| draft.persist(&self.path).map(drop));
        renamed.map_err(|cause| cannot_write(&self.path, cause.error.into()))
    }
}

fn cannot_write(path: &Path, cause: Box<dyn std::error::Error>) -> Box<dyn std::error::Error> {
    format!("cannot write {}: {cause}", path.display()).into()
}
