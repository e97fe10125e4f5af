//! What `pack` says of secrets, and encrypted packs.

use std::fs;

use age::secrecy::ExposeSecret;
use serde_json::json;

use super::{Home, expect_words};

#[test]
fn secrets_are_named_and_never_shown() {
    let home = Home::new();
    home.ok(
        "echo 'password = hunter2' > app.ini && echo hunter2 > .pgpass && echo port=1 > plain.ini",
    );
    let script = "cksum app.ini .pgpass plain.ini; for n in 1 2 3 4 5 6; do sleep 0.1; done";
    for (name, options) in [("whole", ""), ("end", "--last 50ms")] {
        home.ok(&format!("DB=postgres://u:hunter2@h PGPASSWORD=hunter2 hindsight record {options} -o {name} sh -c '{script}'"));
        let said = home.ok(&format!("hindsight pack {name} -o {name}.pack")).stderr;
        expect_words(
            &said,
            &[
                "not encrypted",
                "variable DB\n",
                "variable PGPASSWORD\n",
                "file app.ini\n",
                "file .pgpass\n",
            ],
        );
        assert!(
            !said.contains("hunter2") && !said.contains("plain.ini") && !said.contains("PATH"),
            "{said}"
        );
    }
}

#[test]
#[allow(deprecated)] // most users have such keys
fn an_encrypted_pack_opens_only_with_a_recipients_key() {
    let home = Home::new();
    let (own, other) = (age::x25519::Identity::generate(), age::x25519::Identity::generate());
    fs::write(
        home.path("age"),
        format!("\u{feff}# mine\r\n{} \r\n", own.to_string().expose_secret()),
    )
    .unwrap();
    fs::write(home.path("other"), other.to_string().expose_secret()).unwrap();
    home.ok("ssh-keygen -q -t ed25519 -N '' -f ssh && hindsight record -o r echo hunter2");
    home.ok(&format!(
        "mkdir out && hindsight pack r -o out/p --encrypt-to {} --encrypt-to ssh.pub",
        own.to_public()
    ));
    for key in ["age", "ssh"] {
        assert_eq!(
            home.ok(&format!("hindsight replay out/p --identity {key}")).stdout,
            "hunter2\n"
        );
    }
    assert_eq!(home.ok("find cache/hindsight/packs -perm /077").stdout, "");
    expect_words(
        &home.sh("hindsight replay out/p").expect_code(2).stderr,
        &["is encrypted", "--identity"],
    );
    expect_words(
        &home.sh("hindsight info out/p --identity other").expect_code(2).stderr,
        &["not encrypted to"],
    );
    expect_words(
        &home.sh("hindsight info out/p --identity ssh.pub").expect_code(2).stderr,
        &["no age or SSH private key"],
    );
    let refused = home
        .sh("hindsight pack r -o q --encrypt-to \"$(cat other)\"")
        .expect_code(2)
        .stderr
        .clone();
    assert!(
        refused.contains("give its public key") && !refused.contains("AGE-SECRET"),
        "{refused}"
    );
    home.sh("head -c -1 out/p > cut && hindsight verify cut --identity age").expect_code(4);

    fs::write(home.path("out/letter"), age::encrypt(&own.to_public(), b"no pack").unwrap())
        .unwrap();
    assert_eq!(home.listed("out", "state"), json!(["encrypted"]));
    home.sh("hindsight rm out/letter out/p").expect_code(2);
    assert_eq!(home.ok("ls out; find cache/hindsight/packs -name log").stdout, "letter\n");
}
