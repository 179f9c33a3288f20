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
    /// NCCL stops for no value of its own variables, so there it is a warning, and `None`.
    pub fn parsed<T>(
        &self,
        name: &str,
        allowed: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.read(name, allowed, parse, |_| None)
    }

    /// `lenient` gives what NCCL makes of a value that `parse` refuses, and that in words.
    fn read<T>(
        &self,
        name: &str,
        allowed: &str,
        parse: impl FnOnce(&str) -> Option<T>,
        lenient: impl FnOnce(&str) -> Option<(T, String)>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        if let Some(value) = parse(text) {
            return Ok(Some(value));
        }
        let error = invalid(name, text, allowed);
        if !name.starts_with("NCCL_") {
            return Err(error);
        }
        let (value, meaning) = lenient(text).unzip();
        match meaning {
            Some(meaning) => tracing::warn!("{error}; it is read as {meaning}, as NCCL reads it"),
            None => tracing::warn!("{error}; it is ignored"),
        }
        Ok(value)
    }

    /// An integer in `range`, written as NCCL allows: decimal, `0x` hexadecimal or `0` octal.
    pub fn integer(&self, name: &str, range: std::ops::RangeInclusive<i64>) -> Result<Option<i64>> {
        let allowed = format!("an integer from {} to {}", range.start(), range.end());
        let fits = |value: &i64| range.contains(value);
        let lenient = |text: &str| (leading(text).0.filter(fits)).map(|it| (it, it.to_string()));
        self.read(name, &allowed, |text| integer(text).filter(fits), lenient)
    }

    /// A switch: an integer as NCCL reads it, or `on`, `off` and their usual synonyms. To NCCL
    /// every word is 0, and so it is in NCCL's variables here.
    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        let word = |text: &str| switch(text).filter(|on| !(*on && name.starts_with("NCCL_")));
        let parse = |text: &str| integer(text).map(|value| value != 0).or(word(text));
        let lenient = |text: &str| leading(text).0.map(|it| (it != 0, it.to_string()));
        self.read(name, "0 or 1", parse, lenient)
    }

    /// A time from 0.1 s to a week, such as `30`, `500ms` or `5m`.
    pub fn time(&self, name: &str) -> Result<Option<std::time::Duration>> {
        self.parsed(name, "a time such as 30s", super::table::duration)
    }

    /// A list of device names in NCCL's syntax.
    pub fn names(&self, name: &str) -> Result<Option<NameList>> {
        let allowed = "an optional ^, an optional =, then name[:port[:rail[:plane]]],...";
        let lenient = |text: &str| Some((NameList::literal(text), "it stands".into()));
        self.read(name, allowed, NameList::parse, lenient)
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
    let (value, whole) = leading(text.split('#').next()?.trim_end());
    value.filter(|_| whole)
}

/// What C's `strtoll` makes of `text` in any base, unless that overflows, and whether `text` is
/// that number and nothing else.
fn leading(text: &str) -> (Option<i64>, bool) {
    let text = text.to_ascii_lowercase();
    let (sign, rest) = match text.strip_prefix('-') {
        Some(rest) => (-1, rest),
        None => (1, text.strip_prefix('+').unwrap_or(&text)),
    };
    let (radix, rest) = match rest.strip_prefix("0x") {
        Some(rest) => (16, rest),
        None if rest.starts_with('0') => (8, rest),
        None => (10, rest),
    };
    match rest.split(|c: char| !c.is_digit(radix)).next() {
        None | Some("") => (Some(0), false),
        Some(digits) => {
            let value = i64::from_str_radix(digits, radix).ok();
            (value.map(|value| sign * value), digits == rest)
        }
    }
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

    /// NCCL reads every number and switch with `strtoll`, and takes an overflow as unset.
    #[test]
    fn nccls_variables_mean_what_c_makes_of_them() {
        let texts = "1 0 -1 true Yes off 22s 3,4 1.5 0x 0x1g 09 +7 --1 x 99999999999999999999";
        for text in texts.split(' ') {
            let c_text = std::ffi::CString::new(text).unwrap();
            // SAFETY: the text ends in a zero, and the end is not asked for.
            let value = unsafe { libc::strtoll(c_text.as_ptr(), std::ptr::null_mut(), 0) };
            let value = Some(value).filter(|value| *value != i64::MAX);
            let env = Environment::from_iter([("NCCL_N", text)]);
            assert_eq!(env.integer("NCCL_N", -1..=255).unwrap(), value, "{text}");
            let on = value.map(|value| value != 0);
            assert_eq!(env.switch("NCCL_N").unwrap(), on, "{text}");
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
