//! `--junit`: a test case for the replay as a whole, and one for each site.

use anyhow::Result;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{Report, Site, SiteKind, Verdict};
use crate::text::printable;

/// XML 1.0 has no way to write these two, nor the control characters.
fn text(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn with_message(mut status: TestCaseStatus, message: &str) -> TestCaseStatus {
    status.set_message(text(message));
    status
}

impl Report {
    pub fn junit(&self) -> Result<String> {
        let name = self.shard.as_ref().map(|note| format!("hindsight shard {}", note.shard));
        let mut suite = TestSuite::new(name.as_deref().unwrap_or("hindsight"));
        let mut whole = TestCase::new("replay", self.own_status());
        whole.set_classname("hindsight");
        suite.add_test_case(whole);
        for site in &self.sites {
            let mut case = TestCase::new(text(&site.title()), self.status_of(site));
            case.set_classname(text(site.file.as_deref().unwrap_or("hindsight")));
            case.set_assertions(usize::try_from(site.counts.evaluated)?);
            suite.add_test_case(case);
        }
        let mut report = quick_junit::Report::new("hindsight");
        Ok(report.add_test_suite(suite).to_string()?)
    }

    fn own_status(&self) -> TestCaseStatus {
        let (kind, message) = match &self.error {
            Some(error) => (NonSuccessKind::Error, error.clone()),
            None if self.unfinished.is_some() => (NonSuccessKind::Error, "interrupted".to_owned()),
            None if self.result == Verdict::Incomplete => {
                (NonSuccessKind::Error, "the recording is incomplete".to_owned())
            }
            None if self.strict.is_empty() => return TestCaseStatus::success(),
            None => (NonSuccessKind::Failure, self.strict.join("; ")),
        };
        with_message(TestCaseStatus::non_success(kind), &message)
    }

    fn status_of(&self, site: &Site) -> TestCaseStatus {
        if let Some(failure) = self.failures.iter().find(|failure| failure.site == site.id) {
            let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            let count = format!("failures: {} of {}", failure.count, site.counts.evaluated);
            let lines = failure.lines().into_iter().chain([count]);
            status.set_type(failure.kind.verdict());
            status.set_description(lines.map(|line| text(&line) + "\n").collect::<String>());
            let message = Some(failure.message.trim_end()).filter(|message| !message.is_empty());
            let message = message.map(|message| format!(": {message}")).unwrap_or_default();
            return with_message(status, &(failure.headline() + &message));
        }
        let reason = match site.counts.evaluated {
            0 => "never reached",
            all if all == site.counts.skipped => "it would always have blocked",
            _ if site.kind == SiteKind::Sometimes && site.held == 0 => "never held",
            _ => return TestCaseStatus::success(),
        };
        with_message(TestCaseStatus::skipped(), reason)
    }
}
