//! How an error is serialised: by name in JSON, and as numbered fields between processes.
//!
//! A reader skips the numbers that it does not know, and a field that is absent keeps its default.
//! So new evidence, or a new cause, needs no new wire version.

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Cause, Diagnosis, Error};

/// The cause's code, the summary, and the other fields with their numbers.
type Encoded = (i32, String, Vec<(u8, Vec<u8>)>);

/// Numbers the fields. A number is never used again.
macro_rules! fields {
    ($($number:literal => $($field:ident).+,)+) => {
        fn encode_fields(error: &Diagnosis) -> Vec<(u8, Vec<u8>)> {
            let fields = [$(encode_field(&error.$($field).+).map(|bytes| ($number, bytes))),+];
            fields.into_iter().flatten().collect()
        }

        fn decode_field(error: &mut Diagnosis, number: u8, bytes: &[u8]) {
            match number {
                $($number => decode_into(&mut error.$($field).+, bytes),)+
                _ => {}
            }
        }
    };
}

fields! {
    1 => phase,
    2 => ranks,
    3 => local,
    4 => peer,
    5 => likely,
    6 => advice,
    7 => evidence.errno,
    8 => evidence.poll_events,
    9 => evidence.icmp,
    10 => evidence.attempts,
    11 => evidence.elapsed,
    12 => evidence.length,
    13 => evidence.settings,
    14 => evidence.notes,
}

fn encode_field<T: Serialize + Default + PartialEq>(value: &T) -> Option<Vec<u8>> {
    if *value == T::default() { None } else { postcard::to_stdvec(value).ok() }
}

/// A value that this release cannot read, such as a new phase, is left out.
fn decode_into<T: DeserializeOwned>(field: &mut T, bytes: &[u8]) {
    if let Ok(value) = postcard::from_bytes(bytes) {
        *field = value;
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return self.0.serialize(serializer);
        }
        (self.cause.code(), &self.summary, encode_fields(self)).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Box::deserialize(deserializer).map(Self);
        }
        let (code, summary, fields) = Encoded::deserialize(deserializer)?;
        if code <= 0 {
            return Err(D::Error::custom("a cause has a positive code"));
        }
        let mut error = Error::new(Cause::from_code(code).unwrap_or(Cause::System), summary);
        for (number, bytes) in fields {
            decode_field(&mut error, number, &bytes);
        }
        Ok(error)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::error::{Evidence, Icmp, Party, Phase};

    #[test]
    fn every_field_comes_through() {
        let party = |rank| Party { rank: Some(rank), ..Party::default() };
        // No `..`, so that a new field fails to compile until it is tested.
        let error = Error(Box::new(Diagnosis {
            cause: Cause::Refused,
            summary: "s".into(),
            phase: Some(Phase::Dial),
            ranks: [2].into_iter().collect(),
            local: party(1),
            peer: party(2),
            evidence: Evidence {
                errno: Some(1),
                poll_events: Some(2),
                icmp: Some(Icmp { kind: 3, code: 4, sender: None }),
                attempts: Some(5),
                elapsed: Some(Duration::from_secs(6)),
                length: Some(7),
                settings: vec!["A".into()],
                notes: vec!["n".into()],
            },
            likely: Some("l".into()),
            advice: Some("a".into()),
        }));
        assert_eq!(postcard::from_bytes(&postcard::to_stdvec(&error).unwrap()), Ok(error));
    }

    #[test]
    fn what_a_later_release_adds_is_skipped() {
        let later: Encoded =
            (999, "s".into(), vec![(200, vec![1, 2]), (7, vec![1, 2]), (1, vec![1, 99])]);
        let error: Error = postcard::from_bytes(&postcard::to_stdvec(&later).unwrap()).unwrap();
        assert_eq!(
            (error.cause, error.evidence.errno, error.phase),
            (Cause::System, Some(1), None)
        );
    }
}
