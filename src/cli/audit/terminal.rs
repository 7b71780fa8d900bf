//! Tables and notices on a terminal.

use comfy_table::{CellAlignment, LineStyle, TableStyle};
use samebits::audit::{DEFAULT_TOKENS, Remote, Table};

use crate::cli::output;

/// A table as lines of aligned columns.
pub fn table(table: &Table) -> String {
    let mut text = comfy_table::Table::new();
    text.load_style(TableStyle::new().header_separator(LineStyle::none().fill('-')));
    text.set_header(&table.header).add_rows(&table.rows);
    for (column, is_numeric) in text.column_iter_mut().zip(table.numeric_columns()) {
        column.set_padding((0, 2)).set_cell_alignment(if is_numeric {
            CellAlignment::Right
        } else {
            CellAlignment::Left
        });
    }
    text.trim_fmt()
}

/// Says what is about to be sent to a server, which may charge for it.
pub fn announce(remote: &Remote, requests: usize) {
    let (url, tokens) = (remote.client.url(), remote.settings.max_tokens.unwrap_or(DEFAULT_TOKENS));
    output::note(format_args!(
        "sending {requests} requests of up to {tokens} output tokens to {url}, at most {} at a time",
        remote.max_in_flight
    ));
}
