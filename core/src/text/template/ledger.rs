//! Accounts for the memory of one render.

use std::collections::HashMap;
use std::sync::Arc;

use minijinja::value::{DynObject, Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::arguments::invalid;
use super::values::{self, Extent, Handle, ITEM_BYTES, Measured};

/// Deeper than any parsed JSON.
pub(super) const MAX_DEPTH: usize = 160;

const BASE_ROOM: usize = 64 << 20;
/// A template may split a text into single characters, each of which then takes an item's room.
const ROOM_PER_CHAT_BYTE: usize = ITEM_BYTES;
const MAX_ROOM: usize = 1280 << 20;

/// A shorter text costs less than its entry. It counts once a list or a map has it.
const MIN_TRACKED_BYTES: usize = 256;
/// minijinja keeps a namespace in a tree whose nodes are about this large.
const HANDLE_BYTES: usize = 512;
/// A list is copied whenever it is sliced, and every so often as it grows.
const ITEMS_COPIED_IN_A_STEP: u64 = 32;

/// A render has outgrown its room.
#[derive(Debug, thiserror::Error)]
#[error("needs more than {} MiB", .0 >> 20)]
pub(super) struct OutOfRoom(usize);

pub(super) struct Ledger {
    /// The limit on each of three: the text written, the values held at one time, and any one value's extent.
    room: usize,
    written: usize,
    /// What the template has made, by address. Some may have been dropped since the last sweep.
    entries: HashMap<usize, Entry>,
    held: usize,
    next_sweep: usize,
    /// Running counts: of values looked at, and of values that had to be replaced.
    visits: u64,
    replacements: u64,
}

struct Entry {
    bytes: usize,
    is_alive: Box<dyn Fn() -> bool + Send>,
}

/// Makes a new value fit to be kept: measured, within the limits, and counted for as long as it lives.
pub(super) fn admit(state: &mut State, value: Value) -> Result<Value, Error> {
    let ledger = Ledger::of(state);
    ledger.visits = 0;
    let (value, _) = ledger.measure(value)?;
    ledger.track_text(&value)?;
    let steps = ledger.visits / ITEMS_COPIED_IN_A_STEP;
    state.consume_fuel(steps).map(|()| value)
}

impl Ledger {
    /// The ledger for a chat of this extent.
    pub fn new(chat_bytes: usize) -> Self {
        let room = chat_bytes.saturating_mul(ROOM_PER_CHAT_BYTE).saturating_add(BASE_ROOM).min(MAX_ROOM);
        Self { room, written: 0, entries: HashMap::new(), held: 0, next_sweep: 0, visits: 0, replacements: 0 }
    }

    pub fn of<'a>(state: &'a mut State) -> &'a mut Self {
        state.get_extension_mut().expect("a guarded program starts by opening its ledger")
    }

    pub fn room(&self) -> usize {
        self.room
    }

    pub fn out_of_room(&self) -> Error {
        Error::from(ErrorKind::InvalidOperation).with_source(OutOfRoom(self.room))
    }

    pub fn check(&self, bytes: usize) -> Result<(), Error> {
        if bytes > self.room { Err(self.out_of_room()) } else { Ok(()) }
    }

    /// Counts bytes that may last to the end of the render: output, whether captured or not, and macros' closures.
    pub fn write(&mut self, bytes: usize) -> Result<(), Error> {
        self.written = self.written.saturating_add(bytes);
        self.check(self.written)
    }

    /// Counts `value` while it lives, if it is a long text.
    pub fn track_text(&mut self, value: &Value) -> Result<(), Error> {
        let is_long = value.as_str().is_some_and(|text| text.len() >= MIN_TRACKED_BYTES);
        match is_long.then(|| value.to_str()).flatten() {
            Some(text) => self.track(&text, text.len(), None),
            None => Ok(()),
        }
    }

    /// A handle on a value that can change.
    pub fn hold(&mut self, target: Value) -> Result<Value, Error> {
        let bytes = HANDLE_BYTES + 2 * ITEM_BYTES * target.len().unwrap_or(0);
        let target = Arc::new(target);
        let handle = Arc::new(Handle(Arc::downgrade(&target)));
        self.track(&handle, bytes, Some(target))?;
        Ok(Value::from_dyn_object(handle))
    }

    /// Counts `bytes`, and keeps `target`, for as long as `value` lives.
    fn track<T>(&mut self, value: &Arc<T>, bytes: usize, target: Option<Arc<Value>>) -> Result<(), Error>
    where
        T: ?Sized + Send + Sync + 'static,
    {
        let weak = Arc::downgrade(value);
        let address = weak.as_ptr().addr();
        let is_alive = Box::new(move || {
            let _kept = &target;
            weak.strong_count() > 0
        });
        if self.entries.insert(address, Entry { bytes, is_alive }).is_none() {
            self.held = self.held.saturating_add(bytes);
        }
        if self.held > self.next_sweep.min(self.room + self.room / 8) {
            self.entries.retain(|_, entry| (entry.is_alive)());
            self.held = self.entries.values().fold(0, |sum, entry| entry.bytes.saturating_add(sum));
            self.next_sweep = self.held.saturating_mul(2).max(1 << 20);
            self.check(self.held)?;
        }
        Ok(())
    }

    fn measure(&mut self, value: Value) -> Result<(Value, Extent), Error> {
        self.visits += 1;
        let Some(object) = value.as_object().filter(|object| !object.is::<Measured>()) else {
            let extent = Extent::of(&value);
            return Ok((value, extent));
        };
        // minijinja's types for these are private.
        let is_a = |name| object.type_name().ends_with(name);
        if is_a("::Loop") {
            self.replacements += 1;
            let handle = self.hold(value)?;
            return self.measure(handle);
        }
        if is_a("::Macro") || value.kind() == ValueKind::Plain {
            let extent = Extent::of(&value.to_string().into());
            return Ok((value, extent));
        }
        self.copy(&value, is_a("::GroupTuple"))
    }

    /// Copies a container that has not been measured. That also undoes the laziness of slices, sums and the like, each
    /// of which would hide the one inside it.
    fn copy(&mut self, container: &Value, is_group: bool) -> Result<(Value, Extent), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let replacements_before = self.replacements;
        let mut items = Vec::new();
        let mut extent = Extent::EMPTY_CONTAINER;
        let mut own_bytes = extent.bytes;
        for entry in container.try_iter()?.checked() {
            let entry = entry?;
            let field = is_map.then(|| container.get_item(&entry)).transpose()?;
            for item in [entry].into_iter().chain(field) {
                let (item, item_extent) = self.measure(item)?;
                extent.add_item(item_extent);
                self.check(extent.bytes)?;
                own_bytes += if item_extent.depth == 0 { item_extent.bytes } else { ITEM_BYTES };
                items.push(item);
            }
        }
        if extent.depth > MAX_DEPTH {
            return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        // A tuple has to stay minijinja's own type, so it is measured anew each time.
        if let Some(mut tuple) = container.downcast_object::<Tuple>() {
            if self.replacements > replacements_before {
                tuple = Arc::new(items.into());
            }
            self.track(&tuple, own_bytes, None)?;
            return Ok((Value::from_dyn_object(tuple), extent));
        }
        let contents = match is_map {
            true => values::map(items.chunks(2).map(|pair| (pair[0].clone(), pair[1].clone()))),
            false => DynObject::new(Arc::new(items)),
        };
        let measured = Arc::new(Measured { contents, extent, is_group });
        self.replacements += 1;
        self.track(&measured, own_bytes, None)?;
        Ok((Value::from_dyn_object(measured), extent))
    }
}
