//! How much anonymous memory a helper holds, as `/proc/PID/smaps` tells it.

use std::fs::File;
use std::io::{self, Read};

use rangemap::RangeSet;

use super::Helper;

/// Bytes, in memory or in swap.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub whole: u64,
    /// With shared pages divided among their sharers.
    pub proportional: u64,
    /// What its end would free at least.
    pub exclusive: u64,
}

impl std::iter::Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            whole: sum.whole + one.whole,
            proportional: sum.proportional + one.proportional,
            exclusive: sum.exclusive + one.exclusive,
        })
    }
}

/// The size on a line such as `Swap: 4 kB`.
fn field(line: &str, name: &str) -> Option<u64> {
    let kibibytes: u64 = line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}

impl Helper {
    pub fn usage(&self) -> Usage {
        let path = format!("/proc/{}/smaps_rollup", self.pid.as_raw_nonzero());
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let size = |name| text.lines().find_map(|line| field(line, name)).unwrap_or(0);
        Usage {
            whole: size("Anonymous:") + size("Swap:"),
            proportional: size("Pss_Anon:") + size("SwapPss:"),
            exclusive: size("Private_Dirty:").saturating_sub(size("Pss_Shmem:")),
        }
    }
}

/// The addresses of the mappings that hold any.
pub(super) fn occupied_mappings(mut smaps: File) -> io::Result<RangeSet<u64>> {
    let mut text = Vec::new();
    smaps.read_to_end(&mut text)?;
    let (mut occupied, mut mapping) = (RangeSet::new(), None);
    for line in String::from_utf8_lossy(&text).lines() {
        let address = |digits| u64::from_str_radix(digits, 16).ok();
        let ends = line.split(' ').next().and_then(|first| first.split_once('-'));
        mapping = ends.and_then(|(start, end)| Some(address(start)?..address(end)?)).or(mapping);
        if field(line, "Anonymous:").or(field(line, "Swap:")).is_some_and(|size| size != 0) {
            occupied.extend(mapping.clone());
        }
    }
    Ok(occupied)
}
