//! `--html`. `make page` runs the test that needs a browser.

use super::*;

/// A false assertion, a crash, and so many lines of output.
fn page(lines: u32) -> String {
    let ((_first, planted), (_second, talk), directory) =
        (build("planted.c", "0"), build("talk.c", "0"), scratch());
    let script = format!(r#""$0" overrun; "$1" {lines}; "$0" changed_key; : '<b>' "#);
    let recording = Program::new("sh")
        .args(["-c", &script])
        .args([planted.path(), talk.path()])
        .record("process");
    let path = directory.path().join("report.html");
    run(recording.command("replay").args(["--keep-going", "--html"]).arg(&path)).expect_code(1);
    std::fs::read_to_string(path).unwrap()
}

#[test]
fn the_page_has_the_whole_report_and_guest_text_stays_text() {
    let page = page(9);
    has(
        &page,
        &[
            "<h1>Failed</h1>",
            "// GUILTY changed_key",
            "// GUILTY overrun",
            "href=\"#crash-1\"",
            "href=\"#failure-1\"",
        ],
    );
    has(
        &page,
        &[
            "<h2>Sites</h2>",
            "find(list, &quot;key&quot;)",
            "row 8 (of many)",
            "--at failure",
            "&lt;b&gt;",
        ],
    );
    assert_eq!(page.matches("</script>").count(), 2);
    assert!(!["<img", "<!--", "http:", "https:"].iter().any(|it| page.contains(it)), "{page}");
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_searches_a_million_lines() {
    const USER: &str = r#"<script>
        const type = (text) => { element("search").value = text; element("search").oninput(); };
        const seen = [element("count").textContent];
        element("output").scrollTop = 1e9;
        element("output").onscroll();
        seen.push(...[...element("rows").children].slice(-2).map((row) => row.textContent));
        type("ROW 765432 ");
        element("rows").firstChild.click();
        seen.push(element("count").textContent, element("command").textContent, document.title);
        document.body.textContent = seen.join("\n");
    </script>"#;
    let directory = scratch();
    let path = directory.path().join("report.html");
    std::fs::write(&path, page(1_000_000) + USER).unwrap();
    let mut browser = Command::new(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
    browser.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
        "--dump-dom",
    ]);
    browser.args(["--disable-background-networking", "--disable-component-update"]);
    browser.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
    let outcome = run(browser
        .arg(format!("--user-data-dir={}", directory.path().join("profile").display()))
        .arg(path));
    let seen = outcome.expect_code(0).stdout.split_once("<body>").unwrap().1;
    has(
        seen,
        &[
            "1000003 lines\n",
            "row 999999 (of many)\n&lt;/script&gt;&lt;img",
            "1 of 1000003 lines",
            "\nFailed: sh",
        ],
    );
    has(seen, &[r"--at 'output:^row 765432 \(of many\)$' --pid "]);
}
