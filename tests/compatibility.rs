//! Keeps the tables of `docs/compatibility.md` in step with the kernel's table of system calls.

use std::fmt::Write;
use std::fs;

use hindsight_kernel::{SyscallInfo, describe_syscall};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/compatibility.md");
const MARK: &str =
    "<!-- The rest is generated: UPDATE_DOCS=1 cargo test --test main compatibility:: -->\n";

/// A paragraph of names.
fn list(calls: &[SyscallInfo]) -> String {
    let mut lines = vec![String::new()];
    for call in calls {
        match lines.last_mut() {
            Some(line) if line.len() + call.name.len() < 116 => {
                *line += &format!(" `{}`", call.name)
            }
            _ => lines.push(format!("`{}`", call.name)),
        }
    }
    lines.join("\n").trim_start().to_owned()
}

/// One row for each shortfall, with all the calls that have it.
fn table(mut calls: Vec<SyscallInfo>) -> String {
    let mut text = String::from("| Calls | How |\n|---|---|");
    while let Some(how) = calls.first().map(|call| call.partial) {
        let alike = calls.extract_if(.., |call| call.partial == how);
        let names: Vec<_> = alike.map(|call| format!("`{}`", call.name)).collect();
        write!(text, "\n| {} | {} |", names.join(" "), how.unwrap_or_default()).unwrap();
    }
    text
}

fn generate() -> String {
    let mut calls: Vec<_> = (0..1024).filter_map(describe_syscall).collect();
    calls.sort_by_key(|call| call.name);
    let mut take = |test: fn(&str) -> bool| -> Vec<_> {
        calls.extract_if(.., |call| call.partial.is_some_and(test)).collect()
    };
    let absent = take(|how| how == "absent");
    let refused = take(|how| how.starts_with("fails with"));
    let partial = take(|_| true);
    let sections = [
        ("Complete", calls.len(), list(&calls)),
        ("Partial", partial.len(), table(partial)),
        ("Refused", refused.len(), table(refused)),
        ("Absent", absent.len(), list(&absent)),
    ];
    sections.map(|(title, count, body)| format!("\n### {title} ({count})\n\n{body}\n")).concat()
}

#[test]
fn the_page_lists_every_system_call_as_it_is_declared() {
    let page = fs::read_to_string(PAGE).unwrap();
    let (prose, _) = page.split_once(MARK).expect("the page has lost its mark");
    let wanted = [prose, MARK, &generate()].concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, wanted).unwrap();
    } else {
        assert!(
            page == wanted,
            "{PAGE} is stale; run: UPDATE_DOCS=1 cargo test --test main compatibility::"
        );
    }
}
