//! The assertions of Antithesis's SDKs, which a run has written as lines of JSON.

use std::collections::BTreeMap;

use hindsight_analysis::report::{Counts, Site, SiteKind};
use hindsight_kernel::Outcome;
use serde_json::Value;

use crate::error::{Result, SearchError};

#[derive(Default)]
pub struct Properties {
    /// An SDK writes only the first time that a process finds one true, and the first that it finds it false.
    pub sites: Vec<Site>,
    /// The first that was false, with its message and details.
    pub failure: Option<(Site, String)>,
}

impl Properties {
    /// A line that cannot be read may be a failure, and so is an error.
    pub fn of(outcome: &Outcome) -> Result<Self> {
        let (mut sites, mut failure) = (BTreeMap::new(), None);
        for line in outcome.sdk.lines.iter().filter(|it| !it.trim_ascii().is_empty()) {
            let mut line: Value = serde_json::from_slice(line).map_err(SearchError::SdkLine)?;
            let Some(assertion) = line.get_mut("antithesis_assert").map(Value::take) else {
                continue;
            };
            let [is_hit, holds, must_hit] =
                ["hit", "condition", "must_hit"].map(|it| assertion[it] == true);
            let (kind, is_false) = match assertion["assert_type"].as_str() {
                Some("always") => (SiteKind::Assertion, !holds),
                Some("reachability") if !must_hit => (SiteKind::Assertion, true),
                Some("sometimes" | "reachability") => (SiteKind::Sometimes, false),
                _ => continue,
            };
            let new = site(&assertion, kind);
            let site = sites.entry(new.id.clone()).or_insert(new);
            site.counts.evaluated += u64::from(is_hit);
            site.counts.failed += u64::from(is_hit && is_false);
            site.held += u64::from(is_hit && holds && kind == SiteKind::Sometimes);
            if is_hit && is_false && failure.is_none() {
                let (message, details) =
                    (site.expression.clone().unwrap_or_default(), &assertion["details"]);
                let message =
                    if details.is_null() { message } else { format!("{message} {details}") };
                failure = Some((site.clone(), message));
            }
        }
        Ok(Self { sites: sites.into_values().collect(), failure })
    }
}

fn site(assertion: &Value, kind: SiteKind) -> Site {
    let (text, location) =
        (|value: &Value| value.as_str().map(str::to_owned), &assertion["location"]);
    let message = text(&assertion["message"]);
    Site {
        id: format!(
            "antithesis:{}",
            text(&assertion["id"]).or(message.clone()).unwrap_or_default()
        ),
        kind,
        file: text(&location["file"]),
        line: location["begin_line"].as_u64().and_then(|it| it.try_into().ok()),
        expression: message,
        counts: Counts::default(),
        held: 0,
        ticks: 0,
    }
}
