//! Reports for people: the tables and sentences that a terminal and a page share, and the pages.

mod audit;
mod common;
mod overview;
mod sweep;
