//! Turns the guest's bytes, and some numbers, into text that is safe to show.

use std::fmt::Write;

pub use hindsight_analysis::report::{code_and_signal, time};
use hindsight_analysis::{Vocabulary, WriterText};
use hindsight_kernel::{describe_syscall, signal_name};
use hindsight_timeline::Writer;
use hindsight_vmm::ExitStatus;

pub const VOCABULARY: Vocabulary = Vocabulary { writer: describe_writer, signal: signal_name };

/// One line with nothing in it that a terminal would act on.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    escape(bytes.as_ref(), &[])
}

/// In double quotes, as strace shows a string.
pub fn quoted(bytes: &[u8]) -> String {
    format!("\"{}\"", escape(bytes, &['"', '\\']))
}

/// One word that bash reads back as these bytes.
pub fn shell_word(bytes: &[u8]) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:=@_".contains(byte);
    let text = printable(bytes);
    if !bytes.is_empty() && bytes.iter().all(is_plain) {
        text
    } else if text.as_bytes() == bytes {
        format!("'{}'", text.replace('\'', r"'\''"))
    } else {
        format!("$'{}'", escape(bytes, &['\'', '\\']))
    }
}

/// The arguments of an exec, each of which ends with a NUL.
pub fn words(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == 0).map(|word| word.strip_suffix(&[0]).unwrap_or(word))
}

/// Completes "the program …".
pub fn ending(status: ExitStatus) -> String {
    match status {
        ExitStatus::Exited(code) => format!("exited with status {code}"),
        ExitStatus::Killed(signal) => format!("was killed by {}", signal_name(signal)),
    }
}

/// What wrote to memory, in the words of a report.
pub fn describe_writer(writer: Writer) -> WriterText {
    let (syscall, by) = match writer {
        Writer::Instruction => return WriterText::default(),
        Writer::Syscall(number) => {
            let name =
                describe_syscall(number).map_or(number.to_string(), |call| call.name.to_owned());
            (Some(name.clone()), format!("the system call {name}"))
        }
        Writer::Signal(signal) => (None, format!("the delivery of {}", signal_name(signal))),
        Writer::Outsider => (None, "a process outside the recording".to_owned()),
        Writer::Kernel => (None, "the kernel".to_owned()),
    };
    WriterText { syscall, by: Some(by) }
}

/// A size to three digits or so.
pub fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|&(shift, _)| bytes >> shift > 0) {
        Some((shift, unit)) => format!("{:.1} {unit}", bytes as f64 / (1u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}

fn escape(bytes: &[u8], special: &[char]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\n' | '\r' | '\t' => text.extend(character.escape_default()),
                _ if special.contains(&character) => text.extend(['\\', character]),
                _ if character.is_control() || rearranges_text(character) => {
                    push_hex(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
                }
                _ => text.push(character),
            }
        }
        push_hex(&mut text, chunk.invalid());
    }
    text
}

/// Unicode's line separators and changes of direction.
fn rearranges_text(character: char) -> bool {
    matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn push_hex(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        let _ = write!(text, "\\x{byte:02x}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_invalid_bytes_are_escaped() {
        assert_eq!(printable(b"a\x1b[2J\n\xff\xc2\x9b"), r"a\x1b[2J\n\xff\xc2\x9b");
        assert_eq!(printable("é \"\\\u{202e}"), r#"é "\\xe2\x80\xae"#);
        assert_eq!(quoted(b"\"\\\t"), r#""\"\\\t""#);
    }

    #[test]
    fn bash_reads_a_word_back() {
        for word in [&b"plain/1.c"[..], b"", b"a b", b"it's $x `y`", b"\\'\n\x1b1\xff", b"~"] {
            let script = format!("printf '%s.' {}", shell_word(word));
            let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, [word, b"."].concat(), "{script}");
        }
    }

    #[test]
    fn any_clock_has_a_time() {
        assert_eq!(time(1_500_000_000), "1970-01-01T00:00:01.500Z");
        assert_eq!(time(u64::MAX), "2554-07-21T23:34:33.709Z");
    }
}
