//! The report's two kinds of plot, as SVG: curves with their ranges, and a timeline.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use serde::Serialize;

use crate::statistics::Spread;

/// Okabe and Ito's colours, which readers with any colour vision can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
];
const INK: RGBColor = RGBColor(28, 35, 48);
const GRID: RGBColor = RGBColor(227, 230, 235);
const WIDTH: u32 = 600;

type Pixel = (i32, i32);
pub type Point = (f64, Spread);
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

#[derive(Serialize)]
pub struct Figure {
    pub name: String,
    pub svg: String,
    wide: bool,
}

#[derive(Default)]
pub struct Chart<'a> {
    pub name: &'a str,
    pub title: &'a str,
    pub x: &'a str,
    /// With these, `x` is an index among them, and ranges are drawn as bars instead of bands.
    pub categories: &'a [String],
    /// A series keeps the colour of its place here, even if an earlier one is empty.
    pub series: Vec<(String, Vec<Point>)>,
    pub from_zero: bool,
}

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

fn tick(value: &f64) -> String {
    match value.abs() {
        size if size >= 1e4 => format!("{}k", (value / 1e3) as f32),
        size if size < 1e-12 => "0".into(),
        size if size < 1e-4 => format!("{value:.1e}"),
        _ => (*value as f32).to_string(),
    }
}

fn figure(name: &str, title: &str, size: (u32, u32), draw: impl FnOnce(&Area) -> Result<()>) -> Result<Figure> {
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        area.fill(&WHITE)?;
        area.draw_text(title, &("sans-serif", 20, FontStyle::Bold).into_font().color(&INK), (10, 8))?;
        draw(&area)?;
        area.present()?;
    }
    Ok(Figure { name: name.into(), svg, wide: size.0 > WIDTH })
}

impl Chart<'_> {
    /// Nothing, if there is no point to draw.
    pub fn draw(&self) -> Result<Option<Figure>> {
        let points = || self.series.iter().flat_map(|(_, points)| points);
        let ys = points().flat_map(|(_, y)| [y.low, y.high]).chain(self.from_zero.then_some(0.0));
        let (Some(xs), Some(ys)) = (Spread::of(points().map(|(x, _)| *x)), Spread::of(ys)) else { return Ok(None) };
        let pad = if ys.high > ys.low { 0.06 * (ys.high - ys.low) } else { 0.5 };
        let y_range = if ys.low >= 0.0 { (ys.low - pad).max(0.0) } else { ys.low - pad }..ys.high + pad;
        let (count, categorical) = (self.categories.len(), !self.categories.is_empty());
        let x_range = if categorical { -0.4..count as f64 - 0.6 } else { 0.0..xs.high.max(1e-9) * 1.02 };

        let (legend, top) = self.legend();
        let draw = |area: &Area| {
            for &(index, (x, y)) in &legend {
                area.draw(&Rectangle::new([(x, y + 3), (x + 14, y + 8)], COLOURS[index % COLOURS.len()].filled()))?;
                area.draw_text(&self.series[index].0, &font(16), (x + 19, y))?;
            }
            let mut builder = ChartBuilder::on(area);
            builder.margin_top(top).margin_right(18).x_label_area_size(46).y_label_area_size(58);
            let mut chart = builder.build_cartesian_2d(x_range, y_range)?;
            let category =
                |x: &f64| self.categories.get(x.round() as usize).filter(|_| (x - x.round()).abs() < 1e-6).cloned();
            (chart.configure_mesh().disable_x_mesh().max_light_lines(0).bold_line_style(GRID).axis_style(INK.mix(0.4)))
                .set_all_tick_mark_size(0)
                .x_labels(if categorical { count + 1 } else { 7 })
                .y_labels(7)
                .x_label_formatter(&|x| if categorical { category(x).unwrap_or_default() } else { tick(x) })
                .y_label_formatter(&|y| format!("{}\u{a0}\u{a0}", tick(y)))
                .x_desc(self.x)
                .label_style(font(16))
                .set_tick_mark_size(LabelAreaPosition::Bottom, 4)
                .draw()?;
            for (index, (_, points)) in self.series.iter().enumerate() {
                let colour = COLOURS[index % COLOURS.len()];
                // Bars of different series stand side by side.
                let shift =
                    if categorical { 0.2 * ((index as f64 + 0.5) / self.series.len() as f64 - 0.5) } else { 0.0 };
                let along = |y: fn(&Spread) -> f64| points.iter().map(move |(x, spread)| (x + shift, y(spread)));
                if categorical {
                    let bars = along(|y| y.low).zip(along(|y| y.high));
                    chart.draw_series(
                        bars.map(|(low, high)| PathElement::new([low, high], colour.mix(0.7).stroke_width(2))),
                    )?;
                } else {
                    let outline: Vec<_> = along(|y| y.low).chain(along(|y| y.high).rev()).collect();
                    chart.draw_series([Polygon::new(outline, colour.mix(0.16))])?;
                }
                chart.draw_series(LineSeries::new(along(|y| y.mean), colour.stroke_width(2)))?;
                chart.draw_series(
                    along(|y| y.mean).filter(|_| points.len() <= 12).map(|at| Circle::new(at, 4, colour.filled())),
                )?;
            }
            Ok(())
        };
        figure(self.name, self.title, (WIDTH, 320 + top as u32), draw).map(Some)
    }

    /// Where each named series' entry goes, in rows under the title, and the height that title and rows take.
    fn legend(&self) -> (Vec<(usize, Pixel)>, i32) {
        let (mut entries, mut x, mut y) = (Vec::new(), 10, 36);
        for (index, (label, _)) in
            self.series.iter().enumerate().filter(|(_, (label, points))| !label.is_empty() && !points.is_empty())
        {
            let width = 36 + 7 * label.chars().count() as i32;
            if x > 10 && x + width > WIDTH as i32 {
                (x, y) = (10, y + 19);
            }
            entries.push((index, (x, y)));
            x += width;
        }
        (entries, y + 26)
    }
}

/// A row for each process, filled where it worked. Each row has its label, its colour's index, and its stretches.
pub fn timeline(title: &str, rows: &[(String, usize, Vec<[f64; 2]>)], [start, end]: [f64; 2]) -> Result<Figure> {
    figure("timeline", title, (2 * WIDTH, 96 + 30 * rows.len() as u32), |area| {
        let mut chart = (ChartBuilder::on(area).margin_top(40).margin_left(110).margin_right(24).x_label_area_size(50))
            .build_cartesian_2d(start..end, rows.len() as f64..0.0)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh()
            .axis_style(INK.mix(0.4))
            .x_label_formatter(&tick)
            .x_desc("seconds")
            .label_style(font(16))
            .draw()?;
        for (index, (label, colour, stretches)) in rows.iter().enumerate() {
            let (top, bottom) = (index as f64 + 0.12, index as f64 + 0.88);
            let bar =
                |[from, to]: [f64; 2], colour: RGBColor| Rectangle::new([(from, top), (to, bottom)], colour.filled());
            let worked = stretches.iter().map(|[from, to]| bar([from.max(start), to.min(end)], COLOURS[*colour]));
            chart.draw_series([bar([start, end], GRID)].into_iter().chain(worked))?;
            area.draw_text(label, &font(16), (10, chart.backend_coord(&(start, top)).1 + 5))?;
        }
        Ok(())
    })
}
