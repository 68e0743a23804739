//! A call's messages, as the router and the forwarder see them: still encoded.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use prost::Message;
use tonic::Status;

/// One side of a streaming call.
pub type Messages<T> = BoxStream<'static, Result<T, Status>>;

/// What any method answers with. On the wire, a unary reply is a stream of one message.
pub type Encoded = Messages<Bytes>;

/// What a caller sent. A stream can be read only once, so it can go to only one node.
#[derive(Clone)]
pub enum Input {
    One(Bytes),
    Stream(Arc<Mutex<Option<Encoded>>>),
}

impl Input {
    pub fn stream(messages: Encoded) -> Input {
        Input::Stream(Arc::new(Mutex::new(Some(messages))))
    }

    pub fn decode<T: Message + Default>(self) -> Result<T, Status> {
        match self {
            Input::One(message) => decode(message),
            Input::Stream(_) => Err(Status::internal("this method takes one request")),
        }
    }

    pub fn into_messages(self) -> Result<Encoded, Status> {
        match self {
            Input::One(message) => Ok(only(message)),
            Input::Stream(shared) => {
                let taken = shared.lock().ok().and_then(|mut messages| messages.take());
                taken.ok_or_else(|| Status::invalid_argument("an upload goes to one node"))
            }
        }
    }
}

/// A stream of one message.
pub fn only<T: Send + 'static>(message: T) -> Messages<T> {
    stream::iter([Ok(message)]).boxed()
}

/// Keeps `guard` alive for as long as the stream.
pub fn holding(messages: Encoded, guard: impl Send + 'static) -> Encoded {
    messages.inspect(move |_| _ = &guard).boxed()
}

pub fn encode(message: impl Message) -> Bytes {
    message.encode_to_vec().into()
}

pub fn decode<T: Message + Default>(bytes: Bytes) -> Result<T, Status> {
    T::decode(bytes).map_err(|error| Status::invalid_argument(error.to_string()))
}
