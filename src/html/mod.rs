//! Self-contained pages: no script, and nothing that is fetched. Every string that goes in stays text.

mod chart;
mod file;

use askama::Template;
pub(crate) use chart::{Chart, Series};
pub use file::PageFile;

/// Rows of text under a header, for a page or a terminal.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Table {
    /// The name of each column.
    pub header: Vec<String>,
    /// The rows, each with a cell for every column.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub(crate) fn new<Row: Into<Vec<String>>>(header: &[&str], rows: impl IntoIterator<Item = Row>) -> Self {
        let header = header.iter().map(|name| name.to_string()).collect();
        Self { header, rows: rows.into_iter().map(Into::into).collect() }
    }

    /// For each column, whether it holds only quantities, which are set to the right.
    pub fn numeric_columns(&self) -> Vec<bool> {
        let is_number = |cell: &str| cell.trim_end_matches(['%', 'x']).replace(',', "").parse::<f64>().is_ok();
        let is_numeric =
            |column| self.rows.iter().map(|row| &row[column]).all(|cell: &String| cell.is_empty() || is_number(cell));
        (0..self.header.len()).map(is_numeric).collect()
    }
}

/// The colour of a banner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tone {
    Good,
    Bad,
    Unsure,
}

/// A piece of a page.
pub(crate) enum Block {
    /// A headline and a sentence that stand out.
    Banner(Tone, String, String),
    /// Large numbers side by side, each with its caption.
    Figures(Vec<(String, String)>),
    Heading(String),
    Paragraph(String),
    Table(Table),
    /// Names and their values.
    Facts(Vec<(String, String)>),
    Chart(Chart),
    /// A command to copy.
    Code(String),
    List(Vec<String>),
    /// Texts side by side, or above each other on a narrow screen.
    Quotes(Vec<Quote>),
    /// The blocks from here to `EndFold` are hidden behind this summary, until it is clicked.
    Fold(String),
    EndFold,
}

/// A model's or a user's text.
pub(crate) struct Quote {
    caption: String,
    /// Its pieces, each with whether it is highlighted.
    pieces: Vec<(String, bool)>,
}

impl Quote {
    pub fn new(caption: impl Into<String>, pieces: impl IntoIterator<Item = (String, bool)>) -> Self {
        let mut pieces: Vec<_> = pieces.into_iter().filter(|(text, _)| !text.is_empty()).collect();
        pieces.dedup_by(|(next, is_marked), (text, was_marked)| {
            (is_marked == was_marked).then(|| *text += next).is_some()
        });
        Self { caption: caption.into(), pieces }
    }
}

impl Block {
    pub fn heading(text: impl Into<String>) -> Self {
        Self::Heading(text.into())
    }

    pub fn paragraph(text: impl Into<String>) -> Self {
        Self::Paragraph(text.into())
    }

    pub fn quote(caption: impl Into<String>, text: impl Into<String>) -> Self {
        Self::Quotes(vec![Quote::new(caption, [(text.into(), false)])])
    }

    pub fn folded(summary: impl Into<String>, blocks: impl IntoIterator<Item = Self>) -> Vec<Self> {
        [Self::Fold(summary.into())].into_iter().chain(blocks).chain([Self::EndFold]).collect()
    }
}

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    title: &'a str,
    blocks: &'a [Block],
}

/// The HTML of a whole page.
pub(crate) fn page(title: &str, blocks: &[Block]) -> String {
    Page { title, blocks }.render().expect("writing to a string can't fail")
}
