//! The gRPC API, on the local socket and on TCP port 50000: quorumd's own services, and a part of Talos's.

mod access;
mod forward;
mod listen;
mod own;
mod router;
mod talos;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
pub use listen::serve;
use prost::Message;
use tonic::Status;

/// What any method answers with. On the wire, a unary reply is a stream of one message.
type Messages = BoxStream<'static, Result<Bytes, Status>>;

fn single(message: impl Message) -> Messages {
    futures_util::stream::iter([Ok(message.encode_to_vec().into())]).boxed()
}

fn decode<T: Message + Default>(bytes: Bytes) -> Result<T, Status> {
    T::decode(bytes).map_err(|error| Status::invalid_argument(error.to_string()))
}

fn stopping() -> Status {
    Status::unavailable("the agent is stopping")
}
