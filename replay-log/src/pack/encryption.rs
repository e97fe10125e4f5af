//! An encrypted pack is a pack in an age file, so `age --decrypt` opens it too.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;
use std::sync::OnceLock;

use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, EncryptError, Encryptor};
use age_core::format::{FileKey, Stanza};

use crate::error::{Damage, LogError};

pub type Recipient = Box<dyn age::Recipient>;
pub type Identity = Box<dyn age::Identity + Send + Sync>;

pub(super) const AGE_START: &[u8] = b"age-encryption.org/v1\n";
/// That of a stanza which comes first and holds no key. It tells a pack from other age files with no need to decrypt it.
const MARK: &str = "hindsight-pack";

static IDENTITIES: OnceLock<Vec<Identity>> = OnceLock::new();

/// Encrypted packs are opened with these from now on. Only the first call counts.
pub fn use_identities(identities: Vec<Identity>) {
    IDENTITIES.get_or_init(|| identities);
}

/// Whether a file that starts so is a pack that Hindsight has encrypted.
pub(super) fn is_marked(start: &[u8]) -> bool {
    start
        .strip_prefix(AGE_START)
        .is_some_and(|rest| rest.starts_with(format!("-> {MARK}\n").as_bytes()))
}

struct Marked<'a>(&'a dyn age::Recipient);

impl age::Recipient for Marked<'_> {
    fn wrap_file_key(&self, key: &FileKey) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        let (mut stanzas, labels) = self.0.wrap_file_key(key)?;
        stanzas.insert(0, Stanza { tag: MARK.to_owned(), args: Vec::new(), body: Vec::new() });
        Ok((stanzas, labels))
    }
}

pub(super) fn encrypt<W: Write>(
    out: W,
    first: &Recipient,
    others: &[Recipient],
) -> io::Result<StreamWriter<W>> {
    let first: &dyn age::Recipient = &Marked(&**first);
    let all = [first].into_iter().chain(others.iter().map(|it| &**it));
    Encryptor::with_recipients(all)
        .map_err(|error| io::Error::other(error.to_string()))?
        .wrap_output(out)
}

pub(super) fn decrypt(file: File, path: &Path) -> Result<impl Read + use<>, LogError> {
    let identities = IDENTITIES.get().filter(|it| !it.is_empty());
    let identities = identities.ok_or_else(|| LogError::Encrypted { path: path.into() })?;
    let decrypted = Decryptor::new_buffered(BufReader::new(file))
        .and_then(|it| it.decrypt(identities.iter().map(|it| &**it as &dyn age::Identity)));
    decrypted.map_err(|error| match error {
        DecryptError::NoMatchingKeys => LogError::WrongKey { path: path.into() },
        DecryptError::Io(cause) if cause.raw_os_error().is_some() => {
            LogError::io("read", path.into(), cause)
        }
        _ => LogError::DamagedPack {
            path: path.into(),
            offset: 0,
            part: "its start".into(),
            damage: Damage::Encryption,
        },
    })
}
