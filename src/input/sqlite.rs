//! Another tool's SQLite database, which is only read. Its tables and columns differ between the tool's versions.

use super::format::Candidate;
use anyhow::{Result, anyhow};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags, ffi};
use std::ffi::{c_int, c_void};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAGIC: &[u8] = b"SQLite format 3\0";
/// A view may be written so that it never ends. Real views take under 5 of SQLite's instructions for a byte of the file.
const MOST_INSTRUCTIONS_PER_BYTE: u64 = 100;

pub struct Database {
    connection: Connection,
    /// Of its tables and views, in lower case.
    names: Vec<String>,
    has_journal: bool,
}

impl Database {
    pub fn starts(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC)
    }

    /// None if the file is no SQLite database.
    pub fn of(file: &Candidate) -> Result<Option<Database>> {
        Database::starts(file.start()?).then(|| Database::open(file.on_disk()?)).transpose()
    }

    /// An immutable database takes no locks, and makes no journal beside the user's file.
    pub fn open(path: &Path) -> Result<Database> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(immutable_uri(&std::path::absolute(path)?), flags)?;
        limit_instructions(&connection, path.metadata()?.len().saturating_mul(MOST_INSTRUCTIONS_PER_BYTE));
        // Despite its name, the first setting writes nothing here. It lets SQLite read a file that is cut short.
        connection.execute_batch("PRAGMA writable_schema = ON; PRAGMA trusted_schema = OFF")?;
        let query = "SELECT lower(name) FROM sqlite_master WHERE type IN ('table', 'view')";
        let names = texts(&connection, query).map_err(|cause| anyhow!("it is a damaged SQLite database: {cause}"))?;
        let has_journal = ["-wal", "-journal"].iter().any(|ending| has_content(path, ending));
        Ok(Database { connection, names, has_journal })
    }

    pub fn has(&self, table: &str) -> bool {
        self.names.iter().any(|name| name.eq_ignore_ascii_case(table))
    }

    pub fn journal_warning(&self) -> Option<String> {
        let warning = "it has a journal beside it, so its writer hasn't finished, and the latest events may be missing";
        self.has_journal.then(|| warning.to_owned())
    }

    /// Visits each row of a table, in no order. A column may have several names, as in `new|old`. An absent column reads
    /// as null, and an absent table has no rows. After an error, the rows before the damage have been visited.
    pub fn each_row<const N: usize>(
        &self,
        table: &str,
        columns: [&str; N],
        visit: impl FnMut([Field; N]),
    ) -> Result<()> {
        self.first_rows(table, i64::MAX, columns, visit)
    }

    /// Like `each_row`, for at most so many rows.
    pub fn first_rows<const N: usize>(
        &self,
        table: &str,
        most: i64,
        columns: [&str; N],
        mut visit: impl FnMut([Field; N]),
    ) -> Result<()> {
        if self.has(table) {
            self.visit_rows(table, most, columns, &mut visit)
                .map_err(|cause| anyhow!("table {table} can't be read: {cause}"))?;
        }
        Ok(())
    }

    fn visit_rows<const N: usize>(
        &self,
        table: &str,
        most: i64,
        columns: [&str; N],
        visit: &mut impl FnMut([Field; N]),
    ) -> rusqlite::Result<()> {
        let present = texts(&self.connection, &format!("SELECT lower(name) FROM pragma_table_info('{table}')"))?;
        let selected = columns.map(|names| {
            let name = names.split('|').find(|name| present.contains(&name.to_lowercase()));
            name.map_or("NULL".to_owned(), |name| format!("[{name}]"))
        });
        let mut statement =
            self.connection.prepare(&format!("SELECT {} FROM {table} LIMIT {most}", selected.join(", ")))?;
        let mut rows = statement.raw_query();
        while let Some(row) = rows.next()? {
            visit(std::array::from_fn(|index| Field(row.get_ref(index).unwrap_or(ValueRef::Null))));
        }
        Ok(())
    }

    /// For a query that takes one number and gives one text.
    pub fn lookup(&self, query: &str) -> Lookup<'_> {
        Lookup(self.connection.prepare(query).ok())
    }
}

/// A prepared query, or none if the database lacks its table.
pub struct Lookup<'a>(Option<rusqlite::Statement<'a>>);

impl Lookup<'_> {
    pub fn text(&mut self, key: i64) -> Option<String> {
        self.0.as_mut()?.query_row([key], |row| row.get(0)).ok()
    }
}

/// A value in a row. SQLite lets any column hold any type, and a value of the wrong type counts as null.
#[derive(Clone, Copy)]
pub struct Field<'a>(ValueRef<'a>);

impl<'a> Field<'a> {
    pub fn number<T: TryFrom<i64>>(self) -> Option<T> {
        if let ValueRef::Integer(number) = self.0 { number.try_into().ok() } else { None }
    }

    pub fn bytes(self) -> Option<&'a [u8]> {
        if let ValueRef::Text(bytes) | ValueRef::Blob(bytes) = self.0 { Some(bytes) } else { None }
    }

    pub fn text(self) -> Option<std::borrow::Cow<'a, str>> {
        self.bytes().map(super::text::as_str)
    }
}

fn texts(connection: &Connection, query: &str) -> rusqlite::Result<Vec<String>> {
    connection.prepare(query)?.query_map([], |row| row.get(0))?.collect()
}

fn immutable_uri(path: &Path) -> String {
    let mut uri = "file://".to_owned();
    for &byte in path.as_os_str().as_bytes() {
        if byte == b'/' || byte.is_ascii_alphanumeric() {
            uri.push(byte.into());
        } else {
            let _ = write!(uri, "%{byte:02X}");
        }
    }
    uri + "?immutable=1"
}

fn has_content(database: &Path, ending: &str) -> bool {
    let mut name = database.as_os_str().to_owned();
    name.push(ending);
    Path::new(&name).metadata().is_ok_and(|metadata| metadata.len() > 0)
}

/// Interrupts any statement after so many instructions. A limit beyond SQLite's counter is not set.
fn limit_instructions(connection: &Connection, most: u64) {
    unsafe extern "C" fn interrupt(_: *mut c_void) -> c_int {
        1
    }
    if let Ok(most) = c_int::try_from(most) {
        // SAFETY: the connection is open, and the handler uses neither it nor its argument.
        unsafe { ffi::sqlite3_progress_handler(connection.handle(), most, Some(interrupt), std::ptr::null_mut()) };
    }
}
