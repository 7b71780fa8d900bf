//! What the names of GGUF files say: which part of a split model a file is, and which tag picks it.

use std::path::{Component, Path};

use crate::Error;

const EXTENSION: &str = ".gguf";
/// A file with one of these in its name goes with a model, and isn't one: a vision tower, a drafter or statistics.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"];

/// A name such as `STEM-00002-of-00003.gguf`.
pub(super) struct SplitName<'a> {
    stem: &'a str,
    index: usize,
    pub count: usize,
}

impl<'a> SplitName<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let number = |digits: &str| digits.parse().ok().filter(|_| digits.len() == 5 && !digits.starts_with('+'));
        let (rest, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
        let (stem, index) = rest.rsplit_once('-')?;
        let (index, count) = (number(index)?, number(count)?);
        (1..=count).contains(&index).then_some(Self { stem, index, count })
    }

    /// The name of the part with this index, counted from 0.
    pub fn part(&self, index: usize) -> String {
        format!("{}-{:05}-of-{:05}{EXTENSION}", self.stem, index + 1, self.count)
    }
}

/// The files that are a model, or its first part. A name that could lead out of the cache is none.
pub(crate) fn models(files: &[String]) -> impl Iterator<Item = &str> {
    files.iter().map(String::as_str).filter(|&file| {
        let name = file.rsplit('/').next().unwrap_or(file);
        file.ends_with(EXTENSION)
            && !COMPANIONS.iter().any(|companion| name.contains(companion))
            && SplitName::of(file).is_none_or(|split| split.index == 1)
            && Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
            && !file.contains(char::is_control)
    })
}

/// The file that `tag` names in full. Otherwise, as in llama.cpp, the first that has it as a word, in either case.
pub(crate) fn choose<'a>(files: &'a [String], tag: &str) -> Option<&'a str> {
    let word = tag.to_ascii_lowercase();
    let has_word = |file: &&str| {
        let file = file.to_ascii_lowercase();
        file.match_indices(&word).any(|(start, _)| {
            let (before, after) = (&file[..start], &file[start + word.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '/'])) && after.starts_with(['-', '.'])
        })
    };
    models(files).find(|&file| file == tag).or_else(|| models(files).find(has_word).filter(|_| !tag.is_empty()))
}

/// For each model, a tag that picks it: the last word of its name, or else the whole name.
pub(crate) fn tags(files: &[String]) -> Vec<&str> {
    /// More than any real repository has. Listing them takes quadratic time.
    const MOST: usize = 200;
    let tags = models(files).take(MOST).map(|file| {
        let stem = SplitName::of(file).map_or(&file[..file.len() - EXTENSION.len()], |split| split.stem);
        stem.rsplit(['-', '.', '/']).next().filter(|word| choose(files, word) == Some(file)).unwrap_or(file)
    });
    tags.collect()
}

/// The error for a model of the hub that lacks a file because it is a collection of GGUFs, if it is one.
pub(crate) fn needs_tag(id: &str, lacked: &str, files: &[String]) -> Option<Error> {
    let tags = tags(files);
    let advice = format!("add one of these tags, as in {id}:{}: {}", tags.first()?, tags.join(", "));
    Some(Error::Model(format!("{id} has no {lacked}, but it has GGUFs; {advice}")))
}
