//! Line plots against message size, as SVG.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::units::{format_size, printable};

const PANEL: (u32, u32) = (520, 380);
const HEADING: u32 = 36;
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
    let columns = panels.len().clamp(1, 2);
    let rows = panels.len().div_ceil(2).max(1);
    let size = (PANEL.0 * columns as u32, PANEL.1 * rows as u32 + HEADING);
    let mut names = Vec::new();
    let mut text = String::new();
    {
        let page = SVGBackend::with_string(&mut text, size).into_drawing_area();
        page.fill(&WHITE)?;
        let body = page.titled(&printable(title), (FONT, 20))?;
        for (area, panel) in body.split_evenly((rows, columns)).iter().zip(panels) {
            draw(area, panel, &mut names)?;
        }
        page.present()?;
    }
    Ok(text)
}

/// Both axes are linear to plotters and hold logarithms, so that ticks fall on powers of two.
fn draw<'a>(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    panel: &'a Panel,
    names: &mut Vec<&'a str>,
) -> Result<()> {
    let placed = |series: &Series| -> Vec<(f64, f64)> {
        let points = series.points.iter();
        let points = points.map(|&(x, y)| (x.log2(), if panel.log_y { y.log10() } else { y }));
        let points = points.filter(|(x, y)| x.is_finite() && y.is_finite());
        points.collect()
    };
    let all: Vec<_> = panel.series.iter().flat_map(placed).collect();
    let (left, right) = extent(all.iter().map(|point| point.0));
    let (low, high) = extent(all.iter().map(|point| point.1));
    let heights = match panel.log_y {
        true => low - 0.1..high + 0.1,
        false => 0.0..(high * 1.08).max(1e-9),
    };
    let mut chart = ChartBuilder::on(area)
        .caption(printable(&panel.title), (FONT, 17))
        .margin(14)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(left - 0.5..right + 0.5, heights)?;
    let size_label = |x: &f64| match (x - x.round()).abs() < 1e-6 && *x > -0.5 {
        true => format_size(x.round().exp2() as usize),
        false => String::new(),
    };
    let value_label = |y: &f64| {
        let value = if panel.log_y { 10f64.powf(*y) } else { *y };
        let rounded: f64 = format!("{value:.2e}").parse().unwrap_or(value);
        rounded.to_string()
    };
    chart
        .configure_mesh()
        .x_labels(8)
        .y_labels(8)
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 14))
        .x_desc(printable(&panel.x_label))
        .y_desc(printable(&panel.y_label))
        .x_label_formatter(&size_label)
        .y_label_formatter(&value_label)
        .draw()?;

    for series in &panel.series {
        let known = names.iter().position(|name| *name == series.name);
        let index = known.unwrap_or_else(|| {
            names.push(&series.name);
            names.len() - 1
        });
        let pen = COLOURS[index % COLOURS.len()].filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(placed(series), pen).point_size(3))?
            .label(printable(&series.name))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], pen));
    }
    // The legend goes in the upper corner that the lines leave free.
    let peak = all.iter().find(|point| point.1 == high);
    let corner = match peak.is_some_and(|peak| peak.0 < (left + right) / 2.0) {
        true => SeriesLabelPosition::UpperRight,
        false => SeriesLabelPosition::UpperLeft,
    };
    chart
        .configure_series_labels()
        .position(corner)
        .label_font((FONT, 14))
        .background_style(WHITE.mix(0.8))
        .draw()?;
    Ok(())
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    let ranges = values.map(|value| (value, value));
    let whole = ranges.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    whole.unwrap_or((0.0, 1.0))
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
        assert!(text.contains("1 KiB"));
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
