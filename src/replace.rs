//! Putting a file or a folder in its place in one step, so that a failure leaves what was there.

use std::error::Error;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

/// Puts what `write` writes in the place of `path`, with the old file's permissions. A link is followed.
pub(crate) fn replace_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = target.parent().unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    if let Ok(old) = fs::metadata(&target) {
        file.as_file().set_permissions(old.permissions())?;
    }
    let mut writer = BufWriter::new(file.as_file());
    write(&mut writer)?;
    writer.into_inner()?.sync_all()?;
    file.persist(target).map(drop).map_err(io::Error::from)
}

/// Makes the folder `path`, which must be new or empty, from the draft that `fill` is given. A link is followed.
pub(crate) fn create_folder(
    path: &Path,
    fill: impl FnOnce(&Path) -> Result<(), Box<dyn Error>>,
) -> Result<(), Box<dyn Error>> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    if target.exists() && fs::read_dir(&target)?.next().is_some() {
        return Err("the folder is not empty".into());
    }
    let parent = target.parent().unwrap_or(Path::new("."));
    fs::create_dir_all(parent)?;
    let draft = tempfile::tempdir_in(parent)?;
    fill(draft.path())?;
    if let Ok(empty) = fs::metadata(&target) {
        fs::set_permissions(&draft, empty.permissions())?;
    }
    Ok(fs::rename(&draft, target)?)
}
