//! Writes SVG's elements, and keeps track of how far they reach.

use std::fmt::Write;

use super::{HEIGHT, MARGIN, Spot};
use crate::draw::plain;
use crate::node::{LinkKind, Source};

const USED: &str = "#c62828";
const STYLE: &str = "text{font:11px 'DejaVu Sans',Verdana,sans-serif;fill:#333}.title{font-size:16px;font-weight:bold}\
.id,.stage{font-size:12px;font-weight:bold}.stage{fill:#c62828}.stage,.rate{text-anchor:end}.rail{text-anchor:middle}\
polyline{fill:none}";

/// How a link is drawn.
#[derive(Clone, Copy)]
pub(super) struct Stroke {
    pub kind: LinkKind,
    pub source: Source,
    pub is_used: bool,
}

impl Stroke {
    fn colour(self) -> &'static str {
        match self.kind {
            _ if self.is_used => USED,
            LinkKind::Nvlink => "#2e7d32",
            LinkKind::Network => "#e07b00",
            _ => "#666666",
        }
    }
}

/// About how wide a line of small text is.
pub(super) fn width_of(text: &str) -> f64 {
    text.chars().map(|c| if c.is_ascii() { 6.7 } else { 11.0 }).sum()
}

#[derive(Default)]
pub(super) struct Canvas {
    /// From the lowest: links, links that are used, and the rest.
    layers: [String; 3],
    right: f64,
    bottom: f64,
}

impl Canvas {
    fn cover(&mut self, x: f64, y: f64) {
        (self.right, self.bottom) = (self.right.max(x), self.bottom.max(y));
    }

    pub fn bottom(&self) -> f64 {
        self.bottom
    }

    pub fn text(&mut self, x: f64, y: f64, class: &str, text: &str) {
        let scale = match class {
            "title" => 1.7,
            "fact" => 0.95,
            _ => 0.0,
        };
        self.cover(x + scale * width_of(text), y);
        if !text.is_empty() {
            let _ = writeln!(
                self.layers[2],
                r#"<text x="{x:.0}" y="{y:.0}" class="{class}">{}</text>"#,
                escaped(text)
            );
        }
    }

    /// Text that reads upwards, around its middle.
    pub fn upright(&mut self, x: f64, y: f64, text: &str) {
        self.cover(x, y + width_of(text) / 2.0);
        let _ = writeln!(
            self.layers[2],
            r#"<text transform="translate({x:.0} {y:.0}) rotate(-90)" class="rail">{}</text>"#,
            escaped(text)
        );
    }

    pub fn node(&mut self, Spot { left, right, y }: Spot, fill: &str, is_used: bool, tooltip: &str) {
        self.cover(right, y + HEIGHT / 2.0);
        let (top, width, (stroke, thickness)) =
            (y - HEIGHT / 2.0, right - left, if is_used { (USED, 2) } else { ("#777777", 1) });
        let place = format!(r#"x="{left:.0}" y="{top:.0}" width="{width:.0}" height="{HEIGHT}" rx="4""#);
        let paint = format!(r#"fill="{fill}" stroke="{stroke}" stroke-width="{thickness}""#);
        let _ = writeln!(self.layers[2], "<rect {place} {paint}><title>{}</title></rect>", escaped(tooltip));
    }

    pub fn line(&mut self, points: &[(f64, f64)], stroke: Stroke) {
        points.iter().for_each(|&(x, y)| self.cover(x, y));
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.0},{y:.0}")).collect();
        let dashes = if stroke.source == Source::Assumed { r#" stroke-dasharray="5 3""# } else { "" };
        let paint = format!(
            r#"stroke="{}" stroke-width="{}"{dashes}"#,
            stroke.colour(),
            if stroke.is_used { 2.5 } else { 1.3 }
        );
        let _ = writeln!(
            self.layers[usize::from(stroke.is_used)],
            r#"<polyline points="{}" {paint}/>"#,
            points.join(" ")
        );
    }

    /// Where a link joins a rail, as opposed to crossing it.
    pub fn joint(&mut self, x: f64, y: f64, stroke: Stroke) {
        let _ = writeln!(
            self.layers[2],
            r#"<circle cx="{x:.0}" cy="{y:.0}" r="3.5" fill="{}"/>"#,
            stroke.colour()
        );
    }

    pub fn finish(self) -> String {
        let (width, height) = ((self.right + MARGIN).ceil(), (self.bottom + MARGIN).ceil());
        let size = format!(r#"width="{width}" height="{height}""#);
        let head =
            format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {height}">"#);
        format!(
            "{head}\n<style>{STYLE}</style>\n<rect {size} fill=\"white\"/>\n{}</svg>\n",
            self.layers.concat()
        )
    }
}

fn escaped(text: &str) -> String {
    plain(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
