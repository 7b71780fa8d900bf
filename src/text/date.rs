//! The fixed day behind a template's `strftime_now`.

use crate::{Error, Result};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const WEEKDAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// Midnight of one day.
#[derive(Clone, Copy)]
pub(super) struct Date {
    year: usize,
    month: usize,
    day: usize,
}

impl Date {
    pub fn parse(text: &str) -> Result<Self> {
        let parts: Option<Vec<usize>> = text.split('-').map(|part| part.parse().ok()).collect();
        match parts.as_deref() {
            Some(&[year @ 1..=9999, month @ 1..=12, day]) if (1..=days_in(year, month)).contains(&day) => {
                Ok(Self { year, month, day })
            }
            _ => Err(Error::Parameter { name: "date", problem: format!("must be a day as YYYY-MM-DD, not {text:?}") }),
        }
    }

    /// As `strftime` in the C locale; `None` if the format has a code that isn't supported.
    pub fn format(self, format: &str) -> Option<String> {
        let Self { year, month, day } = self;
        let earlier_years = (year - 1) * 365 + (year - 1) / 4 - (year - 1) / 100 + (year - 1) / 400;
        let earlier_months: usize = (1..month).map(|month| days_in(year, month)).sum();
        let weekday = WEEKDAYS[(earlier_years + earlier_months + day - 1) % 7];
        let (mut text, mut rest) = (String::new(), format.chars());
        while let Some(c) = rest.next() {
            if c != '%' {
                text.push(c);
                continue;
            }
            text += &match rest.next()? {
                'Y' => year.to_string(),
                'y' => format!("{:02}", year % 100),
                'm' => format!("{month:02}"),
                'd' => format!("{day:02}"),
                '-' if rest.next()? == 'd' => day.to_string(),
                'B' => MONTHS[month - 1].into(),
                'b' => MONTHS[month - 1][..3].into(),
                'A' => weekday.into(),
                'a' => weekday[..3].into(),
                'H' | 'M' | 'S' => "00".into(),
                '%' => "%".into(),
                _ => return None,
            };
        }
        Some(text)
    }
}

fn days_in(year: usize, month: usize) -> usize {
    match month {
        2 => 28 + usize::from(year.is_multiple_of(if year.is_multiple_of(100) { 400 } else { 4 })),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}
