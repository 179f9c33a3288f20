//! The results, as tables, JSON or a plot.

use std::fmt;

use plugin_loader::plot::{Panel, Series};
use plugin_loader::units::{format_size, printable};
use serde::Serialize;

use super::exchange::{Sample, Turn};
use super::pair::Pair;
use super::plan::{Host, Measure, Options, Plan};
use crate::commands::table::table;

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    hosts: Vec<Host>,
    rounds: usize,
    milliseconds: u64,
    data: String,
    contenders: Vec<Contender>,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Contender {
    name: String,
    /// On each side.
    devices: Vec<String>,
}

/// One measure at one size.
#[derive(Serialize)]
struct Row {
    measure: Measure,
    unit: &'static str,
    bytes: usize,
    /// In the order of the contenders.
    figures: Vec<Figure>,
}

#[derive(Serialize)]
struct Figure {
    contender: String,
    /// The fastest setting of a sweep.
    #[serde(skip_serializing_if = "String::is_empty")]
    setting: String,
    median: f64,
    /// How many times better the first contender is than this one.
    ratio: f64,
    samples: Vec<f64>,
}

impl Measure {
    fn title_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::Latency => ("Latency, one way", "µs"),
            Self::Rate => ("Message rate", "million/s"),
            Self::Bandwidth => ("Bandwidth", "GB/s"),
            Self::Cpu => ("CPU time, both sides", "s/GB"),
            Self::Loaded => ("Round trip beside a full comm", "µs"),
            Self::Load => ("Bandwidth of that comm", "GB/s"),
        }
    }

    fn value(self, sample: &Sample, size: usize) -> f64 {
        match self {
            Self::Latency => 1e6 / sample.rate() / 2.0,
            Self::Rate => sample.rate() / 1e6,
            Self::Bandwidth => sample.rate() * size as f64 / 1e9,
            Self::Cpu => sample.cpu.as_secs_f64() * 1e9 / (sample.count as f64 * size as f64),
            Self::Loaded => 1e6 / sample.rate(),
            Self::Load => sample.load as f64 / sample.wall.as_secs_f64() / 1e9,
        }
    }

    fn ratio(self, first: f64, other: f64) -> f64 {
        match self {
            Self::Latency | Self::Cpu | Self::Loaded => other / first,
            Self::Rate | Self::Bandwidth | Self::Load => first / other,
        }
    }
}

/// The middle value; 0 if there is none.
pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => 0.0,
        count => (values[(count - 1) / 2] + values[count / 2]) / 2.0,
    }
}

impl Report {
    pub fn new(options: &Options, hosts: Vec<Host>, plan: &Plan, pairs: &[Pair]) -> Self {
        let contenders = plan.columns().into_iter().map(|(name, members)| {
            let offers = &pairs[members[0]].offers;
            let offers = [&offers[0], &offers[offers.len() - 1]];
            Contender {
                name: printable(if name == "plugin" {
                    &offers[0].plugin
                } else {
                    name
                }),
                devices: offers.iter().map(|o| printable(&o.device)).collect(),
            }
        });
        Self {
            version: env!("CARGO_PKG_VERSION"),
            hosts,
            rounds: options.rounds,
            milliseconds: options.time,
            data: options.data.to_string(),
            contenders: contenders.collect(),
            results: Vec::new(),
        }
    }

    /// Adds a row for each wanted measure that the entrants' `samples` of `turn` give.
    pub fn add(&mut self, turn: Turn, options: &Options, plan: &Plan, samples: &[Vec<Sample>]) {
        // One that left the race early cannot win on its few samples.
        let standing = |index: usize| {
            let speed = median(samples[index].iter().map(Sample::rate));
            (samples[index].len(), speed.to_bits())
        };
        let winners = plan.columns().into_iter();
        let winners = winners.filter_map(|(_, all)| all.into_iter().max_by_key(|&i| standing(i)));
        let winners: Vec<_> = winners.collect();
        for measure in Measure::ALL {
            if measure.pattern() != turn.pattern || !options.sizes(measure).contains(&turn.size) {
                continue;
            }
            let values = |i: usize| samples[i].iter().map(|s| measure.value(s, turn.size));
            let figures = winners.iter().zip(&self.contenders);
            let figures = figures.map(|(&index, contender)| Figure {
                contender: contender.name.clone(),
                setting: plan.entrants[index].setting.clone(),
                median: median(values(index)),
                ratio: measure.ratio(median(values(winners[0])), median(values(index))),
                samples: values(index).collect(),
            });
            self.results.push(Row {
                measure,
                unit: measure.title_and_unit().1,
                bytes: turn.size,
                figures: figures.collect(),
            });
        }
    }

    pub fn heading(&self) -> String {
        let Contender { name, devices } = &self.contenders[0];
        let ends = match &self.hosts[..] {
            [host] => format!("on one host with {} cores", host.cores),
            hosts @ [_, _, .., last] => {
                let senders = hosts.len() - 1;
                format!("from {senders} hosts into {}", printable(&last.name))
            }
            hosts => {
                let each = hosts.iter();
                let each = each.map(|h| format!("{} ({} cores)", printable(&h.name), h.cores));
                format!("between {}", each.collect::<Vec<_>>().join(" and "))
            }
        };
        format!("{name}, {}, {ends}", devices.join(" to "))
    }

    fn measures(&self) -> impl Iterator<Item = (Measure, Vec<&Row>)> {
        let rows = |measure| self.results.iter().filter(move |r| r.measure == measure);
        let all = Measure::ALL.map(|measure| (measure, rows(measure).collect::<Vec<_>>()));
        all.into_iter().filter(|(_, rows)| !rows.is_empty())
    }

    pub fn panels(&self) -> Vec<Panel> {
        let panels = self.measures().map(|(measure, rows)| {
            let series = self.contenders.iter().enumerate().map(|(at, contender)| {
                let points = rows.iter().map(|r| (r.bytes as f64, r.figures[at].median));
                Series {
                    name: contender.name.clone(),
                    points: points.collect(),
                }
            });
            let (title, unit) = measure.title_and_unit();
            Panel {
                title: title.into(),
                x_label: "message size".into(),
                y_label: unit.into(),
                log_y: matches!(measure, Measure::Latency | Measure::Cpu | Measure::Loaded),
                series: series.collect(),
            }
        });
        panels.collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rounds, time, data) = (self.rounds, self.milliseconds, &self.data);
        writeln!(f, "{}", self.heading())?;
        writeln!(
            f,
            "Medians of {rounds} alternating turns of {time} ms; sent {data}, and checked it."
        )?;
        if let [first, _, ..] = &self.contenders[..] {
            let name = &first.name;
            writeln!(
                f,
                "x: how many times better {name} is. [ ]: a sweep's best setting."
            )?;
        }
        for (measure, rows) in self.measures() {
            let (title, unit) = measure.title_and_unit();
            writeln!(f, "\n{title} ({unit})")?;
            let names = self.contenders.iter().map(|c| format!("  {}", c.name));
            let mut lines = vec![[String::new()].into_iter().chain(names).collect::<Vec<_>>()];
            for row in rows {
                let size = format!("{:>8}", format_size(row.bytes));
                let cells = row.figures.iter().enumerate().map(|(at, f)| cell(f, at));
                lines.push([size].into_iter().chain(cells).collect());
            }
            f.write_str(&table("", lines))?;
        }
        Ok(())
    }
}

fn cell(figure: &Figure, column: usize) -> String {
    let decimals = (2.0 - figure.median.log10().floor()).clamp(0.0, 6.0) as usize;
    let mut text = format!("{:>7.decimals$}", figure.median);
    if column > 0 {
        text += &format!(" {:>5.2}x", figure.ratio);
    }
    if !figure.setting.is_empty() {
        text += &format!(" [{}]", figure.setting);
    }
    text
}
