//! The one Parquet writer. Its schema follows from a table's columns.

use crate::analysis::table::{Cell, Column, ColumnType, Table, TypedRow};
use parquet::basic::Compression;
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DoubleType, Int64Type};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::parser::parse_message_type;
use rustc_hash::FxHashMap;
use std::io::{self, Write};

/// A row group is held in memory until it is written, and a reader gives each to one task.
const GROUP_ROWS: usize = 1 << 18;

/// Parquet's definition levels. A list that is present may be empty, or have an element.
const NULL: i16 = 0;
const PRESENT: i16 = 1;
const ELEMENT: i16 = 2;

/// Writes a table of a report as a Parquet file.
pub fn write_table(table: &Table, out: impl Write + Send) -> io::Result<()> {
    let mut writer = Writer::new(out, table.columns())?;
    for row in table.rows() {
        writer.add_cells(row.cells());
        writer.write_full_group()?;
    }
    writer.finish(None)?;
    Ok(())
}

pub struct Writer<W: Write + Send> {
    file: SerializedFileWriter<W>,
    buffers: Vec<ColumnBuffer>,
    /// The cells of a row group that have the same text share its bytes.
    texts: FxHashMap<Box<str>, ByteArray>,
    buffered_rows: usize,
    rows: u64,
}

impl<W: Write + Send> Writer<W> {
    pub fn new(out: W, columns: &[Column]) -> io::Result<Writer<W>> {
        let fields: String = columns.iter().map(declaration).collect();
        let schema = parse_message_type(&format!("message row {{ {fields} }}"))?;
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        Ok(Writer {
            file: SerializedFileWriter::new(out, schema.into(), properties.into())?,
            buffers: columns.iter().map(|column| ColumnBuffer::new(column.column_type)).collect(),
            texts: FxHashMap::default(),
            buffered_rows: 0,
            rows: 0,
        })
    }

    pub fn add(&mut self, row: &impl TypedRow) {
        self.add_cells((0..self.buffers.len()).map(|column| row.cell(column)));
    }

    fn add_cells<'a>(&mut self, cells: impl Iterator<Item = Cell<'a>>) {
        for (buffer, cell) in self.buffers.iter_mut().zip(cells) {
            buffer.add(cell, &mut self.texts);
        }
        self.buffered_rows += 1;
        self.rows += 1;
    }

    /// Writes the buffered rows if they fill a row group.
    pub fn write_full_group(&mut self) -> io::Result<()> {
        if self.buffered_rows >= GROUP_ROWS { self.write_group() } else { Ok(()) }
    }

    fn write_group(&mut self) -> io::Result<()> {
        let mut group = self.file.next_row_group()?;
        for buffer in &mut self.buffers {
            let mut column = group.next_column()?.expect("the schema has a column for each buffer");
            buffer.drain_into(&mut column)?;
            column.close()?;
        }
        group.close()?;
        self.texts.clear();
        self.buffered_rows = 0;
        Ok(())
    }

    /// The number of rows that were added.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Ends the file, with `about` as its metadata under the key `cclscope`.
    pub fn finish(mut self, about: Option<&str>) -> io::Result<W> {
        if self.buffered_rows > 0 {
            self.write_group()?;
        }
        if let Some(about) = about {
            self.file.append_key_value_metadata(KeyValue::new("cclscope".to_owned(), about.to_owned()));
        }
        Ok(self.file.into_inner()?)
    }
}

/// A column in the language of Parquet's schemas.
fn declaration(column: &Column) -> String {
    let name = column.name;
    match column.column_type {
        ColumnType::Integer => format!("optional int64 {name};"),
        ColumnType::Float => format!("optional double {name};"),
        ColumnType::Text => format!("optional binary {name} (STRING);"),
        ColumnType::Bool => format!("optional boolean {name};"),
        ColumnType::Ranks => {
            format!("optional group {name} (LIST) {{ repeated group list {{ required int64 element; }} }}")
        }
        ColumnType::Texts => {
            format!("optional group {name} (LIST) {{ repeated group list {{ required binary element (STRING); }} }}")
        }
    }
}

/// One column of a row group. Only the values of its own type are used.
struct ColumnBuffer {
    column_type: ColumnType,
    definition_levels: Vec<i16>,
    /// Only for lists: 0 begins a row, and 1 continues it.
    repetition_levels: Vec<i16>,
    integers: Vec<i64>,
    floats: Vec<f64>,
    texts: Vec<ByteArray>,
    bools: Vec<bool>,
}

impl ColumnBuffer {
    fn new(column_type: ColumnType) -> ColumnBuffer {
        ColumnBuffer {
            column_type,
            definition_levels: Vec::new(),
            repetition_levels: Vec::new(),
            integers: Vec::new(),
            floats: Vec::new(),
            texts: Vec::new(),
            bools: Vec::new(),
        }
    }

    fn add(&mut self, cell: Cell, known_texts: &mut FxHashMap<Box<str>, ByteArray>) {
        let mut level = PRESENT;
        match cell {
            Cell::Null => level = NULL,
            // Spark has no unsigned integers, and only damaged input has a number that a signed one can't hold.
            Cell::Integer(value) => match i64::try_from(value) {
                Ok(value) => self.integers.push(value),
                Err(_) => level = NULL,
            },
            Cell::Float(value) => self.floats.push(value),
            Cell::Text(text) => self.texts.push(shared(text, known_texts)),
            Cell::Bool(value) => self.bools.push(value),
            Cell::Ranks([]) | Cell::Texts([]) => {}
            Cell::Ranks(ranks) => {
                self.integers.extend(ranks.iter().copied().map(i64::from));
                return self.add_list_levels(ranks.len());
            }
            Cell::Texts(texts) => {
                self.texts.extend(texts.iter().map(|text| shared(text, known_texts)));
                return self.add_list_levels(texts.len());
            }
        }
        self.definition_levels.push(level);
        if matches!(self.column_type, ColumnType::Ranks | ColumnType::Texts) {
            self.repetition_levels.push(0);
        }
    }

    fn add_list_levels(&mut self, length: usize) {
        for position in 0..length {
            self.definition_levels.push(ELEMENT);
            self.repetition_levels.push((position > 0).into());
        }
    }

    fn drain_into(&mut self, column: &mut SerializedColumnWriter) -> io::Result<()> {
        let full = std::mem::replace(self, ColumnBuffer::new(self.column_type));
        let levels = Some(&full.definition_levels[..]);
        match full.column_type {
            ColumnType::Integer => column.typed::<Int64Type>().write_batch(&full.integers, levels, None)?,
            ColumnType::Float => column.typed::<DoubleType>().write_batch(&full.floats, levels, None)?,
            ColumnType::Text => column.typed::<ByteArrayType>().write_batch(&full.texts, levels, None)?,
            ColumnType::Bool => column.typed::<BoolType>().write_batch(&full.bools, levels, None)?,
            ColumnType::Ranks => {
                column.typed::<Int64Type>().write_batch(&full.integers, levels, Some(&full.repetition_levels))?
            }
            ColumnType::Texts => {
                column.typed::<ByteArrayType>().write_batch(&full.texts, levels, Some(&full.repetition_levels))?
            }
        };
        Ok(())
    }
}

fn shared(text: &str, known_texts: &mut FxHashMap<Box<str>, ByteArray>) -> ByteArray {
    if let Some(known) = known_texts.get(text) {
        return known.clone();
    }
    let bytes = ByteArray::from(text);
    known_texts.insert(text.into(), bytes.clone());
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::table::{RankList, table};
    use parquet::file::reader::{FileReader, SerializedFileReader};

    table! {
        /// A column of each type.
        #[table(key = "example", title = "An example")]
        pub struct ExampleRow {
            /// An integer.
            pub count: u64,
            /// A float.
            pub time: Option<f64>,
            /// A text.
            pub name: Option<&'static str>,
            /// A truth value.
            pub holds: bool,
            /// A list.
            pub ranks: Option<RankList>,
        }
    }

    #[test]
    fn cells_of_every_type_read_back_with_their_nulls() {
        let rows = vec![
            ExampleRow { count: 1, time: Some(0.5), name: Some("a"), holds: true, ranks: Some(RankList(vec![3, 4])) },
            ExampleRow { count: u64::MAX, time: None, name: None, holds: false, ranks: None },
            ExampleRow { count: 3, time: None, name: Some("a"), holds: false, ranks: Some(RankList(Vec::new())) },
        ];
        let mut file = tempfile::tempfile().unwrap();
        write_table(&Table::new(rows), &mut file).unwrap();
        let reader = SerializedFileReader::new(file).unwrap();
        let read = Vec::from_iter(reader.get_row_iter(None).unwrap().map(|row| row.unwrap().to_string()));
        let expected = [
            r#"{count: 1, time: 0.5, name: "a", holds: true, ranks: [3, 4]}"#,
            r#"{count: null, time: null, name: null, holds: false, ranks: null}"#,
            r#"{count: 3, time: null, name: "a", holds: false, ranks: []}"#,
        ];
        assert_eq!(read, expected);
    }
}
