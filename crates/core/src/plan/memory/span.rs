//! A run of like events.

use std::time::Duration;

use crate::model::Moment;

/// The first and the last moment of an unbroken run of like events.
#[derive(Clone, Copy, Debug)]
pub(in crate::plan) struct Span {
    pub first: Moment,
    pub last: Moment,
}

impl Span {
    pub fn extended(span: Option<Span>, last: Moment) -> Span {
        Span {
            first: span.map_or(last, |span| span.first),
            last,
        }
    }

    pub fn length(span: Option<Span>) -> Duration {
        span.map_or(Duration::ZERO, |span| span.last.since(span.first))
    }
}
