//! Draws each rate as its share of the machine's limit, in SVG.

use crate::Outcome;

const WIDTH: usize = 760;
/// Where the bars start, and how long one that reached the limit would be.
const LEFT: f64 = 250.0;
const FULL: f64 = 450.0;
const TOP: usize = 56;
const BAR: usize = 17;
const ROW: usize = 2 * BAR + 16;
const SERVERS: [(&str, &str); 2] = [("Plimsoll", "#0b6bcb"), ("The faster peer", "#9aa4af")];

pub fn draw(outcomes: &[Outcome]) -> String {
    let (height, limit) = (TOP + ROW * outcomes.len(), LEFT + FULL);
    let mut parts = vec![
        format!(r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">"##),
        format!(r#"<rect width="{WIDTH}" height="{height}" fill="white"/>"#),
        r#"<text x="12" y="22" font-weight="bold">Tokens a second, each drawn as its share of what the cores could do</text>"#.into(),
        format!(r##"<path d="M{limit} {}V{}" stroke="#1f2328" stroke-dasharray="4"/>"##, TOP - 6, height - 10),
        format!(r#"<text x="{limit}" y="{}" text-anchor="middle">the limit</text>"#, TOP - 12),
    ];
    for (index, (name, colour)) in SERVERS.into_iter().enumerate() {
        let x = LEFT + 90.0 * index as f64;
        parts.push(format!(r#"<rect x="{x}" y="{}" width="11" height="11" fill="{colour}"/>"#, TOP - 22));
        parts.push(format!(r#"<text x="{}" y="{}">{name}</text>"#, x + 16.0, TOP - 12));
    }
    for (outcome, top) in outcomes.iter().zip((TOP..).step_by(ROW)) {
        parts.push(format!(
            r#"<text x="{}" y="{}" text-anchor="end">{}</text>"#,
            LEFT - 10.0,
            top + BAR + 4,
            outcome.work
        ));
        parts.push(format!(r#"<text x="{}" y="{}">{:.0}</text>"#, limit + 8.0, top + BAR + 4, outcome.limit));
        for ((rate, (_, colour)), y) in [&outcome.entrants[0], outcome.fastest_peer()]
            .map(|it| it.rate.median)
            .into_iter()
            .zip(SERVERS)
            .zip([top, top + BAR])
        {
            let length = (FULL * rate / outcome.limit).round();
            parts.push(format!(r#"<rect x="{LEFT}" y="{y}" width="{length}" height="{}" fill="{colour}"/>"#, BAR - 1));
            parts.push(format!(r#"<text x="{}" y="{}">{rate:.0}</text>"#, LEFT + length + 5.0, y + BAR - 4));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
