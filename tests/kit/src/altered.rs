//! Copies of the tiny checkpoints for a test to change or damage.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::TempDir;

use crate::checkpoints::checkpoint;
use crate::tensors::{Tensor, Tensors, read_tensors, serialize};

/// A copy of a checkpoint, deleted on drop.
pub struct Altered {
    /// The temporary folder that holds the copy.
    pub home: TempDir,
    /// The copy. Its name has a space, as users' paths do.
    pub path: PathBuf,
}

impl Altered {
    /// Copies the checkpoint `name`.
    pub fn of(name: &str) -> Self {
        Self::copy_of(&checkpoint(name))
    }

    /// Copies this copy.
    pub fn copy(&self) -> Self {
        Self::copy_of(&self.path)
    }

    fn copy_of(folder: &Path) -> Self {
        let home = TempDir::new().unwrap();
        let path = home.path().join("my model");
        copy_folder(folder, &path);
        Self { home, path }
    }

    /// Edits a file's bytes. A missing file starts empty.
    pub fn bytes(self, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path.join(file)).unwrap_or_default();
        edit(&mut bytes);
        fs::write(self.path.join(file), bytes).unwrap();
        self
    }

    /// Deletes a file.
    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.path.join(file)).unwrap();
        self
    }

    /// Edits a JSON file. A missing file starts as null.
    pub fn json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.bytes(file, |bytes| {
            let mut value = serde_json::from_slice(bytes).unwrap_or_default();
            edit(&mut value);
            *bytes = value.to_string().into_bytes();
        })
    }

    /// Edits `config.json`.
    pub fn config(self, edit: impl FnOnce(&mut Value)) -> Self {
        self.json("config.json", edit)
    }

    /// Edits `model.safetensors`.
    pub fn tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        self.tensors_in("model.safetensors", edit)
    }

    /// Edits a safetensors file.
    pub fn tensors_in(self, file: &str, edit: impl FnOnce(&mut Tensors)) -> Self {
        let mut tensors = read_tensors(&self.path.join(file));
        edit(&mut tensors);
        self.bytes(file, |bytes| *bytes = serialize(&tensors))
    }

    /// Joins a sharded checkpoint's tensors in `model.safetensors`.
    pub fn unsharded(self) -> Self {
        let mut tensors = Tensors::new();
        for path in fs::read_dir(&self.path).unwrap().map(|entry| entry.unwrap().path()) {
            if path.extension().is_some_and(|extension| extension == "safetensors") {
                tensors.extend(read_tensors(&path));
                fs::remove_file(path).unwrap();
            }
        }
        self.without("model.safetensors.index.json").bytes("model.safetensors", |bytes| *bytes = serialize(&tensors))
    }

    /// Renames tensors in `model.safetensors`, wherever a name has `old`.
    pub fn renamed(self, old: &str, new: &str) -> Self {
        self.tensors(|tensors| {
            *tensors = std::mem::take(tensors)
                .into_iter()
                .map(|(name, tensor)| (name.replacen(old, new, 1), tensor))
                .collect();
        })
    }

    /// Edits one tensor's numbers, and saves it as f32.
    pub fn numbers(self, name: &str, edit: impl FnOnce(&mut [f32])) -> Self {
        self.tensors(|tensors| {
            let mut numbers = tensors[name].floats();
            edit(&mut numbers);
            tensors.insert(name.into(), Tensor::f32(&tensors[name].shape.clone(), &numbers));
        })
    }
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let copy = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &copy);
        } else {
            fs::write(copy, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}
