//! Why a request to a cloud failed, in words that are safe to show.

use std::time::Duration;

use reqwest::StatusCode;

use crate::config::MAX_BYTES;

/// Never holds a token, a URL's path or anything from an error page but its code.
///
/// It has no `source`, since the S3 client's errors are shown by their innermost cause, which must
/// still name the place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {kind}")]
pub struct CloudError {
    /// A service's name, or the origin of its URL.
    pub place: String,
    pub kind: CloudErrorKind,
    /// The service asks for a pause, of at least this long.
    pub throttled: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CloudErrorKind {
    // No request was sent.
    #[error("it is not a valid http:// or https:// one")]
    NotHttp,
    #[error("its URL is not valid")]
    InvalidApiUrl,
    #[error("it has no address")]
    NoAddress,
    #[error("the request cannot be made")]
    InvalidRequest,

    // No whole answer came.
    #[error("it did not answer in time")]
    TimedOut,
    /// Holds the HTTP client's error only as text, cut off before any URL.
    #[error("{0}")]
    Transport(String),

    // The answer cannot be used.
    #[error("it answered {status}{}", in_parentheses(.code.as_deref()))]
    Status {
        status: StatusCode,
        code: Option<String>,
    },
    #[error("its answer is over {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("its answer to {action} cannot be read")]
    UnreadableAnswer { action: String },
    #[error("its list of {items} cannot be read")]
    UnreadableList { items: String },
    #[error("its list of {items} does not end")]
    EndlessList { items: &'static str },
    #[error("the role's credentials cannot be read")]
    UnreadableCredentials,

    // The answer lacks what was asked for.
    #[error("it gave no usable token")]
    NoToken,
    #[error("it names no region")]
    NoRegion,
    #[error("it names no instance")]
    NoInstance,
    #[error("the instance has no IAM role")]
    NoRole,
    #[error("this instance is in no group")]
    NoGroup,
    #[error("the project has no network named {name}")]
    NoNetwork { name: String },
}

impl CloudError {
    pub(super) fn new(place: &str, kind: CloudErrorKind) -> CloudError {
        CloudError {
            place: place.to_owned(),
            kind,
            throttled: None,
        }
    }
}

fn in_parentheses(code: Option<&str>) -> String {
    code.map(|code| format!(" ({code})")).unwrap_or_default()
}
