//! Latency by percentile, with both axes logarithmic so that the tail has room.

use std::io;

use plotters::prelude::*;

use super::Distribution;

/// Okabe and Ito's colours, which most people can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const FONT: &str = "sans-serif";
const POINTS: u32 = 240;
/// Where the median lies, on an axis that reads "one call in this many is slower".
const MEDIAN: f64 = 2.0;

/// An SVG picture, with a line for each named distribution.
pub fn plot(title: &str, lines: &[(&str, &Distribution)]) -> io::Result<String> {
    let mut svg = String::new();
    draw(&mut svg, title, lines).map_err(io::Error::other)?;
    Ok(svg)
}

fn draw(
    svg: &mut String,
    title: &str,
    lines: &[(&str, &Distribution)],
) -> Result<(), DrawingAreaErrorKind<io::Error>> {
    let curves = Vec::from_iter(lines.iter().map(|(_, times)| curve(times)));
    let points = || curves.iter().flatten();
    let rarest = points().map(|point| point.0).fold(10.0, f64::max);
    let fastest = points().map(|point| point.1).fold(f64::MAX, f64::min) / 1.5;
    let slowest = points().map(|point| point.1).fold(1.0, f64::max) * 1.5;
    let decades = || (0..10).map(|power| 10_f64.powi(power));
    let shares = [MEDIAN].into_iter().chain(decades().skip(1)).filter(|&it| it <= rarest);
    let times = decades().flat_map(|decade| [decade, 2.0 * decade, 5.0 * decade]);
    let times = times.filter(|time| (fastest..slowest).contains(time));

    let picture = SVGBackend::with_string(svg, (800, 450)).into_drawing_area();
    picture.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&picture)
        .caption(title, (FONT, 20))
        .margin(16)
        .margin_right(32)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(
            (MEDIAN..rarest).log_scale().with_key_points(shares.collect()),
            (fastest..slowest).log_scale().with_key_points(times.collect()),
        )?;
    chart
        .configure_mesh()
        .label_style((FONT, 16))
        .bold_line_style(BLACK.mix(0.12))
        .x_desc("percentile")
        .x_label_formatter(&|&one_in| percentile(one_in))
        .y_label_formatter(&|&micros| time(micros))
        .draw()?;
    for ((curve, (name, _)), colour) in curves.into_iter().zip(lines).zip(COLOURS.iter().cycle()) {
        let style = colour.stroke_width(2);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
        chart.draw_series(LineSeries::new(curve, style))?.label(*name).legend(key);
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 16))
        .draw()?;
    picture.present()
}

/// Microseconds, from the median to the slowest call.
fn curve(times: &Distribution) -> Vec<(f64, f64)> {
    let rarest = (times.count() as f64).max(MEDIAN);
    let point = |step| {
        let one_in = MEDIAN * (rarest / MEDIAN).powf(f64::from(step) / f64::from(POINTS));
        let share = if step == POINTS { 1.0 } else { 1.0 - one_in.recip() };
        (one_in, (times.quantile(share).as_secs_f64() * 1e6).max(1.0))
    };
    (0..=POINTS).map(point).collect()
}

fn percentile(one_in: f64) -> String {
    let percent = format!("{:.6}", 100.0 - 100.0 / one_in);
    format!("p{}", percent.trim_end_matches('0').trim_end_matches('.'))
}

fn time(micros: f64) -> String {
    match micros {
        ..1e3 => format!("{micros} µs"),
        1e3..1e6 => format!("{} ms", micros / 1e3),
        _ => format!("{} s", micros / 1e6),
    }
}
