//! The script that gdb runs before it connects.

/// gdb commands that run some Python, or do nothing if this gdb has none. `$_regex` is written in Python.
macro_rules! python {
    ($($text:expr),*) => {
        concat!("if $_isvoid($_regex)\nelse\npython\n", $($text,)* "\nend\nend\n")
    };
}

/// Defines Hindsight's commands and hooks in gdb, beside the user's hooks, sets up pretty-printers, and
/// keeps breakpoints through other programs. Each Python file gets a namespace of its own.
pub const GDB_COMMANDS: &str = concat!(
    python!("_hindsight_hooks = {}\nexec(r'''", include_str!("hooks.py"), "''', _hindsight_hooks)"),
    include_str!("commands.gdb"),
    python!("exec(r'''", include_str!("printers.py"), "''', {})"),
    python!("exec(r'''", include_str!("origin.py"), "''', {})"),
    python!("exec(r'''", include_str!("breakpoints.py"), "''', {})"),
    python!("exec(r'''", include_str!("conditions.py"), "''', {})"),
    python!("globals().pop('_hindsight_hooks')['merge']()"),
);
