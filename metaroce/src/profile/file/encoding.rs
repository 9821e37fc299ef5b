//! Text from the bytes that editors and shells save.

use super::LoadError;

/// Decodes UTF-16 in either byte order, or else UTF-8 in which stray bytes count as Latin-1.
pub fn decode(bytes: &[u8]) -> Result<String, LoadError> {
    let text = match bytes {
        // Without a byte order mark, the zero half of the first character tells the order.
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(bytes, u16::from_be_bytes),
        _ => Some(utf8_or_latin1(bytes)),
    };
    text.filter(|text| !text.contains('\0'))
        .ok_or_else(|| LoadError::new("this is not text in UTF-8 or UTF-16; save it as UTF-8"))
}

/// Drops the byte order mark and ends every line with a line feed.
pub fn normalize(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else {
        return None;
    };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(Result::ok).collect()
}

/// What Windows calls ANSI agrees with Latin-1 on `µ`, the only character beyond ASCII that values
/// need.
fn utf8_or_latin1(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().iter().copied().map(char::from));
    }
    text
}
