//! The `.dwo` files that a program's DWARF names, or the `.dwp` file that has them all.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gimli::{Dwarf, Reader};

use crate::identity::Identity;
use crate::module::Bytes;
use crate::{Search, SourceFile};

/// Each has the path under which gdb looks for it below a directory of debug files. `owner` is the program's path.
pub(crate) fn list(dwarf: &Dwarf<Bytes>, owner: &[u8], search: &Search) -> Vec<SourceFile> {
    let (mut paths, mut headers) = (BTreeSet::new(), dwarf.units());
    while let Ok(Some(header)) = headers.next() {
        paths.extend(dwarf.unit(header).ok().and_then(|unit| {
            let text = |bytes: &Bytes| Some(bytes.to_string_lossy().ok()?.into_owned());
            let name = text(&dwarf.attr_string(&unit, unit.dwo_name().ok()??).ok()?)?;
            let home = unit.comp_dir.as_ref().and_then(text).unwrap_or_default();
            Some((Path::new(&home).join(&name).into_os_string().into_string().ok()?, name))
        }));
    }
    // The recording chooses the path, so only a file of the right kind is taken.
    let locate = |compiled: String, usual: String| {
        let brought =
            search.directories.iter().map(|root| root.join(compiled.trim_start_matches('/')));
        let mut candidates = brought.chain([PathBuf::from(usual)]);
        let found = candidates.find(|path| Identity::read(path).is_some_and(|it| it.is_split));
        SourceFile { compiled, found }
    };
    let owner = String::from_utf8_lossy(owner);
    let package = locate(
        format!("{}.dwp", owner.rsplit('/').next().unwrap_or_default()),
        format!("{owner}.dwp"),
    );
    if package.found.is_some() && !paths.is_empty() {
        return vec![package];
    }
    // gdb looks for the name alone. One that cannot serve for that keeps its directory.
    let mut names = BTreeSet::new();
    let files = paths.into_iter().map(|(path, name): (String, String)| {
        let is_usable = !name.starts_with("../") && names.insert(name.clone());
        locate(if is_usable { name } else { path.clone() }, search.source_map.apply(&path))
    });
    files.collect()
}
