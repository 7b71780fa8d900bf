//! Charts as inline SVG.

use std::error::Error;

use plotters::prelude::*;

/// Colours that stay apart for colour-blind readers (Okabe and Ito's).
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
];
const SIZE: (u32, u32) = (860, 280);
/// The x axis is in whole units, this many to a category or to a doubling.
const STRIDE: i32 = 120;
const MOST_TICKS: usize = 24;

/// One value for each x of a chart. A value that isn't finite is left out.
pub(crate) struct Series {
    pub name: String,
    pub values: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Marks {
    Lines,
    Grouped,
    Stacked,
}

/// A chart whose y axis starts at 0.
pub(crate) struct Chart {
    marks: Marks,
    in_decades: bool,
    /// Where each value of a series lies.
    xs: Vec<i32>,
    ticks: Vec<(i32, String)>,
    axes: [String; 2],
    series: Vec<Series>,
}

impl Chart {
    /// Lines over `xs`, which are at least 1, on a logarithmic axis. `axes` names x and y.
    pub fn lines(axes: [&str; 2], xs: &[usize], series: Vec<Series>) -> Self {
        let place = |x: usize| ((x as f64).log10() / std::f64::consts::LOG10_2 * f64::from(STRIDE)).round() as i32;
        let ends = xs.iter().min().zip(xs.iter().max());
        let doublings = ends.into_iter().flat_map(|(low, &high)| low.ilog2()..=high.next_power_of_two().ilog2());
        let ticks = doublings.map(|power| (place(1 << power), (1usize << power).to_string())).collect();
        let xs = xs.iter().map(|&x| place(x)).collect();
        Self { marks: Marks::Lines, in_decades: false, xs, ticks, axes: axes.map(Into::into), series }
    }

    /// Gives the y axis equal steps for 0, 1, 10, 100 and so on.
    pub fn in_decades(self) -> Self {
        Self { in_decades: true, ..self }
    }

    /// A bar for each series in each category, side by side.
    pub fn bars(axes: [&str; 2], categories: Vec<String>, series: Vec<Series>) -> Self {
        let xs: Vec<i32> = (0..categories.len() as i32).map(|index| index * STRIDE).collect();
        let ticks = xs.iter().copied().zip(categories).step_by(xs.len().div_ceil(MOST_TICKS).max(1)).collect();
        Self { marks: Marks::Grouped, in_decades: false, xs, ticks, axes: axes.map(Into::into), series }
    }

    /// A bar for each category, with its counts on top of each other.
    pub fn stacked(axes: [&str; 2], categories: Vec<String>, series: Vec<Series>) -> Self {
        Self { marks: Marks::Stacked, ..Self::bars(axes, categories, series) }
    }

    /// The name and CSS colour of each series.
    pub(super) fn legend(&self) -> impl Iterator<Item = (&str, String)> {
        let css = |RGBColor(red, green, blue): &RGBColor| format!("#{red:02x}{green:02x}{blue:02x}");
        self.series.iter().map(|series| series.name.as_str()).zip(COLOURS.iter().cycle().map(css))
    }

    /// The SVG element. plotters escapes the text in it.
    pub(super) fn svg(&self) -> String {
        let mut svg = String::new();
        self.draw(SVGBackend::with_string(&mut svg, SIZE)).expect("drawing to a string can't fail");
        svg
    }

    /// For each series, the x, bottom and top of each of its marks.
    fn points(&self) -> Vec<Vec<(i32, f64, f64)>> {
        let mut floors = vec![0.0; self.xs.len()];
        let mut place = |series: &Series| {
            let finite = self.xs.iter().zip(&series.values).zip(&mut floors).filter(|((_, y), _)| y.is_finite());
            let point = |((&x, &y), floor): ((&i32, &f64), &mut f64)| match self.marks {
                Marks::Stacked => (x, std::mem::replace(floor, *floor + y), *floor),
                _ if self.in_decades && y > 1.0 => (x, 0.0, 1.0 + y.log10()),
                _ => (x, 0.0, y),
            };
            finite.map(point).collect()
        };
        self.series.iter().map(&mut place).collect()
    }

    fn draw(&self, backend: SVGBackend) -> Result<(), Box<dyn Error>> {
        let points = self.points();
        let top = points.iter().flatten().map(|&(_, _, y)| y).filter(|&y| y > 0.0).reduce(f64::max).unwrap_or(1.0);
        let y_labels = match self.marks {
            _ if self.in_decades => top.ceil() as usize + 1,
            // Stacks are counts, whose labels must be whole.
            Marks::Stacked => (top as usize + 1).min(6),
            _ => 6,
        };
        let top = if self.in_decades { top.ceil() } else { top };
        let ticks: Vec<i32> = self.ticks.iter().map(|&(x, _)| x).collect();
        let (left, right) = (ticks.first().unwrap_or(&0), ticks.iter().chain(&self.xs).max().unwrap_or(&0));
        let x_axis = (left - STRIDE / 2..right + STRIDE / 2).with_key_points(ticks.clone());

        let area = backend.into_drawing_area();
        let mut builder = ChartBuilder::on(&area);
        builder.margin(8).x_label_area_size(48).y_label_area_size(68);
        let mut chart = builder.build_cartesian_2d(x_axis, 0.0..top * 1.04)?;
        let name = |x: &i32| self.ticks.iter().find(|tick| tick.0 == *x).map_or(String::new(), |tick| tick.1.clone());
        let mut mesh = chart.configure_mesh();
        mesh.disable_x_mesh().max_light_lines(0).bold_line_style(BLACK.mix(0.1)).axis_style(BLACK.mix(0.4));
        mesh.x_desc(&self.axes[0]).x_label_formatter(&name).label_style(("sans-serif", 16));
        let value = |&y: &f64| match self.in_decades && y > 1.0 {
            true => 10u64.saturating_pow(y.round() as u32 - 1).to_string(),
            false => (y as f32).to_string(),
        };
        mesh.y_desc(&self.axes[1]).y_labels(y_labels).y_label_formatter(&value).draw()?;

        let abreast = if self.marks == Marks::Grouped { points.len().max(1) as i32 } else { 1 };
        let width = STRIDE * 4 / 5 / abreast;
        for ((index, points), colour) in (0..).zip(points).zip(COLOURS.iter().cycle()) {
            if self.marks == Marks::Lines {
                chart.draw_series(LineSeries::new(points.iter().map(|&(x, _, y)| (x, y)), colour.stroke_width(2)))?;
                chart.draw_series(points.iter().map(|&(x, _, y)| Circle::new((x, y), 3, colour.filled())))?;
            } else {
                let offset = index % abreast * width - abreast * width / 2;
                let bar =
                    |(x, low, high)| Rectangle::new([(x + offset, high), (x + offset + width, low)], colour.filled());
                chart.draw_series(points.into_iter().filter(|&(_, low, high)| high > low).map(bar))?;
            }
        }
        Ok(area.present()?)
    }
}
