//! The public keys to which snapshots are encrypted, as `age-keygen` prints them.

#![expect(deprecated, reason = "X25519 is the kind that every age reads")]

use age::{EncryptError, Encryptor, pq, x25519};
use aws_lc_rs::agreement::{PrivateKey, UnparsedPublicKey, X25519, agree};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Recipient {
    Classic(x25519::Recipient),
    PostQuantum(Box<pq::Recipient>),
}

impl Recipient {
    pub fn parse(text: &str) -> Option<Recipient> {
        let text = text.trim();
        if let Ok(key) = text.parse() {
            return Some(Recipient::PostQuantum(Box::new(key)));
        }
        let key = text.parse().ok()?;
        check_order(text)?;
        Some(Recipient::Classic(key))
    }

    pub fn is_post_quantum(&self) -> bool {
        matches!(self, Recipient::PostQuantum(_))
    }

    pub fn encryptor(recipients: &[Recipient]) -> Result<Encryptor, EncryptError> {
        Encryptor::with_recipients(recipients.iter().map(|recipient| match recipient {
            Recipient::Classic(key) => key as &dyn age::Recipient,
            Recipient::PostQuantum(key) => &**key,
        }))
    }
}

/// A point of low order gives everyone the same secret, and the age crate panics on one.
fn check_order(text: &str) -> Option<()> {
    let (_, point) = bech32::decode(text).ok()?;
    let own = PrivateKey::generate(&X25519).ok()?;
    agree(&own, UnparsedPublicKey::new(&X25519, point), (), |_| Ok(())).ok()
}

#[cfg(test)]
mod tests {
    use bech32::{Bech32, Hrp};

    use super::*;

    #[test]
    fn a_point_of_low_order_is_no_recipient() {
        let parses = |first: u8| {
            let mut point = [0; 32];
            point[0] = first;
            let text = bech32::encode::<Bech32>(Hrp::parse_unchecked("age"), &point).unwrap();
            Recipient::parse(&text).is_some()
        };
        assert_eq!([0, 1, 9].map(parses), [false, false, true]);
    }
}
