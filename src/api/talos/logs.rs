//! `talosctl logs`, for etcd and for the agent.

use std::{fs::File, io, os::unix::fs::FileExt, path::PathBuf, time::Duration};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use prost::Message;
use tonic::Status;

use crate::{
    agent::Handle,
    api::Messages,
    disk::optional,
    rpc::proto::machine::{Data, LogsRequest},
};

const PIECE: usize = 32 << 10;
const POLL: Duration = Duration::from_millis(250);

pub fn read(handle: &Handle, request: LogsRequest) -> Result<Messages, Status> {
    let tail = usize::try_from(request.tail_lines).ok();
    let pieces = match request.id.as_str() {
        "etcd" => file(handle.paths.etcd_log(), tail, request.follow)
            .map_err(Status::from)
            .boxed(),
        "quorumd" | "ext-quorumd" => {
            let mut past = handle.log.items();
            let later = handle
                .log
                .after(past.last().map_or(0, |(last, _)| *last))
                .take(if request.follow { usize::MAX } else { 0 });
            let past = past.split_off(tail.map_or(0, |tail| past.len().saturating_sub(tail)));
            stream::iter(past)
                .chain(later)
                .map(|(_, line)| Ok(line.into_bytes()))
                .boxed()
        }
        _ => return Err(Status::not_found("this node has the logs etcd and quorumd")),
    };
    Ok(pieces
        .map_ok(|bytes| Data { bytes }.encode_to_vec().into())
        .boxed())
}

fn file(
    path: PathBuf,
    tail: Option<usize>,
    follows: bool,
) -> impl Stream<Item = io::Result<Vec<u8>>> {
    stream::try_unfold(
        (path, None),
        move |(path, mut offset): (PathBuf, Option<u64>)| async move {
            loop {
                if let Some(file) = optional(File::open(&path))? {
                    let size = file.metadata()?.len();
                    let start = match (offset, tail) {
                        (None, Some(lines)) => start_of_last(&file, size, lines)?,
                        // A file that has shrunk was rotated.
                        _ => offset.filter(|offset| *offset <= size).unwrap_or(0),
                    };
                    let mut piece = vec![0; PIECE];
                    let length = file.read_at(&mut piece, start)?;
                    piece.truncate(length);
                    offset = Some(start + length as u64);
                    if length > 0 {
                        return Ok(Some((piece, (path, offset))));
                    }
                }
                if !follows {
                    return Ok(None);
                }
                offset.get_or_insert(0);
                tokio::time::sleep(POLL).await;
            }
        },
    )
}

fn start_of_last(file: &File, size: u64, lines: usize) -> io::Result<u64> {
    // The first line break from the end closes the last line.
    let (mut end, mut breaks) = (size, 0);
    while end > 0 {
        let start = end.saturating_sub(PIECE as u64);
        let mut piece = vec![0; (end - start) as usize];
        file.read_exact_at(&mut piece, start)?;
        for (index, _) in piece
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, byte)| **byte == b'\n')
        {
            if breaks == lines {
                return Ok(start + index as u64 + 1);
            }
            breaks += 1;
        }
        end = start;
    }
    Ok(0)
}
