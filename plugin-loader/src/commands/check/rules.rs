//! The cases as a list, and as docs/plugin-rules.md.

use anyhow::{Result, bail};

use super::case::Case;
use super::report::Format;

const INTRODUCTION: &str = "\
# Rules for plugins

What NCCL expects of a network plugin. Each rule is a case of [`rustnet check`](check.md), and only those
about GPU memory need a GPU. NCCL relies on the **required** rules. It runs without the **extras**, but its users are
better off with them.

A *communicator* is NCCL's `ncclComm_t`. A *comm* is a plugin's listen, send or recv object.

This page is the output of `rustnet check --list --format markdown`.
";

pub fn list(cases: &[&Case], format: Format) -> Result<String> {
    let line = |case: &&Case| format!("{:32} {:8} {}\n", case.name, case.level.name(), case.rule);
    Ok(match format {
        Format::Table => cases.iter().map(line).collect(),
        Format::Json => serde_json::to_string_pretty(cases)? + "\n",
        Format::Markdown => page(cases),
        Format::Junit => bail!("JUnit holds results: list as a table, JSON or Markdown"),
    })
}

fn page(selected: &[&Case]) -> String {
    let row = |case: &Case| {
        let (name, level) = (case.name, case.level.name());
        format!(
            "| `{name}` | {level} | {} | {} |\n",
            case.rule, case.consequence
        )
    };
    let mut page = INTRODUCTION.to_owned();
    for topic in super::TOPICS {
        let chosen = |case: &&Case| selected.iter().any(|other| other.name == case.name);
        let rows: String = topic.cases.iter().filter(chosen).map(row).collect();
        if !rows.is_empty() {
            page += &format!("\n## {}\n\n", topic.title);
            page += "| Case | Level | Rule | If it is broken |\n|---|---|---|---|\n";
            page += &rows;
        }
    }
    page
}
