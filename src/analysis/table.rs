//! Tables. Each is declared once, as the struct of its rows, and every output format follows from that declaration.

use crate::model::Rank;
use serde::{Deserialize, Serialize};
use std::any::Any;
use std::fmt;
use std::sync::Arc;

/// What the cells of a column hold, unless they are null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ColumnType {
    /// A whole number that is not negative.
    Integer,
    /// A finite number.
    Float,
    /// A string.
    Text,
    /// True or false.
    Bool,
    /// A list of ranks, in ascending order.
    Ranks,
    /// A list of strings.
    Texts,
}

/// One column of a [`Table`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Column {
    /// Its key in JSON, and its heading elsewhere.
    pub name: &'static str,
    /// What its cells hold.
    pub column_type: ColumnType,
    /// What its cells mean, as Markdown on one line.
    pub description: &'static str,
}

/// One value of a [`Table`]. It serializes as that value alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Cell<'a> {
    /// The value is unknown.
    Null,
    /// A value of a [`ColumnType::Integer`] column.
    Integer(u64),
    /// A value of a [`ColumnType::Float`] column.
    Float(f64),
    /// A value of a [`ColumnType::Text`] column.
    Text(&'a str),
    /// A value of a [`ColumnType::Bool`] column.
    Bool(bool),
    /// A value of a [`ColumnType::Ranks`] column.
    Ranks(&'a [u32]),
    /// A value of a [`ColumnType::Texts`] column.
    Texts(&'a [&'a str]),
}

impl<'a> Cell<'a> {
    /// The value, if it is an integer or a float.
    pub fn number(self) -> Option<f64> {
        match self {
            Cell::Integer(value) => Some(value as f64),
            Cell::Float(value) => Some(value),
            _ => None,
        }
    }

    /// The value, if it is text.
    pub fn text(self) -> Option<&'a str> {
        if let Cell::Text(text) = self { Some(text) } else { None }
    }
}

/// One table of a report. A clone shares the rows.
#[derive(Clone)]
pub struct Table {
    heading: Heading,
    schema: Schema,
    rows: Arc<dyn Rows>,
}

impl Table {
    pub(crate) fn new<R: TypedRow>(rows: Vec<R>) -> Table {
        Table::with_key(R::SCHEMA.headings[0].key, rows)
    }

    /// For rows whose type declares several tables.
    pub(crate) fn with_key<R: TypedRow>(key: &str, rows: Vec<R>) -> Table {
        let heading = R::SCHEMA.headings.iter().find(|heading| heading.key == key);
        Table { heading: *heading.expect("the rows' type declares the key"), schema: R::SCHEMA, rows: Arc::new(rows) }
    }

    /// Its name in JSON and for `--table`, such as `collectives`.
    pub fn key(&self) -> &'static str {
        self.heading.key
    }

    /// Its heading for people.
    pub fn title(&self) -> &'static str {
        self.heading.title
    }

    /// What its rows are, as Markdown on one line.
    pub fn description(&self) -> &'static str {
        self.schema.description
    }

    /// Its columns. A table without rows has them too.
    pub fn columns(&self) -> &'static [Column] {
        self.schema.columns
    }

    /// The number of its rows.
    pub fn len(&self) -> usize {
        self.rows.count()
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> + Clone {
        (0..self.len()).map(move |index| Row { table: self, index })
    }

    /// Its rows, if they have that type.
    pub(crate) fn typed<R: TypedRow>(&self) -> Option<&[R]> {
        let rows: &dyn Any = &*self.rows;
        rows.downcast_ref::<Vec<R>>().map(Vec::as_slice)
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Table").field("key", &self.key()).field("rows", &self.len()).finish()
    }
}

/// One row of a [`Table`].
#[derive(Clone, Copy)]
pub struct Row<'a> {
    table: &'a Table,
    index: usize,
}

impl<'a> Row<'a> {
    /// Its cell in the column of that name, or None if the table has no such column.
    pub fn get(self, column: &str) -> Option<Cell<'a>> {
        let position = self.table.columns().iter().position(|known| known.name == column)?;
        Some(self.cell(position))
    }

    /// Its cells, in the order of the columns.
    pub fn cells(self) -> impl ExactSizeIterator<Item = Cell<'a>> {
        (0..self.table.columns().len()).map(move |column| self.cell(column))
    }

    pub(crate) fn cell(self, column: usize) -> Cell<'a> {
        self.table.rows.cell(self.index, column)
    }
}

impl fmt::Debug for Row<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let names = self.table.columns().iter().map(|column| column.name);
        formatter.debug_map().entries(names.zip(self.cells())).finish()
    }
}

/// What [`table!`] takes from the declaration of a row.
#[derive(Clone, Copy)]
pub(crate) struct Schema {
    /// One for each table that has such rows.
    pub headings: &'static [Heading],
    pub description: &'static str,
    pub columns: &'static [Column],
}

#[derive(Clone, Copy)]
pub(crate) struct Heading {
    pub key: &'static str,
    pub title: &'static str,
}

/// A field's name as a column's: that of `r#type` is `type`.
pub(crate) const fn column_name(field: &'static str) -> &'static str {
    match field.as_bytes() {
        [b'r', b'#', ..] => field.split_at(2).1,
        _ => field,
    }
}

/// The struct of a table's rows. Only [`table!`] implements this.
pub(crate) trait TypedRow: Serialize + Send + Sync + 'static {
    const SCHEMA: Schema;

    fn cell(&self, column: usize) -> Cell<'_>;
}

/// Typed rows, seen without their type.
trait Rows: Any + Send + Sync {
    fn count(&self) -> usize;
    fn cell(&self, row: usize, column: usize) -> Cell<'_>;
}

impl<R: TypedRow> Rows for Vec<R> {
    fn count(&self) -> usize {
        self.len()
    }

    fn cell(&self, row: usize, column: usize) -> Cell<'_> {
        self[row].cell(column)
    }
}

/// A type that a field of a row may have.
pub(crate) trait Field {
    const TYPE: ColumnType;

    fn cell(&self) -> Cell<'_>;
}

macro_rules! field {
    ($type:ty, $column_type:ident, |$value:ident| $cell:expr) => {
        impl Field for $type {
            const TYPE: ColumnType = ColumnType::$column_type;

            fn cell(&self) -> Cell<'_> {
                let $value = self;
                $cell
            }
        }
    };
}
field!(u32, Integer, |value| Cell::Integer(u64::from(*value)));
field!(u64, Integer, |value| Cell::Integer(*value));
field!(usize, Integer, |value| Cell::Integer(*value as u64));
field!(Rank, Integer, |rank| Cell::Integer(u64::from(rank.0)));
field!(f64, Float, |value| if value.is_finite() { Cell::Float(*value) } else { Cell::Null });
field!(bool, Bool, |value| Cell::Bool(*value));
field!(String, Text, |text| Cell::Text(text));
field!(&'static str, Text, |text| Cell::Text(text));
field!(Vec<&'static str>, Texts, |texts| Cell::Texts(texts));
field!(RankList, Ranks, |ranks| Cell::Ranks(&ranks.0));

impl<F: Field> Field for Option<F> {
    const TYPE: ColumnType = F::TYPE;

    fn cell(&self) -> Cell<'_> {
        self.as_ref().map_or(Cell::Null, F::cell)
    }
}

/// The field of a [`ColumnType::Ranks`] column.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankList(pub Vec<u32>);

impl RankList {
    pub fn of<'a>(ranks: impl IntoIterator<Item = &'a Rank>) -> RankList {
        RankList(ranks.into_iter().map(|rank| rank.0).collect())
    }
}

/// Declares a table as the struct of its rows. The doc comments become the descriptions in docs/tables.md.
macro_rules! table {
    (
        $(#[doc = $description:literal])+
        $(#[table(key = $key:literal, title = $title:literal)])+
        $(#[derive($derived:path)])?
        pub struct $row:ident {
            $($(#[doc = $meaning:literal])+ pub $field:ident: $type:ty,)+
        }
    ) => {
        $(#[doc = $description])+
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        $(#[derive($derived)])?
        pub struct $row {
            $($(#[doc = $meaning])+ pub $field: $type,)+
        }

        const _: () = {
            use $crate::analysis::table::{Cell, Column, Field, Heading, Schema, TypedRow, column_name};

            impl TypedRow for $row {
                const SCHEMA: Schema = Schema {
                    headings: &[$(Heading { key: $key, title: $title }),+],
                    description: concat!($($description),+).trim_ascii(),
                    columns: &[$(Column {
                        name: column_name(stringify!($field)),
                        column_type: <$type as Field>::TYPE,
                        description: concat!($($meaning),+).trim_ascii(),
                    }),+],
                };

                fn cell(&self, column: usize) -> Cell<'_> {
                    const READERS: &[fn(&$row) -> Cell<'_>] = &[$(|row| Field::cell(&row.$field)),+];
                    READERS[column](self)
                }
            }
        };
    };
}
pub(crate) use table;

#[cfg(test)]
mod tests {
    use super::*;

    table! {
        /// A table
        /// for this test.
        #[table(key = "example", title = "An example")]
        pub struct ExampleRow {
            /// Who it is.
            pub rank: Rank,
            /// How long
            /// it took.
            pub time_us: Option<f64>,
            /// Its peers.
            pub peers: RankList,
            /// Its name.
            pub name: String,
        }
    }

    fn example(time_us: Option<f64>) -> ExampleRow {
        ExampleRow { rank: Rank(3), time_us, peers: RankList(vec![1, 2]), name: "a".to_owned() }
    }

    #[test]
    fn a_table_without_rows_has_its_columns() {
        let table = Table::new(Vec::<ExampleRow>::new());
        assert_eq!((table.key(), table.title(), table.len()), ("example", "An example", 0));
        let time = Column { name: "time_us", column_type: ColumnType::Float, description: "How long it took." };
        assert_eq!(table.columns()[1], time);
        assert_eq!(table.description(), "A table for this test.");
    }

    #[test]
    fn cells_are_what_the_row_serializes_to_and_no_number_is_null() {
        let rows = vec![example(Some(1.5)), example(None), example(Some(f64::NAN))];
        let table = Table::new(rows.clone());
        for (row, typed) in table.rows().zip(&rows) {
            let serialized = serde_json::to_value(typed).unwrap();
            for (column, cell) in table.columns().iter().zip(row.cells()) {
                assert_eq!(serde_json::to_value(cell).unwrap(), serialized[column.name]);
            }
        }
        let times = Vec::from_iter(table.rows().filter_map(|row| row.get("time_us")));
        assert_eq!(times, [Cell::Float(1.5), Cell::Null, Cell::Null]);
        assert_eq!(table.typed::<ExampleRow>().unwrap()[0], rows[0]);
    }
}
