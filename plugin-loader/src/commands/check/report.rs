//! Results as a table, JSON or JUnit.

use anyhow::Result;
use plugin_loader::units::printable;
use serde::Serialize;
use serde_json::json;

use super::case::{Case, Level};
use super::trial::Subject;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Junit,
    /// With --list: the page of rules
    Markdown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Skip,
    Fail,
    Crash,
    Hang,
}

/// One case's result.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: &'static Case,
    pub outcome: Outcome,
    pub seconds: f64,
    /// What went wrong, why it was skipped, or what was measured.
    pub detail: String,
    /// After a failure, the last lines that its processes wrote.
    pub output: String,
}

impl Row {
    fn failed(&self) -> bool {
        !matches!(self.outcome, Outcome::Pass | Outcome::Skip)
    }

    /// Capitals are kept for what fails the run.
    fn label(&self) -> String {
        let label = format!("{:?}", self.outcome);
        match self.failed() && self.case.level == Level::Required {
            true => label.to_uppercase(),
            false => label.to_lowercase(),
        }
    }

    fn explanation(&self) -> String {
        let (case, detail) = (self.case, printable(&self.detail));
        format!(
            "Seen:       {detail}\nRule:       {}\nUnder NCCL: {}\n",
            case.rule, case.consequence
        )
    }
}

pub struct Report<'a> {
    subject: &'a Subject,
    /// `None` prints nothing.
    format: Option<Format>,
    rows: Vec<Row>,
}

impl<'a> Report<'a> {
    pub fn start(subject: &'a Subject, format: Option<Format>) -> Self {
        let [(_, from), (_, to)] = &subject.devices;
        let title = printable(&format!(
            "{} (v{}) in {}, from {} to {}",
            subject.name, subject.version, subject.source, from.name, to.name
        ));
        match format {
            Some(Format::Table) => println!("{title}\n"),
            Some(Format::Markdown) => println!(
                "{}\n\n| Result | Case | Level | Detail |\n|---|---|---|---|",
                escape(&title)
            ),
            Some(Format::Json | Format::Junit) | None => {}
        }
        Self {
            subject,
            format,
            rows: Vec::new(),
        }
    }

    pub fn add(&mut self, row: Row) {
        let (name, level, label) = (row.case.name, row.case.level.name(), row.label());
        let detail = printable(&row.detail);
        match self.format {
            Some(Format::Table) => {
                let remark = if row.failed() { "" } else { &detail };
                let line = format!(
                    "{label:5} {name:32} {level:8} {:5.1} s  {remark}",
                    row.seconds
                );
                println!("{}", line.trim_end());
                if row.failed() {
                    let text = row.explanation() + &row.output;
                    text.lines()
                        .for_each(|line| println!("      {}", printable(line)));
                }
            }
            Some(Format::Markdown) => {
                println!("| {label} | `{name}` | {level} | {} |", escape(&detail))
            }
            Some(Format::Json | Format::Junit) | None => {}
        }
        self.rows.push(row);
    }

    pub fn finish(&mut self) -> Result<()> {
        let place = |row: &Row| super::cases().position(|case| case.name == row.case.name);
        self.rows.sort_by_key(place);
        match self.format {
            None => {}
            Some(Format::Table | Format::Markdown) => self.print_summary(),
            Some(Format::Json) => println!("{}", serde_json::to_string_pretty(&self.json())?),
            Some(Format::Junit) => self.print_junit(),
        }
        Ok(())
    }

    pub fn passed(&self, strict: bool) -> bool {
        let counts = |row: &&Row| strict || row.case.level == Level::Required;
        !self.rows.iter().filter(counts).any(Row::failed)
    }

    /// How many cases of `level` passed, failed and were skipped.
    fn tally(&self, level: Level) -> [usize; 3] {
        let mut tally = [0; 3];
        for row in self.rows.iter().filter(|row| row.case.level == level) {
            tally[match row.outcome {
                Outcome::Pass => 0,
                Outcome::Skip => 2,
                _ => 1,
            }] += 1;
        }
        tally
    }

    fn print_summary(&self) {
        println!();
        for (title, level) in [("Required:", Level::Required), ("Extras:", Level::Extra)] {
            let [passed, failed, skipped] = self.tally(level);
            if passed + failed + skipped > 0 {
                println!("{title:9} {passed} passed, {failed} failed, {skipped} skipped");
            }
        }
    }

    fn json(&self) -> serde_json::Value {
        let tally = |level| {
            let [passed, failed, skipped] = self.tally(level);
            json!({ "passed": passed, "failed": failed, "skipped": skipped })
        };
        json!({
            "plugin": self.subject.name,
            "library": self.subject.source.to_string(),
            "abi": self.subject.version,
            "devices": self.subject.devices.each_ref().map(|(_, device)| &device.name),
            "required": tally(Level::Required),
            "extra": tally(Level::Extra),
            "cases": self.rows,
        })
    }

    fn print_junit(&self) {
        println!(r#"<?xml version="1.0" encoding="UTF-8"?>"#);
        println!(r#"<testsuites name="{}">"#, escape(&self.subject.name));
        for level in [Level::Required, Level::Extra] {
            let ([passed, failed, skipped], suite) = (self.tally(level), level.name());
            println!(
                r#"  <testsuite name="{suite}" tests="{}" failures="{failed}" skipped="{skipped}">"#,
                passed + failed + skipped
            );
            for row in self.rows.iter().filter(|row| row.case.level == level) {
                let detail = escape(&row.detail);
                let body = match row.outcome {
                    Outcome::Pass => format!("<system-out>{detail}</system-out>"),
                    Outcome::Skip => format!(r#"<skipped message="{detail}"/>"#),
                    _ => format!(
                        r#"<failure type="{}" message="{detail}">{}</failure>"#,
                        row.label().to_lowercase(),
                        escape(&(row.explanation() + &row.output))
                    ),
                };
                println!(
                    r#"    <testcase classname="{suite}" name="{}" time="{}">{body}</testcase>"#,
                    row.case.name, row.seconds
                );
            }
            println!("  </testsuite>");
        }
        println!("</testsuites>");
    }
}

/// Keeps a plugin's text from being taken for XML or Markdown.
fn escape(text: &str) -> String {
    let escape = |c: char| match "&<>\"'|[]`*\\".contains(c) {
        true => format!("&#{};", c as u32),
        false => c.into(),
    };
    let line = |line| printable(line).chars().map(escape).collect::<String>();
    text.split('\n').map(line).collect::<Vec<_>>().join("\n")
}
