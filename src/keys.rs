//! The age and SSH keys of `--encrypt-to` and `--identity`.
//!
//! No message shows what a file of keys holds, since that may be a private key.

use std::path::{Path, PathBuf};

use age::ssh::{self, ParseRecipientKeyError};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use hindsight_replay_log::{Identity, Recipient, use_identities};

use crate::text::shell_word;

#[derive(Args)]
pub struct Identities {
    /// Open an encrypted pack with the age or SSH private key in this file (repeatable)
    #[arg(long = "identity", value_name = "FILE")]
    files: Vec<PathBuf>,
}

impl Identities {
    /// Call once, before a pack is opened.
    pub fn load(&self) -> Result<()> {
        let read = |path: &PathBuf| {
            identities_in(path).with_context(|| format!("--identity {}", path.display()))
        };
        let all: Vec<_> = self.files.iter().map(read).collect::<Result<_>>()?;
        use_identities(all.into_iter().flatten().collect());
        Ok(())
    }

    /// The same options again, each after a space, for a command that the user can paste.
    pub fn words(&self) -> String {
        self.files
            .iter()
            .map(|path| format!(" --identity {}", shell_word(path.as_os_str().as_encoded_bytes())))
            .collect()
    }
}

/// Its lines, without what an editor or a paste may have added around them.
fn lines_of(path: &Path) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(path)?;
    Ok(text.trim_start_matches('\u{feff}').lines().map(|line| line.trim().to_owned()).collect())
}

fn is_private(line: &str) -> bool {
    line.contains("PRIVATE KEY-----") || line.starts_with("AGE-SECRET-KEY-")
}

fn identities_in(path: &Path) -> Result<Vec<Identity>> {
    let mut lines = lines_of(path)?;
    ensure!(lines.iter().any(|line| is_private(line)), "it has no age or SSH private key");
    if !lines.iter().any(|line| line.starts_with("-----BEGIN")) {
        return Ok(age::IdentityFile::from_buffer(lines.join("\n").as_bytes())?.into_identities()?);
    }
    lines.retain(|line| !line.is_empty());
    let key = match ssh::Identity::from_buffer((lines.join("\n") + "\n").as_bytes(), None)? {
        ssh::Identity::Encrypted(key) => {
            let passphrase =
                rpassword::prompt_password(format!("Passphrase for {}: ", path.display()));
            let passphrase =
                passphrase.context("it has a passphrase, and there is no terminal to ask on")?;
            key.decrypt(passphrase.into()).map_err(|_| anyhow!("the passphrase is wrong"))?.into()
        }
        key => key,
    };
    ensure!(
        !matches!(key, ssh::Identity::Unsupported(_)),
        "only Ed25519 and RSA keys in OpenSSH's format can decrypt"
    );
    Ok(vec![Box::new(key)])
}

/// Each is a public key, or the path of a file that has one on each line.
pub fn recipients(given: &[String]) -> Result<Vec<Recipient>> {
    let mut all = Vec::new();
    for text in given.iter().map(|text| text.trim()) {
        let is_key = is_private(text)
            || ["age1", "ssh-", "ecdsa-", "sk-"].iter().any(|it| text.starts_with(it));
        ensure!(!text.is_empty(), "--encrypt-to is empty");
        let is_file = !is_key || Path::new(text).is_file();
        let source =
            if is_file { format!("--encrypt-to {text}") } else { "--encrypt-to".to_owned() };
        let lines = if is_file {
            lines_of(text.as_ref())
        } else {
            Ok(text.lines().map(|it| it.trim().to_owned()).collect())
        };
        let (lines, before) = (lines.context(source.clone())?, all.len());
        for (number, line) in
            (1..).zip(&lines).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        {
            let place = || {
                if lines.len() > 1 { format!("{source}, line {number}") } else { source.clone() }
            };
            all.push(recipient(line).with_context(place)?);
        }
        ensure!(all.len() > before, "{source}: it has no public key");
    }
    Ok(all)
}

#[allow(deprecated)] // the crate would have only keys that resist quantum computers, which few users have
fn recipient(line: &str) -> Result<Recipient> {
    ensure!(!is_private(line), "that is a private key; give its public key");
    if line.starts_with("age1") {
        let classic = line.parse::<age::x25519::Recipient>().map(|it| Box::new(it) as Recipient);
        let hybrid = |_| line.parse::<age::pq::Recipient>().map(|it| Box::new(it) as Recipient);
        return classic
            .or_else(hybrid)
            .map_err(|_| anyhow!("the age key is mistyped, or needs a plugin"));
    }
    match Vec::from_iter(line.split_whitespace()).join(" ").parse::<ssh::Recipient>() {
        Ok(key) => Ok(Box::new(key)),
        Err(ParseRecipientKeyError::Invalid(_)) => bail!("it is no age or SSH public key"),
        Err(_) => {
            bail!("only Ed25519 keys and RSA keys of 2,048 to 4,096 bits can be encrypted to")
        }
    }
}
