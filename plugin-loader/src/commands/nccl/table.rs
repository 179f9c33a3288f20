//! The figures of a comparison, as a table, JSON and a plot.

use std::fmt::{self, Display};
use std::path::Path;

use anyhow::Result;
use plugin_loader::plot::{Panel, Series, write_svg};
use plugin_loader::units::format_size;
use serde::Serialize;

use super::api::Operation;
use super::rank::Timing;
use super::site::About;

/// All figures for one number of ranks.
#[derive(Serialize)]
pub struct Comparison {
    /// How many ranks ran.
    pub ranks: usize,
    /// The transport that NCCL chose without a plugin.
    pub built_in: String,
    /// What each contender took in making its communicator and connections.
    pub memory: Vec<Memory>,
    /// By operation, then size.
    pub rows: Vec<Row>,
    /// Why contenders dropped out.
    pub failures: Vec<String>,
}

/// By how much free memory fell, for each rank. Other programs disturb it.
#[derive(Serialize)]
pub struct Memory {
    /// The contender.
    pub name: String,
    /// On the GPU.
    pub gpu_bytes: usize,
    /// On the host, pinned or not.
    pub host_bytes: usize,
}

/// The figures for one operation and size. Contenders that have dropped out have none.
#[derive(Serialize)]
pub struct Row {
    operation: Operation,
    bytes: usize,
    /// The plugin, then its variants.
    plugins: Vec<Option<Entry>>,
    defaults: Option<Figure>,
    tuned: Option<Figure>,
}

#[derive(Serialize)]
struct Entry {
    #[serde(flatten)]
    figure: Figure,
    /// Above 1, the plugin is faster.
    against_defaults: Option<f64>,
    against_tuned: Option<f64>,
}

/// One contender's median.
#[derive(Serialize)]
pub struct Figure {
    name: String,
    /// The time for one operation.
    pub microseconds: f64,
    /// Bus bandwidth, as nccl-tests defines it.
    gigabytes_per_second: f64,
    cores: f64,
    samples: Vec<f64>,
}

impl Figure {
    /// `None` without samples.
    pub fn new(
        name: &str,
        samples: &[Timing],
        operation: Operation,
        bytes: usize,
        ranks: usize,
    ) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let upper = sorted.get(sorted.len() / 2)?;
        let seconds = (upper.seconds + sorted[(sorted.len() - 1) / 2].seconds) / 2.0;
        let passes = 1 + usize::from(operation == Operation::AllReduce);
        let moved = (bytes * passes * (ranks - 1)) as f64 / ranks as f64;
        Some(Self {
            name: name.to_owned(),
            microseconds: seconds * 1e6,
            gigabytes_per_second: moved / seconds / 1e9,
            cores: upper.cores,
            samples: samples.iter().map(|sample| sample.seconds * 1e6).collect(),
        })
    }
}

impl Row {
    /// Works out the ratios.
    pub fn new(
        operation: Operation,
        bytes: usize,
        plugins: Vec<Option<Figure>>,
        defaults: Option<Figure>,
        tuned: Option<Figure>,
    ) -> Self {
        let entry = |figure: Figure| {
            let ratio = |other: &Figure| other.microseconds / figure.microseconds;
            Entry {
                against_defaults: defaults.as_ref().map(ratio),
                against_tuned: tuned.as_ref().map(ratio),
                figure,
            }
        };
        Self {
            operation,
            bytes,
            plugins: plugins.into_iter().map(|f| f.map(entry)).collect(),
            defaults,
            tuned,
        }
    }

    fn plugin(&self) -> Option<&Entry> {
        self.plugins.first()?.as_ref()
    }
}

fn cell(value: Option<f64>, width: usize, decimals: usize) -> String {
    match value {
        Some(value) => format!("{value:width$.decimals$}"),
        None => format!("{:>width$}", "-"),
    }
}

impl Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = |figure: Option<&Figure>| cell(figure.map(|f| f.microseconds), 11, 1);
        let (plugin, size) = (self.plugin(), format_size(self.bytes));
        let figure = plugin.map(|entry| &entry.figure);
        let cells = [
            time(figure),
            cell(figure.map(|f| f.gigabytes_per_second), 7, 2),
            cell(figure.map(|f| f.cores), 6, 1),
            time(self.defaults.as_ref()),
            cell(plugin.and_then(|entry| entry.against_defaults), 7, 2),
            time(self.tuned.as_ref()),
            cell(plugin.and_then(|entry| entry.against_tuned), 7, 2),
        ];
        write!(f, "{size:>8}{}", cells.concat())?;
        for variant in self.plugins.iter().skip(1) {
            f.write_str(&time(variant.as_ref().map(|entry| &entry.figure)))?;
        }
        let tuning = self.tuned.iter().map(|best| &best.name);
        let mut short = tuning.map(|name| name.replace("NCCL_", "").replace("SOCKET_", ""));
        short.try_for_each(|name| write!(f, "  {name}"))
    }
}

fn title(operation: Operation) -> &'static str {
    match operation {
        Operation::AllReduce => "All-reduce",
        _ => "All-to-all",
    }
}

impl Comparison {
    /// The memory that each contender took.
    pub fn memory_line(&self) -> String {
        let each = self.memory.iter();
        let each = each.map(|m| {
            format!(
                "{} + {} ({})",
                m.gpu_bytes >> 20,
                m.host_bytes >> 20,
                m.name
            )
        });
        format!(
            "MiB of GPU + host memory for a rank: {}",
            each.collect::<Vec<_>>().join(", ")
        )
    }

    /// What stands above an operation's rows. `plugins` names the plugin, then its variants.
    pub fn heading(&self, operation: Operation, plugins: &[&str]) -> String {
        let (mut legend, mut columns) = (String::new(), String::new());
        for (number, name) in plugins.iter().enumerate().skip(1) {
            legend += &format!("also {number}: {name}\n");
            columns += &format!("{:>11}", format!("also {number}"));
        }
        format!(
            "\n{}, {} ranks, beside the built-in {}: microseconds, and the built-in's time over {plugin}'s\n\
             {legend}    size{plugin:>11}   GB/s cores   defaults  ratio      tuned  ratio{columns}  best tuning",
            title(operation),
            self.ranks,
            self.built_in,
            plugin = plugins.first().unwrap_or(&"-"),
        )
    }

    /// Time and bandwidth for `operation`.
    fn panels(&self, operation: Operation) -> [Panel; 2] {
        let mut lines: Vec<(String, Vec<(f64, &Figure)>)> = Vec::new();
        for row in self.rows.iter().filter(|row| row.operation == operation) {
            let plugins = row.plugins.iter().flatten();
            let plugins = plugins.map(|entry| (entry.figure.name.clone(), &entry.figure));
            let built_in = [("defaults", &row.defaults), ("tuned", &row.tuned)];
            let built_in = built_in.into_iter().filter_map(|(how, figure)| {
                Some((format!("{}, {how}", self.built_in), figure.as_ref()?))
            });
            for (name, figure) in plugins.chain(built_in) {
                let point = (row.bytes as f64, figure);
                match lines.iter_mut().find(|line| line.0 == name) {
                    Some(line) => line.1.push(point),
                    None => lines.push((name, vec![point])),
                }
            }
        }
        let panel = |y_label: &str, log_y, value: fn(&Figure) -> f64| {
            let series = lines.iter().map(|(name, points)| Series {
                name: name.clone(),
                points: points
                    .iter()
                    .map(|&(x, figure)| (x, value(figure)))
                    .collect(),
            });
            Panel {
                title: format!("{}, {} ranks", title(operation), self.ranks),
                x_label: "buffer size".into(),
                y_label: y_label.into(),
                log_y,
                series: series.collect(),
            }
        };
        [
            panel("time (µs)", true, |f| f.microseconds),
            panel("bus bandwidth (GB/s)", false, |f| f.gigabytes_per_second),
        ]
    }
}

/// Draws all `comparisons` into one SVG file.
pub fn plot(path: &Path, about: &About, comparisons: &[Comparison]) -> Result<()> {
    let operations = [Operation::AllReduce, Operation::AllToAll];
    let panels = comparisons
        .iter()
        .flat_map(|c| operations.map(|op| c.panels(op)));
    let title = format!("NCCL {} on {}", about.nccl, about.gpu);
    write_svg(path, &title, &panels.flatten().collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_holds_medians_bus_bandwidth_and_ratios() {
        let figure = |name, times: &[f64]| {
            let timing = |&seconds| Timing {
                seconds,
                cores: 3.0,
            };
            let samples: Vec<_> = times.iter().map(timing).collect();
            Figure::new(name, &samples, Operation::AllReduce, 1 << 20, 4)
        };
        let row = Row::new(
            Operation::AllReduce,
            1 << 20,
            vec![figure("ours", &[9.0, 1e-4, 2e-4]), figure("failed", &[])],
            figure("defaults", &[9e-4, 7e-4]),
            figure("NCCL_MIN_NCHANNELS=4", &[3e-4]),
        );
        let text = row.to_string();
        let cells: Vec<_> = text.split_whitespace().collect();
        let expected = "1 MiB 200.0 7.86 3.0 800.0 4.00 300.0 1.50 - MIN_NCHANNELS=4";
        assert_eq!(cells.join(" "), expected);
    }
}
