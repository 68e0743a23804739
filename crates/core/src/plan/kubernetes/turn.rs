//! What this node writes on the board: its turn, and the marks that it makes or lifts.

use std::time::Duration;

use super::context::Context;
use crate::model::{Revision, kubernetes::Board};

/// After this long with no write, the holder is taken to be gone.
const STALE: Duration = Duration::from_secs(45);
/// Older marks are forgotten, which keeps the key small.
const MAX_MARKS: usize = 8;

/// Whether the node has a trial or a restart that needs the turn.
pub fn has_business(context: &Context) -> bool {
    context.trial().is_some()
        || context.is_trial_due()
        || context
            .programs()
            .any(|program| context.is_restart_due(program))
}

pub fn needs_board(context: &Context) -> bool {
    let may_hold_turn = context.memory.board.turn == Some(context.seen.node);
    let has_reason = has_business(context)
        || may_hold_turn
        || context.outdated_setup().is_some()
        || context.stored.failed.is_some();
    context.seen.etcd_serves && has_reason
}

/// The board as it should be, and the revision that it replaces, if it is to be written.
pub fn post(context: &Context) -> Option<(Board, Revision)> {
    let read = context.seen.read.as_ref()?;
    let age = context.memory.revision.age(context.seen.now);
    let mut board = read.board.clone();
    update_marks(context, &mut board);

    let is_free = board.turn.is_none() || age >= STALE;
    if context.is_named_on_board() {
        if !has_business(context) && !context.is_coming_back() {
            board.turn = None;
        }
    } else if is_free && has_business(context) {
        board.turn = Some(context.seen.node);
    }
    let is_refresh_due = context.is_named_on_board() && !context.has_turn();
    (board != read.board || is_refresh_due).then_some((board, read.revision))
}

fn update_marks(context: &Context, board: &mut Board) {
    if let Some(failed) = &context.stored.failed {
        board.marks.retain(|mark| mark.setup != failed.setup);
        board.marks.push(failed.clone());
        board
            .marks
            .drain(..board.marks.len().saturating_sub(MAX_MARKS));
    } else if context.memory.asks_again {
        let wanted = context.memory.wanted.value;
        board.marks.retain(|mark| mark.setup != wanted);
    }
}
