//! A file that a thread of its own compresses and writes, while the next bytes are being made.

use super::file::Replacement;
use anyhow::Result;
use flate2::write::GzEncoder;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::JoinHandle;

/// So many buffers may wait for the writing thread.
const MOST_WAITING: usize = 4;

pub enum Compression {
    None,
    Gzip,
    /// The function gets each buffer whole.
    EachBuffer(fn(&[u8], &mut dyn Write) -> io::Result<()>),
}

pub struct Pipe {
    name: PathBuf,
    /// Dropping it ends the writing thread's loop.
    full: Option<SyncSender<Vec<u8>>>,
    emptied: Receiver<Vec<u8>>,
    writer: Option<JoinHandle<io::Result<Replacement>>>,
}

/// The writing thread's ends of the two channels.
struct Buffers {
    full: Receiver<Vec<u8>>,
    emptied: Sender<Vec<u8>>,
}

impl Buffers {
    fn write_each(self, mut write: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        for mut buffer in self.full {
            write(&buffer)?;
            buffer.clear();
            // The other end may be gone, and then has no use for it.
            let _ = self.emptied.send(buffer);
        }
        Ok(())
    }

    fn write_to(self, mut file: Replacement, compression: Compression) -> io::Result<Replacement> {
        match compression {
            Compression::None => self.write_each(|bytes| file.write_all(bytes))?,
            Compression::EachBuffer(compress) => self.write_each(|bytes| compress(bytes, &mut file))?,
            Compression::Gzip => {
                let mut encoder = GzEncoder::new(file, flate2::Compression::fast());
                self.write_each(|bytes| encoder.write_all(bytes))?;
                file = encoder.finish()?;
            }
        }
        Ok(file)
    }
}

impl Pipe {
    pub fn new(file: Replacement, compression: Compression) -> Pipe {
        let name = file.name().to_owned();
        let (send_full, receive_full) = sync_channel(MOST_WAITING);
        let (send_emptied, receive_emptied) = channel();
        let buffers = Buffers { full: receive_full, emptied: send_emptied };
        let writer = std::thread::spawn(move || buffers.write_to(file, compression));
        Pipe { name, full: Some(send_full), emptied: receive_emptied, writer: Some(writer) }
    }

    /// Leaves `buffer` empty. An error names the file.
    pub fn send(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        let bytes = std::mem::replace(buffer, self.emptied.try_recv().unwrap_or_default());
        if self.full.as_ref().is_none_or(|full| full.send(bytes).is_err()) {
            // The thread has stopped, and says why.
            self.join()?;
        }
        Ok(())
    }

    /// Puts the file in its place.
    pub fn finish(mut self) -> Result<()> {
        self.join()?.finish()
    }

    fn join(&mut self) -> io::Result<Replacement> {
        self.full = None;
        let outcome = self.writer.take().and_then(|writer| writer.join().ok());
        let written = outcome.unwrap_or_else(|| Err(io::Error::other("its writer has stopped")));
        written.map_err(|error| io::Error::new(error.kind(), format!("can't write {}: {error}", self.name.display())))
    }
}

impl Drop for Pipe {
    /// The unfinished file is gone by the time that this returns.
    fn drop(&mut self) {
        let _ = self.join();
    }
}
