//! A profile as a flame graph: an SVG image with no script, whose boxes have tooltips.

use std::collections::BTreeMap;

use super::report::Nest;
use super::{Profile, ProgramProfile};
use crate::printable;

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const ROW: usize = 18;
const CHARACTER_WIDTH: f64 = 7.3;
/// Narrower boxes are left out.
const THINNEST: f64 = 0.3;

/// A box, and those that stand on it.
#[derive(Default)]
struct Node<'a> {
    processed: u64,
    children: BTreeMap<&'a Nest, Node<'a>>,
}

impl Profile {
    /// An SVG image with a graph for each program. A box is a function, a loop or a line, and is as
    /// wide as its share of the work.
    pub fn flame_graph(&self) -> String {
        let (mut body, mut top) = (String::new(), ROW / 2);
        for program in &self.programs {
            top = graph(&mut body, program, top) + ROW;
        }
        format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
             <svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{top}\" \
             viewBox=\"0 0 {WIDTH} {top}\" font-family=\"monospace\" font-size=\"12\">\n\
             <rect width=\"{WIDTH}\" height=\"{top}\" fill=\"white\"/>\n{body}</svg>\n"
        )
    }
}

/// Draws from `top` down, and says where it has ended.
fn graph(svg: &mut String, program: &ProgramProfile, mut top: usize) -> usize {
    let heading = format!("{}: {}", program.name, program.summary());
    for (line, colour) in [(Some(heading), "black"), (program.verdict(), "#b00020")] {
        let Some(line) = line else { continue };
        top += ROW;
        let (y, text) = (top - 5, escaped(&fitted(&line, WIDTH - MARGIN)));
        *svg += &format!("<text x=\"{MARGIN}\" y=\"{y}\" fill=\"{colour}\">{text}</text>\n");
    }
    let mut root = Node::default();
    for (nests, processed) in &program.nests {
        root.processed += processed;
        nests.iter().fold(&mut root, |node, nest| {
            let child = node.children.entry(nest).or_default();
            child.processed += processed;
            child
        });
    }
    let bottom = top + ROW * program.nests.keys().map(Vec::len).max().unwrap_or(0);
    let mark = if program.estimated { "~" } else { "" };
    Painter { svg, total: root.processed as f64, mark }.children(&root, MARGIN, bottom);
    bottom
}

struct Painter<'a> {
    svg: &'a mut String,
    total: f64,
    mark: &'a str,
}

impl Painter<'_> {
    fn children(&mut self, parent: &Node<'_>, mut x: f64, bottom: usize) {
        for (&nest, node) in &parent.children {
            let share = node.processed as f64 / self.total;
            let (width, y) = (share * (WIDTH - 2.0 * MARGIN), bottom - ROW);
            let (name, fill) = match nest {
                Nest::Function(name) => (name, "#f4a261"),
                Nest::Loop(name) => (name, "#8ecae6"),
                Nest::Line(name) => (name, "#f6dd90"),
            };
            if width >= THINNEST {
                let figures = format!("{}{}, {:.1}%", self.mark, node.processed, share * 100.0);
                *self.svg += &format!(
                    "<g><title>{} ({figures})</title><rect x=\"{x:.1}\" y=\"{y}\" width=\"{width:.1}\" \
                     height=\"{ROW}\" fill=\"{fill}\" stroke=\"white\" stroke-width=\"0.5\"/>\
                     <text x=\"{:.1}\" y=\"{}\">{}</text></g>\n",
                    escaped(&printable(name)),
                    x + 3.0,
                    bottom - 5,
                    escaped(&fitted(name, width)),
                );
                self.children(node, x, y);
            }
            x += width;
        }
    }
}

/// As much of `text` as has room.
fn fitted(text: &str, width: f64) -> String {
    let (text, room) = (printable(text), ((width - 6.0) / CHARACTER_WIDTH) as usize);
    match room {
        _ if text.chars().count() <= room => text.into_owned(),
        0..4 => String::new(),
        _ => text.chars().take(room - 2).chain("..".chars()).collect(),
    }
}

/// For text that is printable already.
fn escaped(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    // XML has no way to write these two.
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
