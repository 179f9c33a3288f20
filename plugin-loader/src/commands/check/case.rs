//! What a case is.

use anyhow::Result;
use serde::Serialize;

use super::trial::Trial;

/// Cases about one subject; a section of the page of rules.
pub struct Topic {
    pub title: &'static str,
    pub cases: &'static [Case],
}

/// One rule, and the code that tries it.
#[derive(Serialize)]
pub struct Case {
    /// `topic/name`.
    pub name: &'static str,
    pub level: Level,
    pub rule: &'static str,
    /// What would happen under NCCL if the rule were broken.
    pub consequence: &'static str,
    /// How many processes run it.
    #[serde(skip)]
    pub ranks: usize,
    /// Its processes signal or watch one another, so they must share a host.
    #[serde(skip)]
    pub one_host: bool,
    /// Its deadline, before `--time-scale`.
    #[serde(skip)]
    pub seconds: u32,
    /// Runs in each of the processes.
    #[serde(skip)]
    pub run: fn(&Trial) -> Result<()>,
}

impl Case {
    /// A required case between two processes. Others start from this with `..Case::PAIR`.
    pub const PAIR: Self = Self {
        name: "",
        level: Level::Required,
        rule: "",
        consequence: "",
        ranks: 2,
        one_host: false,
        seconds: 30,
        run: |_| anyhow::bail!("the case has no code"),
    };
    /// A required case in one process.
    pub const SOLO: Self = Self {
        ranks: 1,
        ..Self::PAIR
    };

    /// Whether two hosts share out its processes.
    pub fn is_shared(&self) -> bool {
        self.ranks > 1 && !self.one_host
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// NCCL relies on it.
    Required,
    /// NCCL runs without it, and its own transports lack some of these.
    Extra,
}

impl Level {
    pub fn name(self) -> &'static str {
        match self {
            Self::Required => "required",
            Self::Extra => "extra",
        }
    }
}
