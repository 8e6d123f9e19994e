//! Writes uncompressed zip archives, with no checksums, which the reader does not look at.

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Zip32,
    /// Sizes and offsets are in extra fields, as in a file of over 4 GiB.
    Zip64,
}

/// An archive of `members`, each stored once and listed under all of its names.
pub fn write(format: Format, members: &[(&[&str], &[u8])]) -> Vec<u8> {
    let mut archive = Vec::new();
    let mut directory = Vec::new();
    for (names, bytes) in members {
        for name in *names {
            list(&mut directory, format, &format!("archive/{name}"), bytes.len(), archive.len());
        }
        archive.extend(b"PK\x03\x04");
        archive.extend([0; 26]);
        archive.extend_from_slice(bytes);
    }
    let start = archive.len();
    archive.extend_from_slice(&directory);
    if format == Format::Zip64 {
        record(&mut archive, b"PK\x06\x06", 56, &[(40, 8, directory.len()), (48, 8, start)]);
        record(&mut archive, b"PK\x06\x07", 20, &[(8, 8, start + directory.len())]);
    }
    record(&mut archive, b"PK\x05\x06", 22, &[(12, 4, directory.len()), (16, 4, start)]);
    archive
}

fn list(directory: &mut Vec<u8>, format: Format, name: &str, size: usize, header: usize) {
    let mut extra = Vec::new();
    if format == Format::Zip64 {
        record(&mut extra, b"\x01\0\x18\0", 28, &[(4, 8, size), (12, 8, size), (20, 8, header)]);
    }
    let [size, header] = if format == Format::Zip64 { [u32::MAX as usize; 2] } else { [size, header] };
    let fields = [(20, 4, size), (24, 4, size), (28, 2, name.len()), (30, 2, extra.len()), (42, 4, header)];
    record(directory, b"PK\x01\x02", 46, &fields);
    directory.extend_from_slice(name.as_bytes());
    directory.extend(extra);
}

/// Appends `length` bytes: the signature, then zeros but for `fields`, each an offset, a width and a value.
fn record(output: &mut Vec<u8>, signature: &[u8; 4], length: usize, fields: &[(usize, usize, usize)]) {
    let start = output.len();
    output.extend(signature);
    output.resize(start + length, 0);
    for &(at, width, value) in fields {
        output[start + at..][..width].copy_from_slice(&(value as u64).to_le_bytes()[..width]);
    }
}
