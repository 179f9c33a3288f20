//! NCCL's lists of device names, as in `NCCL_SOCKET_IFNAME` and `NCCL_IB_HCA`.

use super::environment::clean;

/// An optional `^` (all but these), an optional `=` (whole names, not prefixes), then entries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameList {
    excludes: bool,
    exact: bool,
    entries: Vec<NameEntry>,
}

/// One `name[:port[:rail[:plane]]]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NameEntry {
    /// A name, or the start of one.
    pub name: String,
    /// The only port meant.
    pub port: Option<i32>,
    /// The rail that matching devices are cabled to.
    pub rail: Option<i16>,
    /// The plane that matching devices are cabled to.
    pub plane: Option<i16>,
}

impl NameList {
    /// Reads a list; `None` if it is malformed. A list without entries allows everything.
    pub fn parse(text: &str) -> Option<Self> {
        let text = clean(text);
        let (excludes, text) = strip(text, '^');
        let (exact, text) = strip(text, '=');
        let entries = text.split(',').map(clean).filter(|entry| !entry.is_empty());
        // People repeat the list's marks on every entry, which can mean only one thing.
        let entries = entries.map(|entry| {
            let entry = if excludes { strip(entry, '^').1 } else { entry };
            NameEntry::parse(if exact { strip(entry, '=').1 } else { entry })
        });
        Some(Self {
            excludes,
            exact,
            entries: entries.collect::<Option<_>>()?,
        })
    }

    /// Reads a malformed list as NCCL does: a stray mark or space is part of a name, and a field
    /// is the number that it starts with.
    pub(super) fn literal(text: &str) -> Self {
        let (excludes, text) = strip(text, '^');
        let (exact, text) = strip(text, '=');
        let entry = |text: &str| {
            let mut fields = text.split(':');
            let name = fields.next().filter(|name| !name.is_empty())?.into();
            let mut number = || {
                let field = fields.next().filter(|it| !it.is_empty() && *it != "-1")?;
                let digits = field.split(|c: char| !c.is_ascii_digit()).next()?;
                Some(digits.parse::<i16>().unwrap_or(0))
            };
            Some(NameEntry {
                name,
                port: number().map(i32::from),
                rail: number(),
                plane: number(),
            })
        };
        Self {
            excludes,
            exact,
            entries: text.split(',').filter_map(entry).collect(),
        }
    }

    /// Whether the list lets a device be used. A `port` of `None` matches every entry's port.
    pub fn allows(&self, name: &str, port: Option<i32>) -> bool {
        self.entries.is_empty() || self.find(name, port).is_some() != self.excludes
    }

    /// The first entry that matches a device.
    pub fn find(&self, name: &str, port: Option<i32>) -> Option<&NameEntry> {
        self.entries.iter().find(|entry| {
            let named = name == entry.name || !self.exact && name.starts_with(&entry.name);
            named && (port.is_none() || entry.port.is_none() || entry.port == port)
        })
    }

    /// Whether the list names what to leave out.
    pub fn excludes(&self) -> bool {
        self.excludes
    }
}

impl NameEntry {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split(':').map(str::trim);
        let name = fields.next()?;
        let mut number = || match fields.next() {
            None | Some("" | "-1") => Some(None),
            Some(field) => field.parse::<i16>().ok().filter(|n| *n >= 0).map(Some),
        };
        let entry = Self {
            name: name.into(),
            port: number()?.map(i32::from),
            rail: number()?,
            plane: number()?,
        };
        let plain = !name.is_empty() && !name.starts_with(['^', '=']) && !name.contains(' ');
        (plain && fields.next().is_none()).then_some(entry)
    }
}

fn strip(text: &str, mark: char) -> (bool, &str) {
    text.strip_prefix(mark)
        .map_or((false, text), |rest| (true, rest.trim_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_select_as_in_nccl() {
        let names = ["bond0", "bond0.1", "eth0"];
        for (text, expected) in [
            ("bond0", &["bond0", "bond0.1"][..]),
            ("=bond0", &["bond0"]),
            ("^bond", &["eth0"]),
            ("^=bond0", &["bond0.1", "eth0"]),
            (" '= eth0 , =bond0,'\r", &["bond0", "eth0"]),
            ("^eth,^bond0.", &["bond0"]),
            ("^", &names),
        ] {
            let list = NameList::parse(text).unwrap();
            let allowed: Vec<_> = names.into_iter().filter(|n| list.allows(n, None)).collect();
            assert_eq!(allowed, expected, "{text}");
        }
    }

    #[test]
    fn entries_carry_port_rail_and_plane() {
        let list = NameList::parse("mlx5_0:2,mlx5_1::3:1").unwrap();
        assert!(list.allows("mlx5_0", Some(2)) && !list.allows("mlx5_0", Some(1)));
        let entry = list.find("mlx5_10", Some(1)).unwrap();
        assert_eq!((entry.rail, entry.plane), (Some(3), Some(1)));
    }

    #[test]
    fn malformed_lists_can_be_read_as_nccl_reads_them() {
        let allows = |text, name| NameList::literal(text).allows(name, Some(1));
        assert!(allows("eth0,^lo", "eth0") && !allows("eth0,^lo", "eth1"));
        assert!(allows("mlx5_0:1;mlx5_1:1", "mlx5_0") && !allows("mlx5_0:1;mlx5_1:1", "mlx5_1"));
        assert!(!allows("a:x", "a") && !allows("a b", "a") && allows(":1", "a"));
    }

    #[test]
    fn ambiguous_lists_are_refused() {
        for text in ["eth0,^lo", "a,=b", "=^a", "a:x", ":1", "a:1:2:3:4", "a b"] {
            assert_eq!(NameList::parse(text), None, "{text}");
        }
    }
}
