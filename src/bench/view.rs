//! A benchmark as a table and as a page.

use super::ceilings::IntegerCeilings;
use super::meter::{CublasRow, Row};
use super::report::Report;
use crate::html::{self, Block, Chart, Series, Table, Tone};

const HEADER: [&str; 11] =
    ["kernel", "shape", "batch", "µs", "spread", "rows/s", "GFLOP/s", "GB/s", "ceiling", "bits", "error"];
const CUBLAS_HEADER: [&str; 8] =
    ["shape", "batch", "µs", "cuBLAS µs", "speed", "most ULPs", "cuBLAS median ULPs", "cuBLAS most ULPs"];

impl Report {
    /// One line for each measurement.
    pub fn table(&self) -> Table {
        table(self.rows.iter())
    }

    /// A sentence and a table that set each matmul beside cuBLAS's, if that was timed.
    pub fn beside_cublas(&self) -> Option<(String, Table)> {
        let cells = |(row, cublas): (&Row, CublasRow)| {
            [
                row.shape.clone(),
                row.batch.to_string(),
                format!("{:.1}", row.seconds * 1e6),
                format!("{:.1}", cublas.seconds * 1e6),
                format!("{:.2}x", cublas.seconds / row.seconds),
                row.ulps.map_or(String::new(), |ulps| ulps.most.to_string()),
                cublas.ulps.median.to_string(),
                cublas.ulps.most.to_string(),
            ]
        };
        let sentence = format!(
            "Beside cuBLAS {}, on the same numbers. A speed above 1x means that samebits is faster. ULPs count the f32 \
             values between an output of the batch's last row and that output of the row alone.",
            self.cublas.as_ref()?
        );
        let pairs = self.rows.iter().filter_map(|row| Some((row, row.cublas?)));
        Some((sentence, Table::new(&CUBLAS_HEADER, pairs.map(cells))))
    }

    /// The machine and its ceilings, in one line.
    pub fn machine(&self) -> String {
        let Self { device, threads, numerics, ceilings, .. } = self;
        let (gflops, bytes) = (ceilings.gflops, ceilings.gbytes_per_s);
        let integers = self.integer_ceilings.map_or(String::new(), |IntegerCeilings { bits_8, bits_6, bits_4 }| {
            format!("; integer ceilings {bits_8:.0}, {bits_6:.0} and {bits_4:.0} GOP/s for weights of 8, 6 and 4 bits")
        });
        format!("{device}, {threads} threads, {numerics}; ceilings {gflops:.0} GFLOP/s and {bytes:.1} GB/s{integers}")
    }

    /// A self-contained page, with charts against batch size.
    pub fn html(&self) -> String {
        let (tone, headline) = match self.bits_held() {
            true => (Tone::Good, "The bits held at every batch size"),
            false => (Tone::Bad, "Batching changed the bits"),
        };
        let sentence =
            "In each measurement, the last row of the batch was also computed alone and compared bit for bit.";
        let facts = [("Model", &self.model[..]), ("Machine", &self.machine()), ("samebits", self.version)];
        let mut blocks = vec![
            Block::Banner(tone, headline.into(), sentence.into()),
            Block::Facts(facts.map(|(name, value)| (name.into(), value.into())).into()),
            Block::paragraph(
                "Times are medians, and the spread is the distance between their quartiles. The ceiling is the \
                 measured limit on arithmetic or on memory, whichever is nearer. The error is relative to the result \
                 in f64.",
            ),
        ];
        blocks.extend(self.above_ceiling().map(Block::paragraph));
        for rows in self.rows.chunk_by(|a, b| a.kernel == b.kernel) {
            blocks.push(Block::heading(rows[0].kernel));
            blocks.push(match rows[0].kernel {
                "prefill" | "decode" => chart(rows, "tokens a second", |row| row.tokens_per_s),
                "sampler" => chart(rows, "rows a second", |row| row.tokens_per_s),
                "matmul" | "attention-prefill" => chart(rows, "GFLOP/s", |row| row.gflops),
                _ => chart(rows, "GB/s", |row| row.gbytes_per_s),
            });
            blocks.push(Block::Table(table(rows.iter())));
            if let Some((sentence, table)) = self.beside_cublas().filter(|_| rows[0].cublas.is_some()) {
                blocks.extend([Block::heading("matmul beside cuBLAS"), Block::Paragraph(sentence)]);
                blocks.push(chart(rows, "speed over cuBLAS's", |row| of_cublas(row, |it| it.seconds) / row.seconds));
                blocks.extend(rows.chunk_by(|a, b| a.shape == b.shape).flat_map(charts_beside_cublas));
                blocks.push(Block::Table(table));
            }
        }
        html::page("samebits bench", &blocks)
    }
}

fn chart(rows: &[Row], unit: &str, value: impl Fn(&Row) -> f64) -> Block {
    let mut batches: Vec<usize> = rows.iter().map(|row| row.batch).collect();
    batches.sort_unstable();
    batches.dedup();
    let series = |rows: &[Row]| {
        let at = |batch: &usize| rows.iter().find(|row| row.batch == *batch).map_or(f64::NAN, &value);
        Series { name: format!("{} {}", rows[0].kernel, rows[0].shape), values: batches.iter().map(at).collect() }
    };
    Block::Chart(Chart::lines(
        ["batch size", unit],
        &batches,
        rows.chunk_by(|a, b| a.shape == b.shape).map(series).collect(),
    ))
}

fn of_cublas(row: &Row, value: impl Fn(CublasRow) -> f64) -> f64 {
    row.cublas.map_or(f64::NAN, value)
}

/// The times and the ULPs of one shape.
fn charts_beside_cublas(rows: &[Row]) -> [Block; 2] {
    let mut rows: Vec<&Row> = rows.iter().collect();
    rows.sort_by_key(|row| row.batch);
    let batches: Vec<usize> = rows.iter().map(|row| row.batch).collect();
    let series = |name: &str, value: fn(&Row) -> f64| Series {
        name: format!("{name}, {}", rows[0].shape),
        values: rows.iter().map(|row| value(row)).collect(),
    };
    let times = vec![
        series("samebits", |row| row.seconds * 1e6),
        series("cuBLAS", |row| of_cublas(row, |it| it.seconds * 1e6)),
    ];
    let ulps = vec![
        series("samebits, most", |row| row.ulps.map_or(f64::NAN, |ulps| ulps.most.into())),
        series("cuBLAS, most", |row| of_cublas(row, |it| it.ulps.most.into())),
        series("cuBLAS, median", |row| of_cublas(row, |it| it.ulps.median.into())),
    ];
    [("µs", times), ("ULPs from the row alone", ulps)]
        .map(|(unit, series)| Block::Chart(Chart::lines(["batch size", unit], &batches, series).in_decades()))
}

fn table<'a>(rows: impl Iterator<Item = &'a Row>) -> Table {
    let cells = |row: &Row| {
        [
            row.kernel.into(),
            row.shape.clone(),
            row.batch.to_string(),
            format!("{:.1}", row.seconds * 1e6),
            format!("{:.0}%", row.spread * 100.0),
            format!("{:.0}", row.tokens_per_s),
            if row.gflops > 0.0 { format!("{:.1}", row.gflops) } else { String::new() },
            format!("{:.1}", row.gbytes_per_s),
            format!("{:.0}%", row.share_of_ceiling * 100.0),
            if row.bits_held { "held" } else { "CHANGED" }.into(),
            row.error_against_f64.map_or(String::new(), |error| format!("{error:.1e}")),
        ]
    };
    Table::new(&HEADER, rows.map(cells))
}
