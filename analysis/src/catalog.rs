//! What the source says of each assertion in a recording's files.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hindsight_replay_log::{FILES, FileHash, PAGE_SIZE, Recording};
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
    pages: OnceCell<BTreeMap<(u64, u64), report::Site>>,
}

impl Catalog {
    pub fn new(recording: &Recording, checks: Option<&'static Checks>) -> Self {
        let (files, pages) = Default::default();
        Self { folder: recording.path().join(FILES), checks, files, pages }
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
            Site::Page(hash, offset) => {
                let known = self.pages.get_or_init(|| sites_by_page(&self.folder));
                let known = known.get(&(hash, offset)).cloned();
                known.unwrap_or_else(|| bare(format!("{hash:016x}+{offset:#x}")))
            }
        }
    }
}

/// The sites of all the stored files, as [`Site::Page`] names them.
fn sites_by_page(folder: &Path) -> BTreeMap<(u64, u64), report::Site> {
    let mut sites = BTreeMap::new();
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    for path in BTreeSet::from_iter(paths) {
        for record in list_sites(&path) {
            let (offset, mut page) = (record.offset % PAGE_SIZE, [0; 4096]);
            if File::open(&path)
                .and_then(|it| it.read_at(&mut page, record.offset - offset))
                .is_ok()
            {
                sites.insert((xxh3_64(&page), offset), describe(record));
            }
        }
    }
    sites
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
