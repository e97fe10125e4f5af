//! What the source says of each assertion in a recording's files.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use hindsight_replay_log::{FILES, FileHash, Recording};
use hindsight_symbols::{SiteRecord, list_sites};
use hindsight_timeline::Timeline;
use hindsight_vmm::{Checks, Site};
use xxhash_rust::xxh3::xxh3_64;

use crate::report::{self, SiteKind};

/// One file's sites, by offset.
type Listing = Rc<BTreeMap<u64, report::Site>>;

pub struct Catalog {
    folder: PathBuf,
    checks: Option<&'static Checks>,
    files: RefCell<BTreeMap<FileHash, Listing>>,
}

impl Catalog {
    pub fn new(recording: &Recording, checks: Option<&'static Checks>) -> Self {
        Self { folder: recording.path().join(FILES), checks, files: RefCell::default() }
    }

    /// Makes the timeline number failures as a report does, with all copies of an assertion as one.
    pub(crate) fn lend_to(timeline: &mut Timeline) {
        let catalog = Self::new(timeline.recording(), None);
        timeline.name_sites(Box::new(move |site| catalog.site(site).id));
    }

    /// The sites in these files and those of `--check-at`, with no counts.
    pub fn all<'a>(&self, files: impl IntoIterator<Item = &'a FileHash>) -> Vec<report::Site> {
        let checks = (0..).zip(self.checks.iter().flat_map(|it| &it.checks));
        let mut sites: Vec<_> = checks.map(|(number, _)| self.site(Site::Check(number))).collect();
        files.into_iter().for_each(|&file| sites.extend(self.sites_in(file).values().cloned()));
        sites
    }

    fn sites_in(&self, hash: FileHash) -> Listing {
        let list = || {
            let records = list_sites(&self.folder.join(hash.to_string())).into_iter();
            Rc::new(records.map(|record| (record.offset, describe(record))).collect())
        };
        self.files.borrow_mut().entry(hash).or_insert_with(list).clone()
    }

    pub fn site(&self, site: Site) -> report::Site {
        match site {
            Site::File(hash, offset) => {
                let known = self.sites_in(hash).get(&offset).cloned();
                known.unwrap_or_else(|| bare(format!("{:.16}+{offset:#x}", hash.to_string())))
            }
            Site::Check(number) => {
                let check = self.checks.and_then(|it| it.checks.get(usize::from(number)));
                let expression = check.map(|check| check.text.clone());
                report::Site { expression, ..bare(format!("check-{}", u32::from(number) + 1)) }
            }
            Site::Address(address) => bare(address.to_string()),
        }
    }
}

fn bare(id: String) -> report::Site {
    let (file, line, expression, counts, held, ticks) = Default::default();
    report::Site { id, kind: SiteKind::Assertion, file, line, expression, counts, held, ticks }
}

fn describe(SiteRecord { kind, site, .. }: SiteRecord) -> report::Site {
    let hindsight_symbols::Site { file, line, expression } = site;
    let id = xxh3_64(format!("{kind}\0{file}\0{line}\0{expression}").as_bytes());
    let kind = match kind {
        1 => SiteKind::Log,
        2 => SiteKind::Sometimes,
        _ => SiteKind::Assertion,
    };
    let (file, line, expression) = (Some(file), Some(line), Some(expression));
    report::Site { kind, file, line, expression, ..bare(format!("{id:016x}")) }
}
