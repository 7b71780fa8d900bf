//! The flags that this process was given, as opposed to their defaults.

use anyhow::Result;
use clap::parser::ValueSource;
use samebits::audit::Setup;

pub struct CommandLine {
    parser: clap::Command,
    matches: clap::ArgMatches,
}

impl CommandLine {
    /// Reads the flags of the subcommand `name` again.
    pub fn read<A: clap::Args>(name: &'static str) -> Result<Self> {
        let parser = A::augment_args(clap::Command::new(name));
        let matches =
            parser.clone().allow_negative_numbers(true).try_get_matches_from(&crate::cli::arguments()[1..])?;
        Ok(Self { parser, matches })
    }

    /// Whether the user gave the flag with this id.
    pub fn has(&self, id: &str) -> bool {
        self.matches.value_source(id) == Some(ValueSource::CommandLine)
    }

    /// The command as a line for a POSIX shell, with its seed, revision and prompt pinned and no output flags.
    pub fn to_repeat(&self, setup: &Setup, seed: u64, prompt: &str) -> String {
        let takes_seed = setup.not_applied.iter().all(|refused| refused.setting != "seed");
        let mut words = vec!["samebits".to_string(), self.parser.get_name().into()];
        for flag in self.parser.get_arguments() {
            let (id, long) = (flag.get_id().as_str(), flag.get_long().unwrap_or_default());
            let values: Vec<String> = match long {
                "seed" if takes_seed => vec![seed.to_string()],
                "revision" => setup.checkpoint.iter().filter_map(|checkpoint| checkpoint.revision.clone()).collect(),
                "url" => setup.url.iter().cloned().collect(),
                "json" | "html" => continue,
                _ if !self.has(id) => continue,
                "prompt" => vec![prompt.into()],
                _ => {
                    self.matches.get_raw(id).into_iter().flatten().map(|value| value.to_string_lossy().into()).collect()
                }
            };
            let takes_values = flag.get_action().takes_values();
            let word =
                |value: &String| if takes_values { format!("--{long}={}", quoted(value)) } else { format!("--{long}") };
            words.extend(values.iter().map(word));
        }
        words.join(" ")
    }
}

fn quoted(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:,".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
