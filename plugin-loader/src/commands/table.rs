//! Text in aligned columns.

use plugin_loader::units::printable;

/// `rows` with each column as wide as its widest cell. Cells may hold outside text.
pub fn table(
    indent: &str,
    rows: impl IntoIterator<Item: IntoIterator<Item: AsRef<str>>>,
) -> String {
    let rows: Vec<Vec<String>> = (rows.into_iter())
        .map(|row| {
            row.into_iter()
                .map(|cell| printable(cell.as_ref()))
                .collect()
        })
        .collect();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths[column] = cell.chars().count().max(widths[column]);
    }
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(&widths);
        let line: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        format!("{indent}{}\n", line.trim_end())
    });
    lines.collect()
}

/// `value` as text, or a dash.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Bytes per second, such as `1.25 GB/s`.
pub fn rate(bytes: f64) -> String {
    match bytes {
        1e9.. => format!("{:.2} GB/s", bytes / 1e9),
        1e6.. => format!("{:.1} MB/s", bytes / 1e6),
        1e3.. => format!("{:.1} kB/s", bytes / 1e3),
        _ => format!("{bytes:.0} B/s"),
    }
}

/// Seconds in the unit that suits them, such as `12 us`.
pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.1} s"),
        1e-3.. => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{:.0} us", seconds * 1e6),
    }
}
