//! A snapshot of the environment, with values cleaned and their sources kept.

use std::collections::BTreeMap;
use std::fmt;

use super::{NameList, SETTINGS};
use crate::{Error, Result};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Nobody set it.
    Default,
    /// The plugin's own defaults.
    Plugin,
    /// The process's environment.
    Environment,
    /// One of NCCL's configuration files.
    File(std::path::PathBuf),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Plugin => f.write_str("the plugin's defaults"),
            Self::Environment => f.write_str("environment"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

/// Environment variables as people meant them: without surrounding spaces, quotes or line ends,
/// and unset if nothing else is left.
///
/// ```
/// use rustnet::settings::{Environment, Source};
///
/// let mut env = Environment::default();
/// env.set("ACME_LANES", " \"0x10\"\r\n", Source::Environment);
/// assert_eq!(env.integer("ACME_LANES", 1..=64)?, Some(16));
/// let error = env.integer("ACME_LANES", 1..=8).unwrap_err();
/// assert!(error.to_string().contains("ACME_LANES"));
/// # Ok::<(), rustnet::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Environment {
    values: BTreeMap<String, (String, Source)>,
}

impl Environment {
    /// This process's variables, over `defaults`.
    pub fn capture(defaults: &[(&str, &str)]) -> Self {
        let mut env = Self::default();
        for (name, value) in defaults {
            env.set(name, value, Source::Plugin);
        }
        for (name, value) in std::env::vars_os() {
            let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
            env.set(&name, &value, Source::Environment);
        }
        env
    }

    /// Sets `name` in this snapshot, unless `value` is blank.
    pub fn set(&mut self, name: &str, value: &str, source: Source) {
        let value = clean(value);
        if !value.is_empty() {
            self.values.insert(name.into(), (value.into(), source));
        }
    }

    /// The value of `name`.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(|(value, _)| value.as_str())
    }

    /// Where the value of `name` came from.
    pub fn source(&self, name: &str) -> &Source {
        self.values.get(name).map_or(&Source::Default, |v| &v.1)
    }

    /// The value of `name` as `parse` reads it. If that fails, the error says what is `allowed`.
    pub fn parsed<T>(
        &self,
        name: &str,
        allowed: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.text(name)
            .map(|value| parse(value).ok_or_else(|| invalid(name, value, allowed)))
            .transpose()
    }

    /// An integer in `range`, written as NCCL allows: decimal, `0x` hexadecimal or `0` octal.
    pub fn integer(&self, name: &str, range: std::ops::RangeInclusive<i64>) -> Result<Option<i64>> {
        let allowed = format!("an integer from {} to {}", range.start(), range.end());
        self.parsed(name, &allowed, |text| {
            integer(text).filter(|value| range.contains(value))
        })
    }

    /// A switch: `on`, `off`, their usual synonyms, or an integer as NCCL reads it.
    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.parsed(name, "0 or 1", |text| {
            switch(text).or_else(|| integer(text).map(|value| value != 0))
        })
    }

    /// A time from 0.1 s to a week, such as `30`, `500ms` or `5m`.
    pub fn time(&self, name: &str) -> Result<Option<std::time::Duration>> {
        self.parsed(name, "a time such as 30s", super::table::duration)
    }

    /// A list of device names in NCCL's syntax.
    pub fn names(&self, name: &str) -> Result<Option<NameList>> {
        let allowed = "an optional ^, an optional =, then name[:port[:rail[:plane]]],...";
        self.parsed(name, allowed, NameList::parse)
    }

    /// The names of all variables that are set, in order.
    pub fn variables(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Whether `other` gives NCCL's variables and ours the same values.
    pub(crate) fn same_settings(&self, other: &Self) -> bool {
        (self.variables().chain(other.variables()))
            .filter(|name| name.starts_with("NCCL_") || name.starts_with("RUSTNET_"))
            .all(|name| self.text(name) == other.text(name))
    }

    /// Names that look like ours and are not, each with the nearest that is.
    #[doc(hidden)]
    pub fn unknown(&self) -> impl Iterator<Item = (&str, &'static str)> {
        self.variables()
            .filter(|name| {
                // NCCL takes all that precedes the = in its files as the name, even `export`.
                let last_word = name.split_whitespace().next_back().unwrap_or_default();
                last_word.to_ascii_uppercase().starts_with("RUSTNET_")
            })
            .filter(|name| SETTINGS.iter().all(|setting| setting.name != *name))
            .filter_map(|name| {
                let upper = name.to_ascii_uppercase();
                let shared = |known: &&str| {
                    let has = |pair: &&[u8]| known.as_bytes().windows(2).any(|p| p == *pair);
                    upper.as_bytes().windows(2).filter(has).count()
                };
                // Of equals the first in the table, which is the more general.
                let nearest = SETTINGS.iter().rev().map(|s| s.name).max_by_key(shared)?;
                Some((name, nearest))
            })
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Environment {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut env = Self::default();
        for (name, value) in pairs {
            env.set(name, value, Source::Environment);
        }
        env
    }
}

pub(super) fn invalid(name: &str, value: &str, allowed: &str) -> Error {
    let shown: String = value.chars().take(200).collect();
    Error::usage(format_args!(
        "{name}={shown:?} is not valid: it takes {allowed}"
    ))
}

/// Strips what configuration files and container manifests leave around a value.
pub(super) fn clean(value: &str) -> &str {
    let value = value.trim();
    ['"', '\'']
        .iter()
        .find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote))
        .map_or(value, clean)
}

pub(super) fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "1" | "true" | "yes" => Some(true),
        "off" | "0" | "false" | "no" => Some(false),
        _ => None,
    }
}

fn integer(text: &str) -> Option<i64> {
    // NCCL stops at the first character that is no digit, so nccl.conf often has comments there.
    let text = text.split('#').next()?.trim_end().to_ascii_lowercase();
    let (sign, digits) = match text.strip_prefix('-') {
        Some(digits) => (-1, digits),
        None => (1, text.strip_prefix('+').unwrap_or(&text)),
    };
    let (radix, digits) = match digits.strip_prefix("0x") {
        Some(digits) => (16, digits),
        None if digits.starts_with('0') => (8, digits),
        None => (10, digits),
    };
    let unsigned = digits
        .chars()
        .all(|c| c.is_digit(radix))
        .then_some(digits)?;
    Some(sign * i64::from_str_radix(unsigned, radix).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(value: &str) -> Result<Option<i64>> {
        Environment::from_iter([("N", value)]).integer("N", -1..=255)
    }

    #[test]
    fn integers_are_read_as_nccl_reads_them() {
        for (text, value) in [("16", 16), ("0X10", 16), ("020", 16), ("-1", -1), ("0", 0)] {
            assert_eq!(read(text).unwrap(), Some(value), "{text}");
        }
        assert_eq!(read(" \"' 7 '\"\r\n").unwrap(), Some(7));
        assert_eq!(read("3  # RoCE v2").unwrap(), Some(3));
        assert_eq!(read(" ''").unwrap(), None);
        for text in ["256", "--1", "0x", "09", "1 2", "x", "99999999999999999999"] {
            let error = read(text).unwrap_err().to_string();
            assert!(
                error.contains("N=") && error.contains("-1 to 255"),
                "{error}"
            );
        }
    }

    #[test]
    fn unknown_names_come_with_the_nearest_known() {
        let env = Environment::from_iter([
            ("RUSTNET_THREADS", "1"),
            ("RUSTNET_TIMEOUT", "1"),
            ("rustnet_gin", "1"),
            ("export RUSTNET_KEY_FILE", "/key"),
            ("PATH", "/bin"),
        ]);
        let expected = [
            ("RUSTNET_TIMEOUT", "RUSTNET_PEER_TIMEOUT"),
            ("export RUSTNET_KEY_FILE", "RUSTNET_KEY_FILE"),
            ("rustnet_gin", "RUSTNET_GIN"),
        ];
        assert_eq!(env.unknown().collect::<Vec<_>>(), expected);
    }
}
