//! What the arguments of an allocator's function mean.

use std::fmt;
use std::str::FromStr;

const FORM: &str =
    "expected FUNCTION(ARGUMENT, …), where each argument is size, count, block, pool, result or _";

/// Each field has the place of an argument.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Signature {
    pub function: String,
    /// It allocates this many bytes.
    pub size: Option<usize>,
    /// And that many times over.
    pub count: Option<usize>,
    /// It frees this block.
    pub block: Option<usize>,
    /// The new block belongs to this. With neither a size nor a block, it releases all that do.
    pub pool: Option<usize>,
    /// It stores the new block's address here, and returns 0.
    pub result: Option<usize>,
}

impl Signature {
    fn places(&self) -> [(&'static str, Option<usize>); 5] {
        let Self { size, count, block, pool, result, .. } = *self;
        [("size", size), ("count", count), ("block", block), ("pool", pool), ("result", result)]
    }

    /// How many arguments there are up to the last that matters.
    pub(crate) fn arguments(&self) -> usize {
        self.places().iter().filter_map(|(_, place)| *place).max().map_or(0, |last| last + 1)
    }

    /// The bytes that a call with these arguments asks for, if it allocates.
    pub(crate) fn bytes(&self, arguments: &[u64]) -> Option<u64> {
        Some(arguments[self.size?].saturating_mul(self.count.map_or(1, |place| arguments[place])))
    }
}

impl FromStr for Signature {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.trim().strip_suffix(')').and_then(|rest| rest.rsplit_once('('));
        let (function, list) =
            parts.filter(|(function, _)| !function.trim().is_empty()).ok_or(FORM)?;
        let mut signature = Self { function: function.trim().to_owned(), ..Self::default() };
        for (place, word) in list.split(',').map(str::trim).enumerate() {
            let field = match word {
                "size" => &mut signature.size,
                "count" => &mut signature.count,
                "block" => &mut signature.block,
                "pool" => &mut signature.pool,
                "result" => &mut signature.result,
                "_" => continue,
                _ => return Err(FORM.to_owned()),
            };
            if place >= 6 {
                return Err(
                    "only the six arguments that are passed in registers can be named".into()
                );
            }
            if field.replace(place).is_some() {
                return Err(format!("{word} is named twice"));
            }
        }
        match signature {
            Self { size: None, block: None, pool: None, .. } => {
                Err("name a size, a block or a pool".into())
            }
            Self { size: None, count, result, .. } if count.or(result).is_some() => {
                Err("a count and a result need a size".into())
            }
            _ => Ok(signature),
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |at| self.places().iter().find(|it| it.1 == Some(at)).map_or("_", |it| it.0);
        let words: Vec<_> = (0..self.arguments()).map(word).collect();
        write!(f, "{}({})", self.function, words.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_read_as_people_type_it_and_written_in_one_form() {
        let read = |text: &str| text.parse::<Signature>().map(|it| it.to_string());
        assert_eq!(
            read(" Arena::get ( _, count , size, _ ) ").unwrap(),
            "Arena::get(_,count,size)"
        );
        assert_eq!(read("operator()(pool)").unwrap(), "operator()(pool)");
        for wrong in [
            "f",
            "(size)",
            "f()",
            "f(_)",
            "f(size,size)",
            "f(count,block)",
            "f(len)",
            "f(_,_,_,_,_,_,size)",
        ] {
            assert!(read(wrong).is_err(), "{wrong}");
        }
    }
}
