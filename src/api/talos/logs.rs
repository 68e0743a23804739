//! `talosctl logs`, for etcd, Kubernetes's programs and the agent.

use std::{fs::File, io, os::unix::fs::FileExt, path::PathBuf, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;
use tonic::Status;

use crate::{
    api::{limits, messages::Messages, method::Call},
    disk::optional,
    model::{kubernetes::Program, listed},
    ring::Ring,
    rpc::proto::machine::{Data, LogsRequest},
};

const PIECE: usize = 32 << 10;
const POLL: Duration = Duration::from_millis(250);

/// Which part of a log is asked for.
#[derive(Clone, Copy)]
struct Extent {
    /// Only so many of the lines that are there already.
    last_lines: Option<usize>,
    /// Later lines too, without end.
    follows: bool,
}

pub async fn read(call: Call, request: LogsRequest) -> Result<Messages<Data>, Status> {
    let extent = Extent {
        last_lines: usize::try_from(request.tail_lines).ok(),
        follows: request.follow,
    };
    let pieces = match request.id.as_str() {
        "etcd" => from_file(call.node.machine.paths.etcd_log(), extent),
        "quorumd" | "ext-quorumd" => from_memory(&call.node.view.log, extent),
        name => {
            let program = Program::named(name).ok_or_else(|| no_such_log(&call))?;
            from_file(call.node.machine.paths.kubernetes_log(program), extent)
        }
    };
    Ok(pieces.map_ok(|bytes| Data { bytes }).boxed())
}

fn no_such_log(call: &Call) -> Status {
    let mut names = "etcd".to_owned();
    if call.node.view.status().kubernetes.is_some() {
        names = format!("{names}, {}", listed(Program::ALL));
    }
    Status::not_found(format!("this node has the logs {names} and quorumd"))
}

fn from_memory(log: &Ring<String>, extent: Extent) -> Messages<Vec<u8>> {
    let mut past = log.items();
    let newest = past.last().map_or(0, |(number, _)| *number);
    if let Some(lines) = extent.last_lines {
        past.drain(..past.len().saturating_sub(lines));
    }

    let mut lines = stream::iter(past).boxed();
    if extent.follows {
        lines = lines.chain(log.after(newest)).boxed();
    }
    lines.map(|(_, line)| Ok(line.into_bytes())).boxed()
}

fn from_file(path: PathBuf, extent: Extent) -> Messages<Vec<u8>> {
    let reader = Reader {
        path,
        extent,
        offset: None,
    };
    stream::try_unfold(reader, Reader::next_piece).boxed()
}

/// Opens the file anew for each piece, so that it follows a rotation.
struct Reader {
    path: PathBuf,
    extent: Extent,
    /// `None` until the first look at the file.
    offset: Option<u64>,
}

impl Reader {
    async fn next_piece(mut self) -> Result<Option<(Vec<u8>, Reader)>, Status> {
        loop {
            let read = async move { Ok((self.read_available()?, self)) };
            let (piece, reader) = limits::on_disk(read).await?;
            if !piece.is_empty() {
                return Ok(Some((piece, reader)));
            }
            if !reader.extent.follows {
                return Ok(None);
            }
            self = reader;
            sleep(POLL).await;
        }
    }

    fn read_available(&mut self) -> io::Result<Vec<u8>> {
        let Some(file) = optional(File::open(&self.path))? else {
            // All of a file that appears later is new.
            self.offset.get_or_insert(0);
            return Ok(Vec::new());
        };
        let size = file.metadata()?.len();
        let start = match (self.offset, self.extent.last_lines) {
            (None, Some(lines)) => start_of_last(&file, size, lines)?,
            (Some(offset), _) if offset <= size => offset,
            // The whole file is wanted, or it has shrunk because it was rotated.
            _ => 0,
        };

        let mut piece = vec![0; PIECE];
        let length = file.read_at(&mut piece, start)?;
        piece.truncate(length);
        self.offset = Some(start + length as u64);
        Ok(piece)
    }
}

/// The offset at which the last `lines` lines of the file begin.
fn start_of_last(file: &File, size: u64, lines: usize) -> io::Result<u64> {
    // The first line break from the end closes the last line.
    let mut breaks = 0;
    let mut end = size;
    while end > 0 {
        let start = end.saturating_sub(PIECE as u64);
        let mut piece = vec![0; (end - start) as usize];
        file.read_exact_at(&mut piece, start)?;

        for (index, byte) in piece.iter().enumerate().rev() {
            if *byte != b'\n' {
                continue;
            }
            if breaks == lines {
                return Ok(start + index as u64 + 1);
            }
            breaks += 1;
        }
        end = start;
    }
    Ok(0)
}
