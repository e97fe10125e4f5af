//! What in a recording looks secret, going by names and by the shapes of values. It is a guess, and misses some.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;
use std::time::Instant;

use regex_lite::Regex;
use serde::{Deserialize, Serialize};

use crate::{Cause, Effect, Event, Pid, PieceKind, Recording, Register, ThreadId};

const MOST_SECRETS: usize = 256;
/// How much is looked at of each file, and of all.
const MOST_OF_FILE: usize = 64 << 10;
const MOST_OF_ALL: usize = 16 << 20;

/// It never holds the secret itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Secret {
    /// One of the environment, by its name.
    Variable(String),
    /// One that was read, by the path that the program gave.
    File(String),
    /// The command line of the program at this path.
    Arguments(String),
}

macro_rules! patterns {
    ($($(#[$doc:meta])* $name:ident = $pattern:expr;)*) => {$(
        $(#[$doc])*
        static $name: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("it is valid"));
    )*};
}

patterns! {
    VARIABLE = r"(?i)PASS(WORD|WD|PHRASE)|SECRET|APIKEY|_PWD$|(^|_)(PASS|TOKEN|CREDENTIALS?|KEY|AUTH|DSN|COOKIE)$";
    /// One that only says where a secret is, or whether there is one.
    HARMLESS_VARIABLE = r"(?i)^\w*(_FILE|_PATH|_DIR|PUBLIC_KEY)=|^\w*=(|[01]|true|false|yes|no|on|off)$";
    /// A URL with a password, a private key, and the tokens of AWS, GitHub, GitLab and Slack.
    VALUE = concat!(
        r"://[^\s/:@]*:[^\s/@$%{]+@|PRIVATE KEY-----\s+[A-Za-z0-9+/]{16}|AGE-SECRET-KEY-1|\bA[KS]IA[A-Z0-9]{16}\b",
        r"|\bgh[pousr]_[A-Za-z0-9]{30}|\bgithub_pat_\w{30}|\bglpat-[\w-]{20}|\bxox[abpr]-\d"
    );
    SETTING = r#"(?im)^[^#;\n]*(pass(word|wd|phrase)|secret|token|api_?key|access_?key)["']?[ \t]*[=:][ \t]*["']?[^\s"'$<{\[]{4}|^\s*requirepass\s+\S"#;
    ARGUMENT = r"(?i)(^|\x00)--?[\w-]*(pass(word|wd|phrase)?|secret|token|api-?key)[=\x00][^\x00-]";
    FILE = concat!(
        r"(?i)(^|/)(\.env(\.\w+)?|\.netrc|\.pgpass|\.my\.cnf|\.pypirc|\.git-credentials|\.?htpasswd|g?shadow|id_(rsa|dsa|ecdsa|ed25519))$",
        r"|(^|[/._-])(secrets?|credentials?|passwords?|token)(\.(txt|json|ya?ml|toml|ini|conf|env))?$",
        r"|\.(key|p12|pfx|jks|keytab)$|/run/(secrets|credentials)/|\.kube/config$|\.docker/config\.json$"
    );
    /// Such a file is full of the words, and seldom of secrets.
    CODE = concat!(
        r"\.(py[ci]?|rb|p[lm]|[cm]?[jt]sx?|php|lua|c|cc|cpp|h|hpp|rs|go|java|class|jar|so[.\d]*|[ao]|rlib|mo|md|rst|html)$",
        r"|^/(usr/(lib|share|include)|lib|proc|sys|dev)/|^/etc/(passwd|nsswitch\.conf|pam\.d/|ssl/openssl\.cnf|login\.defs)"
    );
}

struct OpenFile {
    path: String,
    seen: usize,
}

#[derive(Default)]
struct Finder {
    found: BTreeSet<Secret>,
    /// The process of each thread, and its last call with the path that it has named.
    threads: BTreeMap<ThreadId, (Pid, u64, [u64; 6], Option<String>)>,
    files: BTreeMap<(Pid, u64), OpenFile>,
    seen: usize,
}

impl Recording {
    /// In order of kind and name. It reads as much of the log as is intact.
    pub fn secrets(&self) -> Vec<Secret> {
        self.secrets_until(None)
    }

    pub(crate) fn secrets_until(&self, deadline: Option<Instant>) -> Vec<Secret> {
        let mut count = 0_u64;
        let mut has_time = || {
            count += 1;
            count < 1024 || deadline.is_none_or(|it| Instant::now() < it)
        };
        let mut finder =
            Finder { found: self.earlier_secrets().iter().cloned().collect(), ..Finder::default() };
        let Ok(mut events) = self.events() else { return Vec::new() };
        loop {
            while has_time()
                && events.next_call(|call, pieces| {
                    let of =
                        |kind| pieces.iter().filter(move |it| it.kind == kind).map(|it| it.bytes);
                    finder.enter(call.thread, call.number, call.args, of(PieceKind::Text).next());
                    finder.leave(call.thread, Some(call.result), of(PieceKind::Write).next());
                    true
                })
            {}
            let Some(Ok(event)) = events.next().filter(|_| has_time()) else {
                return finder.found.into_iter().collect();
            };
            finder.see(&event);
        }
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

impl Finder {
    fn add(&mut self, secret: Secret) {
        self.found.extend((self.found.len() < MOST_SECRETS).then_some(secret));
    }

    fn see(&mut self, event: &Event) {
        let written = || {
            event.effects.iter().filter_map(|it| {
                if let Effect::Write { bytes, .. } = it { Some(&bytes[..]) } else { None }
            })
        };
        if let Cause::Syscall { number, args } = event.cause {
            self.enter(event.thread, number, args, event.text());
        }
        if matches!(event.cause, Cause::Syscall { .. } | Cause::SyscallEnd) {
            self.leave(event.thread, event.new_value(Register::Rax), written().next());
        }
        for effect in &event.effects {
            match effect {
                &Effect::CreateThread { thread, pid, .. } => {
                    drop(self.threads.insert(thread, (pid, u64::MAX, [0; 6], None)))
                }
                Effect::EndThread { thread } => drop(self.threads.remove(thread)),
                &Effect::EndProcess { pid, .. } => {
                    self.files.extract_if((pid, 0)..(pid, u64::MAX), |_, _| true).for_each(drop)
                }
                Effect::Exec { path, arguments, .. } => {
                    let words = text(arguments);
                    if VALUE.is_match(&words) || ARGUMENT.is_match(&words) {
                        self.add(Secret::Arguments(text(path)));
                    }
                    // The new stack has the environment.
                    let strings = written().flat_map(|bytes| bytes.split(|&byte| byte == 0));
                    strings
                        .filter(|it| it.contains(&b'='))
                        .for_each(|it| self.see_variable(&text(it)));
                }
                _ => {}
            }
        }
    }

    fn see_variable(&mut self, whole: &str) {
        let is_name = |name: &str| {
            !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_')
        };
        let Some((name, value)) = whole.split_once('=').filter(|it| is_name(it.0)) else { return };
        if self.seen < MOST_OF_ALL && !self.found.contains(&Secret::Variable(name.to_owned())) {
            self.seen += whole.len();
            if VALUE.is_match(value)
                || VARIABLE.is_match(name) && !HARMLESS_VARIABLE.is_match(whole)
            {
                self.add(Secret::Variable(name.to_owned()));
            }
        }
    }

    fn enter(&mut self, thread: ThreadId, number: u64, args: [u64; 6], path: Option<&[u8]>) {
        let flags = match number.cast_signed() {
            libc::SYS_open => Some(args[1]),
            libc::SYS_openat => Some(args[2]),
            _ => None,
        };
        let unread = (libc::O_WRONLY | libc::O_DIRECTORY | libc::O_PATH).cast_unsigned();
        let path =
            path.filter(|_| flags.is_some_and(|flags| flags & u64::from(unread) == 0)).map(text);
        self.threads.entry(thread).and_modify(|it| *it = (it.0, number, args, path));
    }

    fn leave(&mut self, thread: ThreadId, result: Option<u64>, read: Option<&[u8]>) {
        let Some(&mut (pid, number, [descriptor, ..], ref mut path)) =
            self.threads.get_mut(&thread)
        else {
            return;
        };
        if let Some(opened) = result.filter(|it| it.cast_signed() >= 0)
            && let Some(path) = path.take().filter(|path| !CODE.is_match(path))
        {
            match FILE.is_match(&path) {
                true => self.add(Secret::File(path)),
                false => drop(self.files.insert((pid, opened), OpenFile { path, seen: 0 })),
            }
            return;
        }
        match (number.cast_signed(), read) {
            (libc::SYS_close, _) => drop(self.files.remove(&(pid, descriptor))),
            (libc::SYS_read | libc::SYS_pread64 | libc::SYS_readv, Some(bytes))
                if self.seen < MOST_OF_ALL =>
            {
                let Some(file) = self.files.get_mut(&(pid, descriptor)) else { return };
                let bytes = &bytes[..bytes.len().min(MOST_OF_FILE - file.seen)];
                file.seen += bytes.len();
                if !bytes.contains(&0) {
                    let (content, path) = (text(bytes), file.path.clone());
                    self.seen += bytes.len();
                    if VALUE.is_match(&content) || SETTING.is_match(&content) {
                        self.add(Secret::File(path));
                    }
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_told_by_name_or_by_value() {
        let mut finder = Finder::default();
        let secret = [
            "PGPASSWORD=a",
            "MYSQL_PWD=b",
            "GH_TOKEN=c",
            "AWS_SECRET_ACCESS_KEY=d",
            "DB=postgres://u:p@h/d",
        ];
        let harmless = [
            "PWD=/a",
            "SSH_AUTH_SOCK=/s",
            "PASSWORD_FILE=/f",
            "TOKEN=",
            "KEYMAP=us",
            "URL=http://h:80/a@b",
            "USE_AUTH=1",
        ];
        secret.iter().chain(&harmless).for_each(|it| finder.see_variable(it));
        let names = secret.map(|it| Secret::Variable(it.split('=').next().unwrap().to_owned()));
        assert_eq!(finder.found, names.into());
    }

    #[test]
    fn files_are_told_by_name_or_by_content() {
        let is_secret = |path: &str| FILE.is_match(path) && !CODE.is_match(path);
        assert!(
            [
                ".env",
                "/h/.pgpass",
                "tls/a.key",
                "/run/secrets/db",
                "db_password.txt",
                "/h/.aws/credentials"
            ]
            .into_iter()
            .all(is_secret)
        );
        assert!(
            !["/etc/passwd", "lib/secrets.py", "tokenizer.json", "/h/.ssh/id_rsa.pub", "ca.pem"]
                .into_iter()
                .any(is_secret)
        );
        assert!(
            ["a=1\ndb_password = hunter2", "{\"token\": \"abcd\"}", "requirepass x"]
                .iter()
                .all(|it| SETTING.is_match(it))
        );
        assert!(
            !["# password = hunter2", "password = ${PASSWORD}", "password:\n  - file"]
                .iter()
                .any(|it| SETTING.is_match(it))
        );
    }
}
