//! Line plots against message size, as SVG.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use crate::units::{format_size, printable};

const PANEL: (u32, u32) = (520, 380);
const HEADING: u32 = 36;
const LINE: u32 = 20;
const FONT: &str = "sans-serif";
/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];

/// One chart.
pub struct Panel {
    /// What is shown.
    pub title: String,
    /// The label of the horizontal axis, which is in bytes and logarithmic.
    pub x_label: String,
    /// The label of the vertical axis.
    pub y_label: String,
    /// Whether the vertical axis is logarithmic. If not, it starts at zero.
    pub log_y: bool,
    /// The lines. A name has the same colour in every panel.
    pub series: Vec<Series>,
}

/// One line.
pub struct Series {
    /// Its entry in the legend.
    pub name: String,
    /// Bytes and value. Points that the axes cannot show are left out.
    pub points: Vec<(f64, f64)>,
}

/// Draws `panels`, two to a row, into the file at `path`.
pub fn write_svg(path: &Path, title: &str, panels: &[Panel]) -> Result<()> {
    std::fs::write(path, svg(title, panels)?)
        .with_context(|| format!("cannot write the plot to {}", path.display()))
}

fn svg(title: &str, panels: &[Panel]) -> Result<String> {
    let mut names = Vec::new();
    for series in panels.iter().flat_map(|panel| &panel.series) {
        if !names.contains(&series.name.as_str()) {
            names.push(&series.name);
        }
    }
    let columns = panels.len().clamp(1, 2);
    let rows = panels.len().div_ceil(2).max(1);
    let width = PANEL.0 * columns as u32;
    // One legend serves all panels, above them, where it hides no line.
    let longest = names.iter().map(|name| name.chars().count()).max();
    let entry = (60 + 7 * longest.unwrap_or(0) as u32).min(width - 40);
    let per_line = ((width - 40) / entry).min(names.len().max(1) as u32);
    let legend_height = LINE * (names.len() as u32).div_ceil(per_line);
    let size = (width, HEADING + legend_height + PANEL.1 * rows as u32);
    let mut text = String::new();
    {
        let page = SVGBackend::with_string(&mut text, size).into_drawing_area();
        page.fill(&WHITE)?;
        let body = page.titled(&printable(title), (FONT, 20))?;
        let (legend, body) = body.split_vertically(legend_height + LINE / 2);
        for (name, index) in names.iter().zip(0..) {
            let x = ((width - per_line * entry) / 2 + index % per_line * entry) as i32;
            let y = (index / per_line * LINE + LINE * 3 / 4) as i32;
            legend.draw(&PathElement::new(
                [(x, y), (x + 20, y)],
                pen(index as usize),
            ))?;
            legend.draw(&Text::new(printable(name), (x + 26, y - 6), (FONT, 15)))?;
        }
        for (area, panel) in body.split_evenly((rows, columns)).iter().zip(panels) {
            draw(area, panel, &names)?;
        }
        page.present()?;
    }
    Ok(text)
}

fn pen(index: usize) -> ShapeStyle {
    COLOURS[index % COLOURS.len()].filled().stroke_width(2)
}

fn draw(area: &DrawingArea<SVGBackend<'_>, Shift>, panel: &Panel, names: &[&str]) -> Result<()> {
    let shown = |series: &Series| -> Vec<(f64, f64)> {
        let fits = |&(x, y): &(f64, f64)| {
            x.is_finite() && x >= 1.0 && y.is_finite() && (y > 0.0 || y == 0.0 && !panel.log_y)
        };
        series.points.iter().copied().filter(fits).collect()
    };
    let all: Vec<_> = panel.series.iter().flat_map(shown).collect();
    let (left, right) = extent(all.iter().map(|point| point.0));
    let (low, high) = extent(all.iter().map(|point| point.1));
    let sizes = Axis::sizes(left, right);
    let values = Axis::values(low, high, panel.log_y);
    let mut chart = ChartBuilder::on(area)
        .caption(printable(&panel.title), (FONT, 17))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(sizes, values)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 14))
        .x_desc(printable(&panel.x_label))
        .y_desc(printable(&panel.y_label))
        .x_label_formatter(&|bytes| format_size(*bytes as usize))
        .y_label_formatter(&|value| (*value as f32).to_string())
        .draw()?;
    // The first line is the subject, so it goes on top.
    for series in panel.series.iter().rev() {
        let index = names.iter().position(|name| *name == series.name);
        chart.draw_series(LineSeries::new(shown(series), pen(index.unwrap_or(0))).point_size(3))?;
    }
    Ok(())
}

/// An axis with ticks at round numbers, which plotters' logarithmic one lacks.
struct Axis {
    range: Range<f64>,
    logarithmic: bool,
    ticks: Vec<f64>,
}

impl Axis {
    fn sizes(low: f64, high: f64) -> Self {
        let (first, last) = (low.log2().ceil() as i32, high.log2().floor() as i32);
        let step = (last - first).max(0) as usize / 7 + 1;
        let powers = (first..=last).step_by(step);
        Self {
            range: low / 1.4..high * 1.4,
            logarithmic: true,
            ticks: powers.map(|power| 2f64.powi(power)).collect(),
        }
    }

    fn values(low: f64, high: f64, logarithmic: bool) -> Self {
        let (range, ticks) = if logarithmic {
            let range = low / 1.3..high * 1.3;
            let digits: &[f64] = match high / low {
                ..5.0 => &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
                ..500.0 => &[1.0, 2.0, 5.0],
                _ => &[1.0],
            };
            let decades = (-12..=12).map(|power| 10f64.powi(power));
            let ticks = decades.flat_map(|decade| digits.iter().map(move |digit| digit * decade));
            let ticks = ticks.filter(|tick| range.contains(tick)).collect();
            (range, ticks)
        } else {
            let range = 0.0..(high * 1.08).max(1e-9);
            (range.clone(), RangedCoordf64::from(range).key_points(8))
        };
        Self {
            range,
            logarithmic,
            ticks,
        }
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        let scale = |value: f64| if self.logarithmic { value.ln() } else { value };
        RangedCoordf64::from(scale(self.range.start)..scale(self.range.end))
            .map(&scale(*value), pixels)
    }

    fn key_points<H: KeyPointHint>(&self, _: H) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let ranges = values.map(|value| (value, value));
    let whole = ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    whole.unwrap_or((1.0, 1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn panel(name: &str, points: &[(f64, f64)], log_y: bool) -> Panel {
        Panel {
            title: name.into(),
            x_label: name.into(),
            y_label: name.into(),
            log_y,
            series: vec![Series {
                name: name.into(),
                points: points.into(),
            }],
        }
    }

    #[test]
    fn outside_text_stays_text() {
        let name = "<script>a&b\u{1b}";
        let text = svg(name, &[panel(name, &[(8.0, 1.0), (1024.0, 2.0)], false)]).unwrap();
        assert_eq!(text.matches("&lt;script&gt;a&amp;b").count(), 5);
        assert!(!text.contains("<script") && !text.contains('\u{1b}'));
        assert!(text.contains("512 B"));
    }

    #[test]
    fn points_that_cannot_be_shown_are_left_out() {
        let points = [(0.0, 1.0), (8.0, f64::NAN), (8.0, 0.0), (64.0, 5.0)];
        let panels = [
            panel("a", &points, true),
            panel("b", &[], false),
            panel("c", &[(8.0, 0.0)], false),
        ];
        assert_eq!(svg("", &panels).unwrap().matches("<circle").count(), 2);
    }
}
