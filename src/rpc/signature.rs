//! What `proto/` says of a method, as a type. A handler of other messages does not compile.

use std::marker::PhantomData;

/// `build.rs` writes one of these for each method that the agent serves.
pub struct Signature<Request, Reply> {
    pub path: &'static str,
    messages: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> Signature<Request, Reply> {
    pub const fn at(path: &'static str) -> Self {
        Signature {
            path,
            messages: PhantomData,
        }
    }
}

/// Marks the side of a call that is a stream.
pub struct StreamOf<Message>(PhantomData<Message>);
