//! Values that ranks leave for each other in a store, where there can be no handshake.
//!
//! A note is `MRKXnote`, the number of keys, and a copy under each: a random nonce, the contents
//! under AES-256-GCM, and the tag. With no key agreement, it has no forward secrecy.

use ring::aead::{Aad, NONCE_LEN, Nonce};

use super::{Keys, Mismatch};

const MAGIC: [u8; 8] = *b"MRKXnote";

/// `contents`, sealed so that they open only under this `name`. `None` if the system has no random
/// numbers.
pub fn seal(keys: &Keys, name: &str, contents: &[u8]) -> Option<Vec<u8>> {
    let mut note = [&MAGIC[..], &[keys.count() as u8]].concat();
    for secret in keys.secrets() {
        let (mut random, mut copy) = ([0; NONCE_LEN], contents.to_vec());
        getrandom::fill(&mut random).ok()?;
        let nonce = Nonce::assume_unique_for_key(random);
        secret.notes.seal_in_place_append_tag(nonce, Aad::from(name), &mut copy).ok()?;
        note.extend(random.into_iter().chain(copy));
    }
    Some(note)
}

/// The contents of what is stored under `name`. Without `keys`, that must not be a sealed note.
pub fn open(keys: Option<&Keys>, name: &str, stored: &[u8]) -> Result<Vec<u8>, Mismatch> {
    match (keys, stored.strip_prefix(&MAGIC)) {
        (None, None) => Ok(stored.to_vec()),
        (None, Some(_)) => Err(Mismatch::WeHaveNone),
        (Some(_), None) => Err(Mismatch::TheyHaveNone),
        (Some(keys), Some(note)) => open_any(keys, name, note).ok_or(Mismatch::OtherKey),
    }
}

fn open_any(keys: &Keys, name: &str, note: &[u8]) -> Option<Vec<u8>> {
    let (&count, copies) = note.split_first()?;
    copies.chunks(copies.len().checked_div(count.into())?.max(1)).find_map(|copy| {
        let (random, sealed) = copy.split_first_chunk()?;
        keys.secrets().iter().find_map(|secret| {
            let (nonce, mut bytes) = (Nonce::assume_unique_for_key(*random), sealed.to_vec());
            Some(secret.notes.open_in_place(nonce, Aad::from(name), &mut bytes).ok()?.to_vec())
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::psp::tests::keys;

    #[test]
    fn a_note_opens_under_its_name_with_any_key_in_common() {
        let note = seal(&keys("ab"), "rank 1", b"a card").unwrap();
        let read = |digits, name| open(Some(&keys(digits)), name, &note);
        assert_eq!([read("a", "rank 1"), read("cb", "rank 1")].map(Result::unwrap), [b"a card"; 2]);
        assert_eq!(read("a", "rank 2"), Err(Mismatch::OtherKey));
        assert_eq!(read("c", "rank 1"), Err(Mismatch::OtherKey));
        assert_eq!(open(None, "rank 1", &note), Err(Mismatch::WeHaveNone));
        assert_eq!(open(Some(&keys("a")), "rank 1", b"a card"), Err(Mismatch::TheyHaveNone));
    }
}
