//! Builds the freestanding programs that the VMM carries: the runtime, the gate of the checks, and the
//! program that boots a kernel.
//!
//! They need flags that Cargo can give only to a whole build, so this calls rustc itself.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use hindsight_abi::layout::{GATE, RUNTIME, check_body};

/// They keep the compiler from using vector registers of its own accord. Turning SSE off would do, but
/// Rust is withdrawing that.
const NO_VECTORS: [&str; 3] =
    ["-Cno-vectorize-loops", "-Cno-vectorize-slp", "-Cllvm-args=-force-attribute=noimplicitfloat"];

const IMAGE: &str = "../runtime/image.ld";
/// Where linkers put an executable.
const USUAL_START: u64 = 0x40_0000;

fn main() {
    for source in ["../abi/src", "../runtime"] {
        println!("cargo::rerun-if-changed={source}");
    }
    run(rustc("../abi/src/lib.rs", "hindsight_abi")
        .args(["--crate-type=rlib", "-Clinker-plugin-lto"]));

    let runtime = link("../runtime/src/lib.rs", "runtime", IMAGE, RUNTIME.start);
    assert!(
        segment(&runtime).len() as u64 <= RUNTIME.end - RUNTIME.start,
        "the runtime is too long"
    );
    let listing = out("runtime.s");
    let assembly = fs::read_to_string(&listing).expect("rustc has written the assembly");
    assert!(
        !["%xmm", "%ymm", "%zmm", "%mm", "%st"].iter().any(|name| assembly.contains(name)),
        "the runtime uses a vector register, which would change the guest's: see {}",
        listing.display()
    );

    let gate = link("../runtime/gate/src/lib.rs", "gate", IMAGE, GATE.start);
    assert!(segment(&gate).len() as u64 <= check_body(0) - GATE.start, "the gate is too long");
    fs::write(out("gate.bin"), segment(&gate)).expect("the build directory is writable");

    link("../runtime/boot/src/lib.rs", "boot", "../runtime/boot/image.ld", USUAL_START);
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("Cargo's {name}: {error}"))
}

fn out(name: &str) -> PathBuf {
    Path::new(&env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR")).join(name)
}

/// The user's flags and profile are left out: the code must run on the baseline processor, and in a
/// few hundred bytes of stack.
fn rustc(source: &str, name: &str) -> Command {
    let mut command = Command::new(variable("RUSTC"));
    command.args([source, "--crate-name", name, "--edition=2024", "--cap-lints=allow"]);
    command.args(["--target", &variable("TARGET"), "--out-dir"]).arg(out(""));
    command.args(["-Copt-level=2", "-Cpanic=abort", "-Ccodegen-units=1"]).args(NO_VECTORS);
    command
}

/// Gives a static executable that is loaded at `address`.
fn link(source: &str, name: &str, script: &str, address: u64) -> Vec<u8> {
    let mut command = rustc(source, name);
    command.args(["--crate-type=bin", "--emit=link,asm", "-Clto", "-Cstrip=symbols"]);
    command.args(["--extern", "hindsight_abi", "-L"]).arg(out(""));
    // The address needs more than 32 bits, so the code is position-independent although the file is not.
    command.args(["-Crelocation-model=pie", "-Crelro-level=off"]);
    command.arg(format!("-Clink-args=-nostartfiles -nostdlib -static -no-pie -T {script}"));
    command.arg(format!("-Clink-arg=-Wl,--defsym=image_start={address:#x},-z,max-page-size=4096"));
    if variable("CARGO_CFG_TARGET_ENV") == "musl" {
        command.args(["-Clink-self-contained=no", "-Ctarget-feature=-crt-static"]);
    }
    command.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let flags = variable("CARGO_ENCODED_RUSTFLAGS");
    let options = flags.split('\x1f').map(|flag| flag.trim_start_matches("-C"));
    command.args(options.filter(|it| it.starts_with("linker=")).map(|it| format!("-C{it}")));
    run(&mut command);
    fs::read(out(name)).expect("rustc has written the executable")
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        status.success(),
        "{command:?}: {status}; the linker must read scripts, as ld and lld do"
    );
}

/// The bytes of an ELF file's first segment.
fn segment(file: &[u8]) -> &[u8] {
    const E_PHOFF: usize = 32;
    const P_OFFSET: usize = 8;
    const P_FILESZ: usize = 32;
    let word = |at: usize| usize::from_le_bytes(*file[at..].first_chunk().expect("a whole header"));
    let header = word(E_PHOFF);
    &file[word(header + P_OFFSET)..][..word(header + P_FILESZ)]
}
