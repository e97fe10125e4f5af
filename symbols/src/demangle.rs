//! C++ and Rust symbols as their authors wrote them.

use std::fmt::{self, Write};

/// Substitutions let a short symbol stand for an exponentially long name.
const MAX_NAME_BYTES: usize = 1 << 14;

/// The readable form of `symbol`, or the symbol itself.
pub(crate) fn demangle(symbol: &str) -> String {
    rust(symbol).or_else(|| cpp(symbol)).unwrap_or_else(|| symbol.to_owned())
}

pub(crate) fn is_mangled(symbol: &str) -> bool {
    symbol.starts_with("_Z") || symbol.starts_with("_R")
}

/// Whether `name` is the symbol, or its path in C++ or Rust, with or without parameters.
pub(crate) fn has_name(symbol: &str, name: &str) -> bool {
    // Demangling every symbol is slow, and a mangled one holds its last identifier as it is.
    let hint = || {
        let path = name.split(['(', '<']).next().unwrap_or(name);
        let last = path.rsplit("::").next().unwrap_or(path).trim_start_matches('~');
        if last.starts_with("operator") { "" } else { last }
    };
    symbol == name
        || is_mangled(symbol)
            && symbol.contains(hint())
            && demangle(symbol).strip_prefix(name).is_some_and(|rest| {
                rest.is_empty() || rest.starts_with('(') && !rest.contains("[clone")
            })
}

fn rust(symbol: &str) -> Option<String> {
    let parsed = rustc_demangle::try_demangle(symbol).ok().filter(|_| is_mangled(symbol))?;
    let mut name = Bounded::default();
    write!(name, "{parsed:#}").ok()?;
    Some(name.0)
}

fn cpp(symbol: &str) -> Option<String> {
    // Without the prefix, a C function named `f` would be read as the type `float`.
    let parsed = cpp_demangle::Symbol::new(symbol).ok().filter(|_| is_mangled(symbol))?;
    let mut name = Bounded::default();
    parsed.structured_demangle(&mut name, &cpp_demangle::DemangleOptions::new()).ok()?;
    Some(name.0)
}

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_NAME_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn each_language_is_recognised() {
        assert_eq!(demangle("_ZN4shop4Cart3addEi"), "shop::Cart::add(int)");
        assert_eq!(demangle("_ZN4shop3add17h0123456789abcdefE"), "shop::add");
        assert_eq!(demangle("_RNvCs1234_4shop3add"), "shop::add");
    }

    #[test]
    fn other_names_are_left_alone() {
        for name in ["f", "main", "_Z", "_Reset", ""] {
            assert_eq!(demangle(name), name);
        }
    }

    #[test]
    fn a_name_that_doubles_at_every_step_stays_mangled() {
        let mut symbol = "_Z1f1AIiiE".to_owned();
        for digit in ('0'..='9').chain('A'..='Z') {
            symbol += &format!("S_IS{digit}_S{digit}_E");
        }
        assert_eq!(demangle(&symbol), symbol);
    }
}
