//! Reads the pickle of a state dict. It knows the few names that such a pickle calls, builds its own description of what
//! each would make, and refuses every other. Objects refer to each other by index, so no input can recurse or multiply.

use std::collections::HashMap;

use safetensors::Dtype;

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
    /// Its elements, if they lie in order with nothing between them.
    pub fn count(&self) -> Option<u64> {
        let mut dimensions = self.shape.iter().zip(&self.strides).rev();
        dimensions.try_fold(1, |count: u64, (&size, &stride)| {
            count.checked_mul(size).filter(|_| size <= 1 || stride == count)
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
                b'.' => break,
                opcode => self.step(opcode)?,
            }
        }
        let Object::Dict(entries) = &self.objects[self.stack.pop()?] else { return None };
        let tensors = entries.iter().filter_map(|entry| match entry.map(|id| &self.objects[id]) {
            [Object::Text(name), Object::Tensor(view)] => Some((*name, View::clone(view))),
            _ => None,
        });
        Some(tensors.collect())
    }

    /// The opcodes are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Option<()> {
        let object = match opcode {
            // PROTO and FRAME.
            0x80 => return self.number(1).map(drop),
            0x95 => return self.number(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Some(());
            }
            // The memo's puts and gets.
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.number(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, *self.stack.last()?);
                return Some(());
            }
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
                return Some(());
            }
            // SETITEM and SETITEMS.
            b's' | b'u' => {
                let items = if opcode == b's' { self.pop(2)? } else { self.pop_to_mark()? };
                let Object::Dict(entries) = &mut self.objects[*self.stack.last()?] else { return None };
                entries.extend(items.as_chunks::<2>().0);
                return Some(());
            }
            // BUILD, APPEND and APPENDS only fill in metadata.
            b'b' | b'a' => return self.pop(1).map(drop),
            b'e' => return self.pop_to_mark().map(drop),

            b'N' | b']' | 0x88 | 0x89 => Object::Other,
            b'G' => self.number(8).map(|_| Object::Other)?,
            b'K' => Object::Number(self.number(1)?),
            b'M' => Object::Number(self.number(2)?),
            b'J' => Object::Number(self.number(4)?),
            0x8A => Object::Number(
                self.number(1).filter(|&length| length <= 8).and_then(|length| self.number(length as usize))?,
            ),
            b'X' | 0x8C => {
                let length = self.number(if opcode == b'X' { 4 } else { 1 })?;
                Object::Text(self.text(length as usize)?)
            }
            b'}' => Object::Dict(Vec::new()),
            b')' => Object::Tuple(Vec::new()),
            0x85..=0x87 => Object::Tuple(self.pop(usize::from(opcode - 0x84))?),
            b't' => Object::Tuple(self.pop_to_mark()?),
            // GLOBAL and STACK_GLOBAL.
            b'c' => {
                let (module, name) = (self.line()?, self.line()?);
                self.global(module, name)?
            }
            0x93 => {
                let ids = self.pop(2)?;
                let (Object::Text(module), Object::Text(name)) = (&self.objects[ids[0]], &self.objects[ids[1]]) else {
                    return None;
                };
                self.global(module, name)?
            }
            // BINPERSID and REDUCE.
            b'Q' => self.pop(1).and_then(|ids| self.storage(ids[0]))?,
            b'R' => self.pop(2).and_then(|ids| self.call(ids[0], ids[1]))?,
            _ => return None,
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Some(())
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
            let each =
                ids.iter().map(|&id| if let Object::Number(number) = self.objects[id] { Some(number) } else { None });
            (ids.len() <= MAX_DIMENSIONS).then(|| each.collect())?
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

    fn number(&mut self, length: usize) -> Option<u64> {
        self.rest.split_off(..length).map(super::little_endian)
    }

    fn text(&mut self, length: usize) -> Option<&'a str> {
        str::from_utf8(self.rest.split_off(..length).filter(|text| text.len() <= MAX_NAME_BYTES)?).ok()
    }

    fn line(&mut self) -> Option<&'a str> {
        self.text(self.rest.iter().position(|&byte| byte == b'\n')? + 1).map(str::trim_end)
    }
}
