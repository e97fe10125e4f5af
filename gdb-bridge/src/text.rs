//! The guest's bytes as harmless text, and the protocol's spelling of bytes and threads.

use std::fmt::Write;

use hindsight_vmm::Pid;

/// `bytes` with control characters and invalid UTF-8 escaped.
pub(crate) fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let moves_text = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            let is_not_xml = matches!(character, '\u{fffe}' | '\u{ffff}');
            if character.is_control() || moves_text || is_not_xml {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// The value of an XML attribute.
pub(crate) fn xml(bytes: &[u8]) -> String {
    printable(bytes).replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;")
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

pub(crate) fn unhex(digits: &str) -> Option<Vec<u8>> {
    let (pairs, []) = digits.as_bytes().as_chunks::<2>() else { return None };
    pairs.iter().map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect()
}

/// The thread in `pPID.TID` or `TID`, unless that stands for any or for all.
pub(crate) fn thread_id(text: &str) -> Option<Pid> {
    i32::from_str_radix(text.rsplit('.').next()?, 16).ok().filter(|&tid| tid > 0).map(Pid)
}

/// The process in `pPID.TID`, unless that stands for any or for all.
pub(crate) fn process_id(text: &str) -> Option<Pid> {
    thread_id(text.strip_prefix('p')?.split('.').next()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_and_terminal_controls_are_escaped() {
        assert_eq!(printable(b"caf\xc3\xa9\n\x1b[2J\xff"), "café\\n\\u{1b}[2J\\xff");
        assert_eq!(printable("a\u{202e}b".as_bytes()), "a\\u{202e}b");
        assert_eq!(xml(b"<a b=\"&\"\0"), "&lt;a b=&quot;&amp;&quot;\\u{0}");
    }
}
