//! The first rows of a remote Parquet file, as records.

use std::io::{self, Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use halfbyte::internal::DatasetFile;
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::record::{Field, Row};
use serde_json::Value;

use super::pool::Pool;
use super::records;

pub(super) fn read(mut file: DatasetFile, pool: &mut Pool) -> Result<(), String> {
    let size = file.seek(SeekFrom::End(0)).map_err(|cause| cause.to_string())?;
    let explain = |error: ParquetError| match error {
        ParquetError::External(cause) => cause.to_string(),
        other => format!("cannot be read: {other}"),
    };
    let reader =
        SerializedFileReader::new(Cursor { file: Arc::new(Mutex::new(file)), position: 0, size }).map_err(explain)?;
    for row in reader.get_row_iter(None).map_err(explain)?.with_batch_size(64) {
        records::add(&object(&row.map_err(explain)?), pool)?;
        if pool.is_full() {
            break;
        }
    }
    Ok(())
}

fn object(row: &Row) -> Value {
    row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
}

fn value(field: &Field) -> Value {
    match field {
        Field::Str(text) => text.as_str().into(),
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        _ => Value::Null,
    }
}

/// A position in the file. Each column has its own, and they share the connection.
#[derive(Clone)]
struct Cursor {
    file: Arc<Mutex<DatasetFile>>,
    position: u64,
    size: u64,
}

impl Read for Cursor {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.position))?;
        let count = file.read(into)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for Cursor {
    fn len(&self) -> u64 {
        self.size
    }
}

impl ChunkReader for Cursor {
    type T = Self;

    fn get_read(&self, position: u64) -> Result<Self> {
        Ok(Self { position, ..self.clone() })
    }

    fn get_bytes(&self, position: u64, length: usize) -> Result<Bytes> {
        let mut bytes = Vec::new();
        match self.get_read(position)?.take(length as u64).read_to_end(&mut bytes)? == length {
            true => Ok(bytes.into()),
            false => Err(ParquetError::EOF("the file is cut short".into())),
        }
    }
}
