//! Draws ratios to the faster peer as an SVG bar chart.

const ROW: usize = 28;
const LABELS: f64 = 400.0;
const BARS: f64 = 400.0;

pub fn draw(bars: &[(String, f64)], machine: &str) -> String {
    let scale = BARS / bars.iter().map(|(_, ratio)| *ratio).fold(1.0, f64::max);
    let bottom = 44 + ROW * bars.len();
    let parity_x = LABELS + scale;
    let title =
        format!("Speed as a multiple of the faster peer's: {machine}").replace('&', "&amp;").replace('<', "&lt;");
    let mut lines = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 870 {}" font-family="sans-serif" font-size="14">"#,
            bottom + ROW
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        format!(r#"<text x="16" y="26" font-weight="bold">{title}</text>"#),
    ];
    for (index, (label, ratio)) in bars.iter().enumerate() {
        let top = 44 + ROW * index;
        let width = ratio * scale;
        lines.push(format!(r#"<text x="{}" y="{}" text-anchor="end">{label}</text>"#, LABELS - 10.0, top + 15));
        lines.push(format!(r#"<rect x="{LABELS}" y="{top}" width="{width:.0}" height="20" fill="steelblue"/>"#));
        lines.push(format!(r#"<text x="{:.0}" y="{}">{ratio:.2}×</text>"#, LABELS + width + 8.0, top + 15));
    }
    lines.push(format!(r#"<path d="M{parity_x:.0} 38V{bottom}" stroke="black" stroke-dasharray="4"/>"#));
    lines.push(format!(r#"<text x="{parity_x:.0}" y="{}" text-anchor="middle">the faster peer</text>"#, bottom + 16));
    lines.join("\n") + "\n</svg>\n"
}
