//! Reads the pickle of a state dict. It knows the few names that such a pickle calls, builds its own description of
//! what each would make, and refuses every other. Objects refer to each other by index, so no input can recurse or
//! multiply.

use std::collections::{HashMap, HashSet};

use safetensors::Dtype;

use super::endian::little_endian;
use super::opcode;

const MAX_DIMENSIONS: usize = 8;
const MAX_NAME_BYTES: usize = 1024;
const STORAGES: [(&str, Dtype); 10] = [
    ("FloatStorage", Dtype::F32),
    ("HalfStorage", Dtype::F16),
    ("BFloat16Storage", Dtype::BF16),
    ("DoubleStorage", Dtype::F64),
    ("LongStorage", Dtype::I64),
    ("IntStorage", Dtype::I32),
    ("ShortStorage", Dtype::I16),
    ("CharStorage", Dtype::I8),
    ("ByteStorage", Dtype::U8),
    ("BoolStorage", Dtype::BOOL),
];

/// A tensor, as a view of a storage. Its offset and strides count elements.
#[derive(Clone, Debug)]
pub struct View<'a> {
    pub storage: &'a str,
    pub dtype: Dtype,
    pub offset: u64,
    pub shape: Vec<u64>,
    strides: Vec<u64>,
}

impl View<'_> {
    /// The number of elements, if they lie in order with nothing between them.
    pub fn contiguous_elements(&self) -> Option<u64> {
        let mut dimensions = self.shape.iter().zip(&self.strides).rev();
        dimensions.try_fold(1, |count: u64, (&size, &stride)| {
            let is_contiguous = size <= 1 || stride == count;
            if is_contiguous { count.checked_mul(size) } else { None }
        })
    }
}

type Id = usize;

enum Object<'a> {
    /// Something that no tensor depends on.
    Other,
    Number(u64),
    Text(&'a str),
    Tuple(Vec<Id>),
    Dict(Vec<[Id; 2]>),
    MakeDict,
    MakeTensor,
    MakeParameter,
    StorageType(Dtype),
    Storage(&'a str, Dtype),
    Tensor(Box<View<'a>>),
}

/// The tensors of the pickled dict, by name, or what is wrong with it.
pub fn read(pickle: &[u8]) -> Result<Vec<(&str, View<'_>)>, String> {
    let mut reader = Reader { rest: pickle, ..Reader::default() };
    reader.tensors().ok_or_else(|| match reader.refused {
        Some(name) => format!("would call `{name}` if it were unpickled, which no plain state dict does"),
        None => format!("has a damaged or unusual pickle, at byte {}", pickle.len() - reader.rest.len()),
    })
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
    refused: Option<String>,
}

impl<'a> Reader<'a> {
    fn tensors(&mut self) -> Option<Vec<(&'a str, View<'a>)>> {
        loop {
            match self.number(1)? as u8 {
                opcode::STOP => break,
                code => self.step(code)?,
            }
        }
        let Object::Dict(entries) = &self.objects[self.stack.pop()?] else { return None };
        // As in Python, a key keeps its last value. Copying a long name each time that it is set could take gigabytes.
        let mut keys = HashSet::new();
        let latest = entries.iter().rev().filter(|[key, _]| keys.insert(*key));
        let tensors = latest.filter_map(|entry| match entry.map(|id| &self.objects[id]) {
            [Object::Text(name), Object::Tensor(view)] => Some((*name, View::clone(view))),
            _ => None,
        });
        let mut tensors = Vec::from_iter(tensors);
        tensors.reverse();
        Some(tensors)
    }

    fn step(&mut self, code: u8) -> Option<()> {
        match code {
            opcode::PROTO => self.skip(1)?,
            opcode::FRAME => self.skip(8)?,
            opcode::MARK => self.marks.push(self.stack.len()),
            opcode::BINPUT | opcode::LONG_BINPUT | opcode::MEMOIZE => {
                let key = match code {
                    opcode::BINPUT => self.number(1)?,
                    opcode::LONG_BINPUT => self.number(4)?,
                    _ => self.memo.len() as u64,
                };
                self.memo.insert(key, *self.stack.last()?);
            }
            opcode::BINGET | opcode::LONG_BINGET => {
                let key = self.number(if code == opcode::BINGET { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }
            opcode::SETITEM | opcode::SETITEMS => {
                let items = if code == opcode::SETITEM { self.pop(2)? } else { self.pop_to_mark()? };
                let Object::Dict(entries) = &mut self.objects[*self.stack.last()?] else { return None };
                entries.extend(items.as_chunks::<2>().0);
            }
            // In a state dict, these three only fill in metadata.
            opcode::BUILD | opcode::APPEND => drop(self.pop(1)?),
            opcode::APPENDS => drop(self.pop_to_mark()?),
            _ => {
                let object = self.new_object(code)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Some(())
    }

    /// The object that the opcode `code` pushes.
    fn new_object(&mut self, code: u8) -> Option<Object<'a>> {
        Some(match code {
            opcode::NONE | opcode::EMPTY_LIST | opcode::NEWTRUE | opcode::NEWFALSE => Object::Other,
            opcode::BINFLOAT => self.skip(8).map(|()| Object::Other)?,
            opcode::BININT1 => Object::Number(self.number(1)?),
            opcode::BININT2 => Object::Number(self.number(2)?),
            opcode::BININT => Object::Number(self.number(4)?),
            opcode::LONG1 => {
                let length = self.number(1).filter(|&length| length <= 8)?;
                Object::Number(self.number(length as usize)?)
            }
            opcode::BINUNICODE | opcode::SHORT_BINUNICODE => {
                let length = self.number(if code == opcode::BINUNICODE { 4 } else { 1 })?;
                Object::Text(self.text(length as usize)?)
            }
            opcode::EMPTY_DICT => Object::Dict(Vec::new()),
            opcode::EMPTY_TUPLE => Object::Tuple(Vec::new()),
            opcode::TUPLE1 => Object::Tuple(self.pop(1)?),
            opcode::TUPLE2 => Object::Tuple(self.pop(2)?),
            opcode::TUPLE3 => Object::Tuple(self.pop(3)?),
            opcode::TUPLE => Object::Tuple(self.pop_to_mark()?),
            opcode::GLOBAL => {
                let module = self.line()?;
                let name = self.line()?;
                self.global(module, name)?
            }
            opcode::STACK_GLOBAL => {
                let ids = self.pop(2)?;
                let Object::Text(module) = self.objects[ids[0]] else { return None };
                let Object::Text(name) = self.objects[ids[1]] else { return None };
                self.global(module, name)?
            }
            opcode::BINPERSID => self.pop(1).and_then(|ids| self.storage(ids[0]))?,
            opcode::REDUCE => self.pop(2).and_then(|ids| self.call(ids[0], ids[1]))?,
            _ => return None,
        })
    }

    fn global(&mut self, module: &str, name: &str) -> Option<Object<'a>> {
        let storage = STORAGES.iter().find(|(known, _)| module == "torch" && name == *known);
        match (module, name) {
            ("collections", "OrderedDict") => Some(Object::MakeDict),
            ("torch._utils", "_rebuild_tensor_v2") => Some(Object::MakeTensor),
            ("torch._utils", "_rebuild_parameter") => Some(Object::MakeParameter),
            _ => {
                self.refused = storage.is_none().then(|| format!("{}.{}", module.escape_debug(), name.escape_debug()));
                storage.map(|&(_, dtype)| Object::StorageType(dtype))
            }
        }
    }

    fn storage(&self, id: Id) -> Option<Object<'a>> {
        match self.tuple(id)?[..] {
            [Object::Text("storage"), Object::StorageType(dtype), Object::Text(key), ..] => {
                Some(Object::Storage(key, *dtype))
            }
            _ => None,
        }
    }

    fn call(&self, function: Id, arguments: Id) -> Option<Object<'a>> {
        let numbers = |ids: &[Id]| -> Option<Vec<u64>> {
            if ids.len() > MAX_DIMENSIONS {
                return None;
            }
            ids.iter()
                .map(|&id| if let Object::Number(number) = self.objects[id] { Some(number) } else { None })
                .collect()
        };
        match (&self.objects[function], &self.tuple(arguments)?[..]) {
            (Object::MakeDict, []) => Some(Object::Dict(Vec::new())),
            (Object::MakeParameter, [Object::Tensor(view), ..]) => Some(Object::Tensor(view.clone())),
            (
                Object::MakeTensor,
                [
                    Object::Storage(storage, dtype),
                    Object::Number(offset),
                    Object::Tuple(shape),
                    Object::Tuple(strides),
                    ..,
                ],
            ) if shape.len() == strides.len() => Some(Object::Tensor(Box::new(View {
                storage,
                dtype: *dtype,
                offset: *offset,
                shape: numbers(shape)?,
                strides: numbers(strides)?,
            }))),
            _ => None,
        }
    }

    /// As many of a tuple's items as any call uses.
    fn tuple(&self, id: Id) -> Option<Vec<&Object<'a>>> {
        let Object::Tuple(ids) = &self.objects[id] else { return None };
        Some(ids.iter().take(4).map(|&id| &self.objects[id]).collect())
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    fn skip(&mut self, length: usize) -> Option<()> {
        self.rest.split_off(..length).map(drop)
    }

    fn number(&mut self, length: usize) -> Option<u64> {
        self.rest.split_off(..length).map(little_endian)
    }

    fn text(&mut self, length: usize) -> Option<&'a str> {
        str::from_utf8(self.rest.split_off(..length).filter(|text| text.len() <= MAX_NAME_BYTES)?).ok()
    }

    fn line(&mut self) -> Option<&'a str> {
        self.text(self.rest.iter().position(|&byte| byte == b'\n')? + 1).map(str::trim_end)
    }
}
