//! Parquet as the tests look at it.

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;
use serde_json::{Value, json};
use std::fs::{self, File};
use std::path::Path;

/// The rows of a file, or of a folder's files in order of their names, as the report's JSON has rows.
pub fn read_parquet(path: &Path) -> Vec<Value> {
    if path.is_dir() {
        let mut files = Vec::from_iter(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        files.retain(|file| file.extension().is_some_and(|ending| ending == "parquet"));
        files.sort();
        return files.iter().flat_map(|file| read_parquet(file)).collect();
    }
    let mut rows = Vec::new();
    for row in SerializedFileReader::new(File::open(path).unwrap()).unwrap() {
        rows.push(row.unwrap().get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect());
    }
    // The JSON report's floats have been through text, and serde_json may read one back a bit off.
    serde_json::from_str(&Value::Array(rows).to_string()).unwrap()
}

fn value(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(holds) => json!(holds),
        Field::Long(number) => json!(number),
        Field::Double(number) => json!(number),
        Field::Str(text) => json!(text),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        other => panic!("no table has a cell such as {other:?}"),
    }
}
