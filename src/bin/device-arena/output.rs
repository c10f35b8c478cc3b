//! Results: the figures on standard output, and files that are replaced whole or not at all.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use device_arena::Trace;
use serde_json::{Map, Value};

use crate::arguments::Files;
use crate::drafts::Draft;
use crate::input::Input;
use crate::messages::Result;
use crate::picture::{self, Limit};

/// As many links as Linux follows.
const MAX_LINKS: usize = 40;

pub fn print(text: &str) -> Result<()> {
    let mut out = Pipe(io::stdout());
    let printed = out.write_all(text.as_bytes()).and_then(|()| out.flush());
    printed.map_err(|cause| format!("cannot write to the standard output: {cause}").into())
}

/// Output to a reader that may leave when it has all that it wants, as `head` does.
struct Pipe<W>(W);

fn unless_closed<T>(outcome: io::Result<T>, closed: T) -> io::Result<T> {
    outcome.or_else(
        |cause| if cause.kind() == ErrorKind::BrokenPipe { Ok(closed) } else { Err(cause) },
    )
}

impl<W: Write> Write for Pipe<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(self.0.flush(), ())
    }
}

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

/// The files that were asked for. They are tried before the work, so that a bad path fails at once.
pub struct Outputs {
    csv: Option<Target>,
    picture: Option<Target>,
    title: String,
    drafts: Vec<(PathBuf, Draft)>,
}

impl Outputs {
    pub fn open(files: &Files, inputs: &[Input]) -> Result<Self> {
        let open = |path: &Option<PathBuf>| path.as_deref().map(Target::new).transpose();
        let (csv, picture) = (open(&files.output)?, open(&files.picture)?);
        let is_input = |path: &Path| inputs.iter().any(|input| resolve(input.path) == path);
        if let Some(Target { path, .. }) = &picture
            && (csv.as_ref().is_some_and(|csv| csv.path == *path) || is_input(path))
        {
            return Err(format!("{}: the picture needs a file of its own", path.display()).into());
        }
        // A single CSV may get its offsets in place. Any other input would be lost.
        if let Some(Target { path, is_replaced: true }) = &csv
            && is_input(path)
            && !matches!(inputs, [Input { is_csv: true, .. }])
        {
            return Err(format!("{}: the output needs a file of its own", path.display()).into());
        }
        let title = files.trace.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { csv, picture, title, drafts: Vec::new() })
    }

    pub fn wanted(&self) -> bool {
        self.csv.is_some() || self.picture.is_some()
    }

    /// `placed` has an offset for every block. No file is replaced yet.
    pub fn write(&mut self, placed: &Trace, limit: Option<Limit>) -> Result<()> {
        if let Some(csv) = &self.csv {
            self.drafts.extend(csv.fill(|file| Ok(placed.write(file)?))?);
        }
        if let Some(svg) = &self.picture {
            let text = picture::draw(placed, &self.title, limit)?;
            self.drafts.extend(svg.fill(|file| Ok(file.write_all(text.as_bytes())?))?);
        }
        Ok(())
    }

    /// Prints the figures, and replaces the files only when that too has succeeded.
    pub fn finish(self, figures: &str) -> Result<()> {
        print(figures)?;
        Draft::publish(self.drafts).map_err(|(path, cause)| cannot_write(&path, cause.into()))
    }
}

struct Target {
    path: PathBuf,
    /// False for a pipe or a device, which has no contents to protect.
    is_replaced: bool,
}

/// The file that a path leads to, through links and `..`, whether or not it exists yet.
fn resolve(path: &Path) -> PathBuf {
    let mut path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    if let Ok(existing) = fs::canonicalize(&path) {
        return existing;
    }
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        path.pop();
        path.push(target);
    }
    let folder = path.parent().and_then(|folder| fs::canonicalize(folder).ok());
    folder.zip(path.file_name()).map_or_else(|| path.clone(), |(folder, name)| folder.join(name))
}

impl Target {
    fn new(given: &Path) -> Result<Self> {
        // Such a name may lead to a file that the shell has opened, which must not be replaced.
        let is_open = |name: &&str| given.starts_with(name);
        if ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"].iter().any(is_open) {
            return Ok(Self { path: given.to_owned(), is_replaced: false });
        }
        let path = resolve(given);
        let is_replaced = match fs::metadata(&path) {
            _ if given.to_string_lossy().ends_with(std::path::is_separator) => {
                Err("it is a folder".into())
            }
            Ok(existing) if existing.is_dir() => Err("it is a folder".into()),
            Ok(existing) if !existing.is_file() => Ok(false),
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cause.into()),
            _ => Draft::try_beside(&path).map(|()| true).map_err(Into::into),
        };
        Ok(Self { is_replaced: is_replaced.map_err(|cause| cannot_write(&path, cause))?, path })
    }

    /// Writes to the pipe or device, or else to a draft, which is returned.
    fn fill(
        &self,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Option<(PathBuf, Draft)>> {
        let fill = || {
            if !self.is_replaced {
                write(&mut Pipe(fs::File::options().append(true).open(&self.path)?))?;
                return Ok(None);
            }
            let draft = Draft::beside(&self.path)?;
            write(&mut draft.file())?;
            Ok(Some((self.path.clone(), draft)))
        };
        fill().map_err(|cause| cannot_write(&self.path, cause))
    }
}

fn cannot_write(path: &Path, cause: Box<dyn std::error::Error>) -> Box<dyn std::error::Error> {
    format!("cannot write {}: {cause}", path.display()).into()
}
