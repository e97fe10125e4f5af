//! Joining the reports of shards.

use super::Report;

pub struct Merged {
    /// What one replay of the whole would have made.
    pub report: Report,
    /// How many failures lie beyond the point at which that replay would have stopped.
    pub left_out: usize,
}

/// `shards` are all those of one task, in order.
pub fn merge(shards: Vec<Report>, keeps_going: bool, mut is_strict: bool) -> Merged {
    let (mut whole, mut is_cut_short, mut left_out) = (Report::default(), false, 0);
    // A shard may have run while the recording was still being made.
    let is_complete = shards.iter().all(|shard| shard.complete);
    // The last has run the detectors over the whole.
    let mut found = None;
    for mut shard in shards {
        let findings = shard.failures.extract_if(.., |failure| failure.kind.is_finding()).collect();
        found = shard.detected.take().map(|detected| (findings, detected));
        is_strict |= shard.shard.take().is_some_and(|note| note.strict);
        if is_cut_short {
            left_out += shard.failures.len();
            // A divergence is worse news than any failure.
            if whole.error.is_none() {
                (whole.result, whole.error) = (shard.result, shard.error);
                whole.divergence = shard.divergence;
            }
            continue;
        }
        let Report { mut failures, crashes, sites, .. } = std::mem::replace(&mut whole, shard);
        for failure in std::mem::take(&mut whole.failures) {
            if failures.iter().all(|known| known.site != failure.site) {
                failures.push(failure);
            }
        }
        whole.failures = failures;
        whole.add_sites(sites);
        whole.add_crashes(crashes);
        is_cut_short = whole.error.is_some() || !keeps_going && !whole.failures.is_empty();
    }
    whole.complete = is_complete;
    if let Some((findings, detected)) = found.filter(|_| whole.error.is_none()) {
        whole.add_findings(findings, detected, keeps_going);
    }
    whole.judge(is_strict, is_cut_short);
    Merged { report: whole, left_out }
}
