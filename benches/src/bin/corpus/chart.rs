//! The gain per pass as an SVG: a panel of bars for each folder, each to its own scale.

use crate::passes::Gains;

const LABELS_WIDTH: usize = 170;
const PANEL_WIDTH: usize = 190;
/// The rest of a panel is for the figure after the bar.
const LONGEST_BAR: f64 = 125.0;
const TOP: usize = 62;
const ROW_HEIGHT: usize = 22;

fn text(x: usize, y: usize, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;").replace(char::is_control, " ");
    format!("<text x=\"{x}\" y=\"{y}\" {attributes}>{content}</text>\n")
}

pub fn draw(gains: &Gains) -> String {
    let width = LABELS_WIDTH + PANEL_WIDTH * gains.folders.len().max(2);
    let height = TOP + ROW_HEIGHT * gains.passes.len() + 8;
    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {width} {height}\" width=\"{width}\" \
         font-family=\"sans-serif\" font-size=\"13\" fill=\"#222\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    );
    svg += &text(
        10,
        22,
        "font-size=\"15\" font-weight=\"bold\"",
        "Slots removed by each pass (each panel to its own scale)",
    );
    let baseline = |row: usize| TOP + row * ROW_HEIGHT + 13;
    for (row, (pass, _)) in gains.passes.iter().enumerate() {
        svg += &text(LABELS_WIDTH - 10, baseline(row), "text-anchor=\"end\"", pass);
    }
    for (column, folder) in gains.folders.iter().enumerate() {
        let left = LABELS_WIDTH + column * PANEL_WIDTH;
        svg += &text(left, TOP - 10, "font-weight=\"bold\"", folder);
        let column = || gains.passes.iter().map(|(_, gains)| gains[column]);
        let largest = column().map(f64::abs).fold(f64::MIN_POSITIVE, f64::max);
        for (row, gain) in column().enumerate() {
            let length = (LONGEST_BAR * gain.abs() / largest).round() as usize;
            // Some passes add slots, for speed or for others to remove.
            let colour = if gain < 0.0 { "#c8553d" } else { "#2a6f97" };
            let top = TOP + row * ROW_HEIGHT;
            svg += &format!(
                "<rect x=\"{left}\" y=\"{top}\" width=\"{length}\" height=\"17\" fill=\"{colour}\"/>\n"
            );
            svg += &text(left + length + 5, baseline(row), "", &format!("{gain:.1}%"));
        }
    }
    svg + "</svg>\n"
}
