//! JSON that survives jq and JavaScript, which hold every number in a double.
//!
//! An integer that a double could round is written as a string of its digits.

use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

/// Above this, doubles skip integers.
const MOST_EXACT: u64 = 1 << 53;

/// Indented, and with a final newline.
pub fn text(mut value: Value) -> String {
    change_leaves(&mut value, &|leaf| {
        leaf.as_u64().filter(|&number| number > MOST_EXACT).map(|it| it.to_string().into())
    });
    format!("{value:#}\n")
}

/// For `deserialize_with`: reads back a value that has integers and no text.
pub fn integers<'de, D: Deserializer<'de>, T: DeserializeOwned>(from: D) -> Result<T, D::Error> {
    let mut value = Value::deserialize(from)?;
    change_leaves(&mut value, &|leaf| match leaf {
        Value::String(digits) => digits.parse::<u64>().ok().map(Value::from),
        // Release 0.1.0 wrote the recording's end as the greatest number, which jq rounds up.
        _ => (leaf.as_f64() == Some(u64::MAX as f64) && !leaf.is_u64()).then(|| u64::MAX.into()),
    });
    serde_json::from_value(value).map_err(D::Error::custom)
}

fn change_leaves(value: &mut Value, change: &dyn Fn(&Value) -> Option<Value>) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| change_leaves(item, change)),
        Value::Object(fields) => fields.values_mut().for_each(|item| change_leaves(item, change)),
        leaf => *leaf = change(leaf).unwrap_or_else(|| leaf.take()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_a_double_could_round_becomes_a_string_and_it_reads_back() {
        let numbers = vec![0, MOST_EXACT, MOST_EXACT + 1, u64::MAX - 1];
        let written: Value = serde_json::from_str(&text(json!(numbers))).unwrap();
        assert_eq!(written, json!([0, MOST_EXACT, "9007199254740993", "18446744073709551614"]));
        assert_eq!(integers::<_, Vec<u64>>(written).unwrap(), numbers);
    }
}
