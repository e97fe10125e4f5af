//! `--junit`: a test case for the replay as a whole, one for each site, and one for each finding or crash.

use anyhow::Result;
use hindsight_analysis::report::{Failure, Report, Site, SiteKind, Verdict};
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{crash, diagnostic};
use crate::text::printable;

/// XML 1.0 has no way to write these two, nor the control characters.
fn text(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn with_message(mut status: TestCaseStatus, message: &str) -> TestCaseStatus {
    status.set_message(text(message));
    status
}

pub fn to_junit(report: &Report) -> Result<String> {
    let name = report.shard.as_ref().map(|note| format!("hindsight shard {}", note.shard));
    let mut suite = TestSuite::new(name.as_deref().unwrap_or("hindsight"));
    let mut whole = TestCase::new("replay", own_status(report));
    whole.set_classname("hindsight");
    suite.add_test_case(whole);
    for site in &report.sites {
        let mut case = TestCase::new(text(&site.title()), status_of(report, site));
        case.set_classname(text(site.file.as_deref().unwrap_or("hindsight")));
        case.set_assertions(usize::try_from(site.counts.evaluated)?);
        suite.add_test_case(case);
    }
    for finding in report.failures.iter().filter(|failure| failure.kind.is_finding()) {
        let name = format!("{} ({})", diagnostic::title(finding), finding.site);
        let mut case =
            TestCase::new(text(&name), failed(finding, format!("times: {}", finding.count)));
        case.set_classname(text(finding.file.as_deref().unwrap_or("hindsight")));
        suite.add_test_case(case);
    }
    for (number, it) in (1..).zip(&report.crashes) {
        let mut status = TestCaseStatus::non_success(NonSuccessKind::Error);
        status.set_type(crash::verdict(it.kind));
        status.set_description(
            crash::lines(it).iter().map(|line| text(line) + "\n").collect::<String>(),
        );
        let mut case = TestCase::new(
            format!("crash:{number}"),
            with_message(status, &format!("{}: {}", crash::title(it), it.message)),
        );
        case.set_classname("hindsight");
        suite.add_test_case(case);
    }
    let mut document = quick_junit::Report::new("hindsight");
    Ok(document.add_test_suite(suite).to_string()?)
}

fn own_status(report: &Report) -> TestCaseStatus {
    let (kind, message) = match &report.error {
        Some(error) => (NonSuccessKind::Error, error.clone()),
        None if report.unfinished.is_some() => (NonSuccessKind::Error, "interrupted".to_owned()),
        None if report.result == Verdict::Incomplete => {
            (NonSuccessKind::Error, "the recording is incomplete".to_owned())
        }
        None if report.strict.is_empty() => return TestCaseStatus::success(),
        None => (NonSuccessKind::Failure, report.strict.join("; ")),
    };
    with_message(TestCaseStatus::non_success(kind), &message)
}

fn failed(failure: &Failure, count: String) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(NonSuccessKind::Failure);
    let lines = diagnostic::lines(failure).into_iter().chain([count]);
    status.set_type(diagnostic::verdict(failure.kind));
    status.set_description(lines.map(|line| text(&line) + "\n").collect::<String>());
    let message = Some(failure.message.trim_end()).filter(|message| !message.is_empty());
    let message = message.map(|message| format!(": {message}")).unwrap_or_default();
    with_message(status, &(diagnostic::headline(failure) + &message))
}

fn status_of(report: &Report, site: &Site) -> TestCaseStatus {
    if let Some(failure) = report.failures.iter().find(|failure| failure.site == site.id) {
        return failed(
            failure,
            format!("failures: {} of {}", failure.count, site.counts.evaluated),
        );
    }
    let reason = match site.counts.evaluated {
        0 => "never reached",
        all if all == site.counts.skipped => "it would always have blocked",
        _ if site.kind == SiteKind::Sometimes && site.held == 0 => "never held",
        _ => return TestCaseStatus::success(),
    };
    with_message(TestCaseStatus::skipped(), reason)
}
